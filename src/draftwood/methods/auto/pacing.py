"""When `auto` runs its drafter.

Drafting pauses when the cost model expects no gain from it. An occasional *probe* round then drafts anyway, to see
whether the drafter has become useful again.
"""

from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.drafters.base import Emitted, Round
from draftwood.methods.auto.cost_model import MAX_DRAFT_TOKENS, OPTIMISTIC_RATES, CostModel

_HORIZON = 256  # tokens that an answer is assumed to have left, unless its limit is nearer
_RATE_DECAY = 0.97  # per round
_PRIOR_ROUNDS = 2.0  # the weight of the first estimate of the rate
_PROBE_SHARE = 0.01  # of time, spent on probes
_BEATEN_PROBE_SHARE = 0.002  # the same, with their prefill, where `lookup` does better than the drafter
_CATCH_UP_SHARE = 0.02  # of time, spent on the prefill that probes need
# A batch is *saturated* if its drafter is paused and no draft token with this path probability would pay.
_SATURATED_PROB = 0.5
_BACKOFF_ROUNDS = 8
_LEAST_PASSES = 0.7  # that a level is priced at. Lookahead makes some free, but not the one that is being decided
_PASSES_WEIGHT = 0.1  # of one round in the moving averages
# In a batch, a plan must beat plain decoding by this much. A thinner gain is often none, since hurrying the easy
# requests leaves the others in a smaller and less efficient batch.
_BATCH_MARGIN = 1.2


@dataclass(frozen=True)
class Backoff:
    """A decision not to draft is reused for some rounds, since deciding takes a good part of a GPU pass's time."""

    rounds: int = 0  # left
    batch: int = 0  # the batch size that it holds for
    seconds: float = 0.0  # per round
    ngrams_pay: bool = False
    saturated: bool = False

    @classmethod
    def start(cls, cost_model: CostModel, ngrams_pay: bool) -> "Backoff":
        round = cost_model.round
        saturated = round.batch > 1 and not cost_model.any_pays(_SATURATED_PROB)
        return cls(_BACKOFF_ROUNDS, round.batch, float(round.verify_seconds(0)), ngrams_pay, saturated)


NO_BACKOFF = Backoff()


@dataclass
class Pacing:
    """Each round works on a copy, which replaces the original once that round has been verified."""

    # (Batch size, `predicting`) -> decaying sums of tokens emitted and of seconds by the cost table.
    progress: dict[tuple[int, bool], Floats] = field(default_factory=dict)
    # Whether the round drafts from a `prediction`. Such rounds are so fast that, in one shared rate, they would make
    # the drafter look too slow for the text that the prediction lacks.
    predicting: bool = False
    speedup: float = 1.0  # the latest, which a new batch size starts from
    paused_seconds: float = 0.0  # since the drafter last ran
    prefill_debt: float = 0.0  # seconds that probes spent on the drafter's backlog
    passes: tuple[float, float] = (1, 1)  # moving averages, as `CostModel` takes them
    backoff: Backoff = NO_BACKOFF
    probing: bool = False  # whether the round drafts only to check on the drafter

    def for_round(self, predicting: bool) -> "Pacing":
        return replace(self, progress=dict(self.progress), probing=False, predicting=predicting)

    def rate(self, round: Round) -> float:
        """The long-run tokens per second at this batch size."""
        plain_rate = round.batch / float(round.verify_seconds(-round.other_rows))
        prior = _PRIOR_ROUNDS * round.batch * np.array([self.speedup, 1 / plain_rate])
        tokens, seconds = self.progress.setdefault((round.batch, self.predicting), prior)
        if not self.predicting:
            self.speedup = max(1.0, float(tokens / seconds) / plain_rate)
        return max(plain_rate * (_BATCH_MARGIN if round.batch > 1 else 1), float(tokens / seconds))

    def stay_paused(self) -> None:
        """Spend one round of the back-off."""
        self.backoff = replace(self.backoff, rounds=self.backoff.rounds - 1)
        self.paused_seconds += self.backoff.seconds

    def should_draft(self, cost_model: CostModel, roots: Floats, rates: Floats, levels: int, beaten: bool) -> bool:
        """`roots` is each request's chance of needing the drafter. If `lookup` has `beaten` it, only probes draft."""
        round = cost_model.round
        if not levels or beaten or not cost_model.pays_to_draft(roots, rates, _first_price(cost_model), levels):
            self.paused_seconds += float(round.verify_seconds(0))
            due = levels and self._probe_is_due(cost_model, beaten)
            if not (due and cost_model.pays_to_draft(roots, OPTIMISTIC_RATES, _first_price(cost_model), levels)):
                return False
            self.probing = True
        owed = max(0.0, self.prefill_debt - _CATCH_UP_SHARE * self.paused_seconds)
        self.prefill_debt = owed + _prefill_seconds(round, _backlog(round)) if self.probing else 0.0
        self.paused_seconds = 0.0
        return True

    def count_passes(self, level_passes: list[int]) -> None:
        """A level may take several passes with another tokenizer, and none with lookahead."""
        first, later = self.passes
        self.passes = _averaged(first, level_passes[:1], 1), _averaged(later, level_passes[1:], _LEAST_PASSES)

    def count_tokens(self, emitted: Emitted, seconds: float) -> None:
        key = len(emitted), self.predicting
        self.progress[key] = _RATE_DECAY * self.progress[key] + (sum(map(len, emitted)), seconds)

    def _probe_is_due(self, cost_model: CostModel, beaten: bool) -> bool:
        """Whether the pause has lasted long enough to keep probes within their shares of the time."""
        round, step = cost_model.round, cost_model.first_level_seconds
        if beaten:
            spare = self.paused_seconds * _BEATEN_PROBE_SHARE - step
            return spare >= 0 and spare >= _prefill_seconds(round, _backlog(round))
        # A probe's prefill is charged to the pause after it, since a batch's backlog can outgrow the allowance.
        paid_off = self.paused_seconds * _CATCH_UP_SHARE >= self.prefill_debt
        return self.paused_seconds * _PROBE_SHARE >= step and (paid_off or not _backlog(round))


def _averaged(average: float, latest: list[int], least: float) -> float:
    return max(least, average + _PASSES_WEIGHT * (fmean(latest) - average)) if latest else average


def _first_price(cost_model: CostModel) -> float:
    return cost_model.rate * (cost_model.first_level_seconds + _amortised_prefill(cost_model))


def _amortised_prefill(cost_model: CostModel) -> float:
    """Seconds for the drafter to prefill its backlog, spread over the rounds that could repay them."""
    round = cost_model.round
    rows = sum(round.drafter.backlog(each) / min(each.max_depth + 1, _HORIZON) for each in round.requests)
    if not rows:
        return 0.0
    # `rows` is the share per emitted token, and a round emits about two. The caller multiplies by the rate, which
    # already includes the speedup, so that is divided out.
    speedup = cost_model.rate * float(round.verify_seconds(0)) / round.batch
    return max(1, 2 / speedup) * _prefill_seconds(round, rows)


def _backlog(round: Round) -> int:
    return sum(map(round.drafter.backlog, round.requests))


def _prefill_seconds(round: Round, tokens: float) -> float:
    return tokens * float(round.expand_seconds(MAX_DRAFT_TOKENS)) / MAX_DRAFT_TOKENS
