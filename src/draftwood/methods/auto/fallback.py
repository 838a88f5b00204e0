"""For a single request, `auto` falls back to `lookup` wherever the drafter gains less than that would.

After each round with the drafter, its tree is compared with the one that `lookup` would have verified, on the same
tokens. The drafter keeps running while the tokens that it adds are worth more than its time.

Each kind of text has its own record, so a change of language shows at once. The kinds differ in whether a passage is
being copied, and in the drafter's fertility, which is high in languages that it hardly knows. Like the calibration, the
records hold only sums, so all clients share them.
"""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from draftwood.core.ngrams import NgramIndex, common_length
from draftwood.core.tree import Tree
from draftwood.costs.table import Costs, Curve
from draftwood.drafters.base import Emitted, Round
from draftwood.drafters.lookup import LookupDrafter
from draftwood.methods.auto.cost_model import CostModel
from draftwood.methods.auto.ngram_draft import NgramDraft

_PRIOR_ROUNDS = 4.0
_PRIOR_TOKENS, _PRIOR_COPYING_TOKENS = 0.8, 0.5  # that a drafter of fertility 1 adds to a round
_PRIOR_PASSES = 1.5  # in a round, at that fertility
# What the trees were expected to yield counts too, so that a run of bad luck does not stop a good drafter. It counts
# for less at a high fertility, since the drafter's confidence was calibrated on other text.
_EXPECTED_WEIGHT = 0.5
_DECAY = 0.96  # per round with the drafter
_IDLE_DECAY = 0.99  # per decision against it, so that the prior returns in the end
_REQUEST_DECAY = 0.25  # of a losing record at each new request, which may be on quite another subject
_COPY_MATCH = 16  # tokens
_ALTERNATIVES = 4  # of `lookup`'s children of the root, those that count
_LOOKUP_STEP = Curve.constant(0.0003)  # seconds, with the method's own time


@dataclass
class _Record:
    """Decaying sums over the drafter's rounds."""

    tokens: float = 0.0  # beyond `lookup`'s, less the price of any further rows
    seconds: float = 0.0  # of drafting
    text: "weakref.ref[NgramIndex] | None" = None  # identifies the last request

    def add(self, decay: float, tokens: float = 0.0, seconds: float = 0.0) -> None:
        self.tokens = decay * self.tokens + tokens
        self.seconds = decay * self.seconds + seconds


class Fallback:
    def __init__(self) -> None:
        self._lookup = LookupDrafter()
        self._costs: Costs | None = None  # `lookup`'s
        self._records: dict[tuple[int, bool], _Record] = {}

    @staticmethod
    def applies(round: Round) -> bool:
        return round.batch == 1 and not (round.table.fixed_shapes or round.drafter.drafts_from_ngrams)

    def delegate(self, round: Round) -> Round:
        """Hand the round to `lookup`."""
        if not self._costs or self._costs.verify is not round.table.verify:
            self._costs = replace(round.table, begin=_LOOKUP_STEP, expand=_LOOKUP_STEP)
        round.delegate = Round(self._lookup, round.requests, self._costs, round.other_rows, reviewers=round.reviewers)
        return round.delegate

    def comparison(self, cost_model: CostModel) -> "Comparison":
        [request] = cost_model.round.requests
        fertility = max(1.0, cost_model.round.drafter.fertility(request))
        copying = request.ngrams.ends_in_match(request.tokens, _COPY_MATCH)
        kind = round(math.log2(fertility) + 0.1), copying
        record = replace(self._records.get(kind, _Record()))  # it replaces the original once the round is verified
        cost_model.round.reviewers.append(lambda _: self._records.update({kind: record}))
        comparison = Comparison(cost_model, self._lookup, record, fertility, copying)
        if not (record.text and record.text() is request.ngrams):
            record.text = weakref.ref(request.ngrams)
            record.add(1 if comparison.drafter_wins else _REQUEST_DECAY)
        return comparison


@dataclass(frozen=True)
class Comparison:
    """Of the drafter with `lookup`, in one round."""

    cost_model: CostModel
    lookup: LookupDrafter
    record: _Record
    fertility: float
    copying: bool

    @property
    def drafter_wins(self) -> bool:
        prior_tokens = (_PRIOR_COPYING_TOKENS if self.copying else _PRIOR_TOKENS) / self.fertility**2
        prior_seconds = _PRIOR_PASSES * self.fertility * float(self.cost_model.round.expand_seconds(1))
        tokens = self.record.tokens + _PRIOR_ROUNDS * prior_tokens
        return tokens > self.cost_model.rate * (self.record.seconds + _PRIOR_ROUNDS * prior_seconds)

    def on_lookup(self) -> None:
        self.record.add(_IDLE_DECAY)

    def on_tree(self, tree: Tree, draft_seconds: float, ngram: NgramDraft | None) -> None:
        """The drafter has run."""
        path, alternatives, rival_tokens = self._lookups_tree(ngram)
        prices = self.cost_model.row_prices
        price = float(prices[min(len(tree), len(prices)) - 1] - prices[len(path) + len(alternatives)])
        expected = float(np.exp(tree.scores[1:]).sum()) - rival_tokens
        trust = _EXPECTED_WEIGHT / self.fertility**2

        def review(emitted: Emitted) -> None:
            [tokens] = emitted
            real = len(tokens) - 1 - max(common_length(path, tokens), tokens[0] in alternatives)
            self.record.add(_DECAY, real + trust * (expected - real) - price, draft_seconds)

        self.cost_model.round.reviewers.append(review)

    def _lookups_tree(self, ngram: NgramDraft | None) -> tuple[Sequence[int], Sequence[int], float]:
        """Roughly: an n-gram draft, other children of the root, and how many of them should be accepted."""
        path, path_probs = (ngram.tokens, ngram.path_probs) if ngram else ([], np.zeros(0))
        followers = self.lookup.best_followers(self.cost_model.round.requests[0], (), _ALTERNATIVES)
        others = [(token, prob) for token, prob in followers if [token] != path[:1]]
        probs = np.append(path_probs, [prob for _, prob in others])
        taken = (-probs).argsort(kind="stable")[: self.cost_model.best_size(probs)]
        alternatives = [others[index - len(path)][0] for index in taken.tolist() if index >= len(path)]
        return path[: len(taken) - len(alternatives)], alternatives, float(probs[taken].sum())
