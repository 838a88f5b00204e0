"""The default method, which sizes each round's trees by measured cost. `cost_model.py` states what it maximises.

This file decides whether to draft in each round, and keeps what is learned from round to round.
Drafting pauses when the cost model expects no gain from it. An occasional *probe* round then drafts anyway, to see
whether the drafter has become useful again. A single request gets `lookup`'s trees in the meantime (`fallback.py`).
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.core.drafting import Query
from draftwood.core.ngrams import RecycledPredictions
from draftwood.core.plan import Plan
from draftwood.core.tree import Tree
from draftwood.drafters.base import Emitted, Round
from draftwood.methods.auto.calibration import Calibration
from draftwood.methods.auto.cost_model import MAX_DRAFT_TOKENS, OPTIMISTIC_RATES, CostModel
from draftwood.methods.auto.fallback import Fallback
from draftwood.methods.auto.ngram_draft import NgramCalibrator, NgramDraft, PredictedDraft
from draftwood.methods.auto.search import Search
from draftwood.methods.base import Method

_HORIZON = 256  # tokens that an answer is assumed to have left, unless its limit is nearer
_RATE_DECAY = 0.97  # per round
_PRIOR_ROUNDS = 2.0  # the weight of the first estimate of the rate
_PROBE_SHARE = 0.01  # of time, spent on probes
_FALLBACK_PROBE_SHARE = 0.002  # the same, where `lookup` is known to do better on this kind of text
_CATCH_UP_RATIO = 2  # the time for the prefill that probes need, over that for the probes
_LONG_MATCH = 4  # with fixed shapes or a saturated batch, shorter n-gram matches do not repay the search
# A batch is *saturated* if its drafter is paused and no draft token with this path probability would pay.
_SATURATED_PROB = 0.5
# Its n-gram drafts are short: what one round leaves of a copied passage, the next verifies at a higher probability.
_SATURATED_DEPTH = 4
_MIN_ROW_SHARE = 0.1  # the least share of a drafter step that a row costs, since its logits must be ranked
_BACKOFF_ROUNDS = 8
_LEAST_PREDICTED = 0.25  # a prediction whose next token is less likely than this has lost its place
_LEAST_PASSES = 0.7  # that a level is priced at. Lookahead makes some free, but not the one that is being decided
_PASSES_WEIGHT = 0.1  # of one round in the moving averages
# In a batch, a plan must beat plain decoding by this much. A thinner gain is often none, since hurrying the easy
# requests leaves the others in a smaller and less efficient batch.
_BATCH_MARGIN = 1.2


@dataclass(frozen=True)
class _Backoff:
    """A decision not to draft is reused for some rounds, since deciding takes a good part of a GPU pass's time."""

    rounds: int = 0  # left
    batch: int = 0  # the batch size that it holds for
    seconds: float = 0.0  # per round
    ngrams_pay: bool = False
    saturated: bool = False


_NO_BACKOFF = _Backoff()


@dataclass
class _Pacing:
    """When to draft. Each round works on a copy, which replaces the original once that round has been verified."""

    # (Batch size, `predicting`) -> decaying sums of tokens emitted and of seconds by the cost table.
    progress: dict[tuple[int, bool], Floats] = field(default_factory=dict)
    # Whether the round drafts from a `prediction`. Such rounds are so fast that, in one shared rate, they would make
    # the drafter look too slow for the text that the prediction lacks.
    predicting: bool = False
    speedup: float = 1.0  # the latest, which a new batch size starts from
    paused_seconds: float = 0.0  # since the drafter last ran
    prefill_debt: float = 0.0  # seconds that probes spent on the drafter's backlog
    passes: tuple[float, float] = (1, 1)  # moving averages, as `CostModel` takes them
    backoff: _Backoff = _NO_BACKOFF
    probing: bool = False  # whether the round drafts only to check on the drafter


