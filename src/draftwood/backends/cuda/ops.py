"""A network's operations on fixed shapes, in as few kernels as PyTorch allows."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends.base import AttentionSpec, Network, RopeSpec
from draftwood.backends.cuda.layout import AttentionMetadata, CudaCache
from draftwood.backends.cuda.sampling import best_tokens
from draftwood.backends.torch.linear import LinearMethod
from draftwood.backends.torch.ops import Rotations, RowOps, weighted_values, windowed_mask
from draftwood.core.batch import PAGE_SIZE
from draftwood.core.errors import DraftwoodError


class Card(NamedTuple):
    """What the kernels may use of a GPU."""

    capability: int = 80  # as in sm_80, which also stands for any device that is not NVIDIA's
    large_tiles: bool = True  # False if they failed the check at load. One tile then serves any number of rows
    compile_only: bool = False  # if so, a kernel is compiled in place of being run
    ptx: bool = True  # whether kernels may use NVIDIA's assembly language

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda" or torch.version.hip:
            return cls(ptx=False)
        major, minor = torch.cuda.get_device_capability(device)
        return cls(10 * major + minor)

    @property
    def tensor_cores(self) -> bool:
        """sm_75 has them too, but Triton does not use them there."""
        return self.capability >= 80

    @property
    def pairs(self) -> bool:
        """Whether weights are unpacked two at a time, in 16-bit arithmetic. Either way they round alike."""
        return self.ptx and self.tensor_cores

    @property
    def warpgroups(self) -> bool:
        """Whether the tensor cores read an operand from shared memory, which leaves registers for larger tiles."""
        return 90 <= self.capability < 120

    @property
    def dependent_launch(self) -> bool:
        """Programmatic dependent launch."""
        return self.capability >= 90


class Deferred(ABC):
    """A value that is computed only if no later operation can fuse the work into its own kernel."""

    @cached_property
    def tensor(self) -> Tensor:
        return self._compute()

    @property
    def is_computed(self) -> bool:
        return "tensor" in vars(self)

    @abstractmethod
    def _compute(self) -> Tensor: ...


def computed(value: Any) -> Any:
    return value.tensor if isinstance(value, Deferred) else value


class FusedOps(RowOps):
    """The operations that need no batch."""

    def lookup(self, table: LinearMethod, ids: Tensor) -> Tensor:
        return table.rows(ids)

    def norm(self, x: Tensor, weight: Tensor, eps: float, group: int = 0) -> Tensor:
        if (group and group != len(weight)) or weight.dtype != x.dtype:
            return super().norm(x, weight, eps, group)
        return functional.rms_norm(x.unflatten(-1, (-1, len(weight))), weight.shape, weight, eps).flatten(-2)


class CudaOps(FusedOps, ABC):
    """The operations of one forward pass. A subclass adds attention, and may replace the others with kernels."""

    name: str
    min_pages: int  # page tables are padded to at least this length; a larger one means fewer graphs

    def __init__(self, metadata: AttentionMetadata, cache: CudaCache, card: Card, trees_only: bool) -> None:
        """`trees_only` is as in `PaddedSizes`."""
        self._metadata = metadata
        self._cache = cache
        self._card = card
        self._trees_only = trees_only
        self._rotations = Rotations(metadata.positions)

    @staticmethod
    def ranked(card: Card, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's log-sum-exp, [rows, 1] in float32, and its `best_tokens`."""
        return logits.float().logsumexp(1, keepdim=True), best_tokens(logits, count)

    @staticmethod
    def compiling() -> AbstractContextManager[object]:
        """Inside it, passes on a `compile_only` card have their kernels compiled side by side."""
        return nullcontext()

    def run(self, network: Network, *inputs: Tensor) -> list[Tensor]:
        return list(map(computed, network(self, *inputs)))

    def embed(self, table: LinearMethod) -> Tensor:
        return table.rows(self._metadata.rows.tokens)

    def select(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._metadata.rows.logits_indices)

    def rope(self, x: Tensor, spec: RopeSpec) -> Any:
        return self._rotations(x, spec)

    def store(self, keys: Any, values: Tensor, layer: int) -> None:
        self._cache.write(layer, self._metadata.slots, keys, values)

    @abstractmethod
    def attend(self, queries: Any, layer: int, spec: AttentionSpec) -> Tensor: ...


class SdpaOps(CudaOps):
    """PyTorch's operations, with SDPA for attention: the fallback for the Triton kernels, and their reference.

    Each sequence's queries are padded to the longest sequence's, and its keys to the page table's length.
    """

    name = "SDPA"
    min_pages = 8

    def __init__(self, metadata: AttentionMetadata, cache: CudaCache, card: Card, trees_only: bool) -> None:
        super().__init__(metadata, cache, card, trees_only)
        rows = metadata.rows
        device = metadata.slots.device
        count, tree = metadata.path_depths.shape
        query_rows = rows.offsets[:-1, None] + torch.arange(metadata.longest, device=device)
        self._query_rows = query_rows.clamp(max=count - 1)
        row_in_sequence = torch.arange(count, device=device) - rows.offsets[metadata.sequences]
        self._row_in_sequence = row_in_sequence.clamp(0, metadata.longest - 1)
        kv_indices = torch.arange(rows.pages.shape[1] * PAGE_SIZE, device=device)
        written = kv_indices < (rows.starts + rows.offsets.diff())[:, None]
        slots = rows.pages[:, kv_indices // PAGE_SIZE] * PAGE_SIZE + kv_indices % PAGE_SIZE
        self._slots = slots.where(written, cache.blank_slot)  # unwritten memory can hold a NaN, which no mask hides

        nodes = (kv_indices - rows.committed[:, None])[:, None]  # [sequences, 1, kv_indices]
        node_indices = nodes.clamp(0, tree - 1).expand(-1, metadata.longest, -1)
        self._depths = metadata.path_depths[self._query_rows].gather(2, node_indices) * ((nodes >= 0) & (nodes < tree))
        self._kv_indices = kv_indices.int()
        self._visible = (kv_indices < metadata.prefix_lengths[self._query_rows, None]) | (self._depths > 0)

    @cached_property
    def _distances(self) -> Tensor:
        roots = self._metadata.rows.committed.int()[:, None, None]
        positions = torch.where(self._depths > 0, roots + self._depths - 1, self._kv_indices)
        return self._metadata.positions.int()[self._query_rows, None] - positions

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        raise DraftwoodError("Only the Triton kernels run recurrent layers in graphs. Set DRAFTWOOD_BACKEND=pytorch.")

    def attend(self, queries: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        keys, values = (each.transpose(1, 2) for each in self._cache.read(layer, self._slots))
        # Query heads that share a KV head become extra rows: SDPA's fast kernels take a mask or GQA, but not both.
        grouped = queries[self._query_rows].unflatten(2, (keys.shape[1], -1, keys.shape[3])).permute(0, 2, 3, 1, 4)
        visible = windowed_mask(self._visible, self._distances, spec) if spec.window or spec.causal else self._visible
        mask = visible.repeat(1, grouped.shape[2], 1)[:, None]
        if spec.sinks is not None:
            spec = replace(spec, sinks=spec.sinks.view(keys.shape[1], -1).repeat_interleave(grouped.shape[3], 1))
        output = weighted_values(grouped.flatten(2, 3), keys, values, mask, spec)
        output = torch.unflatten(output, 2, grouped.shape[2:4])
        return output[self._metadata.sequences, :, :, self._row_in_sequence].flatten(1)
