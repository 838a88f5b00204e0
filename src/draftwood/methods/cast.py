"""CAST (arXiv 2510.26577): EAGLE's tree, with its breadth, depth and size each pruned by measured cost."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from statistics import fmean
from typing import NamedTuple

import numpy as np

from draftwood.core.array_ops import ArrayOps
from draftwood.core.arrays import Array
from draftwood.core.drafting import Query
from draftwood.core.plan import Beam, Candidates, Frontier, Plan, Rule, Selection
from draftwood.core.tree import Tree
from draftwood.drafters.base import Round
from draftwood.methods.base import MAX_DEPTH, MAX_NODES, MAX_WIDTH, Method, RecentSizes, setting


def select(xp: ArrayOps, utility: Array, cost: Array, threshold: float) -> Array:
    """The paper's Algorithm 1: the node count that maximises `utility - threshold * cost`. The largest wins a tie."""
    gains = utility - threshold * cost[: len(utility)]
    return xp.max((gains >= xp.max(gains)) * (xp.arange(len(gains)) + 1))


def _utility(beam: Beam, ranked_scores: Array) -> Array:
    """Expected accepted tokens of the best 1, 2, ... nodes, averaged over the batch. -inf past the last node."""
    sums = beam.xp.exp(ranked_scores).sum(0).cumsum(0) / beam.inputs.batch
    return beam.xp.where((ranked_scores > -math.inf).any(0), sums, -math.inf)


class _Record(NamedTuple):
    utilities: list[Array]  # of the nodes that each level kept
    size: Array  # the tree's, before the plan's budget caps it


@dataclass(frozen=True)
class _Pruning(Rule):
    """Each threshold is the least expected tokens per unit of cost. A cost of 1 is a target pass with no drafts."""

    breadth_threshold: float
    depth_threshold: float
    rerank_threshold: float

    def frontier(self, beam: Beam) -> Frontier:
        costs = beam.inputs.level_costs
        utility = _utility(beam, beam.levels[-1].scores[:, : beam.plan.frontier_width])
        breadth = select(beam.xp, utility, costs, self.breadth_threshold)
        kept = utility[breadth - 1].clip(min=0)
        expected = beam.inputs.gains[len(beam.levels) - 1] * kept
        return Frontier(breadth * (expected >= self.depth_threshold * costs[breadth - 1]), kept)

    def select(self, beam: Beam, candidates: Candidates) -> Selection:
        if not beam.levels:
            return Selection(candidates)
        costs = beam.inputs.verify_costs
        utility = _utility(beam, beam.xp.sorted(beam.scores)[:, : len(costs)])
        size = select(beam.xp, utility, costs, self.rerank_threshold)
        return Selection(candidates, size, _Record(beam.estimates, size))


@dataclass
class Cast(Method):
    needs_costs = True

    breadth_threshold: float = setting(4.0, 0)
    depth_threshold: float = setting(3.0, 0)
    rerank_threshold: float = setting(2.5, 0)
    history: int = setting(10, 1, 10**6)  # how many rounds `_gains` and `_depths` remember
    # Upper limits, with the same meaning as in `eagle`.
    total_token: int = setting(60, 2, MAX_NODES)
    depth: int = setting(7, 0, MAX_DEPTH)
    top_k: int = setting(10, 1, MAX_WIDTH)
    _gains: dict[int, deque[float]] = field(init=False, repr=False)  # by depth: the next level's utility over its own
    _depths: deque[int] = field(init=False, repr=False)  # of recent rounds' trees
    _sizes: RecentSizes = field(default_factory=RecentSizes, init=False, repr=False)

    def __post_init__(self) -> None:
        self._depths = deque(maxlen=self.history)
        self._gains = defaultdict(lambda: deque([1.0], self.history))

    def plan(self, round: Round) -> Plan:
        batch = round.batch
        plain_pass = round.verify_seconds(0)
        levels = round.depth(self.depth + 1)
        # A CUDA graph runs every planned level, so plan only one more than recent rounds used.
        if round.table.fixed_shapes:
            levels = min(levels, max(self._depths, default=levels) + 1)
        inputs = {
            "batch": np.array([batch]),
            "gains": np.array([fmean(self._gains[depth + 1]) for depth in range(levels)]),
            "level_costs": round.expand_seconds(batch * np.arange(1, self.top_k + 1)) / plain_pass,
            "verify_costs": round.verify_seconds(batch * np.arange(1, self.total_token)) / plain_pass,
        }

        def finish(trees: list[Tree], record: _Record | None) -> None:
            utilities = list(takewhile(bool, (each.item() for each in record.utilities))) if record else []
            round.reviewers.append(lambda _: self._remember(utilities))
            if record:
                self._sizes.observe(round, batch * int(record.size.item()))

        budget = self._sizes.limit(round, batch * (self.total_token - 1)) // batch
        rule = _Pruning(self.breadth_threshold, self.depth_threshold, self.rerank_threshold)
        widths = (self.top_k**2,) * levels
        return Plan(
            Query(self.top_k), widths, budget, frontier_width=self.top_k, rule=rule, inputs=inputs, finish=finish
        )

    def _remember(self, utilities: list[float]) -> None:
        for depth, (above, below) in enumerate(pairwise(utilities), 1):
            self._gains[depth].append(below / above)
        self._depths.append(len(utilities))
