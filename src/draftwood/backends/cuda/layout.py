"""Where a pass finds its rows, keys and values: a batch as tensors of fixed shapes, and a KV cache at a fixed address.

The host sends tokens and parents. Positions, slots and masks are worked out on the device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.torch.cache import TorchCache
from draftwood.cache.kv_cache import KVCache
from draftwood.cache.recurrent import StatePool
from draftwood.cache.specs import CacheSpec, cache_groups
from draftwood.core.arrays import Ints
from draftwood.core.batch import PAGE_SIZE, SequenceSlice
from draftwood.core.buckets import power_of_two, row_bucket

_LEAST_PLAN = 128  # numbers; each size takes graphs of its own


class BatchTensors(NamedTuple):
    """A `ForwardBatch` on the device. Padding sequences have no rows, and padding rows lie past the last offset."""

    tokens: Tensor  # [rows]
    logits_indices: Tensor  # [rows that need logits]
    offsets: Tensor  # [sequences + 1], into the rows
    starts: Tensor  # [sequences]: the first row's KV index
    committed: Tensor  # [sequences]: the KV index at which the tree starts
    causal: Tensor  # [sequences]: 0 if every row attends to the whole sequence
    parents: Tensor  # [sequences, tree nodes], as in `SequenceSlice`
    pages: Tensor  # [sequences, pages]
    state_plans: Tensor | None = None  # from `state_plans`, if the model has recurrent layers

    @classmethod
    def of(cls, inputs: Mapping[str, Tensor]) -> "BatchTensors":
        """`inputs` has the arrays of `PaddedSizes.arrays`, perhaps among others."""
        return cls(**{name: inputs[name] for name in cls._fields if name in inputs})


class PaddedSizes(NamedTuple):
    """The dimensions of `BatchTensors`, rounded up to buckets."""

    rows: int
    num_logits: int
    sequences: int
    longest: int  # the most rows in one sequence
    tree: int
    pages: int
    trees_only: bool = True  # whether every row is a tree's node, so that none is being prefilled

    @classmethod
    def of(cls, slices: Sequence[SequenceSlice], min_pages: int) -> "PaddedSizes":
        lengths = [len(each.tokens) for each in slices]
        num_logits = sum(each.num_logits for each in slices)
        rows = row_bucket(sum(lengths))
        padded_logits = row_bucket(num_logits)
        # An output's length tells whether it has all rows or those with logits, so the two sizes must differ
        # whenever the counts do.
        if padded_logits == rows and num_logits != sum(lengths):
            padded_logits += 8
        longest = min(rows, power_of_two(max(lengths)))
        tree = power_of_two(max(len(each.parents) for each in slices))
        pages = power_of_two(max(len(each.pages) for each in slices), min_pages)
        trees_only = all(len(each.parents) >= len(each.tokens) for each in slices)
        return cls(rows, padded_logits, power_of_two(len(slices)), longest, tree, pages, trees_only)

    def arrays(self, slices: Sequence[SequenceSlice]) -> dict[str, Ints]:
        """The fields of `BatchTensors` but the last, on the host."""
        tokens = np.zeros(self.rows, np.int64)
        logits_indices = np.zeros(self.num_logits, np.int64)
        offsets = np.zeros(self.sequences + 1, np.int64)
        starts, committed, causal = np.zeros((3, self.sequences), np.int64)
        parents = np.full((self.sequences, self.tree), -1, np.int64)
        pages = np.zeros((self.sequences, self.pages), np.int64)
        row = outputs = 0
        for index, seq in enumerate(slices):
            tokens[row : row + len(seq.tokens)] = seq.tokens
            row += len(seq.tokens)
            offsets[index + 1 :] = row
            logits_indices[outputs : outputs + seq.num_logits] = np.arange(row - seq.num_logits, row)
            outputs += seq.num_logits
            starts[index] = seq.start
            committed[index] = seq.start + len(seq.tokens) - len(seq.parents)
            causal[index] = seq.causal
            parents[index, : len(seq.parents)] = seq.parents
            pages[index, : len(seq.pages)] = seq.pages
        fields = tokens, logits_indices, offsets, starts, committed, causal, parents, pages
        return dict(zip(BatchTensors._fields, fields, strict=False))


def state_plans(cache: KVCache, slices: Sequence[SequenceSlice], sequences: int) -> dict[str, Ints]:
    """That field of `BatchTensors`, if the cache has recurrent states. They are moved on, so the pass must follow.

    A sequence's row has its `StatePlan`, with addresses for slots: the length, the first recorded token, the source,
    the number of stores, the stores and the records. A last store with the address 0 leads up to the tree.
    """
    if not cache.states:
        return {}
    plans = cache.states.plan(slices)
    states, records = cache.states.tables(plans)
    rows = []
    for plan in plans:
        stores = [number for length, slot in plan.stores for number in (length, states[slot].data_ptr())]
        stores += [plan.end - len(plan.parents), 0]
        summary = [plan.length, plan.first_recorded, states[plan.source].data_ptr(), len(stores) // 2]
        rows.append(summary + stores + [records[slot].data_ptr() for slot in plan.records])
    table = np.zeros((sequences, power_of_two(max(map(len, rows)), _LEAST_PLAN)), np.int64)
    for padded, row in zip(table, rows, strict=False):
        padded[: len(row)] = row
    return {"state_plans": table}


def ancestry(parents: Tensor, sequences: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """The `path_depths` and `ancestors` of `AttentionMetadata`.

    A node number of `parents.shape[1]` stands for no node. Each iteration doubles the number of known ancestors.
    """
    none = parents.shape[1]
    above = torch.cat([parents.where(parents >= 0, none), parents.new_full((len(parents), 1), none)], 1)
    chain = nodes[:, None]
    while chain.shape[1] < none:
        chain = torch.cat([chain, above[sequences[:, None], chain]], 1)
        above = above.gather(1, above)
    depths = (chain < none).sum(1, keepdim=True) - torch.arange(chain.shape[1], device=chain.device)
    return chain.new_zeros(len(chain), none + 1).scatter_(1, chain, depths)[:, :none].int().contiguous(), chain.int()


@dataclass(frozen=True)
class AttentionMetadata:
    """A row attends to its sequence's first `prefix_length` entries, and to the tree nodes on its path."""

    rows: BatchTensors
    longest: int
    sequences: Tensor  # [rows], like the next three
    positions: Tensor
    slots: Tensor
    prefix_lengths: Tensor
    # These two are [rows, tree nodes].
    path_depths: Tensor  # each node's depth, from 1, if it is the row's node or an ancestor of it, else 0
    ancestors: Tensor  # the row's node, its parent, and so on up

    @property
    def tree_rows(self) -> Tensor:
        """The row of each node in `path_depths`, if all rows are trees' nodes. Past a tree's end, any valid row."""
        count, tree = self.path_depths.shape
        nodes = torch.arange(tree, device=self.path_depths.device)
        return (self.rows.offsets[self.sequences, None] + nodes).clamp(max=count - 1)

    @classmethod
    def of(cls, rows: BatchTensors, longest: int, spare_slot: int) -> "AttentionMetadata":
        numbers = torch.arange(len(rows.tokens), device=rows.tokens.device)
        real = numbers < rows.offsets[-1]
        sequences = (numbers[:, None] >= rows.offsets[1:-1]).sum(1)
        kv_indices = (numbers + (rows.starts - rows.offsets[:-1])[sequences]) * real
        committed = rows.committed[sequences]
        in_tree = real & (kv_indices >= committed)
        nodes = (kv_indices - committed).where(in_tree, rows.parents.shape[1])
        path_depths, ancestors = ancestry(rows.parents, sequences, nodes)
        positions = torch.where(in_tree, committed + path_depths.amax(1) - 1, kv_indices)
        prefix_lengths = torch.where(in_tree | (rows.causal[sequences] == 0), committed, kv_indices + 1)
        slots = rows.pages[sequences, kv_indices // PAGE_SIZE] * PAGE_SIZE + kv_indices % PAGE_SIZE
        return cls(
            rows, longest, sequences, positions, slots.where(real, spare_slot), prefix_lengths, path_depths, ancestors
        )

    @classmethod
    def reading(cls, tokens: Tensor, pages: Tensor, lengths: Tensor) -> "AttentionMetadata":
        """As for slices that do not `writes_kv`. `tokens` is [sequences, rows of each]."""
        count, width = tokens.shape
        every = torch.arange(count * width, device=tokens.device)
        offsets = width * torch.arange(count + 1, device=tokens.device)
        no_tree = tokens.new_full((count, 1), -1)
        # The rows count as text that ends before a tree, and whose keys are the cache's last.
        rows = BatchTensors(tokens.flatten(), every, offsets, lengths - width, lengths + 1, lengths, no_tree, pages)
        sequences = every // width
        positions = lengths[sequences]
        no_path = tokens.new_zeros(count * width, 1, dtype=torch.int32)
        return cls(rows, width, sequences, positions, positions, positions, no_path, no_path)


class CudaCache(TorchCache):
    """One tensor for each cache group, allocated at load, since captured graphs keep its address."""

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        pages: int,
        device: torch.device,
        dtype: torch.dtype,
        states: StatePool | None = None,
    ) -> None:
        super().__init__(specs, pages, device, dtype, states)
        self.dtype = dtype
        self.key = object()  # identifies the graphs that use this cache
        self.spare_slot = pages * PAGE_SIZE  # padding rows write here
        self.blank_slot = self.spare_slot + 1  # and read here: it holds zeros
        self._groups = []
        for spec, layers in cache_groups(specs).items():
            group = torch.empty(len(layers), self.blank_slot + 1, spec.numbers_per_token, device=device, dtype=dtype)
            group[:, self.spare_slot :] = 0
            self._groups.append(group)
            self.layers.update(zip(layers, group, strict=True))

    def move(self, sources: Tensor, targets: Tensor) -> None:
        for group in self._groups:
            group.index_copy_(1, targets, group.index_select(1, sources))

    @torch.inference_mode()
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.move(*torch.tensor([list(sources), list(targets)], device=self.device))
