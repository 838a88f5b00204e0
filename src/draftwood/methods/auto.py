"""The default: spend drafter steps and target rows only where they pay.

Time is valued at the long-run rate in tokens per second, so a plan is worth its expected tokens minus rate times
seconds. Maximising that, unlike each round's own ratio, maximises overall speed. One row budget serves the whole
batch, and every size is tried against the cost table, which may be any staircase.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.beam import on_device
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import Children, Method, Query, Round
from draftwood.core.tree import Tree
from draftwood.methods.calibration import Calibration, sharpened
from draftwood.methods.growth import Growth

_MAX_DEPTH = 16
_MAX_GUESSES = 1024
_HORIZON = 256  # tokens that an answer is taken to have left, unless its limit is nearer
_RATE_FADE = 0.97  # per round
_PROBE_SHARE = 0.01  # of time, spent on checking whether a paused drafter has become useful again
_WIDEST_AHEAD = 16
_DEPTHS_AHEAD = (1, 2, 3, 4, 6, 8, 12, 16)  # each needs a graph
_HOPEFUL_RATES = np.array([0.9, 0.05])


@dataclass(frozen=True)
class _Proposal:
    """One level's children, kept until the verdicts are in. Each array is [requests, nodes, children]."""

    tokens: Ints
    confidence: Floats
    bins: Ints
    expanded: Bools  # [requests, nodes]


class _Market:
    """One round's prices, in tokens."""

    def __init__(self, round: Round, rate: float) -> None:
        self.round, self.rate = round, rate
        self.row_prices = rate * round.verify_seconds(np.arange(_MAX_GUESSES + 1))
        self.row_prices -= self.row_prices[0]

    def best_size(self, chances: Floats) -> tuple[int, float]:
        """How many of these guesses to verify, and what that is worth."""
        if not len(chances):
            return 0, 0.0
        ranked = np.sort(chances)[: -_MAX_GUESSES - 1 : -1]
        worth = ranked.cumsum() - self.row_prices[1 : len(ranked) + 1]
        last = int(worth.argmax())
        return (last + 1, float(worth[last])) if worth[last] > 0 else (0, 0.0)

    def pays_to_expand(self, known: Floats, parents: Floats, rates: Floats, step_prices: Floats) -> bool:
        """Whether typical descendants of `parents` would earn their steps, one level down or several.

        `step_prices` has one entry per level left. Looking further than one level lets a big tree cross a
        cliff in the cost that a small one could not.
        """
        to_beat = self.best_size(known)[1]
        descendants = np.outer(rates[0] ** np.arange(len(step_prices)), np.outer(rates, parents))  # [levels, nodes]
        return any(
            self.best_size(np.concatenate([known, descendants[:levels].ravel()]))[1] - step_prices[:levels].sum()
            > to_beat
            for levels in (1, 4, len(step_prices))
            if 0 < levels <= len(step_prices)
        )


