"""Growing a batch of trees a level at a time: the steps that every method is built from."""

import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.beam import Beam, Nodes
from draftwood.core.drafting import Children, Level, Query, Round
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
    """Call `deepen` and `narrow` in turn, then `trees`. Calling `ahead` first lets a GPU grow all levels at once."""

    def __init__(self, round: Round, query: Query, depth: int | None = None) -> None:
        self._round, self._query = round, query
        self._depth = round.depth(depth)
        limits = [min(self._depth, request.max_depth) for request in round.requests]
        self._depth_limits, self._least_limit = np.array(limits)[:, None], min(limits)
        self.max_depth = max(limits)  # less when every request is about to end
        self.levels: list[Nodes] = []
        self.proposals: list[Children] = []  # what each level was chosen from
        self._ahead: deque[tuple[Children, Nodes]] | None = None
        self._rows = np.arange(len(round.requests))[:, None]
        # The frontier: the nodes that the next `deepen` expands. It starts as the roots.
        self._paths = np.zeros((len(round.requests), 1, 0), np.int64)
        self._scores: Floats = np.where(self._depth_limits > 0, 0.0, -np.inf)
        self.scores = self._scores[:, :0]  # of every draft token so far, level after level: [requests, nodes]

    @property
    def depths(self) -> Ints:
        """The depth of each column of `scores`."""
        return np.arange(1, len(self.levels) + 1).repeat([level.tokens.shape[1] for level in self.levels])

    def ahead(self, keep: int | Sequence[int], width: int | None = None) -> bool:
        """Grow all levels in advance if the drafter can do so on its device, and return whether it did.

        `keep` is what `deepen` will be given: one number, or one per depth. `width` is the most that `narrow` will
        leave. If this returns true, `deepen` only hands out the finished levels, and `narrow` does nothing.
        """
        round, drafter = self._round, self._round.drafter
        if not (drafter.grows_on_device and self.max_depth > 0):
            return False
        # The shapes ignore requests that are about to end, so that one CUDA graph serves every round.
        keeps = ((keep,) * self._depth if isinstance(keep, int) else tuple(keep))[: self._depth]
        beam, started = Beam(keeps, width or max(keeps)), time.perf_counter()
        grown = drafter.grow_on_device(round.requests, self._query, beam)
        round.draft_wall_seconds += time.perf_counter() - started
        if grown is None:
            return False
        stepped = self._query.corrected or not round.drafter.block_depth
        round.draft_rows += [round.batch * size for size in beam.frontiers(self._query.top_k)[: None if stepped else 1]]
        round.first_draft_tokens, self._ahead = grown[0][0].tokens[:, 0, 0], deque(grown[: self.max_depth])
        return True

    def _add(self, children: Children, level: Nodes) -> None:
        self.proposals.append(children)
        self.levels.append(level)
        self.scores = np.concatenate([self.scores, level.scores], axis=1)

    def deepen(self, keep: int, rescore: Callable[[Children, Bools], Floats] | None = None) -> bool:
        """Add a level: each request's `keep` best children of the frontier. False if there were none.

        A child's score is its parent's plus its own log-probability, or what `rescore` gives in its place
        from the children and the mask of expanded nodes.
        """
        if self._ahead is not None:
            assert rescore is None, "levels that were grown ahead are ranked already"
            if more := bool(self._ahead):
                self._add(*self._ahead.popleft())
            return more
        live = self._scores > -np.inf
        if not live.any():
            return False
        above = self.levels[-1] if self.levels else None
        if above is None:
            children = self._round.begin(self._query)
        else:
            children = self._round.expand(Level(self._paths, above.parents[:, : live.shape[1]], live), self._query)
        steps = children.logprobs if rescore is None else rescore(children, live)
        # Steps are capped at 0, or a child could sort before its parent.
        scores = (self._scores[:, :, None] + np.minimum(steps, 0)).reshape(len(live), -1)
        chosen = _best_of_many(scores, keep)
        parents, ranks = np.divmod(chosen, steps.shape[2])
        logprobs = children.logprobs[self._rows, parents, ranks]
        if above is not None:
            logprobs = logprobs + above.logprobs[self._rows, parents]
        level = Nodes(children.tokens[self._rows, parents, ranks], parents, ranks, scores[self._rows, chosen], logprobs)
        self._add(children, level)
        self._paths = np.concatenate([self._paths[self._rows, parents], level.tokens[:, :, None]], axis=2)
        self._scores = level.scores
        if len(self.levels) >= self._least_limit:
            self._scores = np.where(self._depth_limits > len(self.levels), level.scores, -np.inf)
        return bool(level.scores.max() > -np.inf)

    def narrow(self, widths: ArrayLike) -> None:
        """Expand only the best `widths` nodes of the newest level: one number, or one per request."""
        if self._ahead is not None:
            return
        limits = np.asarray(widths).reshape(-1, 1)
        widest = int(limits.max())
        self._paths, self._scores = self._paths[:, :widest], self._scores[:, :widest]
        if len(limits) > 1:
            self._scores = np.where(np.arange(self._scores.shape[1]) < limits, self._scores, -np.inf)

    def best_first(self, budget: int) -> list[Tree]:
        """The trees that a best-first search would pop. Only a node that beats the worst of them is expanded."""
        grown = self.ahead(budget)
        while self.deepen(keep=budget):
            if not grown and (surplus := self.scores.shape[1] - budget) >= 0:
                worst = np.partition(self.scores, surplus, axis=1)[:, surplus, None]
                self.narrow((self.levels[-1].scores > worst).sum(axis=1))
        return self.trees(budget)

    def trees(self, sizes: ArrayLike, scores: Floats | None = None) -> list[Tree]:
        """Each request's best `sizes` nodes: by their own scores, or by `scores`, which never rise along a path."""
        if not self.levels:
            return self._round.root_only()
        # Column 0 is the root, and the levels follow in order, so that a parent wins a tie with its child.
        widths = [1] + [level.tokens.shape[1] for level in self.levels]
        starts, depths = np.cumsum([0, *widths]), np.repeat(np.arange(len(widths)), widths)
        roots = np.array([[request.tokens[-1]] for request in self._round.requests])
        zeros = np.zeros(roots.shape)
        tokens = np.concatenate([roots, *(level.tokens for level in self.levels)], axis=1)
        parents = np.concatenate(
            [0 * roots, *(level.parents + starts[i] for i, level in enumerate(self.levels))], axis=1
        )
        logprobs = np.concatenate([zeros, *(level.logprobs for level in self.levels)], axis=1)
        scores = np.concatenate([zeros, self.scores if scores is None else scores], axis=1)
        counts = np.minimum(np.add(sizes, 1), (scores > -np.inf).sum(axis=1))
        trees = []
        for row, ranked in enumerate(best_columns(scores, int(counts.max()))):
            kept = ranked[: counts[row]]
            renumbered = np.empty(len(depths), np.int64)
            renumbered[kept] = np.arange(len(kept))
            new_parents = renumbered[parents[row, kept]]
            new_parents[0] = -1
            trees.append(Tree(tokens[row, kept], new_parents, depths[kept], scores[row, kept], logprobs[row, kept]))
        return trees
