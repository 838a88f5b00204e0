"""The rows of one pass. Prefill, verification and drafting are all spans."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from draftwood.core.arrays import Bools, Ints
from draftwood.core.pages import PAGE_SIZE


@dataclass(frozen=True)
class Segment:
    """One sequence's new rows, which go into its cells from `start` on."""

    pages: Sequence[int]
    start: int
    tokens: Sequence[int]
    wanted: int = 0  # how many of the last rows need outputs
    # If the sequence ends in a tree: one entry per tree cell, earlier passes' included, giving its parent's
    # index in this list, or -1 for a child of the committed text.
    parents: Sequence[int] = ()
    causal: bool = True  # if not, every row sees every cell


@dataclass(frozen=True)
class Span:
    """Segments packed end to end."""

    segments: Sequence[Segment]

    def flat(self) -> "FlatSpan":
        flat = FlatSpan()
        for segment in self.segments:
            flat.append(segment)
        return flat


@dataclass(frozen=True)
class View:
    """What the rows of one segment see."""

    tokens: Ints  # [rows]
    cells: Ints  # [rows]
    slots: Ints  # [cells]
    positions: Ints  # [cells]; meaningless for a cell that no row sees
    visible: Bools  # [rows, cells]

    @classmethod
    def of(cls, segment: Segment) -> "View":
        flat = Span([segment]).flat()
        cells = np.arange(flat.cells[-1] + 1)
        visible, positions = cells < np.array(flat.leads)[:, None], cells.copy()
        for row, lead in enumerate(flat.leads):
            branch = flat.branches[flat.branch_offsets[row] : flat.branch_offsets[row + 1]]
            visible[row, branch] = True
            positions[branch] = lead + np.arange(len(branch))
        slots = np.array(segment.pages)[cells // PAGE_SIZE] * PAGE_SIZE + cells % PAGE_SIZE
        return cls(np.array(flat.tokens), np.array(flat.cells), slots, positions, visible)


@dataclass
class FlatSpan:
    """A span spelled out row by row. A row sees cells [0, lead) of its sequence, then its branch's cells."""

    tokens: list[int] = field(default_factory=list)  # [rows]
    positions: list[int] = field(default_factory=list)  # [rows]
    cells: list[int] = field(default_factory=list)  # [rows]
    leads: list[int] = field(default_factory=list)  # [rows]
    branch_offsets: list[int] = field(default_factory=lambda: [0])  # [rows + 1], into `branches`
    branches: list[int] = field(default_factory=list)  # each tree row's ancestors, top down, then itself
    row_offsets: list[int] = field(default_factory=lambda: [0])  # [sequences + 1]
    page_offsets: list[int] = field(default_factory=lambda: [0])  # [sequences + 1], into `pages`
    pages: list[int] = field(default_factory=list)
    wanted: list[int] = field(default_factory=list)  # rows whose outputs are computed

    def append(self, segment: Segment) -> None:
        end = segment.start + len(segment.tokens)
        committed = end - len(segment.parents)
        self.tokens += segment.tokens
        self.cells += range(segment.start, end)

        plain = range(segment.start, committed)
        self.positions += plain
        self.leads += range(segment.start + 1, committed + 1) if segment.causal else [end] * len(plain)
        self.branch_offsets += [len(self.branches)] * len(plain)

        for cell in range(max(segment.start, committed), end):
            branch, node = [], cell - committed
            while node >= 0:
                branch.append(committed + node)
                node = segment.parents[node]
            self.positions.append(committed + len(branch) - 1)
            self.leads.append(committed)
            self.branches += reversed(branch)
            self.branch_offsets.append(len(self.branches))

        self.row_offsets.append(len(self.tokens))
        self.pages += segment.pages
        self.page_offsets.append(len(self.pages))
        self.wanted += range(len(self.tokens) - segment.wanted, len(self.tokens))