class Auto(Method):
    needs_costs = True

    def __init__(self) -> None:
        self._calibration = Calibration()
        self._progress: dict[int, Floats] = {}  # batch size -> fading sums of tokens and priced seconds
        self._paused_seconds = 0.0
        self._probing = False
        self._proposals: list[_Proposal] = []
        self._growth: Growth | None = None
        self._seconds = 0.0

    def build(self, round: Round) -> list[Tree]:
        market = _Market(round, self._rate(round))
        # Rows that could pay at all bound how wide the search needs to be.
        width = int(np.clip(np.count_nonzero(market.row_prices < len(round.requests)) // len(round.requests), 4, 64))
        if on_device(round.drafter):  # each width needs a graph
            width = power_of_two(width)
        growth = self._growth = Growth(
            round, Query(top_k=int(np.clip(width // 2, 4, 16))), round.drafter.block_depth or _MAX_DEPTH
        )
        self._proposals = []
        sizes, scores = np.zeros(len(round.requests), np.int64), None
        if self._should_draft(market, growth.max_depth):
            temperatures = np.array([request.temperature for request in round.requests])
            if on_device(round.drafter) and growth.ahead([width] * self._levels_ahead(market, width), _WIDEST_AHEAD):
                scores = self._rescored(growth, temperatures)
            else:
                while growth.deepen(width, lambda children, live: self._log_chances(children, live, temperatures)):
                    if not self._choose_frontier(market, growth):
                        break
                scores = growth.scores
            chances = np.exp(scores)
            best = np.argsort(-chances.ravel(), kind="stable")[: market.best_size(chances.ravel())[0]]
            sizes = np.bincount(best // max(1, chances.shape[1]), minlength=len(sizes))
        # A round shared with a prefill says nothing about the decoding rate.
        self._seconds = 0.0 if round.other_rows else round.drafted_seconds() + float(round.verify_seconds(sizes.sum()))
        return growth.trees(sizes, scores)

    def _rate(self, round: Round) -> float:
        batch = len(round.requests)
        plain_rate = batch / float(round.verify_seconds(-round.other_rows))
        tokens, seconds = self._progress.setdefault(batch, np.array([4.0 * batch, 4.0 * batch / plain_rate]))
        return max(plain_rate, float(tokens / seconds))

    def _should_draft(self, market: _Market, levels: int) -> bool:
        round = market.round
        roots, step = np.ones(len(round.requests)), round.begin_seconds()
        prices = np.full(levels, market.rate * round.expand_seconds(len(roots)))
        prices[:1] = market.rate * (step + self._backlog_instalment(market))
        self._probing = False
        if not market.pays_to_expand(roots[:0], roots, self._calibration.rank_rates, prices):
            self._paused_seconds += float(round.verify_seconds(0))
            if self._paused_seconds * _PROBE_SHARE < step or not market.pays_to_expand(
                roots[:0], roots, _HOPEFUL_RATES, prices
            ):
                return False
            self._probing = True
        self._paused_seconds = 0.0
        return True

    def _backlog_instalment(self, market: _Market) -> float:
        """Seconds for the drafter to read what it is behind on, spread over the rounds that could repay them."""
        round = market.round
        rows = sum(round.drafter.backlog(each) / min(each.max_depth + 1, _HORIZON) for each in round.requests)
        if not rows:
            return 0.0
        # A round repays a share for each of its tokens, about two. A rate above plain decoding's counts that already.
        speedup = market.rate * float(round.verify_seconds(0)) / round.batch
        return rows * max(1, 2 / speedup) * float(round.expand_seconds(_MAX_GUESSES)) / _MAX_GUESSES

    def _log_chances(self, children: Children, live: Bools, temperatures: Floats) -> Floats:
        confidence = sharpened(children, temperatures)
        bins = self._calibration.bins(confidence, temperatures > 0)
        expanded = live if children.skipped is None else live & ~children.skipped
        self._proposals.append(_Proposal(children.tokens, confidence, bins, expanded))
        with np.errstate(divide="ignore"):
            return np.log(self._calibration.chances(confidence, bins))

    def _levels_ahead(self, market: _Market, width: int) -> int:
        """A device cannot stop half way, so the depth is set by how often recent rounds would have reached it."""
        round, depths = market.round, np.array(_DEPTHS_AHEAD)
        reached = np.cumsum(min(float(self._calibration.rank_rates.sum()), 0.97) ** np.arange(1, depths[-1] + 1))
        price = market.rate * float(round.expand_seconds(round.batch * min(width, _WIDEST_AHEAD)))
        return int(depths[(round.batch * reached[depths - 1] - price * depths).argmax()])

    def _rescored(self, growth: Growth, temperatures: Floats) -> Floats:
        """Calibrated scores for levels that a device has ranked by the drafter's own, all in one go."""
        while growth.deepen(keep=0):
            pass
        levels, proposals = growth.levels, growth.proposals
        joined = Children(
            np.concatenate([each.tokens for each in proposals], 1),
            np.concatenate([each.logprobs for each in proposals], 1),
        )
        starts = np.cumsum([0, *(each.tokens.shape[1] for each in proposals)]).tolist()
        steps = np.minimum(0, self._log_chances(joined, np.ones(joined.tokens.shape[:2], bool), temperatures))
        whole = vars(self._proposals.pop()).values()
        self._proposals = [_Proposal(*(each[:, first:end] for each in whole)) for first, end in pairwise(starts)]
        rows, scores = np.arange(len(steps))[:, None], [np.zeros((len(steps), 1))]
        for first, level in zip(starts, levels, strict=False):
            scores.append(scores[-1][rows, level.parents] + steps[rows, first + level.parents, level.ranks])
        return np.where(growth.scores > -np.inf, np.concatenate(scores[1:], axis=1), -np.inf)

    def _choose_frontier(self, market: _Market, growth: Growth) -> bool:
        """Narrow the newest level to the nodes worth expanding, and say whether another level pays."""
        known, newest = np.exp(growth.scores).ravel(), np.exp(growth.levels[-1].scores)
        rates, levels = self._calibration.rank_rates, growth.max_depth - len(growth.levels)
        ranked = -np.sort(-newest[newest > 0])
        step_prices = market.rate * market.round.expand_seconds(np.arange(1, len(ranked) + 1))
        # A node's row in the drafter must earn its price, through a child good enough to be verified.
        hoped = np.concatenate([known, ranked * _HOPEFUL_RATES[0]])
        size = market.best_size(hoped)[0]
        cut = np.sort(hoped)[-size] if size else np.inf
        promising = ranked[ranked * _HOPEFUL_RATES[0] >= min(cut, ranked[0] * _HOPEFUL_RATES[0])]
        count = 1 + int((np.cumsum(promising * rates[0]) - step_prices[: len(promising)]).argmax())
        if not market.pays_to_expand(known, ranked[:count], rates, np.full(levels, step_prices[count - 1])):
            return False
        growth.narrow((newest >= ranked[count - 1]).sum(axis=1))
        return True

    def review(self, emitted: Sequence[Sequence[int]]) -> None:
        if self._seconds:
            progress = self._progress[len(emitted)]
            progress[:] = _RATE_FADE * progress + (sum(map(len, emitted)), self._seconds)
        if self._growth is None or not self._proposals:
            return
        # Each emitted token judges all the children proposed at its place, verified or not.
        confidence, bins, right = [], [], []
        for row, tokens in enumerate(emitted):
            node = 0
            for token, proposal, level in zip(tokens, self._proposals, self._growth.levels, strict=False):
                if node >= proposal.expanded.shape[1] or not proposal.expanded[row, node]:
                    break
                confidence.append(proposal.confidence[row, node])
                bins.append(proposal.bins[row, node])
                right.append((proposal.tokens[row, node] == token) & (proposal.confidence[row, node] > 0))
                reached = np.flatnonzero((level.tokens[row] == token) & (level.parents[row] == node))
                if not len(reached):
                    break
                node = reached[0]
        if right:
            self._calibration.learn(confidence, bins, right, self._probing)
