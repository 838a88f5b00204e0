"""Launching the Triton kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftwood.backends.base import RopeSpec
from draftwood.backends.cuda import kernels
from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.layout import Layout
from draftwood.backends.cuda.ops import CudaOps
from draftwood.backends.torch.ops import Rotations
from draftwood.core.batch import PAGE_SIZE
from draftwood.core.buckets import power_of_two

_LEAST_LANES, _MOST_LANES = 16, 32  # rows times heads in a program; a tensor core takes no fewer than the first
_MOST_TOGETHER = 8
_PROGRAMS = 256  # enough to fill a large GPU
_MOST_SPLITS = 16
_TILE_BYTES = 16384  # of keys read at a time, which must fit in shared memory several times over
_NO_WINDOW = 2**30
_COLUMNS = 1024  # of a row, per program


class _Rotated(NamedTuple):
    """The result of `rope`. The kernel that reads `x` rotates it, which saves a launch."""

    x: Tensor
    rotations: Tensor


def _with_rotations(heads: Tensor | _Rotated) -> tuple[Tensor, Tensor, bool]:
    """The heads, their rotations, and whether to apply those. Without RoPE, the kernel never reads the second."""
    return (*heads, True) if isinstance(heads, _Rotated) else (heads, heads, False)


class TritonOps(CudaOps):
    """PyTorch's own versions of these are slow on a slice of a fused product's columns."""

    def norm(self, x: Tensor, weight: Tensor, eps: float, group: int = 0) -> Tensor:
        if group and group != len(weight):
            return super().norm(x, weight, eps, group)
        output, size, groups = x.new_empty(x.shape), len(weight), x.shape[1] // len(weight)
        sizes = {"GROUPS": groups, "BLOCK_GROUPS": power_of_two(groups), "SIZE": size, "BLOCK_SIZE": power_of_two(size)}
        kernels.norm[(len(x),)](x, weight, output, x.stride(0), eps, num_warps=8, **sizes)
        return output

    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        if name != "swiglu":
            return super().elementwise(name, *operands)
        gate, up = operands
        output, (rows, width) = gate.new_empty(gate.shape), gate.shape
        kernels.swiglu[(rows, -(-width // _COLUMNS))](
            gate, up, output, gate.stride(0), up.stride(0), WIDTH=width, BLOCK=_COLUMNS
        )
        return output


class TritonAttention:
    least_pages = 256  # the kernel reads only as far as each sequence goes

    def __init__(self, layout: Layout, cache: CudaCache) -> None:
        self._layout, self._cache, self._rotations = layout, cache, Rotations(layout.positions)
        self._dims = {"DIM": cache.spec.head_dim, "BLOCK_DIM": power_of_two(cache.spec.head_dim, 16)}

    def rope(self, x: Tensor, spec: RopeSpec) -> _Rotated:
        return _Rotated(x, self._rotations.table(spec))

    def store(self, keys: Tensor | _Rotated, values: Tensor, layer: int) -> None:
        heads, (keys, rotations, rope) = self._cache.spec.heads, _with_rotations(keys)
        tensors = keys, values, rotations, self._layout.slots, self._cache.layers[layer]
        sizes = {"KV_HEADS": heads, "BLOCK_HEADS": power_of_two(heads), **self._dims}
        kernels.store[(len(keys),)](*tensors, keys.stride(0), values.stride(0), ROPE=rope, **sizes)

    def attend(self, queries: Tensor | _Rotated, layer: int, scale: float, window: int = 0) -> Tensor:
        layout, rows, shape = self._layout, self._layout.rows, self._cache.spec
        queries, rotations, rope = _with_rotations(queries)
        heads = queries.shape[1] // shape.head_dim
        group = heads // shape.heads
        together = min(power_of_two(group), _MOST_TOGETHER)
        tile = min(_MOST_LANES, power_of_two(layout.longest * together, _LEAST_LANES)) // together
        tiles, head_parts = -(-layout.longest // tile), shape.heads * -(-group // together)
        busy = head_parts * max(len(rows.starts), len(queries) // tile)
        splits = _MOST_SPLITS if busy * _MOST_SPLITS <= 2 * _PROGRAMS else 4 if busy < _PROGRAMS else 1
        mixed = queries.new_empty((len(queries), heads, splits, shape.head_dim), dtype=torch.float32)
        weights, output = mixed.new_empty(mixed.shape[:3]), queries.new_empty(queries.shape)
        kernels.attend[(len(rows.starts) * tiles, head_parts, splits)](
            *(queries, rotations, self._cache.layers[layer], rows.pages, rows.offsets, rows.committed),
            *(layout.positions, layout.prefix_lengths, layout.reaches, layout.ranks, mixed, weights),
            *(queries.stride(0), rows.pages.shape[1], layout.ranks.shape[1], tiles),
            *(window or _NO_WINDOW, scale),
            KV_HEADS=shape.heads,
            GROUP=group,
            TOGETHER=together,
            TILE=tile,
            BLOCK_KEYS=max(16, min(64, _TILE_BYTES // (self._dims["BLOCK_DIM"] * queries.dtype.itemsize))),
            SPLITS=splits,
            PAGE=PAGE_SIZE,
            ROPE=rope,
            num_stages=2,
            **self._dims,
        )
        kernels.merge[(len(queries) * heads,)](
            mixed, weights, rows.offsets[-1:], output, HEADS=heads, SPLITS=splits, num_warps=1, **self._dims
        )
        return output
