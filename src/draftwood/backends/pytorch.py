"""The PyTorch back end: any device, and the readable reference for the native one."""

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends import machine
from draftwood.backends.base import Backend, Cache, CacheShape, Matrix, Network, Program, Top, Vector
from draftwood.core.arrays import Activations, Floats, Ints
from draftwood.core.pages import PAGE_SIZE
from draftwood.core.span import Span, View


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Graphs and Triton kernels go to the current GPU, wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def grown(table: Tensor, slot: int, most: int) -> Tensor:
    """The table, doubled in length if it has no row `slot`, though to no more than `most` rows."""
    if slot < len(table):
        return table
    return torch.cat([table, table.new_zeros(min(max(slot + 1, 2 * len(table)), most) - len(table), *table.shape[1:])])


class TorchCache(Cache):
    def __init__(self, shape: CacheShape, pages: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(pages)
        self.shape = shape
        self.frequencies = torch.tensor(shape.frequencies, dtype=torch.float32, device=device)
        # Per layer: [slots, keys or values, heads, head_dim].
        self.layers = [torch.zeros(0, 2, shape.heads, shape.head_dim, device=device, dtype=dtype)] * shape.layers

    def reach(self, slot: int) -> None:
        for index, layer in enumerate(self.layers):
            self.layers[index] = grown(layer, slot, self.pool.capacity * PAGE_SIZE)

    @torch.inference_mode()
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.reach(max(targets))
        read, written = (torch.tensor(slots, device=self.frequencies.device) for slots in (sources, targets))
        for layer in self.layers:
            layer[written] = layer[read]


class RowOps:
    """The operations that need no span."""

    def norm(self, x: Tensor, weight: Tensor, eps: float, group: int = 0) -> Tensor:
        groups: Tensor = x.unflatten(-1, (-1, group or len(weight))).float()
        normed: Tensor = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)).to(x.dtype).flatten(-2)
        return torch.flatten(weight * normed.unflatten(-1, (-1, len(weight))), -2)

    def linear(self, x: Tensor, matrices: Sequence[Linear]) -> list[Tensor]:
        return [functional.linear(x, matrix.weight, matrix.bias) for matrix in matrices]

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def center(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True)

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def gru(self, gates: Sequence[Tensor], state: Tensor) -> Tensor:
        reset, update = (gates[0] + gates[3]).sigmoid(), (gates[1] + gates[4]).sigmoid()
        new = (gates[2] + reset * gates[5]).tanh()
        return new + update * (state - new)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -1)


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """Split each row into heads and apply RoPE, where channel i pairs with channel i + head_dim / 2."""
    heads = x.unflatten(-1, (-1, 2 * len(frequencies)))
    angles = positions[:, None, None].float() * frequencies
    cos, sin = (angles.cos() * scale).to(heads.dtype), (angles.sin() * scale).to(heads.dtype)
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Inputs are [rows or cells, heads, head_dim]; `visible` is [rows, cells]. Returns [rows, heads * head_dim]."""
    queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
    mixed = functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)


def top_of(logits: Tensor, count: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `Top`, still on the device."""
    logprobs = logits[..., :width].float().log_softmax(-1).nan_to_num(-torch.inf, neginf=-torch.inf)
    best = logprobs.topk(min(count, width))
    return best.indices, best.values, torch.special.entr(logprobs.exp()).sum(-1)


@dataclass(frozen=True)
class _View:
    """A `View`, on the device."""

    rows: slice
    slots: Tensor  # [cells]
    visible: Tensor  # [rows, cells]
    distances: Tensor  # [rows, cells], in positions


