"""One round of a drafter that runs a network: where its state is kept, and how a pass's rows become `Children`.

A pass has one row for each true entry of a mask of nodes. The mask, like `Children`, is padded to [requests, nodes].
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from draftwood.backends.base import TopLogprobs
from draftwood.core.arrays import Activations, Bools, Floats, Ints
from draftwood.core.drafting import Children, Level, Query
from draftwood.drafters.base import Drafter, DraftRequest


class DraftRound(ABC):
    """One round's drafting, with all the state that it needs."""

    @abstractmethod
    def begin(self) -> Children: ...

    @abstractmethod
    def expand(self, level: Level) -> Children: ...


class RoundDrafter(Drafter):
    """Leaves each round to a `DraftRound`, which lasts as long as that round's requests."""

    @abstractmethod
    def new_round(self, requests: Sequence[DraftRequest], query: Query) -> DraftRound: ...

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        drafting = requests[0].scratch[self] = self.new_round(requests, query)
        return drafting.begin()

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        drafting: DraftRound = requests[0].scratch[self]
        return drafting.expand(level)


class LevelStates:
    """The hidden states that a pass gave for one level's nodes, which their children take as input."""

    def __init__(self, nodes: Bools, rows: Activations) -> None:
        self._row_numbers = row_numbers(nodes)
        self._rows = rows

    def of_parents(self, nodes: Bools, parents: Ints) -> Activations:
        """A row for each of the next level's `nodes`. `parents` are as in `Level`."""
        return self._rows[self._row_numbers[np.nonzero(nodes)[0], parents[nodes]]]


def row_numbers(nodes: Bools) -> Ints:
    """For each true entry of `nodes`, its index among the packed rows."""
    return np.cumsum(nodes).reshape(nodes.shape) - 1


def spread(nodes: Bools, rows: Any, padding: float = 0) -> Any:
    """Unpack `rows`, one for each true entry of `nodes`, to [requests, nodes, ...]."""
    if nodes.all():
        return rows.reshape(*nodes.shape, *rows.shape[1:])
    padded = np.full((*nodes.shape, *rows.shape[1:]), padding, rows.dtype)
    padded[nodes] = rows
    return padded


def all_skipped(nodes: Bools) -> Children:
    return replace(Children.empty(nodes.shape[0], nodes.shape[1], 1), skipped=np.ones_like(nodes))


def scatter(nodes: Bools, top: TopLogprobs, hidden: Floats | None = None) -> Children:
    """`top` and `hidden` have a row for each true entry of `nodes`. The other nodes count as skipped."""
    return Children(
        spread(nodes, top.tokens),
        spread(nodes, top.logprobs, -np.inf),
        entropy=spread(nodes, top.entropy),
        hidden=None if hidden is None else spread(nodes, hidden),
        skipped=~nodes,
    )
