"""One round's tree search: draft while another step raises the expected gain, then keep the size that maximises it."""

from itertools import pairwise

import numpy as np

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import Children, Emitted, Query
from draftwood.core.grammar_drafts import GrammarLookahead
from draftwood.core.tree import Tree
from draftwood.methods.auto.calibration import Calibration, Proposal
from draftwood.methods.auto.confidence import confidence
from draftwood.methods.auto.cost_model import CostModel
from draftwood.methods.auto.ngram_draft import NgramDraft
from draftwood.methods.growth import Growth

OPTIMISTIC_RATES = np.array([0.9, 0.05])  # acceptance rates of a good drafter's first and second child
_MAX_DEPTH = 16
_FORCED_LEAVES = 3
_DEVICE_WIDTH = 16
_DEVICE_DEPTHS = np.array([1, 2, 3, 4, 6, 8, 12, 16])  # each needs a CUDA graph


class Search:
    def __init__(
        self, cost_model: CostModel, calibration: Calibration, ngrams: dict[int, NgramDraft], lookahead_threshold: float
    ) -> None:
        """`ngrams` is keyed by a request's index in the batch. `lookahead_threshold` is as in `Query`."""
        round = self._round = cost_model.round
        self._cost_model, self._calibration, self._ngrams = cost_model, calibration, ngrams
        # The search need be no wider than the rows per request that cost less than one token to verify.
        width = min(max(int(np.count_nonzero(cost_model.row_prices < round.batch)) // round.batch, 4), 64)
        self._width = power_of_two(width) if round.drafter.grows_on_device else width  # one CUDA graph per width
        query = Query(top_k=min(max(self._width // 2, 4), 16), lookahead_threshold=lookahead_threshold)
        self.growth = Growth(round, query, round.drafter.block_depth or _MAX_DEPTH)
        self.proposals: list[Proposal] = []
        self._scores = self.growth.scores

    def draft(self) -> None:
        growth = self.growth
        if self._round.drafter.grows_on_device and growth.ahead([self._width] * self._device_depth(), _DEVICE_WIDTH):
            self._scores = self._rescored()
            return
        while growth.deepen(self._width, self._calibrated_logprobs):
            for row, ngram in self._ngrams_at(len(growth.levels) - 1):
                ngram.follow(growth.levels[-1], row)
            if not self._choose_frontier():
                break
        self._scores = growth.scores

    def trees(self) -> list[Tree]:
        batch, tails = self._round.batch, self._tails()
        probs = np.concatenate([np.exp(self._scores).ravel(), *tails.values()])
        # The owner of request i's drafter nodes is i, and that of its n-gram tail is batch + i.
        owners = np.repeat(
            [*range(batch), *(batch + row for row in tails)],
            [self._scores.shape[1]] * batch + [len(tail) for tail in tails.values()],
        )
        best = np.argsort(-probs, kind="stable")[: self._cost_model.best_size(probs)[0]]
        sizes = np.bincount(owners[best], minlength=2 * batch)
        trees = self.growth.trees(sizes[:batch], self._scores)
        for row, ngram in self._ngrams.items():
            if sizes[batch + row]:
                end = ngram.shared + sizes[batch + row]
                trees[row] = trees[row].with_path(ngram.tokens[:end], np.log(ngram.path_probs[:end]))
        for row, request in enumerate(self._round.requests):
            if request.grammar:
                trees[row] = self._with_forced_tails(trees[row], request.grammar, sum(map(len, trees)) - batch)
        return trees

    def _with_forced_tails(self, tree: Tree, grammar: GrammarLookahead, draft_tokens: int) -> Tree:
        """Below its best leaves, as far as the rows pay. `draft_tokens` are those of the whole batch so far."""
        paths, scores = [[], *tree.paths()], tree.scores
        for leaf in tree.leaves()[:_FORCED_LEAVES]:
            prices = self._cost_model.row_prices[draft_tokens:]
            if forced := grammar.forced(paths[leaf])[: max(0, len(prices) - 1)]:
                probs = np.exp(scores[leaf]) * np.cumprod([prob for _, prob in forced])
                count = int(np.argmax([-prices[0], *(probs.cumsum() - prices[1 : len(probs) + 1])]))
                path_scores = np.concatenate([np.zeros(len(paths[leaf])), np.log(probs[:count])])
                tree = tree.with_path([*paths[leaf], *(token for token, _ in forced[:count])], path_scores)
                draft_tokens += count
        return tree

    def review(self, emitted: Emitted, probing: bool) -> None:
        """Calibrate on the tokens that each request went on to emit."""
        for row, ngram in self._ngrams.items():
            ngram.review(emitted[row])
        self._calibration.review(self.proposals, self.growth.levels, emitted, probing)

    def _tails(self) -> dict[int, Floats]:
        return {row: ngram.path_probs[ngram.shared :] for row, ngram in self._ngrams.items()}

    def _ngrams_at(self, depth: int) -> list[tuple[int, NgramDraft]]:
        return [(row, ngram) for row, ngram in self._ngrams.items() if ngram.continues_from(depth)]

    def _proposal(self, children: Children, live: Bools, depths: Ints) -> Proposal:
        requests = self._round.requests
        raw = confidence(children, requests, depths)
        bins = self._calibration.bins(raw, np.array([request.temperature > 0 for request in requests]))
        return Proposal(children.tokens, raw, bins, live if children.skipped is None else live & ~children.skipped)

    def _merged_logprobs(self, proposal: Proposal, probs: Floats) -> Floats:
        """Record a level's proposal, merge the n-gram drafts into its calibrated `probs`, and return their logs."""
        for row, ngram in self._ngrams_at(len(self.proposals)):
            if ngram.column < probs.shape[1] and proposal.expanded[row, ngram.column]:
                ngram.merge(proposal.tokens[row, ngram.column], probs[row, ngram.column])
        self.proposals.append(proposal)
        with np.errstate(divide="ignore"):
            return np.log(np.minimum(probs, 1))

    def _calibrated_logprobs(self, children: Children, live: Bools) -> Floats:
        proposal = self._proposal(children, live, np.full(live.shape[1], len(self.proposals)))
        return self._merged_logprobs(proposal, self._calibration.acceptance_probs(proposal))

    def _choose_frontier(self) -> bool:
        """Narrow the newest level to the nodes worth expanding, and say whether another level pays."""
        growth, cost_model, rates = self.growth, self._cost_model, self._calibration.rank_rates
        level, children = growth.levels[-1], growth.proposals[-1]
        newest = np.exp(level.scores)
        if len(growth.levels) == growth.max_depth or not newest.any():
            return False
        known = np.concatenate([np.exp(growth.scores).ravel(), *self._tails().values()])
        order = np.argsort(-newest, axis=None, kind="stable")[: np.count_nonzero(newest)]
        ranked, needs_row = newest.ravel()[order], np.ones(len(order), bool)
        if children.precomputed is not None:
            needs_row = (np.take_along_axis(children.precomputed, level.parents, 1) != level.tokens).ravel()[order]
        rows = needs_row.cumsum()
        step_prices = cost_model.level_prices(rows) * (rows > 0)
        # Expand a node only if its best child could, optimistically, make the verified tree and repay the drafter row.
        optimistic = np.concatenate([known, ranked * OPTIMISTIC_RATES[0]])
        size = cost_model.best_size(optimistic)[0]
        cut = np.sort(optimistic)[-size] if size else np.inf
        promising = ranked[ranked * OPTIMISTIC_RATES[0] >= min(cut, ranked[0] * OPTIMISTIC_RATES[0])]
        count = 1 + int((np.cumsum(promising * rates[0]) - step_prices[: len(promising)]).argmax())
        if rows[count - 1]:
            prices = np.full(growth.max_depth - len(growth.levels), step_prices[count - 1])
            if not cost_model.pays_to_expand(known, ranked[:count], rates, prices):
                return False
        elif ranked[0] < cut * OPTIMISTIC_RATES[0]:  # the step is free, but nothing from it would be verified
            return False
        growth.narrow((newest >= ranked[count - 1]).sum(axis=1))
        return True

    def _device_depth(self) -> int:
        """The depth with the best expected gain at recent acceptance rates. A CUDA graph cannot stop half way."""
        round, rate = self._round, min(float(self._calibration.rank_rates.sum()), 0.97)
        reached = np.cumsum(rate ** np.arange(1, _DEVICE_DEPTHS[-1] + 1))[_DEVICE_DEPTHS - 1]
        price = self._cost_model.rate * float(round.expand_seconds(round.batch * min(self._width, _DEVICE_WIDTH)))
        return int(_DEVICE_DEPTHS[(round.batch * reached - price * _DEVICE_DEPTHS).argmax()])

    def _rescored(self) -> Floats:
        """Calibrated scores for all the levels that a device grew, which it ranked by the drafter's raw scores."""
        growth = self.growth
        while growth.deepen(keep=0):
            pass
        widths = [each.tokens.shape[1] for each in growth.proposals]
        joined = Children(
            np.concatenate([each.tokens for each in growth.proposals], 1),
            np.concatenate([each.logprobs for each in growth.proposals], 1),
        )
        whole = self._proposal(joined, np.ones(joined.tokens.shape[:2], bool), np.arange(len(widths)).repeat(widths))
        probs, rows = self._calibration.acceptance_probs(whole), np.arange(self._round.batch)[:, None]
        scores = [np.zeros((len(rows), 1))]
        for level, (first, end) in zip(growth.levels, pairwise(np.cumsum([0, *widths]).tolist()), strict=True):
            steps = self._merged_logprobs(
                Proposal(*(each[:, first:end] for each in vars(whole).values())), probs[:, first:end]
            )
            for row, ngram in self._ngrams_at(len(scores) - 1):
                ngram.follow(level, row)
            scores.append(scores[-1][rows, level.parents] + steps[rows, level.parents, level.ranks])
        return np.where(growth.scores > -np.inf, np.concatenate(scores[1:], axis=1), -np.inf)
