"""A span as tensors of fixed shapes. The host sends tokens and parents; masks and slots are made on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftwood.core.arrays import Ints
from draftwood.core.buckets import power_of_two, row_bucket
from draftwood.core.pages import PAGE_SIZE
from draftwood.core.span import Segment


class Rows(NamedTuple):
    """Padding sequences have no rows, and padding rows lie past the last offset."""

    tokens: Tensor  # [rows]
    wanted: Tensor  # [wanted rows]
    offsets: Tensor  # [sequences + 1], into the rows
    starts: Tensor  # [sequences]: the first row's cell
    committed: Tensor  # [sequences]: the cell at which the tree starts
    causal: Tensor  # [sequences]: 0 if every row sees every cell
    parents: Tensor  # [sequences, tree cells], as in `Segment`
    pages: Tensor  # [sequences, pages]


class Sizes(NamedTuple):
    """Those of `Rows`, padded."""

    rows: int
    wanted: int
    sequences: int
    longest: int  # rows of one sequence
    tree: int
    pages: int

    @classmethod
    def of(cls, segments: Sequence[Segment], least_pages: int) -> "Sizes":
        lengths, wanted = [len(each.tokens) for each in segments], sum(each.wanted for each in segments)
        rows, padded = row_bucket(sum(lengths)), row_bucket(wanted)
        # An output's length tells whether it has all rows or the wanted ones, so they differ when the counts do.
        padded += 8 * (padded == rows and wanted != sum(lengths))
        longest = min(rows, power_of_two(max(lengths)))
        tree = max(len(each.parents) for each in segments)
        pages = power_of_two(max(len(each.pages) for each in segments), least_pages)
        return cls(rows, padded, power_of_two(len(segments)), longest, power_of_two(tree), pages)

    @property
    def lengths(self) -> list[int]:
        count = self.sequences
        return [self.rows, self.wanted, count + 1, count, count, count, count * self.tree, count * self.pages]

    def pack(self, segments: Sequence[Segment]) -> Ints:
        """All of `Rows` end to end, for one copy to the device."""
        packed = np.zeros(sum(self.lengths), np.int64)
        tokens, wanted, offsets, starts, committed, causal, parents, pages = np.split(
            packed, np.cumsum(self.lengths[:-1])
        )
        parents[:] = -1
        row = outputs = 0
        for index, segment in enumerate(segments):
            first, row = row, row + len(segment.tokens)
            tokens[first:row], offsets[index + 1 :] = segment.tokens, row
            wanted[outputs : outputs + segment.wanted] = np.arange(row - segment.wanted, row)
            outputs += segment.wanted
            starts[index], causal[index] = segment.start, segment.causal
            committed[index] = segment.start + len(segment.tokens) - len(segment.parents)
            parents[index * self.tree :][: len(segment.parents)] = segment.parents
            pages[index * self.pages :][: len(segment.pages)] = segment.pages
        return packed

    def unpack(self, packed: Tensor) -> Rows:
        rows = Rows(*packed.split(self.lengths))
        return rows._replace(parents=rows.parents.view(self.sequences, -1), pages=rows.pages.view(self.sequences, -1))


def ancestry(parents: Tensor, sequences: Tensor, nodes: Tensor) -> Tensor:
    """[rows, tree cells]: each cell's rank on the way down to the row's node, from 1, or 0 if it is not on it.

    A node number of `parents.shape[1]` stands for no node. Each turn doubles how far up is known.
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
class Layout:
    """A row sees the cells before its lead, and those of its sequence's tree that `ranks` marks."""

    rows: Rows
    longest: int
    sequences: Tensor  # [rows], like the next four
    positions: Tensor
    slots: Tensor
    leads: Tensor
    reaches: Tensor  # one past the last cell that it sees
    ranks: Tensor  # [rows, tree cells], from `ancestry`

    @classmethod
    def of(cls, rows: Rows, longest: int, spare_slot: int) -> "Layout":
        numbers, none = torch.arange(len(rows.tokens), device=rows.tokens.device), rows.parents.shape[1]
        real = numbers < rows.offsets[-1]
        sequences = (numbers[:, None] >= rows.offsets[1:-1]).sum(1)
        cells = (numbers + (rows.starts - rows.offsets[:-1])[sequences]) * real
        committed = rows.committed[sequences]
        in_tree = real & (cells >= committed)
        ranks = ancestry(rows.parents, sequences, (cells - committed).where(in_tree, none))
        positions = torch.where(in_tree, committed + ranks.amax(1) - 1, cells)
        leads = torch.where(in_tree | (rows.causal[sequences] == 0), committed, cells + 1)
        slots = (rows.pages[sequences, cells // PAGE_SIZE] * PAGE_SIZE + cells % PAGE_SIZE).where(real, spare_slot)
        return cls(rows, longest, sequences, positions, slots, leads, leads.maximum(cells + 1), ranks)
