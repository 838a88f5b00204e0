"""CaDDTree (arXiv 2606.01813): DDTree's order, stopped where one more node would lower the round's throughput.

The paper decodes one request. A batch shares one ranking and one stop, since it shares the pass.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from draftwood.core.arrays import Array, Floats
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import Query
from draftwood.core.plan import Beam, Candidates, Frontier, Plan, Rule, Selection
from draftwood.core.tree import Tree
from draftwood.costs.table import Curve
from draftwood.drafters.base import Round
from draftwood.methods.base import MAX_DEPTH, MAX_NODES, Method, RecentSizes, setting

_FIXED_WIDTH = 64  # nodes in each pass of an autoregressive drafter, with fixed shapes


def convex_fit(curve: Curve) -> Curve:
    """For each context, the increasing convex curve that is nearest in least squares."""
    from scipy.optimize import nnls  # slow to import, and no other method needs it

    # Such a curve is a constant plus hinges that open to the right, all with weights of at least 0.
    rows = np.array(curve.rows, np.float64)
    basis = np.column_stack([np.ones(len(rows)), np.maximum(0, rows[:, None] - rows[:-1]) / rows[-1]])
    fits = [basis @ nnls(basis, seconds, maxiter=30 * len(rows))[0] for seconds in curve.seconds]
    return replace(curve, seconds=[fit.tolist() for fit in fits])


@dataclass(frozen=True)
class _GreedyStop(Rule):
    max_budget: int
    prunes: bool

    def frontier(self, beam: Beam) -> Frontier | None:
        """Deeper nodes only raise the throughput, so no child of a node below the current cut can be chosen."""
        if not self.prunes or len(beam.levels) == len(beam.plan.level_widths):
            return None
        ranked, sizes, _ = self._stop(beam)
        taken = beam.xp.arange(ranked.shape[1]) < sizes[:, None]
        worst = -beam.xp.max(beam.xp.where(taken, -ranked, -math.inf))
        return Frontier((beam.levels[-1].scores >= worst).sum(1))

    def select(self, beam: Beam, candidates: Candidates) -> Selection:
        if not beam.levels:
            return Selection(candidates)
        _, sizes, wanted = self._stop(beam)
        return Selection(candidates, sizes, record=wanted)

    def _stop(self, beam: Beam) -> tuple[Array, Array, Array]:
        """Each request's scores from the best down, how many of them to take, and the batch's count with no limit."""
        xp, inputs = beam.xp, beam.inputs
        seconds = inputs.round_seconds
        if self.prunes and len(beam.levels) > 1:
            rows = xp.concat([(each > -math.inf).reshape(1, -1).sum(1) for each in beam.frontiers[1:]])
            seconds = seconds + inputs.expand_seconds[rows].sum()
        ranked = xp.sorted(beam.scores)[:, : self.max_budget]
        order = xp.order(ranked.reshape(-1))
        probs = xp.exp(ranked.reshape(-1)[order])
        before, after = seconds[: len(probs)], seconds[1 : len(probs) + 1]
        improves = (probs > 0) & (probs * before > (inputs.batch + probs.cumsum(0) - probs) * (after - before))
        wanted = (~improves).cumsum(0) == 0
        taken = wanted & (xp.arange(len(probs)) < inputs.limit)
        return ranked, xp.sum_by(order // ranked.shape[1], taken, len(ranked)), wanted.sum(axis=0, keepdims=True)


@dataclass
class CaDDTree(Method):
    needs_costs = True

    max_budget: int = setting(1024, 1, MAX_NODES)
    depth: int | None = setting(None, 1, MAX_DEPTH)
    _fitted: tuple[Curve, Curve] | None = field(default=None, init=False, repr=False)
    _sizes: RecentSizes = field(default_factory=RecentSizes, init=False, repr=False)

    def __post_init__(self) -> None:
        convex_fit(Curve.constant(1))  # so that no round pays for the import

    def plan(self, round: Round) -> Plan:
        if self._fitted is None or self._fitted[0] is not round.table.verify:
            self._fitted = round.table.verify, convex_fit(round.table.verify)
        padded_batch = power_of_two(round.batch)
        fixed = round.table.fixed_shapes
        rows = round.batch + round.other_rows + np.arange(padded_batch * self.max_budget + 1)
        verify = self._fitted[1](rows, round.batch, round.context)
        stepped = not round.drafter.block_depth
        width = self._width(round, verify)
        width = power_of_two(width) if fixed else width
        limit = self._sizes.limit(round, round.batch * self.max_budget)

        def finish(trees: list[Tree], wanted: Array | None) -> None:
            if wanted is not None:
                self._sizes.observe(round, int(wanted.item()))

        plan = Plan(
            Query(top_k=width, corrected=False),
            level_widths=(width,) * round.depth(self.depth),
            budget=min(limit, self.max_budget),
            frontier_width=_FIXED_WIDTH if fixed and stepped else None,
            rule=_GreedyStop(self.max_budget, prunes=not fixed),
            batch_budget=limit,
            finish=finish,
        )
        expand = stepped * round.expand_seconds(np.arange(padded_batch * width + 1))
        expand[0] = 0
        drafting = round.begin_seconds() + fixed * sum(expand[round.batch * n] for n in plan.frontier_sizes(width)[1:])
        inputs = {"batch": np.array([round.batch]), "limit": np.array([limit]), "round_seconds": verify + drafting}
        return replace(plan, inputs=inputs | {"expand_seconds": expand})

    def _width(self, round: Round, verify: Floats) -> int:
        """The widest useful level: its n-th best node has a probability of at most 1 / n, which must cover its cost."""
        drafting = round.begin_seconds() + round.depth(self.depth) * float(round.expand_seconds(round.batch))
        prices = round.batch * np.diff(verify[: self.max_budget + 1]) / (verify[0] + drafting)
        return max(1, int(np.count_nonzero(prices * np.arange(1, self.max_budget + 1) < 1)))
