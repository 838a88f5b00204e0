"""`auto`'s decisions within a round: draft while another step raises the expected gain, then verify the best size."""

import math
from dataclasses import dataclass

import numpy as np

from draftwood.core.arrays import Array
from draftwood.core.calibrated_scores import has_ngrams, ngram_tails, with_ngram_tails
from draftwood.core.plan import Beam, Pool, Rule
from draftwood.methods.auto.cost_model import best_size, expansion_gains

OPTIMISTIC_RATES = np.array([0.9, 0.05])  # acceptance rates of a good drafter's first and second child
_OPTIMISTIC = float(OPTIMISTIC_RATES[0])


@dataclass(frozen=True)
class GainRule(Rule):
    """Its inputs, besides those of calibrated scores:

    row_prices    of verifying 0, 1, ... draft tokens
    level_prices  of expanding 0, 1, ... nodes
    rates         the recent acceptance rates of a first and a second child
    depth         the most that any request can use
    free_depths   by request: how many nodes of its n-gram draft the drafter's lookahead has run already
    """

    prunes: bool

    def frontier(self, beam: Beam) -> Array | None:
        xp, inputs, most = beam.xp, beam.inputs, len(beam.plan.keeps) - len(beam.levels)
        if not (self.prunes and most):
            return None
        newest, known = xp.exp(beam.levels[-1].scores), xp.exp(beam.scores).reshape(-1)
        needs_row = newest > 0
        if has_ngrams(beam):
            known = xp.concat([known, ngram_tails(beam)[0].reshape(-1)])
            on_path = xp.arange(newest.shape[1]) == inputs.ngram_columns[:, len(beam.levels), None]
            needs_row = needs_row & ~(on_path & (inputs.free_depths[:, None] >= len(beam.levels)))
        order = xp.order(newest.reshape(-1))
        ranked, rows = newest.reshape(-1)[order], needs_row.reshape(-1)[order].cumsum(0)
        prices, hoped = inputs.level_prices[rows], ranked * _OPTIMISTIC

        # Expand a node only if its best child could, optimistically, make the verified tree and repay the drafter row.
        optimistic = xp.sorted(xp.concat([known, hoped]))
        size = best_size(xp, optimistic, inputs.row_prices)
        cut = xp.where(size > 0, optimistic[size - 1], math.inf)
        promising = (hoped >= xp.minimum(cut, hoped[:1])) & (ranked > 0)
        gains = xp.where(promising, (ranked * inputs.rates[:1]).cumsum(0) - prices, -math.inf)
        last = gains.argmax(axis=0, keepdims=True)

        parents, left = ranked * (xp.arange(len(ranked)) <= last), inputs.depth - len(beam.levels)
        pays = expansion_gains(xp, known, parents, inputs.rates, prices[last], left, most, inputs.row_prices) > 0
        # A free step is taken if anything from it could be verified.
        goes_on = xp.where(rows[last] > 0, pays, ranked[:1] >= cut * _OPTIMISTIC) & (ranked[:1] > 0) & (left > 0)
        beam.notes["prices"].append(prices[last] * goes_on)
        return (newest >= ranked[last]).sum(1) * goes_on

    def select(self, beam: Beam, pool: Pool) -> tuple[Pool, Array | None]:
        xp, notes = beam.xp, beam.notes
        notes["children"] = [each.tokens for each in beam.proposals]
        if beam.levels:
            notes["pool"] = [pool.tokens, pool.parents, pool.scores]
        if has_ngrams(beam):
            pool, notes["drafted"] = with_ngram_tails(beam, pool), [beam.inputs.ngram_drafted]
        if not (nodes := pool.scores.shape[1] - 1):
            return pool, None
        probs = xp.exp(pool.scores[:, 1:]).reshape(-1)
        order = xp.order(probs)
        taken = xp.arange(len(order)) < best_size(xp, probs[order], beam.inputs.row_prices)
        return pool, xp.sum_by(order // nodes, taken, len(pool.scores))
