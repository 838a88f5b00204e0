"""CaDDTree (arXiv 2606.01813): DDTree's order, stopped where one more node would lower the round's throughput.

The paper decodes one request. A batch shares one ranking and one stop, since it shares the pass.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from draftwood.core.arrays import Floats, Ints
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import Method, Query, Round
from draftwood.core.tree import Tree
from draftwood.costs.table import Curve
from draftwood.methods.growth import Growth
from draftwood.methods.settings import MAX_DEPTH, MAX_NODES, setting

_DEVICE_WIDTH = 64  # nodes expanded per pass, for an autoregressive drafter on a GPU


def convex_fit(curve: Curve) -> Curve:
    """For each context, the increasing convex curve that is nearest in least squares."""
    from scipy.optimize import nnls  # slow to import, and no other method needs it

    # Such a curve is a constant plus hinges that open to the right, all with weights of at least 0.
    rows = np.array(curve.rows, np.float64)
    basis = np.column_stack([np.ones(len(rows)), np.maximum(0, rows[:, None] - rows[:-1]) / rows[-1]])
    fits = [basis @ nnls(basis, seconds, maxiter=30 * len(rows))[0] for seconds in curve.seconds]
    return replace(curve, seconds=[fit.tolist() for fit in fits])


def greedy_stop(probs: Floats, seconds: Floats, batch: int) -> int:
    """How many of the descending `probs` to take, where a round with n of them costs `seconds[n]`."""
    gains = np.concatenate([[batch], probs]).cumsum()[:-1]
    before, after = seconds[: len(probs)], seconds[1 : len(probs) + 1]
    improves = probs * before > gains * (after - before)
    return len(probs) if improves.all() else int(improves.argmin())


@dataclass
class CaDDTree(Method):
    needs_costs = True

    max_budget: int = setting(1024, 1, MAX_NODES)
    depth: int | None = setting(None, 1, MAX_DEPTH)
    _fitted: tuple[Curve, Curve] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        convex_fit(Curve.constant(1))  # so that no round pays for the import

    def build(self, round: Round) -> list[Tree]:
        if self._fitted is None or self._fitted[0] is not round.table.verify:
            self._fitted = round.table.verify, convex_fit(round.table.verify)
        rows = round.batch + round.other_rows + np.arange(round.batch * self.max_budget + 1)
        verify = self._fitted[1](rows, round.batch, round.context)
        width = self._width(round, verify)
        if round.drafter.grows_on_device:  # one CUDA graph per width
            width = power_of_two(width)
        growth = Growth(round, Query(top_k=width, corrected=False), self.depth)
        sizes = np.zeros(round.batch, np.int64)
        grown = growth.ahead(width, None if round.drafter.block_depth else _DEVICE_WIDTH)
        # Deeper nodes only raise the throughput, so no child of a node below the current cut can be chosen.
        while growth.deepen(keep=width):
            if not grown or len(growth.levels) == growth.max_depth:
                sizes, worst = self._stop(growth.scores, verify + round.drafted_seconds())
                growth.narrow((growth.levels[-1].scores >= worst).sum(axis=1))
        return growth.trees(sizes)

    def _width(self, round: Round, verify: Floats) -> int:
        """The widest useful level: its n-th best node has a probability of at most 1 / n, which must cover its cost."""
        drafting = round.begin_seconds() + round.depth(self.depth) * float(round.expand_seconds(round.batch))
        prices = round.batch * np.diff(verify[: self.max_budget + 1]) / (verify[0] + drafting)
        return max(1, int(np.count_nonzero(prices * np.arange(1, self.max_budget + 1) < 1)))

    def _stop(self, scores: Floats, seconds: Floats) -> tuple[Ints, Floats]:
        """Each request's size, and the score of its last node."""
        ranked = np.sort(scores, axis=1)[:, : -self.max_budget - 1 : -1]
        order = (-ranked).argsort(axis=None, kind="stable")
        taken = order[: greedy_stop(np.exp(ranked.ravel()[order]), seconds, len(scores))]
        sizes = np.bincount(taken // ranked.shape[1], minlength=len(scores))
        return sizes, np.where(sizes, ranked[np.arange(len(scores)), sizes - 1], np.inf)[:, None]
