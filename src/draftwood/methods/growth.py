"""Growing a batch of trees on the host, a level at a time. Plug-ins and the host's execution of plans use this."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.drafting import Children, Level, Query, Round
from draftwood.core.plan import Nodes, Pool
from draftwood.core.tree import Tree

_FULL_SORT_LIMIT = 256  # columns; beyond this, partitioning first is faster


def best_columns(scores: Floats, count: int) -> Ints:
    """Each row's `count` highest, best first; the earlier column wins a tie."""
    return (-scores).argsort(axis=1, kind="stable")[:, :count]


def _best_of_many(scores: Floats, count: int) -> Ints:
    """`best_columns` with ties in any order, which is quicker where few of many are kept."""
    if scores.shape[1] <= max(count, _FULL_SORT_LIMIT):
        return best_columns(scores, count)
    rows = np.arange(len(scores))[:, None]
    kept = scores.argpartition(-count, axis=1)[:, -count:]
    return kept[rows, (-scores[rows, kept]).argsort(axis=1)]


class Growth:
    """Call `deepen` and `narrow` in turn, then `trees`."""

    def __init__(self, round: Round, query: Query, depth: int | None = None) -> None:
        self._round, self._query = round, query
        limits = [min(round.depth(depth), request.max_depth) for request in round.requests]
        self._depth_limits, self._min_depth_limit = np.array(limits)[:, None], min(limits)
        self.max_depth = max(limits)  # less when every request is about to end
        self.levels: list[Nodes] = []
        self.proposals: list[Children] = []  # what each level was chosen from
        self._rows = np.arange(len(round.requests))[:, None]
        # The frontier: the nodes that the next `deepen` expands. It starts as the roots.
        self._paths = np.zeros((len(round.requests), 1, 0), np.int64)
        self.frontier_scores: Floats = np.where(self._depth_limits > 0, 0.0, -np.inf)
        self.scores = self.frontier_scores[:, :0]  # of every draft token so far, level after level: [requests, nodes]

    @property
    def depths(self) -> Ints:
        """The depth of each column of `scores`."""
        return np.arange(1, len(self.levels) + 1).repeat([level.tokens.shape[1] for level in self.levels])

    def deepen(self, keep: int, rescore: Callable[[Children, Bools], Floats] | None = None) -> bool:
        """Add a level: each request's `keep` best children of the frontier. False if there were none.

        A child's score is its parent's plus its own log-probability, or what `rescore` gives in its place
        from the children and the mask of expanded nodes.
        """
        live = self.frontier_scores > -np.inf
        if not live.any():
            return False
        above = self.levels[-1] if self.levels else None
        if above is None:
            children = self._round.begin(self._query)
        else:
            children = self._round.expand(Level(self._paths, above.parents[:, : live.shape[1]], live), self._query)
        steps = children.logprobs if rescore is None else rescore(children, live)
        # Steps are capped at 0, or a child could sort before its parent.
        scores = (self.frontier_scores[:, :, None] + np.minimum(steps, 0)).reshape(len(live), -1)
        chosen = _best_of_many(scores, keep)
        parents, ranks = np.divmod(chosen, steps.shape[2])
        logprobs = children.logprobs[self._rows, parents, ranks]
        if above is not None:
            logprobs = logprobs + above.logprobs[self._rows, parents]
        level = Nodes(children.tokens[self._rows, parents, ranks], parents, scores[self._rows, chosen], logprobs)
        self.proposals.append(children)
        self.levels.append(level)
        self.scores = np.concatenate([self.scores, level.scores], axis=1)
        self._paths = np.concatenate([self._paths[self._rows, parents], level.tokens[:, :, None]], axis=2)
        self.frontier_scores = level.scores
        if len(self.levels) >= self._min_depth_limit:
            self.frontier_scores = np.where(self._depth_limits > len(self.levels), level.scores, -np.inf)
        return bool(level.scores.max() > -np.inf)

    def narrow(self, widths: ArrayLike) -> None:
        """Expand only the best `widths` nodes of the newest level: one number, or one per request."""
        limits = np.asarray(widths).reshape(-1, 1)
        widest = int(limits.max())
        self._paths, self.frontier_scores = self._paths[:, :widest], self.frontier_scores[:, :widest]
        if len(limits) > 1:
            kept = np.arange(self.frontier_scores.shape[1]) < limits
            self.frontier_scores = np.where(kept, self.frontier_scores, -np.inf)

    def best_first(self, budget: int) -> list[Tree]:
        """The trees that a best-first search would pop. Only a node that beats the worst of them is expanded."""
        while self.deepen(keep=budget):
            self.narrow_to_best(budget)
        return self.trees(budget)

    def trees(self, sizes: ArrayLike, scores: Floats | None = None) -> list[Tree]:
        """Each request's best `sizes` nodes: by their own scores, or by `scores`, which never rise along a path."""
        pool = self.pool()
        if scores is not None and self.levels:
            pool.scores[:, 1:] = scores
        return best_trees(pool, sizes)

    def narrow_to_best(self, budget: int) -> None:
        """Expand only the nodes that beat the worst of the `budget` best so far."""
        if (surplus := self.scores.shape[1] - budget) >= 0:
            worst = np.partition(self.scores, surplus, axis=1)[:, surplus, None]
            self.narrow((self.levels[-1].scores > worst).sum(axis=1))

    def pool(self) -> Pool:
        widths = [1] + [level.tokens.shape[1] for level in self.levels]
        starts, depths = np.cumsum([0, *widths]), np.repeat(np.arange(len(widths)), widths)
        roots = np.array([[request.tokens[-1]] for request in self._round.requests])
        zeros, parents = np.zeros(roots.shape), (level.parents + starts[i] for i, level in enumerate(self.levels))
        return Pool(
            tokens=np.concatenate([roots, *(level.tokens for level in self.levels)], axis=1),
            parents=np.concatenate([0 * roots, *parents], axis=1),
            depths=depths + 0 * roots,
            scores=np.concatenate([zeros, self.scores], axis=1),
            logprobs=np.concatenate([zeros, *(level.logprobs for level in self.levels)], axis=1),
        )


def best_trees(pool: Pool, sizes: ArrayLike) -> list[Tree]:
    """Each request's root and best `sizes` other nodes. A parent has the earlier column, so it wins a tie."""
    counts = np.minimum(np.add(sizes, 1), (pool.scores > -np.inf).sum(axis=1)).astype(np.int64)
    trees = []
    for row, ranked in enumerate(best_columns(pool.scores, int(counts.max()))):
        kept = ranked[: counts[row]]
        tokens, parents, *rest = (each[row, kept] for each in pool)
        renumbered = np.empty(pool.tokens.shape[1], np.int64)
        renumbered[kept] = np.arange(len(kept))
        parents = renumbered[parents]
        parents[0] = -1
        trees.append(Tree(tokens, parents, *rest))
    return trees
