"""A packed transformers model whose attention and KV cache are the native back end's too.

The rows of all sequences go through the model end to end, as one sequence with no padding. Only attention needs to
know which rows belong together, and our kernel reads that from the batch. No keys are gathered and no mask is built.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache

from draftwood.backends.base import AttentionSpec, Ops, Program, Value
from draftwood.cache.kv_cache import KVCache
from draftwood.cache.specs import KVSpec
from draftwood.core.arrays import Floats
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.models.config import ModelConfig
from draftwood.models.hf.base import HFModel, Packing
from draftwood.models.hf.config import attention_kinds
from draftwood.models.language_model import ModelOutput

_IMPLEMENTATION = "draftwood"
_Attend = Callable[[int, float, int, Tensor, Tensor, Tensor], Tensor]  # layer, scale, window, queries, keys, values


class NativeAttentionModel(HFModel):
    """Raises if the model's attention is anything but scaled dot products, with the same heads in every layer."""

    def __init__(self, model: Any, name: str, config: ModelConfig, packing: Packing) -> None:
        super().__init__(model, name, config, packing)
        self._windows = attention_kinds(model.config)
        other_kinds = self._windows.keys() - {"full_attention", "sliding_attention"}
        if model.config._attn_implementation != "sdpa" or other_kinds:
            raise ValueError("our kernel does not cover its attention")
        self._programs: dict[tuple[int, float, int, int], Program] = {}
        shapes: dict[int, tuple[int, int]] = {}

        def note_shape(
            layer: int, _scale: float, _window: int, queries: Tensor, keys: Tensor, values: Tensor
        ) -> Tensor:
            if keys.shape != values.shape or layer in shapes:
                raise ValueError("its keys and values differ in shape, or its layers share them")
            shapes[layer] = keys.shape[1], keys.shape[3]
            return queries.transpose(1, 2).contiguous()

        self._run(ForwardBatch([SequenceSlice([0], 0, [0], 1)]), note_shape, ())
        [(heads, head_dim)] = set(shapes.values())
        self._specs = [KVSpec(heads, head_dim, self.kv_dtype)] * (max(shapes) + 1)
        self.page_bytes = self.backend.page_bytes(self._specs)

    def new_cache(self, pages: int) -> KVCache:
        return self.backend.cache(self._specs, pages)

    def __call__(self, batch: ForwardBatch, cache: KVCache, aux_layers: tuple[int, ...] = ()) -> ModelOutput:
        return self._run(batch, partial(self._attend, batch, cache), aux_layers)

    def _run(self, batch: ForwardBatch, attend: _Attend, aux_layers: tuple[int, ...]) -> ModelOutput:
        flat = batch.flat()
        pass_cache = _PassThroughCache(attend, batch.slices[0].start)
        masks = {kind: pass_cache.mask(window, len(flat.tokens)) for kind, window in self._windows.items()}
        wanted = torch.tensor(flat.logits_indices, dtype=torch.int64)
        with self._our_attention():
            logits, features = self.forward_with_features(
                [flat.tokens], [flat.positions], masks, pass_cache, wanted, aux_layers
            )
        pass_cache.require_attended()
        logits = logits[0] if self.trims_logits else logits[0, wanted]
        return ModelOutput(self.activations(logits), None if features is None else self.activations(features[0]))

    @contextmanager
    def _our_attention(self) -> Iterator[None]:
        """Outside our passes, the model stays an ordinary one. The self-check and training rely on that."""
        self.model.config._attn_implementation = _IMPLEMENTATION
        try:
            yield
        finally:
            self.model.config._attn_implementation = "sdpa"

    def _attend(
        self, batch: ForwardBatch, cache: KVCache, layer: int, scale: float, window: int, *states: Tensor
    ) -> Tensor:
        """The queries, keys and values are [1, heads, rows, head_dim]. The result is [1, rows, heads, head_dim]."""
        rows = list(map(_rows, states))
        if (key := (layer, scale, window, rows[0].shape[1])) not in self._programs:
            network = partial(_store_and_attend, layer, scale, window)
            self._programs[key] = self.backend.compile(network, [each.shape[1] for each in rows])
        [output] = self._programs[key](*rows, batch=batch, cache=cache)
        return torch.from_numpy(output.reshape(1, len(output), -1, states[0].shape[3]))


def _rows(states: Tensor) -> Floats:
    by_row = states.numpy()[0].swapaxes(0, 1)
    return np.ascontiguousarray(by_row, np.float32).reshape(len(by_row), -1)


def _store_and_attend(layer: int, scale: float, window: int, ops: Ops, *states: Value) -> list[Value]:
    queries, keys, values = states
    ops.store(keys, values, layer)
    return [ops.attend(queries, layer, AttentionSpec(scale, window))]


class _PassThroughCache(DynamicCache):
    """One pass's cache. It stores nothing, and checks that attention gets exactly what the layer meant to store."""

    def __init__(self, attend: _Attend, past: int) -> None:
        super().__init__()
        self._attend, self._past = attend, past
        self._waiting: tuple[int, Tensor, Tensor] | None = None

    def mask(self, window: int, rows: int) -> Tensor:
        """The model hands each layer the mask of its kind. This one is empty, and carries our attention function."""
        mask = torch.zeros((), dtype=torch.float32).expand(1, 1, rows, rows)
        vars(mask)["attend"] = partial(self._attend_waiting, window)
        return mask

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.require_attended()
        self._waiting = layer_idx, key_states, value_states
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._past

    def require_attended(self) -> None:
        if self._waiting:
            raise ValueError("a layer computes attention itself")

    def _attend_waiting(self, window: int, scale: float, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        waiting, self._waiting = self._waiting, None
        if not waiting or waiting[1] is not keys or waiting[2] is not values:
            raise ValueError("a layer attends to other keys or values than it stores")
        return self._attend(waiting[0], scale, window, queries, keys, values)


def _attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """An implementation for transformers' attention interface. It fails if the model has replaced our mask."""
    if any(options.get(name) is not None for name in ("softcap", "position_bias", "s_aux")):
        raise ValueError("a layer changes the attention scores")
    return attention_mask.attend(options.get("scaling") or query.shape[-1] ** -0.5, query, key, value), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