class Auto(Method):
    needs_costs = True

    def __init__(self) -> None:
        self._calibration = Calibration()
        self._ngram_calibrator = NgramCalibrator()
        self._pacing = _Pacing()
        self._recycled = RecycledPredictions()  # the drafter's
        self._fallback = Fallback()

    def plan(self, round: Round) -> Plan | None:
        predicted = _predicted_drafts(round)
        pacing = replace(self._pacing, progress=dict(self._pacing.progress), probing=False, predicting=bool(predicted))
        backoff = pacing.backoff if pacing.backoff.batch == round.batch else _NO_BACKOFF
        hinted = predicted or any(each.grammar and each.grammar.forced(()) for each in round.requests)
        backing_off = backoff.rounds and not round.other_rows and not hinted
        falls_back = Fallback.applies(round) and not predicted
        if backing_off and falls_back:
            pacing.backoff = replace(backoff, rounds=backoff.rounds - 1)
            pacing.paused_seconds += backoff.seconds
            return self._fallback_plan(round, pacing)
        ngrams = self._ngram_drafts(round, backoff.saturated) if backing_off and backoff.ngrams_pay else {}
        # An n-gram draft ends the back-off, unless the batch is saturated.
        stays_paused = backing_off and (backoff.saturated or not ngrams)
        if stays_paused:
            pacing.backoff = replace(backoff, rounds=backoff.rounds - 1)
            pacing.paused_seconds += backoff.seconds
            if not ngrams:
                round.reviewers.append(partial(self._learn, pacing=pacing, seconds=backoff.seconds, search=None))
                return None

        cost_model = CostModel(round, self._rate(round, pacing), pacing.passes)
        ngrams_pay = not round.drafter.drafts_from_ngrams and cost_model.any_pays(OPTIMISTIC_RATES[0])
        ngrams = (ngrams or self._ngram_drafts(round, backoff.saturated)) if ngrams_pay else {}
        predicted = {row: each for row, each in predicted.items() if row not in ngrams or each.replaces(ngrams[row])}
        lookahead = Query(1, lookahead_threshold=self._lookahead_threshold(round), recycled=self._recycled)
        search = Search(cost_model, self._calibration, ngrams | predicted, lookahead)
        comparison = self._fallback.comparison(cost_model) if falls_back else None
        drafting = False
        if not stays_paused:
            beaten = comparison is not None and not comparison.drafter_wins
            drafting = self._should_draft(cost_model, search.max_depth, pacing, predicted, beaten)
            copying = comparison and comparison.copying  # the passage may end in any round
            backs_off = search.max_depth and not (drafting or predicted or round.other_rows or copying)
            pacing.backoff = _new_backoff(cost_model, ngrams_pay) if backs_off else _NO_BACKOFF
        if comparison and not drafting:
            comparison.on_lookup()
            return self._fallback_plan(round, pacing)

        def on_trees(trees: list[Tree], draft_seconds: float, verify_seconds: float) -> None:
            if comparison:
                comparison.on_tree(trees[0], draft_seconds, ngrams.get(0))
            pacing.passes = _average_passes(pacing.passes, round.level_passes)
            # A round shared with a prefill says nothing about the decoding rate.
            seconds = (draft_seconds + verify_seconds) * (not round.other_rows)
            round.reviewers.append(partial(self._learn, pacing=pacing, seconds=seconds, search=search))

        if pacing.backoff.saturated and not hinted and not search.ngram_rows_pay():
            on_trees([], 0.0, float(round.verify_seconds(0)))
            return None
        return search.plan(drafting, on_trees)

    @cached_property
    def _lookup_method(self) -> "Auto":
        """It is calibrated to `lookup`, as this one is to the drafter."""
        return type(self)()

    def _fallback_plan(self, round: Round, pacing: _Pacing) -> Plan | None:
        delegate = self._fallback.delegate(round)

        def on_trees(trees: list[Tree]) -> None:
            seconds = float(delegate.verify_seconds(len(trees[0]) - 1)) * (not round.other_rows)
            round.reviewers.append(partial(self._learn, pacing=pacing, seconds=seconds, search=None))

        if not (plan := self._lookup_method.plan(delegate)):
            on_trees(round.root_only())
            return None

        def finish(trees: list[Tree], record: object) -> None:
            plan.finish(trees, record)
            on_trees(trees)

        return replace(plan, finish=finish)

    def _learn(self, emitted: Emitted, pacing: _Pacing, seconds: float, search: Search | None) -> None:
        self._pacing = pacing
        if seconds:
            key = len(emitted), pacing.predicting
            pacing.progress[key] = _RATE_DECAY * pacing.progress[key] + (sum(map(len, emitted)), seconds)
        if search:
            search.review(emitted, pacing.probing)

    def _rate(self, round: Round, pacing: _Pacing) -> float:
        """The long-run tokens per second at this batch size."""
        plain_rate = round.batch / float(round.verify_seconds(-round.other_rows))
        prior = _PRIOR_ROUNDS * round.batch * np.array([pacing.speedup, 1 / plain_rate])
        tokens, seconds = pacing.progress.setdefault((round.batch, pacing.predicting), prior)
        if not pacing.predicting:
            pacing.speedup = max(1.0, float(tokens / seconds) / plain_rate)
        return max(plain_rate * (_BATCH_MARGIN if round.batch > 1 else 1), float(tokens / seconds))

    def _ngram_drafts(self, round: Round, saturated: bool) -> dict[int, NgramDraft]:
        shortest = _LONG_MATCH if saturated or round.table.fixed_shapes else 1
        drafts = {
            row: NgramDraft(request, self._ngram_calibrator, _SATURATED_DEPTH if saturated else None)
            for row, request in enumerate(round.requests)
            if request.ngrams.ends_in_match(request.tokens, shortest)
        }
        return {row: draft for row, draft in drafts.items() if draft.tokens}

    def _lookahead_threshold(self, round: Round) -> float:
        """A lookahead row pays if its chance of saving a drafter step exceeds its price as a share of a step."""
        # In a batch, a step is saved only if every request has its nodes ready.
        if round.batch > 1 or round.table.fixed_shapes:
            return np.inf
        one, five = round.expand_seconds([1, 5])
        return max(_MIN_ROW_SHARE, (five - one) / 4 / one) if one else np.inf

    def _should_draft(
        self,
        cost_model: CostModel,
        levels: int,
        pacing: _Pacing,
        predicted: dict[int, PredictedDraft],
        beaten: bool,
    ) -> bool:
        round = cost_model.round
        step = cost_model.first_level_seconds
        roots = np.ones(round.batch)
        for row, draft in predicted.items():  # the drafter can gain only where the prediction is wrong
            roots[row] = 1 - draft.probs[0]
        price = cost_model.rate * (step + _amortised_prefill(cost_model))
        share = _FALLBACK_PROBE_SHARE if beaten else _PROBE_SHARE
        if not (
            levels and not beaten and cost_model.pays_to_draft(roots, self._calibration.child_rates, price, levels)
        ):
            pacing.paused_seconds += float(round.verify_seconds(0))
            if not (
                levels
                and _probe_is_due(round, step + beaten * _prefill_seconds(round, _backlog(round)), pacing, share)
                and cost_model.pays_to_draft(roots, OPTIMISTIC_RATES, price, levels)
            ):
                return False
            pacing.probing = True
        owed = max(0.0, pacing.prefill_debt - _CATCH_UP_RATIO * share * pacing.paused_seconds)
        pacing.prefill_debt = owed + _prefill_seconds(round, _backlog(round)) if pacing.probing else 0.0
        pacing.paused_seconds = 0.0
        return True


