"""One round's trees: drafted for as long as another step pays, and cut to the size that pays best."""

from itertools import pairwise

import numpy as np

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import Children, Emitted, Query
from draftwood.core.tree import Tree
from draftwood.methods.auto.calibration import Calibration, Proposal
from draftwood.methods.auto.confidence import confidence
from draftwood.methods.auto.cost_model import CostModel
from draftwood.methods.auto.ngram_draft import NgramDraft
from draftwood.methods.growth import Growth

HOPEFUL_RATES = np.array([0.9, 0.05])  # of a good drafter's first and second child
_MAX_DEPTH = 16
_WIDEST_AHEAD = 16
_DEPTHS_AHEAD = np.array([1, 2, 3, 4, 6, 8, 12, 16])  # each needs a graph


class Search:
    def __init__(
        self, cost_model: CostModel, calibration: Calibration, copies: dict[int, NgramDraft], lookahead_threshold: float
    ) -> None:
        """`copies` are by request. `lookahead_threshold` is as in `Query`."""
        round = self._round = cost_model.round
        self._cost_model, self._calibration, self._copies = cost_model, calibration, copies
        # Rows that could pay at all bound how wide the search needs to be.
        width = min(max(int(np.count_nonzero(cost_model.row_prices < round.batch)) // round.batch, 4), 64)
        self._width = power_of_two(width) if round.drafter.grows_on_device else width  # each width needs a graph
        query = Query(top_k=min(max(self._width // 2, 4), 16), lookahead_threshold=lookahead_threshold)
        self.growth = Growth(round, query, round.drafter.block_depth or _MAX_DEPTH)
        self.proposals: list[Proposal] = []
        self._scores = self.growth.scores

    def draft(self) -> None:
        growth = self.growth
        if self._round.drafter.grows_on_device and growth.ahead([self._width] * self._levels_ahead(), _WIDEST_AHEAD):
            self._scores = self._rescored()
            return
        while growth.deepen(self._width, self._log_chances):
            for row, copy in self._copies_at(len(growth.levels) - 1):
                copy.follow(growth.levels[-1], row)
            if not self._choose_frontier():
                break
        self._scores = growth.scores

    def trees(self) -> list[Tree]:
        batch, tails = self._round.batch, self._tails()
        chances = np.concatenate([np.exp(self._scores).ravel(), *tails.values()])
        # A request's own number stands for its levels, and that plus the batch size for its tail.
        owners = np.repeat(
            [*range(batch), *(batch + row for row in tails)],
            [self._scores.shape[1]] * batch + [len(tail) for tail in tails.values()],
        )
        best = np.argsort(-chances, kind="stable")[: self._cost_model.best_size(chances)[0]]
        sizes = np.bincount(owners[best], minlength=2 * batch)
        trees = self.growth.trees(sizes[:batch], self._scores)
        for row, copy in self._copies.items():
            if sizes[batch + row]:
                end = copy.held + sizes[batch + row]
                trees[row] = trees[row].with_path(copy.tokens[:end], np.log(copy.path_chances[:end]))
        return trees

    def review(self, emitted: Emitted, probing: bool) -> None:
        """Calibrate on the tokens that each request went on to emit."""
        for row, copy in self._copies.items():
            copy.review(emitted[row])
        self._calibration.review(self.proposals, self.growth.levels, emitted, probing)

    def _tails(self) -> dict[int, Floats]:
        return {row: copy.path_chances[copy.held :] for row, copy in self._copies.items()}

    def _copies_at(self, depth: int) -> list[tuple[int, NgramDraft]]:
        return [(row, copy) for row, copy in self._copies.items() if copy.reaches(depth)]

    def _proposal(self, children: Children, live: Bools, depths: Ints) -> Proposal:
        requests = self._round.requests
        believed = confidence(children, requests, depths)
        bins = self._calibration.bins(believed, np.array([request.temperature > 0 for request in requests]))
        return Proposal(children.tokens, believed, bins, live if children.skipped is None else live & ~children.skipped)

    def _merged_logs(self, proposal: Proposal, chances: Floats) -> Floats:
        """Take the next level's proposal, and let the copies have their say in its calibrated `chances`."""
        for row, copy in self._copies_at(len(self.proposals)):
            if copy.column < chances.shape[1] and proposal.expanded[row, copy.column]:
                copy.merge(proposal.tokens[row, copy.column], chances[row, copy.column])
        self.proposals.append(proposal)
        with np.errstate(divide="ignore"):
            return np.log(np.minimum(chances, 1))

    def _log_chances(self, children: Children, live: Bools) -> Floats:
        proposal = self._proposal(children, live, np.full(live.shape[1], len(self.proposals)))
        return self._merged_logs(proposal, self._calibration.chances(proposal))

    def _choose_frontier(self) -> bool:
        """Narrow the newest level to the nodes worth expanding, and say whether another level pays."""
        growth, cost_model, rates = self.growth, self._cost_model, self._calibration.rank_rates
        level, children = growth.levels[-1], growth.proposals[-1]
        newest = np.exp(level.scores)
        if len(growth.levels) == growth.max_depth or not newest.any():
            return False
        known = np.concatenate([np.exp(growth.scores).ravel(), *self._tails().values()])
        order = np.argsort(-newest, axis=None, kind="stable")[: np.count_nonzero(newest)]
        ranked, unread = newest.ravel()[order], np.ones(len(order), bool)
        if children.precomputed is not None:
            unread = (np.take_along_axis(children.precomputed, level.parents, 1) != level.tokens).ravel()[order]
        rows = unread.cumsum()
        step_prices = cost_model.rate * self._round.expand_seconds(rows) * (rows > 0)
        # A node's row in the drafter must earn its price, through a child good enough to be verified.
        hoped = np.concatenate([known, ranked * HOPEFUL_RATES[0]])
        size = cost_model.best_size(hoped)[0]
        cut = np.sort(hoped)[-size] if size else np.inf
        promising = ranked[ranked * HOPEFUL_RATES[0] >= min(cut, ranked[0] * HOPEFUL_RATES[0])]
        count = 1 + int((np.cumsum(promising * rates[0]) - step_prices[: len(promising)]).argmax())
        if rows[count - 1]:
            prices = np.full(growth.max_depth - len(growth.levels), step_prices[count - 1])
            if not cost_model.pays_to_expand(known, ranked[:count], rates, prices):
                return False
        elif ranked[0] < cut * HOPEFUL_RATES[0]:  # the step is free, but nothing from it would be verified
            return False
        growth.narrow((newest >= ranked[count - 1]).sum(axis=1))
        return True

    def _levels_ahead(self) -> int:
        """A device cannot stop half way, so the depth is set by how often recent rounds would have reached it."""
        round, rate = self._round, min(float(self._calibration.rank_rates.sum()), 0.97)
        reached = np.cumsum(rate ** np.arange(1, _DEPTHS_AHEAD[-1] + 1))[_DEPTHS_AHEAD - 1]
        price = self._cost_model.rate * float(round.expand_seconds(round.batch * min(self._width, _WIDEST_AHEAD)))
        return int(_DEPTHS_AHEAD[(round.batch * reached - price * _DEPTHS_AHEAD).argmax()])

    def _rescored(self) -> Floats:
        """Calibrated scores for levels that a device has ranked by the drafter's own, all in one go."""
        growth = self.growth
        while growth.deepen(keep=0):
            pass
        widths = [each.tokens.shape[1] for each in growth.proposals]
        joined = Children(
            np.concatenate([each.tokens for each in growth.proposals], 1),
            np.concatenate([each.logprobs for each in growth.proposals], 1),
        )
        whole = self._proposal(joined, np.ones(joined.tokens.shape[:2], bool), np.arange(len(widths)).repeat(widths))
        chances, rows = self._calibration.chances(whole), np.arange(self._round.batch)[:, None]
        scores = [np.zeros((len(rows), 1))]
        for level, (first, end) in zip(growth.levels, pairwise(np.cumsum([0, *widths]).tolist()), strict=True):
            steps = self._merged_logs(
                Proposal(*(each[:, first:end] for each in vars(whole).values())), chances[:, first:end]
            )
            for row, copy in self._copies_at(len(scores) - 1):
                copy.follow(level, row)
            scores.append(scores[-1][rows, level.parents] + steps[rows, level.parents, level.ranks])
        return np.where(growth.scores > -np.inf, np.concatenate(scores[1:], axis=1), -np.inf)
