"""Growing a batch of trees a level at a time: the steps that every method is built from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.drafting import DEFAULT_DEPTH, Children, Level, Query, Round
from draftwood.core.tree import Tree


@dataclass(frozen=True)
class Nodes:
    """One depth's nodes, [requests, nodes], best first. A score of -inf is padding."""

    tokens: Ints
    parents: Ints  # columns of the level above
    scores: Floats
    logprobs: Floats


def best_columns(scores: Floats, count: int) -> Ints:
    """Each row's `count` highest, best first; the earlier column wins a tie."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]


class Growth:
    """Call `deepen` and `narrow` in turn, then `trees`."""

    def __init__(self, round: Round, query: Query, depth: int | None = None) -> None:
        self._round, self._query = round, query
        block = round.drafter.block_depth
        deepest = min(depth, block or depth) if depth else block or DEFAULT_DEPTH
        self._depth_limits = np.array([[min(deepest, request.max_depth)] for request in round.requests])
        self.max_depth = int(self._depth_limits.max())
        self.levels: list[Nodes] = []
        self._rows = np.arange(len(round.requests))[:, None]
        # The frontier: the nodes that the next `deepen` expands. It starts as the roots.
        self._paths = np.zeros((len(round.requests), 1, 0), np.int64)
        self._scores = np.where(self._depth_limits > 0, 0.0, -np.inf)

    @property
    def scores(self) -> Floats:
        """Of every node so far, level after level: [requests, nodes]."""
        return np.concatenate([level.scores for level in self.levels] or [self._scores[:, :0]], axis=1)

    def deepen(self, keep: int, rescore: Callable[[Children, Bools], Floats] | None = None) -> bool:
        """Add a level: each request's `keep` best children of the frontier. False if there were none.

        A child's score is its parent's plus its own log-probability, or what `rescore` gives in its place
        from the children and the mask of expanded nodes.
        """
        live = self._scores > -np.inf
        if not live.any():
            return False
        above = self.levels[-1] if self.levels else None
        if above is None:
            children = self._round.begin(self._query)
        else:
            children = self._round.expand(Level(self._paths, above.parents[:, : live.shape[1]], live), self._query)
        steps = children.logprobs if rescore is None else rescore(children, live)
        # A rise could sort a child before its parent.
        scores = (self._scores[:, :, None] + np.minimum(steps, 0)).reshape(len(live), -1)
        chosen = best_columns(scores, keep)
        parents, ranks = np.divmod(chosen, steps.shape[2])
        logprobs = children.logprobs[self._rows, parents, ranks]
        if above is not None:
            logprobs = logprobs + above.logprobs[self._rows, parents]
        level = Nodes(children.tokens[self._rows, parents, ranks], parents, scores[self._rows, chosen], logprobs)
        self.levels.append(level)
        self._paths = np.concatenate([self._paths[self._rows, parents], level.tokens[:, :, None]], axis=2)
        self._scores = np.where(self._depth_limits > len(self.levels), level.scores, -np.inf)
        return bool((level.scores > -np.inf).any())

    def narrow(self, widths: ArrayLike) -> None:
        """Expand only the best `widths` nodes of the newest level: one number, or one per request."""
        limits = np.reshape(widths, (-1, 1))
        widest = int(limits.max())
        self._paths, scores = self._paths[:, :widest], self._scores[:, :widest]
        self._scores = np.where(np.arange(scores.shape[1]) < limits, scores, -np.inf)

    def trees(self, sizes: ArrayLike, depth_bonus: float = 0.0) -> list[Tree]:
        """Each request's best `sizes` guesses, by score plus `depth_bonus` per level."""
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
        scores = np.concatenate([zeros, self.scores], axis=1) + depth_bonus * depths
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
