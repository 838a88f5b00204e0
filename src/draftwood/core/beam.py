"""Growing whole trees without the host: a beam search of fixed shapes, which a drafter on a device can run at once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

from draftwood.core.arrays import Floats, Ints
from draftwood.core.drafting import Children, DraftRequest, Query


@dataclass(frozen=True)
class Nodes:
    """One depth's nodes, [requests, nodes], best first. A score of -inf is padding."""

    tokens: Ints
    parents: Ints  # columns of the level above
    ranks: Ints  # each one's place among its parent's children
    scores: Floats
    logprobs: Floats


@dataclass(frozen=True)
class Beam:
    keeps: tuple[int, ...]  # nodes at each depth
    width: int  # how many of them are expanded, at most

    def frontiers(self, top_k: int) -> list[int]:
        """How many nodes each level is grown from, the root's 1 first."""
        sizes = [1]
        for keep in self.keeps[:-1]:
            sizes.append(min(keep, self.width, sizes[-1] * top_k))
        return sizes


Grown = list[tuple[Children, Nodes]]  # for each level, what it was chosen from and what it holds


class BeamDrafter(ABC):
    on_device = False  # whether `grow` is on offer

    @abstractmethod
    def grow(self, requests: Sequence[DraftRequest], query: Query, beam: Beam) -> Grown | None:
        """Stands for `begin` and every `expand`, with one read from the device. None if its cache lacks the room."""


def on_device(drafter: object) -> TypeGuard[BeamDrafter]:
    return isinstance(drafter, BeamDrafter) and drafter.on_device
