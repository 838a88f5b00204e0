"""How a method says what trees it wants, so that the host or a device can grow them.

Every plan is a beam search. For each depth, the nodes of the *frontier* are expanded, and their best children become a
new level, whose best nodes are the next frontier. At the end, the best of all nodes make the tree. The host stops when
the frontier is empty. A CUDA graph cannot, so it runs every level, with scores of -inf for the nodes left out.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from draftwood.core.array_ops import ArrayOps
from draftwood.core.arrays import Array
from draftwood.core.drafting import Children, Query
from draftwood.core.tree import Tree

Notes = dict[str, list[Array]]  # see `Beam.notes`


class Nodes(NamedTuple):
    """One level, [requests, nodes], best first. A score of -inf is padding."""

    tokens: Array
    parents: Array  # columns of the level above
    scores: Array
    logprobs: Array  # the drafter's own, summed from the root


class Pool(NamedTuple):
    """All nodes, [requests, nodes]: the root, then level after level. No score is above its parent's."""

    tokens: Array
    parents: Array  # columns of the pool; the root is its own
    depths: Array
    scores: Array
    logprobs: Array


@dataclass(frozen=True)
class Rule:
    """The decisions that a method takes while its trees grow. It computes only with `beam.xp`, so a GPU can run it."""

    def frontier(self, beam: "Beam") -> Array | None:
        """How many of the newest level's nodes to expand: [requests], or [1] for all. None is the plan's `width`."""
        return None

    def select(self, beam: "Beam", pool: Pool) -> tuple[Pool, Array | None]:
        """The nodes with the scores to rank them by, and how many to take. None is the plan's `budget`."""
        return pool, None


@dataclass(frozen=True)
class Plan:
    """Plans that compare equal, with inputs of the same shapes, share a CUDA graph."""

    query: Query
    keeps: tuple[int, ...]  # nodes in each level
    budget: int  # the most draft tokens in a tree
    width: int | None = None  # the most nodes in a frontier
    rule: Rule = Rule()
    calibrated: bool = False  # whether `core.calibrated_scores` takes the place of the drafter's log-probabilities
    # With no rule, a node that is not among the `budget` best so far need not be expanded. The tree is the same.
    best_first: bool = False
    batch_budget: int | None = field(default=None, compare=False)  # the most that the rule takes over all trees
    # For the rule. A device pads those `by_request` with zeros, to a number of requests that is a power of two.
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    by_request: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    # Runs on the host, on the trees and the rule's notes. It may change only the trees of requests with a grammar.
    finish: Callable[[list[Tree], Notes], None] = field(default=lambda trees, notes: None, compare=False)

    def frontiers(self, top_k: int) -> list[int]:
        """The most nodes that are expanded to make each level, starting with 1 for the root."""
        sizes = [1]
        for keep in self.keeps[:-1]:
            sizes.append(min(keep, self.width or keep, sizes[-1] * top_k))
        return sizes


class Beam(ABC):
    """One execution of a plan."""

    def __init__(self, plan: Plan, xp: ArrayOps, inputs: Mapping[str, Array]) -> None:
        self.plan, self.xp, self.inputs = plan, xp, SimpleNamespace(**inputs)
        # Arrays that the rule saves for later levels or for `Plan.finish`. A calibrated plan adds two for each level:
        # the children's "confidence", and "expanded", which is -inf for each node that the drafter did not expand.
        self.notes: Notes = defaultdict(list)
        self.levels: list[Nodes] = []
        self.proposals: list[Children] = []  # what each level was chosen from
        self.frontiers: list[Array] = []  # the scores of the nodes that were expanded to make each level

    def run(self) -> tuple[Pool, Array | None]:
        for keep in self.plan.keeps:
            if not self.deepen(keep):
                break
            if (widths := self.plan.rule.frontier(self)) is not None:
                self.narrow(widths)
        return self.plan.rule.select(self, self.pool())

    @abstractmethod
    def deepen(self, keep: int) -> bool:
        """Add a level. False if it is known to be empty."""

    @abstractmethod
    def narrow(self, widths: Array) -> None:
        """Keep only the newest level's best `widths` nodes in the frontier."""

    @abstractmethod
    def pool(self) -> Pool: ...

    @property
    @abstractmethod
    def scores(self) -> Array:
        """The scores of every draft token so far: `pool().scores` without the roots."""


@dataclass(frozen=True)
class DeviceTrees:
    """A plan's result, which the host has not read yet."""

    backend: Any
    packed: Array  # flat, with the trees first
    nodes: int  # the most in one tree, with its root
    batch_nodes: int  # the most in all trees together
    unpack: Callable[[np.ndarray], list[Tree]]  # takes `packed` once it has been read, and calls `Plan.finish`

    def read(self) -> list[Tree]:
        return self.unpack(self.backend.read_later(self.packed)())
