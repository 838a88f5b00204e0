"""The default method, which sizes each round's trees by measured cost. `cost_model.py` states what it maximises.

This file plans each round, and keeps what is learned from round to round. `pacing.py` says when the drafter runs.
While it does not, a single request gets `lookup`'s trees (`fallback.py`), and a batch gets n-gram drafts.
"""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from draftwood.core.drafting import Query
from draftwood.core.ngrams import RecycledPredictions
from draftwood.core.plan import Plan
from draftwood.core.tree import Tree
from draftwood.drafters.base import Drafter, Emitted, Round
from draftwood.methods.auto.calibration import Calibration
from draftwood.methods.auto.cost_model import OPTIMISTIC_RATES, CostModel
from draftwood.methods.auto.fallback import Fallback
from draftwood.methods.auto.ngram_draft import NgramCalibrator, NgramDraft, PredictedDraft
from draftwood.methods.auto.pacing import NO_BACKOFF, Backoff, Pacing
from draftwood.methods.auto.search import Search
from draftwood.methods.base import Method

if TYPE_CHECKING:
    from draftwood.models.language_model import LanguageModel

_LONG_MATCH = 4  # with fixed shapes or a saturated batch, shorter n-gram matches do not repay the search
# A saturated batch's n-gram drafts are short: what one round leaves of a copied passage, the next verifies at a higher
# probability.
_SATURATED_DEPTH = 4
_MIN_ROW_SHARE = 0.1  # the least share of a drafter step that a row costs, since its logits must be ranked
_LEAST_PREDICTED = 0.25  # a prediction whose next token is less likely than this has lost its place


class Auto(Method):
    needs_costs = True

    def __init__(self) -> None:
        self._calibration = Calibration()
        self._ngram_calibrator = NgramCalibrator()
        self._pacing = Pacing()
        self._recycled = RecycledPredictions()  # the drafter's
        self._fallback = Fallback()

    def for_models(self, target: "LanguageModel", drafter: Drafter) -> "Auto":
        """Each engine gets its own, so that a benchmark's engines share no answers."""
        return type(self)()

    def plan(self, round: Round) -> Plan | None:
        self._recycled.pending.clear()
        predicted = _predicted_drafts(round)
        pacing = self._pacing.for_round(predicting=bool(predicted))
        backoff = pacing.backoff if pacing.backoff.batch == round.batch else NO_BACKOFF
        hinted = predicted or any(each.grammar and each.grammar.forced(()) for each in round.requests)
        backing_off = backoff.rounds and not round.other_rows and not hinted
        falls_back = Fallback.applies(round) and not predicted
        searches = backing_off and backoff.ngrams_pay and not falls_back
        ngrams = self._ngram_drafts(round, backoff.saturated) if searches else {}
        # An n-gram draft ends the back-off, unless the batch is saturated.
        stays_paused = backing_off and (backoff.saturated or not ngrams)
        if stays_paused:
            pacing.stay_paused()
            if falls_back:
                return self._fallback_plan(round, pacing)
            if not ngrams:
                self._learn_later(round, pacing, backoff.seconds)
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
            # The drafter can gain only where a prediction is wrong.
            roots = np.array(
                [1 - predicted[row].probs[0] if row in predicted else 1 for row in range(round.batch)], float
            )
            beaten = comparison is not None and not comparison.drafter_wins
            drafting = pacing.should_draft(cost_model, roots, self._calibration.child_rates, search.max_depth, beaten)
            copying = comparison and comparison.copying  # the passage may end in any round
            backs_off = search.max_depth and not (drafting or predicted or round.other_rows or copying)
            pacing.backoff = Backoff.start(cost_model, ngrams_pay) if backs_off else NO_BACKOFF
        if comparison and not drafting:
            comparison.on_lookup()
            return self._fallback_plan(round, pacing)

        def on_trees(trees: list[Tree], draft_seconds: float, verify_seconds: float) -> None:
            if comparison:
                comparison.on_tree(trees[0], draft_seconds, ngrams.get(0))
            pacing.count_passes(round.level_passes)
            self._learn_later(round, pacing, draft_seconds + verify_seconds, search)

        if pacing.backoff.saturated and not hinted and not search.ngram_rows_pay():
            on_trees([], 0.0, float(round.verify_seconds(0)))
            return None
        return search.plan(drafting, on_trees)

    @cached_property
    def _lookup_method(self) -> "Auto":
        """It is calibrated to `lookup`, as this one is to the drafter."""
        return type(self)()

    def _fallback_plan(self, round: Round, pacing: Pacing) -> Plan | None:
        delegate = self._fallback.delegate(round)
        if not (plan := self._lookup_method.plan(delegate)):
            self._learn_later(round, pacing, float(delegate.verify_seconds(0)))
            return None

        def finish(trees: list[Tree], record: object) -> None:
            plan.finish(trees, record)
            self._learn_later(
                round, pacing, delegate.drafted_seconds() + float(delegate.verify_seconds(len(trees[0]) - 1))
            )

        return replace(plan, finish=finish)

    def _learn_later(self, round: Round, pacing: Pacing, seconds: float, search: Search | None = None) -> None:
        """Once the round has been verified. `seconds` are its own, by the cost table."""

        def learn(emitted: Emitted) -> None:
            self._pacing = pacing
            self._recycled.record_pending()
            if not round.other_rows:  # a round shared with a prefill says nothing about the decoding rate
                pacing.count_tokens(emitted, seconds)
            if search:
                search.review(emitted, pacing.probing)

        round.reviewers.append(learn)

    def _rate(self, round: Round, pacing: Pacing) -> float:
        return pacing.rate(round)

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
