"""How a method says what trees it wants, so that the host or a device can grow them.

Every plan is a beam search. For each depth, the nodes of the *frontier* are expanded, and their best children become a
new level, whose best nodes are the next frontier. At the end, the best of all nodes make the tree. The host stops when
the frontier is empty. A CUDA graph cannot, so it runs every level, with scores of -inf for the nodes left out.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from draftwood.core.array_ops import ArrayOps
from draftwood.core.arrays import Array
from draftwood.core.drafting import Children, Query
from draftwood.core.errors import DraftwoodError
from draftwood.core.tree import Tree


class Nodes(NamedTuple):
    """One level, [requests, nodes], best first. A score of -inf is padding."""

    tokens: Array
    parents: Array  # columns of the level above
    scores: Array
    logprobs: Array  # the drafter's own, summed from the root


class Candidates(NamedTuple):
    """All nodes, [requests, nodes]: the root, then level after level. No score is above its parent's."""

    tokens: Array
    parents: Array  # columns of these arrays; the root is its own
    depths: Array
    scores: Array
    logprobs: Array


class Confidences(NamedTuple):
    """What a calibrated plan believed of one level's children."""

    tokens: Array  # [requests, parents, children]
    confidence: Array  # likewise
    expanded: Array  # [requests, parents]: -inf for a parent that the drafter did not expand


class Frontier(NamedTuple):
    widths: Array  # how many of the newest level's nodes to expand: [requests], or [1] for all
    estimate: Array | None = None  # what the rule based that on, if it wants that kept in `Beam.estimates`


class Selection(NamedTuple):
    candidates: Candidates  # with the scores to rank them by
    sizes: Array | None = None  # how many draft tokens to take: [requests], or [1] for all. None is the plan's `budget`
    record: Any = None  # for `Plan.finish`: an array, or a list or named tuple of such values


@dataclass(frozen=True)
class Rule:
    """The decisions that a method takes while its trees grow. It computes only with `beam.xp`, so a GPU can run it."""

    def frontier(self, beam: "Beam") -> Frontier | None:
        """Called after each level. None expands as many nodes as the plan allows."""
        return None

    def select(self, beam: "Beam", candidates: Candidates) -> Selection:
        return Selection(candidates)


@dataclass(frozen=True)
class Plan:
    """Plans that compare equal, with inputs of the same shapes, share a CUDA graph."""

    query: Query
    level_widths: Sequence[int]  # the most nodes in each level
    budget: int  # the most draft tokens in a tree
    _: KW_ONLY
    frontier_width: int | None = None  # the most nodes of a level that are expanded
    rule: Rule = Rule()
    calibrated: bool = False  # whether `core.calibrated_scores` takes the place of the drafter's log-probabilities
    # With no rule, a node that is not among the `budget` best so far need not be expanded. The tree is the same.
    best_first: bool = False
    batch_budget: int | None = field(default=None, compare=False)  # the most that the rule takes over all trees
    # For the rule. A device pads those `by_request` with zeros, to a number of requests that is a power of two.
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    by_request: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    # Runs on the host, on the trees and the rule's record. It may change only the trees of requests with a grammar.
    finish: Callable[[list[Tree], Any], None] = field(default=lambda trees, record: None, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "level_widths", tuple(self.level_widths))
        widths = self.query.top_k, *self.level_widths, 1 if self.frontier_width is None else self.frontier_width
        if min(widths) < 1 or self.budget < 0:
            raise DraftwoodError("A plan's top_k and widths must be at least 1, and its budget at least 0.")

    def frontier_sizes(self, top_k: int) -> list[int]:
        """The most nodes that are expanded to make each level, starting with 1 for the root."""
        sizes = [1]
        for width in self.level_widths[:-1]:
            sizes.append(min(width, self.frontier_width or width, sizes[-1] * top_k))
        return sizes


class Beam(ABC):
    """One execution of a plan."""

    scores: Array  # of every draft token so far, level after level: [requests, nodes]
    kernels: Any = None  # csrc/search.cpp, on a host that has it
    looked_ahead: Array | None = None  # the newest level's nodes that the drafter can expand with no further pass

    def __init__(self, plan: Plan, xp: ArrayOps, inputs: Mapping[str, Array]) -> None:
        self.plan = plan
        self.xp = xp
        self.inputs = SimpleNamespace(**inputs)
        # These have an entry for each level.
        self.levels: list[Nodes] = []
        self.proposals: list[Children] = []  # what the level was chosen from
        self.frontiers: list[Array] = []  # the scores of the nodes that were expanded to make it
        self.confidences: list[Confidences] = []  # if the plan is calibrated
        self.estimates: list[Array] = []  # if the rule gave them

    def run(self) -> Selection:
        for width in self.plan.level_widths:
            if not self.deepen(width):
                break
            if frontier := self.plan.rule.frontier(self):
                self.narrow(frontier.widths)
                if frontier.estimate is not None:
                    self.estimates.append(frontier.estimate)
        return self.plan.rule.select(self, self.candidates())

    @abstractmethod
    def deepen(self, keep: int) -> bool:
        """Add a level of at most `keep` nodes. False if it is known to be empty."""

    @abstractmethod
    def narrow(self, widths: Array) -> None:
        """Keep only the newest level's best `widths` nodes in the frontier."""

    @abstractmethod
    def candidates(self) -> Candidates: ...
