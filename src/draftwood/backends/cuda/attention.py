"""Tree attention over the paged KV cache with PyTorch's SDPA: the fallback for the Triton kernel, and its reference."""

from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends.base import RopeSpec
from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.layout import Layout
from draftwood.backends.torch.ops import Rotations
from draftwood.core.batch import PAGE_SIZE


class Attention(Protocol):
    """Made once for each pass. Its three operations are those of `Ops`."""

    least_pages: int  # to pad a page table to; more of them mean fewer graphs

    def __init__(self, layout: Layout, cache: CudaCache) -> None: ...

    def rope(self, x: Tensor, spec: RopeSpec) -> Any: ...

    def store(self, keys: Any, values: Tensor, layer: int) -> None: ...

    def attend(self, queries: Any, layer: int, scale: float, window: int = 0) -> Tensor: ...


class SdpaAttention:
    """Every sequence is padded to the longest in rows and to the page table in length."""

    least_pages = 8

    def __init__(self, layout: Layout, cache: CudaCache) -> None:
        self._layout, self._cache, self._rotations = layout, cache, Rotations(layout.positions)
        rows, device = layout.rows, layout.slots.device
        count, tree = layout.ranks.shape
        self._grid = (rows.offsets[:-1, None] + torch.arange(layout.longest, device=device)).clamp(max=count - 1)
        self._places = (torch.arange(count, device=device) - rows.offsets[layout.sequences]).clamp(
            0, layout.longest - 1
        )
        kv_indices = torch.arange(rows.pages.shape[1] * PAGE_SIZE, device=device)
        written = kv_indices < (rows.starts + rows.offsets.diff())[:, None]
        # Unwritten memory can hold a NaN, which a mask would not hide.
        self._slots = (rows.pages[:, kv_indices // PAGE_SIZE] * PAGE_SIZE + kv_indices % PAGE_SIZE).where(
            written, cache.blank_slot
        )

        nodes = (kv_indices - rows.committed[:, None])[:, None]  # [sequences, 1, kv_indices]
        places = nodes.clamp(0, tree - 1).expand(-1, layout.longest, -1)
        self._ranks = layout.ranks[self._grid].gather(2, places) * ((nodes >= 0) & (nodes < tree))
        self._kv_indices, self._visible = (
            kv_indices.int(),
            (kv_indices < layout.prefix_lengths[self._grid, None]) | (self._ranks > 0),
        )

    @cached_property
    def _distances(self) -> Tensor:
        layout, ranks = self._layout, self._ranks
        positions = torch.where(ranks > 0, layout.rows.committed.int()[:, None, None] + ranks - 1, self._kv_indices)
        return layout.positions.int()[self._grid, None] - positions

    def rope(self, x: Tensor, spec: RopeSpec) -> Tensor:
        return self._rotations(x, spec)

    def store(self, keys: Tensor, values: Tensor, layer: int) -> None:
        table = self._cache.layers[layer]
        table.index_copy_(0, self._layout.slots, torch.stack([keys, values], 1).unflatten(2, table.shape[2:]))

    def attend(self, queries: Tensor, layer: int, scale: float, window: int = 0) -> Tensor:
        keys, values = self._cache.layers[layer][self._slots].permute(2, 0, 3, 1, 4)
        # The heads that share a key go in as more rows, since SDPA's fast kernels take a mask or groups but not both.
        grouped = queries[self._grid].unflatten(2, (keys.shape[1], -1, keys.shape[3])).permute(0, 2, 3, 1, 4)
        visible = self._visible & (self._distances < window) if window else self._visible
        mask = visible.repeat(1, grouped.shape[2], 1)[:, None]
        mixed = functional.scaled_dot_product_attention(grouped.flatten(2, 3), keys, values, mask, scale=scale)
        return torch.unflatten(mixed, 2, grouped.shape[2:4])[self._layout.sequences, :, :, self._places].flatten(1)
