"""A batch as tensors of fixed shapes. The host sends tokens and parents; masks and slots are made on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftwood.core.arrays import Ints
from draftwood.core.batch import PAGE_SIZE, SequenceSlice
from draftwood.core.buckets import power_of_two, row_bucket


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


class PaddedSizes(NamedTuple):
    """The dimensions of `BatchTensors`, rounded up to buckets."""

    rows: int
    num_logits: int
    sequences: int
    longest: int  # the most rows in one sequence
    tree: int
    pages: int

    @classmethod
    def of(cls, slices: Sequence[SequenceSlice], min_pages: int) -> "PaddedSizes":
        lengths = [len(each.tokens) for each in slices]
        num_logits = sum(each.num_logits for each in slices)
        rows, padded = row_bucket(sum(lengths)), row_bucket(num_logits)
        # An output's length tells whether it has all rows or those with logits, so the two sizes must differ
        # whenever the counts do.
        padded += 8 * (padded == rows and num_logits != sum(lengths))
        longest = min(rows, power_of_two(max(lengths)))
        tree = max(len(each.parents) for each in slices)
        pages = power_of_two(max(len(each.pages) for each in slices), min_pages)
        return cls(rows, padded, power_of_two(len(slices)), longest, power_of_two(tree), pages)

    @property
    def lengths(self) -> list[int]:
        count = self.sequences
        return [self.rows, self.num_logits, count + 1, count, count, count, count * self.tree, count * self.pages]

    def pack(self, slices: Sequence[SequenceSlice]) -> Ints:
        """The fields of `BatchTensors` in one array, so that one copy takes them to the device."""
        packed = np.zeros(sum(self.lengths), np.int64)
        tokens, logits_indices, offsets, starts, committed, causal, parents, pages = np.split(
            packed, np.cumsum(self.lengths[:-1])
        )
        parents[:] = -1
        row = outputs = 0
        for index, seq in enumerate(slices):
            first, row = row, row + len(seq.tokens)
            tokens[first:row], offsets[index + 1 :] = seq.tokens, row
            logits_indices[outputs : outputs + seq.num_logits] = np.arange(row - seq.num_logits, row)
            outputs += seq.num_logits
            starts[index], causal[index] = seq.start, seq.causal
            committed[index] = seq.start + len(seq.tokens) - len(seq.parents)
            parents[index * self.tree :][: len(seq.parents)] = seq.parents
            pages[index * self.pages :][: len(seq.pages)] = seq.pages
        return packed

    def unpack(self, packed: Tensor) -> BatchTensors:
        rows = BatchTensors(*packed.split(self.lengths))
        return rows._replace(parents=rows.parents.view(self.sequences, -1), pages=rows.pages.view(self.sequences, -1))


def ancestry(parents: Tensor, sequences: Tensor, nodes: Tensor) -> Tensor:
    """[rows, tree nodes]: each node's depth, from 1, if it is the row's node or an ancestor of it, else 0.

    A node number of `parents.shape[1]` stands for no node. Each iteration doubles the number of known ancestors.
    """
    none = parents.shape[1]
    above = torch.cat([parents.where(parents >= 0, none), parents.new_full((len(parents), 1), none)], 1)
    chain = nodes[:, None]
    while chain.shape[1] < none:
        chain = torch.cat([chain, above[sequences[:, None], chain]], 1)
        above = above.gather(1, above)
    ranks = (chain < none).sum(1, keepdim=True) - torch.arange(chain.shape[1], device=chain.device)
    return chain.new_zeros(len(chain), none + 1).scatter_(1, chain, ranks)[:, :none].int().contiguous()


@dataclass(frozen=True)
class AttentionMetadata:
    """A row attends to its sequence's first `prefix_length` entries, and to the tree nodes that `ranks` marks."""

    rows: BatchTensors
    longest: int
    sequences: Tensor  # [rows], like the next four
    positions: Tensor
    slots: Tensor
    prefix_lengths: Tensor
    kv_ends: Tensor  # one past the last KV index that it attends to
    ranks: Tensor  # [rows, tree nodes], from `ancestry`

    @property
    def tree_rows(self) -> Tensor:
        """The row of each node in `ranks`, if every row is a tree's node. Past a tree's end, it is any valid row."""
        nodes = torch.arange(self.ranks.shape[1], device=self.ranks.device)
        return (self.rows.offsets[self.sequences, None] + nodes).clamp(max=len(self.ranks) - 1)

    @classmethod
    def of(cls, rows: BatchTensors, longest: int, spare_slot: int) -> "AttentionMetadata":
        numbers, none = torch.arange(len(rows.tokens), device=rows.tokens.device), rows.parents.shape[1]
        real = numbers < rows.offsets[-1]
        sequences = (numbers[:, None] >= rows.offsets[1:-1]).sum(1)
        kv_indices = (numbers + (rows.starts - rows.offsets[:-1])[sequences]) * real
        committed = rows.committed[sequences]
        in_tree = real & (kv_indices >= committed)
        ranks = ancestry(rows.parents, sequences, (kv_indices - committed).where(in_tree, none))
        positions = torch.where(in_tree, committed + ranks.amax(1) - 1, kv_indices)
        prefix_lengths = torch.where(in_tree | (rows.causal[sequences] == 0), committed, kv_indices + 1)
        slots = (rows.pages[sequences, kv_indices // PAGE_SIZE] * PAGE_SIZE + kv_indices % PAGE_SIZE).where(
            real, spare_slot
        )
        return cls(
            rows, longest, sequences, positions, slots, prefix_lengths, prefix_lengths.maximum(kv_indices + 1), ranks
        )
