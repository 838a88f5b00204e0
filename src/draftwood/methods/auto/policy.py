"""Spend drafter steps and target rows only where they pay. This file keeps what is learned from round to round."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.core.beam import on_device
from draftwood.core.drafting import LOOKUP, Method, Round
from draftwood.core.tree import Tree
from draftwood.methods.auto.calibration import Calibration
from draftwood.methods.auto.copies import Copy, Trust
from draftwood.methods.auto.market import MAX_GUESSES, Market
from draftwood.methods.auto.search import HOPEFUL_RATES, Search

_HORIZON = 256  # tokens that an answer is taken to have left, unless its limit is nearer
_RATE_FADE = 0.97  # per round
_OPENING_ROUNDS = 2.0  # what the first guess at the rate counts for
_PROBE_SHARE = 0.01  # of time, spent on checking whether a paused drafter has become useful again
_CATCH_UP_SHARE = 0.02  # and on reading, for that check, what the drafter has missed
_SHORTEST_MATCH_ON_DEVICE = 4  # there, shorter ones are not worth the host's time
_CHEAPEST_ROW = 0.1  # of a drafter's step, since each row also has its logits ranked
_REST_ROUNDS = 8
# In a batch, a plan must beat plain decoding by this much. A thinner gain is often none, since hurrying the easy
# requests leaves the others in a smaller and less efficient batch.
_BATCH_MARGIN = 1.2


@dataclass
class _Rest:
    """A decision not to draft stands for some rounds, since making it takes a good part of a GPU's pass."""

    rounds: int = 0
    batch: int = 0
    seconds: float = 0.0  # of each
    copies_pay: bool = False


class Auto(Method):
    needs_costs = True

    def __init__(self) -> None:
        self._calibration, self._trust = Calibration(), Trust()
        self._progress: dict[int, Floats] = {}  # batch size -> fading sums of tokens and priced seconds
        self._speedup = 1.0  # the latest, which a new batch size starts from
        self._paused_seconds, self._rest = 0.0, _Rest()
        self._reading_debt = 0.0  # seconds that probes spent on backlogs
        # Of the round in progress.
        self._probing = False
        self._search: Search | None = None
        self._copies: dict[int, Copy] = {}
        self._seconds = 0.0

    def build(self, round: Round) -> list[Tree]:
        rest = self._rest if self._rest.rounds and self._rest.batch == round.batch and not round.other_rows else None
        copies = self._find_copies(round) if rest and rest.copies_pay else {}
        if rest and not copies:
            rest.rounds -= 1
            self._search, self._copies, self._seconds = None, {}, rest.seconds
            self._paused_seconds += rest.seconds
            return round.root_only()

        market = Market(round, self._rate(round))
        copies_pay = round.drafter.name != LOOKUP and market.best_size(np.full(MAX_GUESSES, HOPEFUL_RATES[0]))[0] > 0
        self._copies = (copies or self._find_copies(round)) if copies_pay else {}
        search = self._search = Search(market, self._calibration, self._copies, self._read_ahead(round))
        if drafting := self._should_draft(market, search.growth.max_depth):
            search.draft()
        rounds = 0 if drafting or round.other_rows or not search.growth.max_depth else _REST_ROUNDS
        self._rest = _Rest(rounds, round.batch, float(round.verify_seconds(0)), copies_pay)
        trees = search.trees()
        # A round shared with a prefill says nothing about the decoding rate.
        guesses = sum(map(len, trees)) - len(trees)
        self._seconds = 0.0 if round.other_rows else round.drafted_seconds() + float(round.verify_seconds(guesses))
        return trees

    def review(self, emitted: Sequence[Sequence[int]]) -> None:
        if self._seconds:
            progress = self._progress[len(emitted)]
            progress[:] = _RATE_FADE * progress + (sum(map(len, emitted)), self._seconds)
        for row, copy in self._copies.items():
            copy.review(emitted[row])
        if self._search:
            self._calibration.review(self._search.proposals, self._search.growth.levels, emitted, self._probing)

    def _rate(self, round: Round) -> float:
        plain_rate = round.batch / float(round.verify_seconds(-round.other_rows))
        opening = _OPENING_ROUNDS * round.batch * np.array([self._speedup, 1 / plain_rate])
        tokens, seconds = self._progress.setdefault(round.batch, opening)
        self._speedup = max(1.0, float(tokens / seconds) / plain_rate)
        return max(plain_rate * (_BATCH_MARGIN if round.batch > 1 else 1), float(tokens / seconds))

    def _find_copies(self, round: Round) -> dict[int, Copy]:
        shortest = _SHORTEST_MATCH_ON_DEVICE if on_device(round.drafter) else 1
        copies = {
            row: Copy(request, self._trust)
            for row, request in enumerate(round.requests)
            if request.repeats.ends_in_match(request.tokens, shortest)
        }
        return {row: copy for row, copy in copies.items() if copy.tokens}

    def _read_ahead(self, round: Round) -> float:
        """A row that is read in advance pays if it is likelier to save a step than its share of that step's price."""
        if round.batch > 1 or on_device(round.drafter):  # a step is saved only if every request has its nodes ready
            return np.inf
        one, five = round.expand_seconds([1, 5])
        return max(_CHEAPEST_ROW, (five - one) / 4 / one) if one else np.inf

    def _should_draft(self, market: Market, levels: int) -> bool:
        round = market.round
        roots, step = np.ones(round.batch), round.begin_seconds()
        prices = np.full(levels, market.rate * round.expand_seconds(len(roots)))
        prices[:1] = market.rate * (step + self._backlog_instalment(market))
        self._probing = False
        if not market.pays_to_expand(roots[:0], roots, self._calibration.rank_rates, prices):
            self._paused_seconds += float(round.verify_seconds(0))
            if not self._probe_is_due(round, step) or not market.pays_to_expand(
                roots[:0], roots, HOPEFUL_RATES, prices
            ):
                return False
            self._probing = True
        owed = max(0.0, self._reading_debt - _CATCH_UP_SHARE * self._paused_seconds)
        self._reading_debt = owed + _reading_seconds(round, _unread(round)) if self._probing else 0.0
        self._paused_seconds = 0.0
        return True

    def _probe_is_due(self, round: Round, step: float) -> bool:
        """Reading is paid off afterwards, since in a batch the unread text grows faster than could be saved up for."""
        paid_off = self._paused_seconds * _CATCH_UP_SHARE >= self._reading_debt
        return self._paused_seconds * _PROBE_SHARE >= step and (paid_off or not _unread(round))

    def _backlog_instalment(self, market: Market) -> float:
        """Seconds for the drafter to read what it is behind on, spread over the rounds that could repay them."""
        round = market.round
        rows = sum(round.drafter.backlog(each) / min(each.max_depth + 1, _HORIZON) for each in round.requests)
        if not rows:
            return 0.0
        # A round repays a share for each of its tokens, about two. A rate above plain decoding's counts that already.
        speedup = market.rate * float(round.verify_seconds(0)) / round.batch
        return max(1, 2 / speedup) * _reading_seconds(round, rows)


def _unread(round: Round) -> int:
    return sum(map(round.drafter.backlog, round.requests))


def _reading_seconds(round: Round, tokens: float) -> float:
    return tokens * float(round.expand_seconds(MAX_GUESSES)) / MAX_GUESSES
