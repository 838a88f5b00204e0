"""Tree attention over the paged KV cache with PyTorch's SDPA: the fallback for the Triton kernel, and its reference."""

from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends.base import RopeSpec
from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.layout import AttentionMetadata
from draftwood.backends.torch.ops import Rotations, windowed_mask
from draftwood.core.batch import PAGE_SIZE


class Attention(Protocol):
    """An attention implementation, created for each forward pass. Its methods are those of `Ops`."""

    min_pages: int  # page tables are padded to at least this length; a larger one means fewer graphs

    def __init__(self, metadata: AttentionMetadata, cache: CudaCache) -> None: ...

    def rope(self, x: Tensor, spec: RopeSpec) -> Any: ...

    def store(self, keys: Any, values: Tensor, layer: int) -> None: ...

    def attend(self, queries: Any, layer: int, scale: float, window: int = 0, causal: bool = False) -> Tensor: ...


class SdpaAttention:
    """Each sequence's queries are padded to the longest sequence's, and its keys to the page table's length."""

    min_pages = 8

    def __init__(self, metadata: AttentionMetadata, cache: CudaCache) -> None:
        self._metadata, self._cache, self._rotations = metadata, cache, Rotations(metadata.positions)
        rows, device = metadata.rows, metadata.slots.device
        count, tree = metadata.ranks.shape
        query_rows = rows.offsets[:-1, None] + torch.arange(metadata.longest, device=device)
        self._query_rows = query_rows.clamp(max=count - 1)
        row_in_sequence = torch.arange(count, device=device) - rows.offsets[metadata.sequences]
        self._row_in_sequence = row_in_sequence.clamp(0, metadata.longest - 1)
        kv_indices = torch.arange(rows.pages.shape[1] * PAGE_SIZE, device=device)
        written = kv_indices < (rows.starts + rows.offsets.diff())[:, None]
        # Unwritten memory can hold a NaN, which a mask would not hide.
        self._slots = (rows.pages[:, kv_indices // PAGE_SIZE] * PAGE_SIZE + kv_indices % PAGE_SIZE).where(
            written, cache.blank_slot
        )

        nodes = (kv_indices - rows.committed[:, None])[:, None]  # [sequences, 1, kv_indices]
        node_indices = nodes.clamp(0, tree - 1).expand(-1, metadata.longest, -1)
        self._ranks = metadata.ranks[self._query_rows].gather(2, node_indices) * ((nodes >= 0) & (nodes < tree))
        self._kv_indices = kv_indices.int()
        self._visible = (kv_indices < metadata.prefix_lengths[self._query_rows, None]) | (self._ranks > 0)

    @cached_property
    def _distances(self) -> Tensor:
        metadata, ranks = self._metadata, self._ranks
        positions = torch.where(ranks > 0, metadata.rows.committed.int()[:, None, None] + ranks - 1, self._kv_indices)
        return metadata.positions.int()[self._query_rows, None] - positions

    def rope(self, x: Tensor, spec: RopeSpec) -> Tensor:
        return self._rotations(x, spec)

    def store(self, keys: Tensor, values: Tensor, layer: int) -> None:
        table = self._cache.layers[layer]
        table.index_copy_(0, self._metadata.slots, torch.stack([keys, values], 1).unflatten(2, table.shape[2:]))

    def attend(self, queries: Tensor, layer: int, scale: float, window: int = 0, causal: bool = False) -> Tensor:
        keys, values = self._cache.layers[layer][self._slots].permute(2, 0, 3, 1, 4)
        # Query heads that share a KV head become extra rows: SDPA's fast kernels take a mask or GQA, but not both.
        grouped = queries[self._query_rows].unflatten(2, (keys.shape[1], -1, keys.shape[3])).permute(0, 2, 3, 1, 4)
        visible = windowed_mask(self._visible, self._distances, window, causal) if window or causal else self._visible
        mask = visible.repeat(1, grouped.shape[2], 1)[:, None]
        output = functional.scaled_dot_product_attention(grouped.flatten(2, 3), keys, values, mask, scale=scale)
        output = torch.unflatten(output, 2, grouped.shape[2:4])
        return output[self._metadata.sequences, :, :, self._row_in_sequence].flatten(1)