def _new_backoff(cost_model: CostModel, ngrams_pay: bool) -> _Backoff:
    round = cost_model.round
    saturated = round.batch > 1 and not cost_model.any_pays(_SATURATED_PROB)
    return _Backoff(_BACKOFF_ROUNDS, round.batch, float(round.verify_seconds(0)), ngrams_pay, saturated)


def _predicted_drafts(round: Round) -> dict[int, PredictedDraft]:
    drafts = {row: PredictedDraft(each, each.prediction) for row, each in enumerate(round.requests) if each.prediction}
    drafts = {row: draft for row, draft in drafts.items() if draft.tokens and draft.probs[0] >= _LEAST_PREDICTED}
    # What one round leaves of a prediction, the next verifies. So the best depth is the one with the most tokens per
    # second; the long-run rate would buy drafts so deep that each edit wasted dozens of rows.
    for draft in drafts.values():
        depths = np.arange(1, len(draft.tokens) + 1)
        tokens = round.batch + len(drafts) * np.cumsum(draft.probs.max() ** depths)
        draft.shorten(int(depths[(tokens / round.verify_seconds(len(drafts) * depths)).argmax()]))
    return drafts


def _average_passes(averages: tuple[float, float], level_passes: list[int]) -> tuple[float, float]:
    """A drafter with another tokenizer can need several passes for one of the target's tokens, and lookahead none."""
    first, later = (
        max(least, average + _PASSES_WEIGHT * (fmean(latest) - average)) if latest else average
        for average, latest, least in zip(
            averages, (level_passes[:1], level_passes[1:]), (1, _LEAST_PASSES), strict=True
        )
    )
    return first, later


def _probe_is_due(round: Round, step: float, pacing: _Pacing, share: float) -> bool:
    """Whether the pause has lasted long enough to keep probes within their shares of the time.

    A probe's prefill is charged to the pause after it, since a batch's backlog can grow faster than the allowance.
    """
    paid_off = pacing.paused_seconds * _CATCH_UP_RATIO * share >= pacing.prefill_debt
    return pacing.paused_seconds * share >= step and (paid_off or not _backlog(round))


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
