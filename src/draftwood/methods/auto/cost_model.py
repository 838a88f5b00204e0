"""The cost model by which `auto` decides how much to draft and to verify. It maximises

    gain = expected_accepted_tokens - rate * (draft_seconds + verify_seconds(n) - verify_seconds(0))

where `n` is the number of draft tokens verified over the whole batch, and `rate` is the long-run average of tokens per
second. A draft token is accepted only if its ancestors are, so `expected_accepted_tokens` is the sum of the `n` highest
path probabilities. `rate * seconds` is the tokens that the time would yield on average, and is called its *price*.

Maximising each round's own tokens per second would not maximise the overall speed, but maximising the gain does.
Every `n` is tried, because the cost table may have steps and dips.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.array_ops import HOST, ArrayOps
from draftwood.core.arrays import Array, Floats
from draftwood.core.calibrated_scores import has_ngrams, ngram_tails, with_ngram_tails
from draftwood.core.plan import Beam, Candidates, Confidences, Frontier, Rule, Selection
from draftwood.drafters.base import Round

MAX_DRAFT_TOKENS = 1024
OPTIMISTIC_RATES = np.array([0.9, 0.05])  # acceptance rates of a good drafter's first and second child
_OPTIMISTIC = float(OPTIMISTIC_RATES[0])


class CostModel:
    """One round's prices, in tokens."""

    def __init__(self, round: Round, rate: float, passes: tuple[float, float]) -> None:
        """`passes` are the drafter's, on average, for the first level and for each further one."""
        self.round = round
        self.rate = rate
        self._passes = passes
        self.row_prices = rate * round.verify_seconds(np.arange(MAX_DRAFT_TOKENS + 1))
        self.row_prices -= self.row_prices[0]

    @cached_property
    def first_level_seconds(self) -> float:
        return self.round.begin_seconds() + (self._passes[0] - 1) * float(self.round.expand_seconds(self.round.batch))

    def level_prices(self, rows: ArrayLike) -> Floats:
        """Of expanding this many nodes of a level."""
        return self.rate * self._passes[1] * self.round.expand_seconds(rows)

    def best_size(self, path_probs: Floats) -> int:
        """How many of these draft tokens to verify."""
        return int(best_size(HOST, HOST.sorted(path_probs), self.row_prices)[0])

    def any_pays(self, path_prob: float) -> bool:
        """Whether any number of draft tokens with this path probability is worth verifying."""
        return self.best_size(np.full(MAX_DRAFT_TOKENS, path_prob)) > 0

    def pays_to_draft(self, roots: Floats, rates: Floats, first_price: float, levels: int) -> bool:
        if roots.sum() * rates[0] - self.row_prices[min(len(roots), MAX_DRAFT_TOKENS)] > first_price:
            return True  # the roots' first children pay by themselves
        price = self.level_prices([len(roots)])
        gains = expansion_gains(HOST, roots[:0], roots, rates, price, np.array([levels]), levels, self.row_prices)
        return bool(gains[0] > first_price - price[0])


def _gains(xp: ArrayOps, ranked: Array, row_prices: Array) -> Array:
    """From verifying the first 1, 2, ... of these descending path probabilities, among which 0 is padding."""
    ranked = ranked[..., : len(row_prices) - 1]
    return xp.where(ranked > 0, ranked.cumsum(-1) - row_prices[1 : ranked.shape[-1] + 1], -math.inf)


def best_size(xp: ArrayOps, ranked: Array, row_prices: Array) -> Array:
    """How many of these descending path probabilities to verify, as an array of one number."""
    return xp.concat([row_prices[:1], _gains(xp, ranked, row_prices)]).argmax(axis=0, keepdims=True)


def expansion_gains(
    xp: ArrayOps, known: Array, parents: Array, rates: Array, price: Array, left: Array, most: int, row_prices: Array
) -> Array:
    """The most that drafting further levels below `parents` is expected to add to the gain, as an array of one number.

    `known` and `parents` are path probabilities: of all nodes drafted so far, and of those to expand. `rates` are the
    acceptance rates of a first and a second child. Each level has the `price`, and `left` remain, which is at `most`
    that many. Several depths are tried, because a big tree may repay a jump in the verification cost that a small one
    cannot.
    """
    depths = xp.arange(most)
    tries = xp.concat([xp.arange(3) ** 2, left])  # 0, 1, 4 or all levels
    decay = (depths < tries[:, None]) * rates[:1] ** depths
    descendants = (decay[:, :, None] * (rates[:, None] * parents).reshape(-1)).reshape(len(tries), -1)
    nodes = xp.concat([known + 0 * tries[:, None], descendants], 1)  # `known` again for each try
    gains = xp.max(_gains(xp, xp.sorted(nodes), row_prices))[:, 0].clip(min=0) - price * tries
    return xp.max(xp.where(tries <= left, gains, -math.inf)[1:]) - gains[:1]


