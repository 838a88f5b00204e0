"""CAST (arXiv 2510.26577): EAGLE's tree, with its breadth, depth and size each pruned by measured cost."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.core.drafting import Method, Query, Round
from draftwood.core.tree import Tree
from draftwood.methods.growth import Growth
from draftwood.methods.settings import MAX_DEPTH, MAX_NODES, MAX_WIDTH, setting


def select(utility: Floats, cost: Floats, threshold: float) -> int:
    """The paper's Algorithm 1: the most nodes whose gain over every smaller count is `threshold` times its cost."""
    return len(utility) - int((utility - threshold * cost)[::-1].argmax())


def _utility(ranked_scores: Floats) -> Floats:
    """The batch's mean expected tokens from its first 1, 2, ... nodes."""
    utility: Floats = np.exp(ranked_scores).sum(axis=0).cumsum() / len(ranked_scores)
    return utility


@dataclass
class Cast(Method):
    needs_costs = True

    breadth_threshold: float = setting(4.0, 0)
    depth_threshold: float = setting(3.0, 0)
    rerank_threshold: float = setting(2.5, 0)
    history: int = setting(10, 1, 10**6)  # rounds of gains remembered per depth
    # Caps, which mean what they do in `eagle`.
    total_token: int = setting(60, 2, MAX_NODES)
    depth: int = setting(7, 0, MAX_DEPTH)
    top_k: int = setting(10, 1, MAX_WIDTH)
    _gains: dict[int, deque[float]] = field(init=False, repr=False)
    _depths: deque[int] = field(init=False, repr=False)  # of recent rounds' trees

    def __post_init__(self) -> None:
        self._depths = deque(maxlen=self.history)
        self._gains = defaultdict(lambda: deque([1.0], self.history))

    def build(self, round: Round) -> list[Tree]:
        growth = Growth(round, Query(self.top_k), self.depth + 1)
        plain_pass = round.verify_seconds(0)
        level_costs = round.expand_seconds(round.batch * np.arange(1, self.top_k + 1)) / plain_pass
        # A CUDA graph cannot stop half way, so it drafts one level more than the last few rounds used.
        levels = min(self.depth + 1, max(self._depths, default=self.depth) + 1)
        growth.ahead([self.top_k**2] * levels, self.top_k)
        utility_above, gains = 0.0, dict[int, float]()
        while growth.deepen(keep=self.top_k**2):
            depth, utility = len(growth.levels), _utility(growth.levels[-1].scores[:, : self.top_k])
            breadth = select(utility, level_costs[: len(utility)], self.breadth_threshold)
            if utility_above:
                gains[depth - 1] = utility[breadth - 1] / utility_above
            utility_above = float(utility[breadth - 1])
            if fmean(self._gains[depth]) * utility_above < self.depth_threshold * level_costs[breadth - 1]:
                break
            growth.narrow(breadth)
        round.reviewers.append(lambda _: self._remember(gains, len(growth.levels)))
        if not growth.levels:
            return round.root_only()
        utility = _utility(np.sort(growth.scores, axis=1)[:, : -self.total_token : -1])
        costs = round.verify_seconds(round.batch * np.arange(1, len(utility) + 1)) / plain_pass
        return growth.trees(select(utility, costs, self.rerank_threshold))

    def _remember(self, gains: dict[int, float], levels: int) -> None:
        for depth, gain in gains.items():
            self._gains[depth].append(gain)
        self._depths.append(levels)
