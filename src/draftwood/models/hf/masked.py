"""A transformers model that verifies trees: it is given our masks, positions and KV cache, and is not modified."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from draftwood.backends.torch.cache import grown
from draftwood.cache.kv_cache import KVCache
from draftwood.core.arrays import Bools, Ints
from draftwood.core.batch import PAGE_SIZE, ForwardBatch, SequenceSlice, SliceMask
from draftwood.models.config import ModelConfig
from draftwood.models.hf.base import HFModel, Packing
from draftwood.models.hf.config import attention_kinds
from draftwood.models.language_model import ModelOutput

MASKED_KINDS = ("full_attention", "sliding_attention", "chunked_attention")
_FREE_PADDING = np.array([16, 4096])  # this much padding, in rows and in keys, never splits a batch


class PagedCache(KVCache):
    """It takes each layer's shapes and device from the first states that the layer stores."""

    def __init__(self, pages: int, dtype: torch.dtype | None = None) -> None:
        super().__init__(pages)
        self.dtype = dtype  # by default, that of the states
        self.tables: dict[tuple[int, int], Tensor] = {}  # by layer, then keys or values: [slots, heads, width]

    def grow_to(self, slot: int) -> None:
        for key, table in self.tables.items():
            self.tables[key] = grown(table, slot, self.pool.capacity * PAGE_SIZE)

    @torch.inference_mode()
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.grow_to(max(targets))
        read, written = torch.tensor(sources), torch.tensor(targets)
        for table in self.tables.values():
            table[written] = table[read]


class _PassCache(DynamicCache):
    """One pass's view of a `PagedCache`, behind the `Cache` interface of transformers."""

    def __init__(self, cache: PagedCache, real: Ints, written: Ints, read: Ints, past: int) -> None:
        """`real` indexes the non-padding rows, `written` has their slots, and `read` those of [sequences, keys]."""
        super().__init__()
        self._cache = cache
        self._last_slot = int(read.max())
        self._indices = [torch.as_tensor(each) for each in (real, written, read)]
        # A lone sequence's slots are often one run, which attention can read in place.
        first = int(read[0, 0])
        run = len(read) == 1 and (np.diff(read) == 1).all()
        self._run = slice(first, first + read.size) if run else None
        self._past = past  # the length that is reported to the model

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._store_and_gather((layer_idx, 0), key_states), self._store_and_gather((layer_idx, 1), value_states)

    def _store_and_gather(self, key: tuple[int, int], states: Tensor) -> Tensor:
        """Store `states`, [sequences, heads, rows, width], and return all cached ones in the same layout."""
        real, written, read = self._indices = [each.to(states.device) for each in self._indices]
        rows = states.transpose(1, 2).flatten(0, 1).to(self._cache.dtype)
        tables = self._cache.tables
        table = tables[key] = grown(tables.get(key, rows[:0]), self._last_slot, self._cache.pool.capacity * PAGE_SIZE)
        table[written] = rows[real]
        cached = table[self._run] if self._run else table.index_select(0, read.flatten())
        return cached.view(*read.shape, *table.shape[1:]).to(states.dtype).transpose(1, 2)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._past


class MaskedModel(HFModel):
    def __init__(self, model: Any, name: str, config: ModelConfig, packing: Packing | None) -> None:
        super().__init__(model, name, config, packing)
        self._kinds = attention_kinds(model.config)
        cache = self.new_cache(1)
        self(ForwardBatch([SequenceSlice([0], 0, [0])]), cache)
        if not cache.tables:
            raise ValueError("it does not keep its keys and values in the cache that it is given")
        self.page_bytes = PAGE_SIZE * sum(table[0].nbytes for table in cache.tables.values())

    def new_cache(self, pages: int) -> PagedCache:
        return PagedCache(pages, getattr(torch, self.kv_dtype) if self.kv_dtype else None)

    def __call__(self, batch: ForwardBatch, cache: KVCache, aux_layers: tuple[int, ...] = ()) -> ModelOutput:
        outputs: dict[int, ModelOutput] = {}
        for group in _group_by_size(batch.slices):
            slices = [batch.slices[index] for index in group]
            outputs |= zip(group, self.run_batch(slices, cache, aux_layers), strict=True)
        ordered = [outputs[index] for index in sorted(outputs)]
        features = self.backend.stack([each.features for each in ordered]) if aux_layers else None
        return ModelOutput(self.backend.stack([each.logits for each in ordered]), features)

    def run_batch(
        self, slices: Sequence[SequenceSlice], cache: KVCache, aux_layers: tuple[int, ...]
    ) -> list[ModelOutput]:
        """Run the slices as one batch, padded on the left by repeating each sequence's first row."""
        assert isinstance(cache, PagedCache)
        slice_masks = list(map(SliceMask.of, slices))
        width = max(len(mask.kv_indices) for mask in slice_masks)
        length = max(len(mask.slots) for mask in slice_masks)
        tokens = _stack_rows([mask.tokens for mask in slice_masks], width)
        positions = _stack_rows([mask.positions[mask.kv_indices] for mask in slice_masks], width)
        visible = _stack_rows([_pad_right(mask.visible, length) for mask in slice_masks], width)
        key_positions = np.stack([_pad_right(mask.positions, length) for mask in slice_masks])
        masks = {kind: self._mask(kind, visible, positions, key_positions) for kind in self._kinds}

        real = np.flatnonzero([np.arange(width) >= width - len(mask.tokens) for mask in slice_masks])
        written = np.concatenate([mask.slots[mask.kv_indices] for mask in slice_masks])
        read = np.stack([np.pad(mask.slots, (0, length - len(mask.slots)), "edge") for mask in slice_masks])
        pass_cache = _PassCache(cache, real, written, read, past=length - width)
        keep = max(1, *(seq.num_logits for seq in slices))
        logits, features = self.forward_with_features(tokens, positions, masks, pass_cache, keep, aux_layers)
        return [
            ModelOutput(
                self.activations(logits[index, logits.shape[1] - seq.num_logits :]),
                None if features is None else self.activations(features[index, -len(seq.tokens) :]),
            )
            for index, seq in enumerate(slices)
        ]

    def _mask(self, kind: str, visible: Bools, positions: Ints, key_positions: Ints) -> Tensor:
        """[sequences, 1, rows, keys], to be added to the scores."""
        size = self._kinds[kind]
        own = positions[:, :, None]
        others = key_positions[:, None, :]
        if size:
            visible = visible & (own - others < size if kind == "sliding_attention" else own // size == others // size)
        masked = torch.as_tensor(~visible[:, None], device=self.device)
        return masked.to(self.dtype) * torch.finfo(self.dtype).min


def _stack_rows(arrays: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Each array is first padded to `count` rows, by repeating its first."""
    return np.stack([each[np.arange(len(each) - count, len(each)).clip(min=0)] for each in arrays])


def _pad_right(array: np.ndarray, width: int) -> np.ndarray:
    padded = np.zeros((*array.shape[:-1], width), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


def _group_by_size(slices: Sequence[SequenceSlice]) -> list[list[int]]:
    """Group the slices' indices so that padding at most doubles a group's rows and its keys."""
    sizes = np.array([(len(each.tokens), each.start + len(each.tokens)) for each in slices])
    groups: list[list[int]] = []
    for index in np.argsort(-sizes[:, 1], kind="stable").tolist():
        for group in groups:
            joined = sizes[[*group, index]]
            if (joined.max(0) * len(joined) <= 2 * joined.sum(0) + _FREE_PADDING).all():
                group.append(index)
                break
        else:
            groups.append([index])
    return groups