class GainRecord(NamedTuple):
    """What `auto` learns from, once the round has been verified."""

    level_prices: list[Array]  # paid to expand each level
    confidences: list[Confidences]  # by level
    # These three are the `Candidates`' fields, without the tails of n-gram drafts.
    tokens: Array
    parents: Array
    scores: Array
    ngram_drafted: Array | None  # as in `calibrated_scores`


@dataclass(frozen=True)
class GainRule(Rule):
    """`auto`'s decisions within a round: draft while another step raises the expected gain, then verify the best size.

    Its inputs, besides those of calibrated scores:

    row_prices    of verifying 0, 1, ... draft tokens
    level_prices  of expanding 0, 1, ... nodes
    rates         the recent acceptance rates of a first and a second child
    depth         the most that any request can use
    """

    prunes: bool

    def frontier(self, beam: Beam) -> Frontier | None:
        xp, inputs = beam.xp, beam.inputs
        most = len(beam.plan.level_widths) - len(beam.levels)  # further levels
        if not (self.prunes and most):
            return None
        if beam.kernels:
            return Frontier(*beam.kernels.gain_frontier(beam, most, _OPTIMISTIC))
        newest = xp.exp(beam.levels[-1].scores)
        known = xp.exp(beam.scores).reshape(-1)
        needs_row = newest > 0 if beam.looked_ahead is None else (newest > 0) & ~beam.looked_ahead
        if has_ngrams(beam):
            known = xp.concat([known, ngram_tails(beam)[0].reshape(-1)])
        order = xp.order(newest.reshape(-1))
        ranked = newest.reshape(-1)[order]
        rows = needs_row.reshape(-1)[order].cumsum(0)
        prices = inputs.level_prices[rows]

        # Expand a node only if its best child could, optimistically, make the verified tree and repay the drafter row.
        hoped = ranked * _OPTIMISTIC
        optimistic = xp.sorted(xp.concat([known, hoped]))
        size = best_size(xp, optimistic, inputs.row_prices)
        cut = xp.where(size > 0, optimistic[size - 1], math.inf)
        promising = (hoped >= xp.minimum(cut, hoped[:1])) & (ranked > 0)
        gains = xp.where(promising, (ranked * inputs.rates[:1]).cumsum(0) - prices, -math.inf)
        last = gains.argmax(axis=0, keepdims=True)

        parents = ranked * (xp.arange(len(ranked)) <= last)
        left = inputs.depth - len(beam.levels)
        pays = expansion_gains(xp, known, parents, inputs.rates, prices[last], left, most, inputs.row_prices) > 0
        # A free step is taken if anything from it could be verified.
        goes_on = xp.where(rows[last] > 0, pays, ranked[:1] >= cut * _OPTIMISTIC) & (ranked[:1] > 0) & (left > 0)
        return Frontier((newest >= ranked[last]).sum(1) * goes_on, estimate=prices[last] * goes_on)

    def select(self, beam: Beam, candidates: Candidates) -> Selection:
        xp = beam.xp
        drafted = beam.inputs.ngram_drafted if has_ngrams(beam) else None
        record = GainRecord(
            beam.estimates, beam.confidences, candidates.tokens, candidates.parents, candidates.scores, drafted
        )
        if has_ngrams(beam):
            candidates = with_ngram_tails(beam, candidates)
        if not (nodes := candidates.scores.shape[1] - 1):
            return Selection(candidates, record=record)
        probs = xp.exp(candidates.scores[:, 1:]).reshape(-1)
        order = xp.order(probs)
        taken = xp.arange(len(order)) < best_size(xp, probs[order], beam.inputs.row_prices)
        return Selection(candidates, xp.sum_by(order // nodes, taken, len(candidates.scores)), record)
