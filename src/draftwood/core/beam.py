"""A beam search of fixed shapes, by which a drafter on a GPU grows whole trees without returning to the host."""

from dataclasses import dataclass

from draftwood.core.arrays import Floats, Ints
from draftwood.core.drafting import Children


@dataclass(frozen=True)
class Nodes:
    """One depth's nodes, [requests, nodes], best first. A score of -inf is padding."""

    tokens: Ints
    parents: Ints  # columns of the level above
    ranks: Ints  # each one's rank among its parent's children
    scores: Floats
    logprobs: Floats


@dataclass(frozen=True)
class Beam:
    keeps: tuple[int, ...]  # nodes at each depth
    width: int  # how many of them are expanded, at most

    def frontiers(self, top_k: int) -> list[int]:
        """How many nodes are expanded to make each level, starting with 1 for the root."""
        sizes = [1]
        for keep in self.keeps[:-1]:
            sizes.append(min(keep, self.width, sizes[-1] * top_k))
        return sizes


GrownLevels = list[tuple[Children, Nodes]]  # per level: the children proposed, and the nodes kept
