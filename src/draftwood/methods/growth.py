"""Growing a batch of trees on the host, a level at a time: by a plan, or as a method's `build` directs."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from draftwood.backends.host import search_kernels
from draftwood.core.array_ops import HOST
from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.calibrated_scores import calibrated_scores
from draftwood.core.drafting import Children, Level, Query
from draftwood.core.plan import Beam, Candidates, Confidences, Nodes, Plan
from draftwood.core.tree import Tree
from draftwood.drafters.base import Round

_FULL_SORT_LIMIT = 256  # columns; beyond this, partitioning first is faster


def _best_columns(scores: Floats, count: int) -> Ints:
    """Each row's `count` highest, best first; the earlier column wins a tie."""
    return (-scores).argsort(axis=1, kind="stable")[:, :count]


def _best_of_many(scores: Floats, count: int) -> Ints:
    """`_best_columns` with ties in any order, which is quicker where few of many are kept."""
    if scores.shape[1] <= max(count, _FULL_SORT_LIMIT):
        return _best_columns(scores, count)
    rows = np.arange(len(scores))[:, None]
    kept = scores.argpartition(-count, axis=1)[:, -count:]
    return kept[rows, (-scores[rows, kept]).argsort(axis=1)]


class Growth(Beam):
    """Call `deepen` and `narrow` in turn, then `trees`. Or give it a plan, and call `run`."""

    def __init__(self, round: Round, query: Query, depth: int | None = None, *, plan: Plan | None = None) -> None:
        plan = plan or Plan(query, (), 0)
        super().__init__(plan, HOST, {**plan.inputs, **plan.by_request})
        self.kernels = search_kernels()
        self._round = round
        self._query = query
        limits = [min(round.depth(depth), request.max_depth) for request in round.requests]
        self._depth_limits = np.array(limits)[:, None]
        self._min_depth_limit = min(limits)
        self._rows = np.arange(len(round.requests))[:, None]
        # The frontier: the nodes that the next `deepen` expands. It starts as the roots.
        self._paths = np.zeros((len(round.requests), 1, 0), np.int64)
        self._frontier_scores: Floats = np.where(self._depth_limits > 0, 0.0, -np.inf)
        self.scores = self._frontier_scores[:, :0]

    @property
    def depths(self) -> Ints:
        """The depth of each column of `scores`."""
        return np.arange(1, len(self.levels) + 1).repeat([level.tokens.shape[1] for level in self.levels])

    def deepen(self, keep: int, rescore: Callable[[Children, Bools], Floats] | None = None) -> bool:
        """Add a level: each request's `keep` best children of the frontier. False if there were none.

        A child's score is its parent's plus its own log-probability, or what `rescore` gives in its place
        from the children and the mask of expanded nodes.
        """
        live = self._frontier_scores > -np.inf
        if not live.any():
            return False
        above = self.levels[-1] if self.levels else None
        if above is None:
            children = self._round.begin(self._query)
        else:
            children = self._round.expand(Level(self._paths, above.parents[:, : live.shape[1]], live), self._query)
        rescore = self._calibrated if self.plan.calibrated else rescore
        steps = children.logprobs if rescore is None else rescore(children, live)
        # Steps are capped at 0, or a child could sort before its parent.
        scores = (self._frontier_scores[:, :, None] + np.minimum(steps, 0)).reshape(len(live), -1)
        chosen = _best_of_many(scores, keep)
        parents, places = np.divmod(chosen, steps.shape[2])  # a place among the parent's children
        logprobs = children.logprobs[self._rows, parents, places]
        if above is not None:
            logprobs = logprobs + above.logprobs[self._rows, parents]
        level = Nodes(children.tokens[self._rows, parents, places], parents, scores[self._rows, chosen], logprobs)
        free = children.looked_ahead
        self.looked_ahead = None if free is None else free[self._rows, parents, places]
        self.proposals.append(children)
        self.frontiers.append(self._frontier_scores)
        self.levels.append(level)
        self.scores = np.concatenate([self.scores, level.scores], axis=1)
        self._paths = np.concatenate([self._paths[self._rows, parents], level.tokens[:, :, None]], axis=2)
        self._frontier_scores = level.scores
        if len(self.levels) >= self._min_depth_limit:
            self._frontier_scores = np.where(self._depth_limits > len(self.levels), level.scores, -np.inf)
        if self.plan.frontier_width:
            self.narrow(self.plan.frontier_width)
        if self.plan.best_first:
            self._narrow_to_best(self.plan.budget)
        return bool(level.scores.max() > -np.inf)

    def narrow(self, widths: ArrayLike) -> None:
        """Expand only the best `widths` nodes of the newest level: one number, or one per request."""
        limits = np.asarray(widths).reshape(-1, 1)
        widest = int(limits.max())
        self._paths = self._paths[:, :widest]
        self._frontier_scores = self._frontier_scores[:, :widest]
        if len(limits) > 1:
            kept = np.arange(self._frontier_scores.shape[1]) < limits
            self._frontier_scores = np.where(kept, self._frontier_scores, -np.inf)

    def best_first(self, budget: int) -> list[Tree]:
        """The trees that a best-first search would pop. Only a node that beats the worst of them is expanded."""
        while self.deepen(keep=budget):
            self._narrow_to_best(budget)
        return self.trees(budget)

    def trees(self, sizes: ArrayLike, scores: Floats | None = None) -> list[Tree]:
        """Each request's best `sizes` nodes: by their own scores, or by `scores`, which never rise along a path."""
        candidates = self.candidates()
        if scores is not None and self.levels:
            candidates.scores[:, 1:] = scores
        return best_trees(candidates, sizes)

    def _calibrated(self, children: Children, live: Bools) -> Floats:
        expanded = children.expanded(live)
        scores, confidence = calibrated_scores(self, children, expanded)
        self.confidences.append(Confidences(children.tokens, confidence, np.where(expanded, 0, -np.inf)))
        return np.asarray(scores)

    def _narrow_to_best(self, budget: int) -> None:
        """Expand only the nodes that beat the worst of the `budget` best so far."""
        if (surplus := self.scores.shape[1] - budget) >= 0:
            worst = np.partition(self.scores, surplus, axis=1)[:, surplus, None]
            self.narrow((self.levels[-1].scores > worst).sum(axis=1))

    def candidates(self) -> Candidates:
        widths = [1] + [level.tokens.shape[1] for level in self.levels]
        starts = np.cumsum([0, *widths])
        parents = (level.parents + starts[i] for i, level in enumerate(self.levels))
        roots = np.array([[request.tokens[-1]] for request in self._round.requests])
        zeros = np.zeros(roots.shape)
        return Candidates(
            tokens=np.concatenate([roots, *(level.tokens for level in self.levels)], axis=1),
            parents=np.concatenate([0 * roots, *parents], axis=1),
            depths=np.repeat(np.arange(len(widths)), widths) + 0 * roots,
            scores=np.concatenate([zeros, self.scores], axis=1),
            logprobs=np.concatenate([zeros, *(level.logprobs for level in self.levels)], axis=1),
        )


def grow(round: Round, plan: Plan | None) -> list[Tree]:
    if plan is None:
        return round.root_only()
    round = round.acting
    candidates, sizes, record = Growth(round, plan.query, len(plan.level_widths), plan=plan).run()
    trees = best_trees(candidates, plan.budget if sizes is None else np.minimum(sizes, plan.budget))
    plan.finish(trees, record)
    return trees


def best_trees(candidates: Candidates, sizes: ArrayLike) -> list[Tree]:
    """Each request's root and best `sizes` other nodes. A parent has the earlier column, so it wins a tie."""
    counts = np.minimum(np.add(sizes, 1), (candidates.scores > -np.inf).sum(axis=1)).astype(np.int64)
    trees = []
    for row, ranked in enumerate(_best_columns(candidates.scores, int(counts.max()))):
        kept = ranked[: counts[row]]
        tokens, parents, *rest = (each[row, kept] for each in candidates)
        renumbered = np.empty(candidates.tokens.shape[1], np.int64)
        renumbered[kept] = np.arange(len(kept))
        parents = renumbered[parents]
        parents[0] = -1
        trees.append(Tree(tokens, parents, *rest))
    return trees
