"""Tree attention over the pool with PyTorch's SDPA: the fallback for the Triton kernel, and its reference."""

from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends.pytorch import rotate
from draftwood.backends.static.layout import Layout
from draftwood.backends.static.pool import StaticCache
from draftwood.core.pages import PAGE_SIZE


class Attention(Protocol):
    """Made once for each pass. Its two operations are those of `Ops`."""

    least_pages: int  # to pad a page table to; more of them mean fewer graphs

    def __init__(self, layout: Layout, cache: StaticCache) -> None: ...

    def store(self, keys: Tensor, values: Tensor, layer: int) -> None: ...

    def attend(self, queries: Tensor, layer: int, window: int) -> Tensor: ...


class SdpaAttention:
    """Every sequence is padded to the longest in rows and to the page table in cells."""

    least_pages = 8

    def __init__(self, layout: Layout, cache: StaticCache) -> None:
        self._layout, self._cache = layout, cache
        rows, device = layout.rows, layout.slots.device
        count, tree = layout.ranks.shape
        self._grid = (rows.offsets[:-1, None] + torch.arange(layout.longest, device=device)).clamp(max=count - 1)
        self._places = (torch.arange(count, device=device) - rows.offsets[layout.sequences]).clamp(
            0, layout.longest - 1
        )
        cells = torch.arange(rows.pages.shape[1] * PAGE_SIZE, device=device)
        written = cells < (rows.starts + rows.offsets.diff())[:, None]
        # Unwritten memory can hold a NaN, which a mask would not hide.
        self._slots = (rows.pages[:, cells // PAGE_SIZE] * PAGE_SIZE + cells % PAGE_SIZE).where(
            written, cache.blank_slot
        )

        nodes = (cells - rows.committed[:, None])[:, None]  # [sequences, 1, cells]
        places = nodes.clamp(0, tree - 1).expand(-1, layout.longest, -1)
        self._ranks = layout.ranks[self._grid].gather(2, places) * ((nodes >= 0) & (nodes < tree))
        self._cells, self._visible = cells.int(), (cells < layout.leads[self._grid, None]) | (self._ranks > 0)

    @cached_property
    def _distances(self) -> Tensor:
        layout, ranks = self._layout, self._ranks
        positions = torch.where(ranks > 0, layout.rows.committed.int()[:, None, None] + ranks - 1, self._cells)
        return layout.positions.int()[self._grid, None] - positions

    def _rotated_heads(self, x: Tensor) -> Tensor:
        return rotate(x, self._layout.positions, self._cache.frequencies, self._cache.shape.rope_scale)

    def store(self, keys: Tensor, values: Tensor, layer: int) -> None:
        keys = self._rotated_heads(keys)
        self._cache.layers[layer].index_copy_(0, self._layout.slots, torch.stack([keys, values.reshape(keys.shape)], 1))

    def attend(self, queries: Tensor, layer: int, window: int) -> Tensor:
        keys, values = self._cache.layers[layer][self._slots].permute(2, 0, 3, 1, 4)
        # The heads that share a key go in as more rows, since SDPA's fast kernels take a mask or groups but not both.
        grouped = self._rotated_heads(queries)[self._grid].unflatten(2, (keys.shape[1], -1)).permute(0, 2, 3, 1, 4)
        visible = self._visible & (self._distances < window) if window else self._visible
        mask = visible.repeat(1, grouped.shape[2], 1)[:, None]
        mixed = functional.scaled_dot_product_attention(grouped.flatten(2, 3), keys, values, mask)
        return torch.unflatten(mixed, 2, grouped.shape[2:4])[self._layout.sequences, :, :, self._places].flatten(1)
