"""A transformers model that verifies trees: it is given our masks, positions and KV cache, and is not modified."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.cache.kv_cache import KVCache
from draftwood.core.arrays import Bools, Ints
from draftwood.core.batch import PAGE_SIZE, ForwardBatch, SequenceSlice, SliceMask
from draftwood.models.config import ModelConfig
from draftwood.models.hf.base import HFModel, Packing
from draftwood.models.hf.config import attention_kinds
from draftwood.models.hf.paged import PagedCache, PassCache
from draftwood.models.language_model import ModelOutput

MASKED_KINDS = ("full_attention", "sliding_attention", "chunked_attention")
_FREE_PADDING = np.array([16, 4096])  # this much padding, in rows and in keys, never splits a batch


class MaskedModel(HFModel):
    def __init__(self, model: Any, name: str, config: ModelConfig, packing: Packing | None) -> None:
        super().__init__(model, name, config, packing)
        self._kinds, cache = attention_kinds(model.config), self.new_cache(1)
        self(ForwardBatch([SequenceSlice([0], 0, [0])]), cache)
        if not cache.tables:
            raise ValueError("it does not keep its keys and values in the cache that it is given")
        self.page_bytes = PAGE_SIZE * sum(table[0].nbytes for table in cache.tables.values())

    def new_cache(self, pages: int) -> PagedCache:
        return PagedCache(pages, getattr(torch, self.kv_dtype) if self.kv_dtype else None)

    def __call__(self, batch: ForwardBatch, cache: KVCache, aux_layers: tuple[int, ...] = ()) -> ModelOutput:
        assert isinstance(cache, PagedCache)
        outputs: dict[int, ModelOutput] = {}
        for group in _group_by_size(batch.slices):
            outputs |= zip(
                group, self.run_batch([batch.slices[index] for index in group], cache, aux_layers), strict=True
            )
        ordered = [outputs[index] for index in sorted(outputs)]
        features = self.backend.stack([each.features for each in ordered]) if aux_layers else None
        return ModelOutput(self.backend.stack([each.logits for each in ordered]), features)

    def run_batch(
        self, slices: Sequence[SequenceSlice], cache: PagedCache, aux_layers: tuple[int, ...]
    ) -> list[ModelOutput]:
        """Run the slices as one batch, padded on the left by repeating each sequence's first row."""
        slice_masks = list(map(SliceMask.of, slices))
        width = max(len(mask.kv_indices) for mask in slice_masks)
        length = max(len(mask.slots) for mask in slice_masks)
        sources = [np.arange(len(mask.kv_indices) - width, len(mask.kv_indices)) for mask in slice_masks]
        rows = [each.clip(min=0) for each in sources]
        tokens = np.stack([mask.tokens[each] for mask, each in zip(slice_masks, rows, strict=True)])
        positions = np.stack(
            [mask.positions[mask.kv_indices[each]] for mask, each in zip(slice_masks, rows, strict=True)]
        )
        visible = np.stack(
            [_pad_right(mask.visible[each], length) for mask, each in zip(slice_masks, rows, strict=True)]
        )
        key_positions = np.stack([_pad_right(mask.positions, length) for mask in slice_masks])
        masks = {kind: self._mask(kind, visible, positions, key_positions) for kind in self._kinds}

        read = np.stack([np.pad(mask.slots, (0, length - len(mask.slots)), "edge") for mask in slice_masks])
        written = np.concatenate([mask.slots[mask.kv_indices] for mask in slice_masks])
        pass_cache = PassCache(cache, np.flatnonzero(np.stack(sources) >= 0), written, read)
        pass_cache.past = length - width
        logits, features = self.forward_with_features(
            tokens,
            max(1, *(seq.num_logits for seq in slices)),
            aux_layers,
            attention_mask=masks if len(masks) > 1 else masks.popitem()[1],
            # A drafter's own context may be shorter than its target's.
            position_ids=torch.as_tensor(positions.clip(max=self.config.context - 1), device=self.device),
            cache=pass_cache,
        )
        return [
            ModelOutput(
                self.activations(logits[index, logits.shape[1] - seq.num_logits :]),
                None if features is None else self.activations(features[index, -len(seq.tokens) :]),
            )
            for index, seq in enumerate(slices)
        ]

    def _mask(self, kind: str, visible: Bools, positions: Ints, key_positions: Ints) -> Tensor:
        """[sequences, 1, rows, keys], to be added to the scores."""
        size, own, others = self._kinds[kind], positions[:, :, None], key_positions[:, None, :]
        if size:
            visible = visible & (own - others < size if kind == "sliding_attention" else own // size == others // size)
        masked = torch.as_tensor(~visible[:, None], device=self.device)
        return masked.to(self.dtype) * torch.finfo(self.dtype).min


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