class SpanOps(RowOps):
    def __init__(self, span: Span, cache: TorchCache) -> None:
        self._cache, self._device = cache, cache.frequencies.device
        cache.reach((max(max(segment.pages) for segment in span.segments) + 1) * PAGE_SIZE - 1)
        views = list(map(View.of, span.segments))
        counts, ends = [each.wanted for each in span.segments], list(accumulate(len(view.cells) for view in views))
        self._tokens = np.concatenate([view.tokens for view in views])
        self._wanted = [row for count, end in zip(counts, ends, strict=True) for row in range(end - count, end)]
        self._positions = self._tensor(np.concatenate([view.positions[view.cells] for view in views]))
        self._views = [self._view(slice(*rows), view) for rows, view in zip(pairwise([0, *ends]), views, strict=True)]
        self._slots = self._tensor(np.concatenate([view.slots[view.cells] for view in views]))

    def _tensor(self, values: Sequence[int] | Ints) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)

    def _view(self, rows: slice, view: View) -> _View:
        distances = self._positions[rows, None] - self._tensor(view.positions)
        return _View(rows, self._tensor(view.slots), torch.as_tensor(view.visible, device=self._device), distances)

    def _rotated_heads(self, x: Tensor) -> Tensor:
        return rotate(x, self._positions, self._cache.frequencies, self._cache.shape.rope_scale)

    def embed(self, table: Linear) -> Tensor:
        return table.weight[self._tensor(self._tokens)]

    def select(self, x: Tensor) -> Tensor:
        return x[self._tensor(self._wanted)]

    def store(self, keys: Tensor, values: Tensor, layer: int) -> None:
        keys = self._rotated_heads(keys)
        self._cache.layers[layer][self._slots] = torch.stack([keys, values.view_as(keys)], 1)

    def attend(self, queries: Tensor, layer: int, window: int) -> Tensor:
        queries = self._rotated_heads(queries)
        outputs = []
        for view in self._views:
            keys, values = self._cache.layers[layer][view.slots].unbind(1)
            visible = view.visible & (view.distances < window) if window else view.visible
            outputs.append(attention(queries[view.rows], keys, values, visible))
        return torch.cat(outputs)


class TorchBackend(Backend):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.prefill_rows = 256 if device.type == "cpu" else 2048

    def describe(self) -> str:
        precision = str(self.dtype).removeprefix("torch.")
        if self.device.type == "cpu":
            return f"{machine.processor_name()}, PyTorch {precision}, {torch.get_num_threads()} threads"
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        return f"{name}, PyTorch {precision}"

    def build_id(self) -> str:
        return str(torch.__version__)

    def free_bytes(self) -> int:
        if self.device.type != "cuda":
            return machine.free_memory()
        # An earlier model's memory counts as used until it is collected and handed back to the driver.
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def weight_bytes(self, stored: torch.dtype, quantize: bool) -> float:
        return self.dtype.itemsize

    def page_bytes(self, shape: CacheShape) -> int:
        return super().page_bytes(shape) // 4 * self.dtype.itemsize

    def matrix(self, weight: Tensor, bias: Tensor | None = None, quantize: bool = False) -> Matrix:
        return Linear(self.vector(weight), None if bias is None else self.vector(bias))

    def vector(self, weight: Tensor) -> Vector:
        return weight.to(self.device, self.dtype, copy=True)

    def cache(self, shape: CacheShape, pages: int) -> Cache:
        return TorchCache(shape, pages, self.device, self.dtype)

    def compile(self, network: Network, input_widths: Sequence[int] = ()) -> Program:
        @torch.inference_mode()
        def run(*inputs: Activations, span: Span | None = None, cache: Any = None) -> list[Activations]:
            return list(network(RowOps() if span is None else SpanOps(span, cache), *inputs))

        return run

    def lookup(self, table: Matrix, ids: Ints) -> Activations:
        return table.weight[torch.tensor(ids, device=self.device)]

    def stack(self, parts: Sequence[Activations]) -> Activations:
        return torch.cat(list(parts))

    def from_host(self, rows: Floats) -> Activations:
        return torch.tensor(rows, dtype=self.dtype, device=self.device)

    def to_host(self, rows: Activations) -> Floats:
        return np.asarray(rows.float().cpu().numpy())

    def top_logprobs(self, logits: Activations, count: int, width: int) -> Top:
        tokens, logprobs, entropy = top_of(logits, count, width)
        return Top(tokens.cpu().numpy(), self.to_host(logprobs), self.to_host(entropy))
