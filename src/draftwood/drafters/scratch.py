"""Cache bookkeeping for drafters that run one masked pass per level."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.drafting import Children, DraftRequest, Level
from draftwood.core.pages import PagePool
from draftwood.core.span import Segment


@dataclass
class CachedSequence:
    """Committed cells, then this round's expanded nodes."""

    pages: list[int] = field(default_factory=list)
    cached: int = 0
    parents: list[int] = field(default_factory=list)  # as in `Segment`
    last_level: dict[int, int] = field(default_factory=dict)  # column -> index in `parents`

    def start_round(self, pool: PagePool) -> None:
        self.parents, self.last_level = [], {0: -1}
        pool.resize(self.pages, self.cached)


def level_segments(
    requests: Sequence[DraftRequest], level: Level, tokens: Ints, pool: PagePool
) -> tuple[list[Segment], Bools]:
    """Give the level's nodes cells, and say which got one. Where the cache is full, the rest stay leaves."""
    segments, placed = [], np.zeros_like(level.live)
    for index, request in enumerate(requests):
        state: CachedSequence = request.state
        start = state.cached + len(state.parents)
        columns = np.flatnonzero(level.live[index])[: pool.room(state.pages) - start]
        first = len(state.parents)
        state.parents += [state.last_level[parent] for parent in level.parents[index, columns].tolist()]
        state.last_level = {column: first + offset for offset, column in enumerate(columns.tolist())}
        if len(columns):
            pool.resize(state.pages, start + len(columns))
            segments.append(Segment(state.pages, start, tokens[index, columns].tolist(), len(columns), state.parents))
            placed[index, columns] = True
    return segments, placed


def scatter(nodes: Bools, tokens: Ints, logprobs: Floats) -> Children:
    """Spread one row of children per true entry of `nodes` over the padded level."""
    children = Children.empty(nodes.shape[0], nodes.shape[1], tokens.shape[1])
    children.tokens[nodes], children.logprobs[nodes] = tokens, logprobs
    return children
