"""For a single request, `auto` falls back to `lookup` wherever the drafter gains less than that would.

After each round with the drafter, its gain is compared with what `lookup` would have gained on the same tokens. The
differences add up to a *balance*, and the drafter runs only while that is positive. So beyond a small opening balance
and the probes, it spends only time that it has earned.

Each kind of text has its own balance. The kinds differ in whether a passage is being copied, and in the drafter's
fertility, which is high in languages that it hardly knows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from draftwood.core.ngrams import common_length
from draftwood.costs.table import Curve
from draftwood.drafters.base import Round
from draftwood.drafters.lookup import LookupDrafter
from draftwood.methods.auto.cost_model import CostModel
from draftwood.methods.auto.ngram_draft import NgramDraft

_MAX_BALANCE = 6.0  # tokens
# The share of time for probes. It halves each time that the balance runs out, until a full balance restores it.
_FIRST_PROBE_SHARE, _LEAST_PROBE_SHARE = 0.1, 0.002
_COPY_MATCH = 8  # tokens
_ALTERNATIVES = 4  # `lookup`'s children of the root that count
_LOOKUP_STEP = Curve.constant(0.0003)  # seconds, with the method's own time

TextKind = tuple[int, bool]


@dataclass
class Account:
    balance: float
    probe_share: float = _FIRST_PROBE_SHARE

    def add(self, gain: float) -> None:
        self.balance = min(max(self.balance + gain, 0.0), _MAX_BALANCE)
        if not self.balance:
            self.probe_share = max(self.probe_share / 2, _LEAST_PROBE_SHARE)
        elif self.balance == _MAX_BALANCE:
            self.probe_share = _FIRST_PROBE_SHARE


class Fallback:
    def __init__(self) -> None:
        self._lookup = LookupDrafter()
        self._accounts: dict[TextKind, Account] = {}

    @staticmethod
    def applies(round: Round) -> bool:
        return round.batch == 1 and not (round.table.fixed_shapes or round.drafter.drafts_from_ngrams)

    def account(self, round: Round) -> Account:
        [request] = round.requests
        fertility = max(1.0, round.drafter.fertility(request))
        kind = int(math.log2(fertility) + 0.25), request.ngrams.ends_in_match(request.tokens, _COPY_MATCH)
        if kind not in self._accounts:
            share = _FIRST_PROBE_SHARE / fertility**2
            self._accounts[kind] = Account(_MAX_BALANCE / 2 / fertility**2, max(share, _LEAST_PROBE_SHARE))
        return self._accounts[kind]

    def delegate(self, round: Round) -> Round:
        costs = replace(round.table, begin=_LOOKUP_STEP, expand=_LOOKUP_STEP)
        round.delegate = Round(self._lookup, round.requests, costs, round.other_rows, reviewers=round.reviewers)
        return round.delegate

    def rival(self, cost_model: CostModel, ngram: NgramDraft | None) -> "Rival":
        path, probs = (ngram.tokens, ngram.path_probs) if ngram else ([], np.zeros(0))
        followers = self._lookup.best_followers(cost_model.round.requests[0], (), _ALTERNATIVES)
        others = [(token, prob) for token, prob in followers if [token] != path[:1]]
        all_probs = np.append(probs, [prob for _, prob in others])
        size = cost_model.best_size(all_probs)
        taken = np.argsort(-all_probs, kind="stable")[:size].tolist()
        alternatives = [others[index - len(path)][0] for index in taken if index >= len(path)]
        return Rival(path[: size - len(alternatives)], alternatives, float(cost_model.row_prices[size]))


@dataclass(frozen=True)
class Rival:
    """Roughly the tree that `lookup` would have verified: an n-gram draft, and other children of the root."""

    path: Sequence[int]
    alternatives: Sequence[int]
    price: float

    def gain(self, emitted: Sequence[int]) -> float:
        return max(common_length(self.path, emitted), emitted[0] in self.alternatives) - self.price
