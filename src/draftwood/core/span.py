"""The rows of one pass. Prefill, verification and drafting are all spans."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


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


@dataclass
class Span:
    """Segments packed end to end. A row sees cells [0, lead) of its sequence, then its branch's cells."""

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

    @classmethod
    def pack(cls, segments: Iterable[Segment]) -> "Span":
        span = cls()
        for segment in segments:
            span._append(segment)
        return span

    def _append(self, segment: Segment) -> None:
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
