"""Launching the Triton kernels."""

import torch
from torch import Tensor

from draftwood.backends.static import kernels
from draftwood.backends.static.layout import Layout
from draftwood.backends.static.ops import StaticOps
from draftwood.backends.static.pool import StaticCache
from draftwood.core.buckets import power_of_two
from draftwood.core.pages import PAGE_SIZE

_LEAST_LANES, _MOST_LANES = 16, 32  # rows times heads in a program; a tensor core takes no fewer than the first
_MOST_TOGETHER = 8
_PROGRAMS = 256  # enough to fill a large GPU
_MOST_SPLITS = 16
_TILE_BYTES = 16384  # of keys read at a time, which must fit in shared memory several times over
_NO_WINDOW = 2**30
_COLUMNS = 1024  # of a row, per program


class TritonOps(StaticOps):
    """PyTorch's own versions of these copy or crawl over a slice of a product's columns."""

    def norm(self, x: Tensor, weight: Tensor, eps: float, group: int = 0) -> Tensor:
        if group and group != len(weight):
            return super().norm(x, weight, eps, group)
        output, size, groups = x.new_empty(x.shape), len(weight), x.shape[1] // len(weight)
        sizes = {"GROUPS": groups, "BLOCK_GROUPS": power_of_two(groups), "SIZE": size, "BLOCK_SIZE": power_of_two(size)}
        kernels.norm[(len(x),)](x, weight, output, x.stride(0), eps, num_warps=8, **sizes)
        return output

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        output, (rows, width) = gate.new_empty(gate.shape), gate.shape
        kernels.swiglu[(rows, -(-width // _COLUMNS))](
            gate, up, output, gate.stride(0), up.stride(0), WIDTH=width, BLOCK=_COLUMNS
        )
        return output


class TritonAttention:
    least_pages = 256  # the kernel reads only as far as each sequence goes

    def __init__(self, layout: Layout, cache: StaticCache) -> None:
        self._layout, self._cache = layout, cache
        angles = layout.positions[:, None].float() * cache.frequencies
        self._turns = torch.cat([angles.cos(), angles.sin()], 1) * cache.shape.rope_scale
        self._dims = {"DIM": cache.shape.head_dim, "BLOCK_DIM": power_of_two(cache.shape.head_dim, 16)}

    def store(self, keys: Tensor, values: Tensor, layer: int) -> None:
        heads = self._cache.shape.heads
        tensors = keys, values, self._turns, self._layout.slots, self._cache.layers[layer]
        kernels.store[(len(keys),)](
            *tensors, keys.stride(0), values.stride(0), KV_HEADS=heads, BLOCK_HEADS=power_of_two(heads), **self._dims
        )

    def attend(self, queries: Tensor, layer: int, window: int) -> Tensor:
        layout, rows, shape = self._layout, self._layout.rows, self._cache.shape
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
            *(queries, self._turns, self._cache.layers[layer], rows.pages, rows.offsets, rows.committed),
            *(layout.positions, layout.leads, layout.reaches, layout.ranks, mixed, weights),
            *(queries.stride(0), rows.pages.shape[1], layout.ranks.shape[1], tiles),
            *(window or _NO_WINDOW, shape.head_dim**-0.5),
            KV_HEADS=shape.heads,
            GROUP=group,
            TOGETHER=together,
            TILE=tile,
            BLOCK_CELLS=max(16, min(64, _TILE_BYTES // (self._dims["BLOCK_DIM"] * queries.dtype.itemsize))),
            SPLITS=splits,
            PAGE=PAGE_SIZE,
            num_stages=2,
            **self._dims,
        )
        kernels.merge[(len(queries) * heads,)](
            mixed, weights, rows.offsets[-1:], output, HEADS=heads, SPLITS=splits, num_warps=1, **self._dims
        )
        return output
