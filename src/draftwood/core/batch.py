"""The input of one forward pass. Prefill, verification and drafting all take this form.

A sequence numbers its entries in the KV cache from 0, and its page table maps each such *KV index* to a *slot* of the
cache. A committed token's KV index equals its position. A draft token takes the next free index, whatever its depth.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from draftwood.core.arrays import Bools, Ints

PAGE_SIZE = 32  # tokens
# The next turn's prompt may leave out this many of a prompt's last tokens, such as a `<think>` that the template added.
UNSTABLE_TAIL = 7
MAX_BATCH = 32  # requests


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def slots_of(pages: Sequence[int], kv_indices: Iterable[int]) -> list[int]:
    return [pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in kv_indices]


@dataclass(frozen=True)
class SequenceSlice:
    """One sequence's new tokens, one row each. They are written to the KV indices from `start` on."""

    pages: Sequence[int]
    start: int
    tokens: Sequence[int]
    num_logits: int = 0  # how many of the last rows need logits
    # If the sequence ends in a draft tree: one entry per node, including those that earlier passes wrote. Each is the
    # parent's index in this list, or -1 for a child of the committed text.
    parents: Sequence[int] = ()
    causal: bool = True  # if not, every row attends to the whole sequence
    state: Any = None  # `SequenceCache.state`
    writes_kv: bool = True  # if not, every row has the position `start`, and attends only to the tokens before it


@dataclass(frozen=True)
class ForwardBatch:
    """Slices whose rows are packed end to end."""

    slices: Sequence[SequenceSlice]

    def flat(self) -> "FlatBatch":
        flat = FlatBatch()
        for seq in self.slices:
            flat.append(seq)
        return flat


@dataclass(frozen=True)
class SliceMask:
    """One slice's dense attention mask. Its columns are the sequence's KV indices."""

    tokens: Ints  # [rows]
    kv_indices: Ints  # [rows]
    row_positions: Ints  # [rows]
    slots: Ints  # [columns]
    positions: Ints  # [columns]; meaningless for a column that no row attends to
    visible: Bools  # [rows, columns]

    @classmethod
    def of(cls, seq: SequenceSlice) -> "SliceMask":
        flat = ForwardBatch([seq]).flat()
        columns = np.arange(flat.kv_indices[-1] + 1)
        visible, positions = columns < np.array(flat.prefix_lengths)[:, None], columns.copy()
        for row, prefix_length in enumerate(flat.prefix_lengths):
            branch = flat.branches[flat.branch_offsets[row] : flat.branch_offsets[row + 1]]
            visible[row, branch] = True
            positions[branch] = prefix_length + np.arange(len(branch))
        slots = np.array(seq.pages)[columns // PAGE_SIZE] * PAGE_SIZE + columns % PAGE_SIZE
        return cls(
            np.array(flat.tokens), np.array(flat.kv_indices), np.array(flat.positions), slots, positions, visible
        )


@dataclass
class FlatBatch:
    """A batch as flat lists. A row attends to the first `prefix_length` entries of its sequence, then to its branch."""

    tokens: list[int] = field(default_factory=list)  # [rows]
    positions: list[int] = field(default_factory=list)  # [rows]
    kv_indices: list[int] = field(default_factory=list)  # [rows]
    prefix_lengths: list[int] = field(default_factory=list)  # [rows]
    branch_offsets: list[int] = field(default_factory=lambda: [0])  # [rows + 1], into `branches`
    branches: list[int] = field(default_factory=list)  # KV indices of each tree row's ancestors, top down, then its own
    row_offsets: list[int] = field(default_factory=lambda: [0])  # [sequences + 1]
    page_offsets: list[int] = field(default_factory=lambda: [0])  # [sequences + 1], into `pages`
    pages: list[int] = field(default_factory=list)
    logits_indices: list[int] = field(default_factory=list)  # the rows that need logits

    def append(self, seq: SequenceSlice) -> None:
        self.tokens += seq.tokens
        if seq.writes_kv:
            self._place_rows(seq)
        else:
            self.kv_indices += [seq.start - 1] * len(seq.tokens)  # nothing is written, so any valid index will do
            self.positions += [seq.start] * len(seq.tokens)
            self.prefix_lengths += [seq.start] * len(seq.tokens)
            self.branch_offsets += [len(self.branches)] * len(seq.tokens)
        self.row_offsets.append(len(self.tokens))
        self.pages += seq.pages
        self.page_offsets.append(len(self.pages))
        self.logits_indices += range(len(self.tokens) - seq.num_logits, len(self.tokens))

    def _place_rows(self, seq: SequenceSlice) -> None:
        end = seq.start + len(seq.tokens)
        committed = end - len(seq.parents)
        self.kv_indices += range(seq.start, end)

        plain = range(seq.start, committed)
        self.positions += plain
        self.prefix_lengths += range(seq.start + 1, committed + 1) if seq.causal else [end] * len(plain)
        self.branch_offsets += [len(self.branches)] * len(plain)

        for index in range(max(seq.start, committed), end):
            branch, node = [], index - committed
            while node >= 0:
                branch.append(committed + node)
                node = seq.parents[node]
            self.positions.append(committed + len(branch) - 1)
            self.prefix_lengths.append(committed)
            self.branches += reversed(branch)
            self.branch_offsets.append(len(self.branches))
