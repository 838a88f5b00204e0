"""One round of `auto`: the plan that follows from its prices and calibration, and what the round then teaches."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.core.buckets import power_of_two
from draftwood.core.calibrated_scores import BIN_EDGES
from draftwood.core.drafting import DraftRequest, Emitted, Query
from draftwood.core.grammar_drafts import GrammarLookahead
from draftwood.core.plan import Notes, Plan
from draftwood.core.tree import Tree
from draftwood.methods.auto.calibration import Calibration
from draftwood.methods.auto.cost_model import MAX_DRAFT_TOKENS, CostModel
from draftwood.methods.auto.ngram_draft import NgramDraft, ngram_inputs
from draftwood.methods.auto.rule import GainRule
from draftwood.methods.planned import filled_bucket

_MAX_DEPTH = 16
_MAX_TEMPERATURE = 10.0  # beyond it, the noise alone decides
_FORCED_LEAVES = 3
# With fixed shapes: the most nodes in a frontier, and the depths to choose from, each of which needs a CUDA graph.
_FIXED_WIDTH = 16
_FIXED_DEPTHS = np.array([1, 2, 3, 4, 6, 8, 12, 16])


class Search:
    def __init__(
        self, cost_model: CostModel, calibration: Calibration, ngrams: dict[int, NgramDraft], lookahead_threshold: float
    ) -> None:
        """`ngrams` is keyed by a request's index in the batch. `lookahead_threshold` is as in `Query`."""
        round = self._round = cost_model.round
        self._cost_model, self._calibration, self._ngrams = cost_model, calibration, ngrams
        self._fixed = round.table.fixed_shapes
        # The search need be no wider than the rows per request that cost less than one token to verify.
        width = min(max(int(np.count_nonzero(cost_model.row_prices < round.batch)) // round.batch, 4), 64)
        self._width = power_of_two(width) if self._fixed else width
        self._query = Query(top_k=min(max(self._width // 2, 4), 16), lookahead_threshold=lookahead_threshold)
        self._depth = round.drafter.block_depth or _MAX_DEPTH
        self.max_depth = min(self._depth, max(request.max_depth for request in round.requests))
        self._notes: Notes = {}

    def ngram_rows_pay(self) -> bool:
        """Whether any token of the n-gram drafts is worth verifying."""
        probs = [each.path_probs for each in self._ngrams.values()]
        return bool(probs) and self._cost_model.best_size(np.concatenate(probs)) > 0

    def plan(self, drafting: bool, on_trees: Callable[[float], None]) -> Plan:
        """`on_trees` takes the round's seconds by the cost table, once those are known."""
        round, cost_model = self._round, self._cost_model
        fixed = self._fixed and drafting
        depth = 0 if not drafting else min(self._depth, self._fixed_depth()) if fixed else self._depth
        row_prices = self._fixed_row_prices(depth) if fixed else cost_model.row_prices
        by_request = ngram_inputs(self._ngrams, round.batch, depth)
        limit = int(np.flatnonzero(row_prices <= self._most_tokens(depth))[-1])
        inputs = {"row_prices": np.where(np.arange(len(row_prices)) <= limit, row_prices, np.inf)}
        if drafting:
            level_prices = cost_model.level_prices(np.arange(power_of_two(round.batch) * self._width + 1))
            level_prices[0] = 0
            inputs |= {"level_prices": level_prices, "rates": self._calibration.rank_rates, "bin_edges": BIN_EDGES}
            inputs["depth"] = np.array([self.max_depth])
            by_request |= self._scoring_inputs(depth)
        plan = Plan(
            self._query,
            keeps=(self._width,) * depth,
            budget=filled_bucket(round, limit),  # few sizes, since each needs a CUDA graph
            width=_FIXED_WIDTH if fixed else None,
            rule=GainRule(prunes=not fixed),
            calibrated=True,
            batch_budget=limit,
            inputs=inputs,
            by_request=by_request,
        )

        def finish(trees: list[Tree], notes: Notes) -> None:
            self._notes = notes
            for row, request in enumerate(round.requests):
                if request.grammar:
                    trees[row] = self._with_forced_tails(trees[row], request.grammar, sum(map(len, trees)) - len(trees))
            rows, prices = sum(map(len, trees)) - len(trees), sum(each.item() for each in notes["prices"])
            if fixed:
                rows, prices = limit, level_prices[round.batch * np.array(plan.frontiers(plan.query.top_k))][1:].sum()
            seconds = drafting * cost_model.first_level_seconds + prices / cost_model.rate
            on_trees(seconds + float(round.verify_seconds(rows)))

        return replace(plan, finish=finish)

    def review(self, emitted: Emitted, probing: bool) -> None:
        """Calibrate on the tokens that each request went on to emit."""
        for row, ngram in self._ngrams.items():
            drafted = self._notes["drafted"][0][row] if self._notes else np.full(len(ngram.tokens), -1.0)
            ngram.review(emitted[row], drafted)
        if self._notes.get("pool"):
            sampled = [request.temperature > 0 for request in self._round.requests]
            self._calibration.review(self._notes, self._width, emitted, sampled, probing)
            if self._fixed:
                self._calibration.note_tree_probs(np.exp(self._notes["pool"][2][:, 1:]))

    def _most_tokens(self, depth: int) -> Floats:
        """That 0, 1, ... draft tokens could yield. A tree's path probabilities add up to at most 1 at each depth."""
        most = self._round.batch * depth + sum(len(each.tokens) for each in self._ngrams.values())
        return np.arange(MAX_DRAFT_TOKENS + 1.0).clip(max=most)

    def _scoring_inputs(self, depth: int) -> dict[str, np.ndarray]:
        requests, lookahead = self._round.requests, self._round.drafter.lookahead
        inputs = {"ratios": np.array([self._calibration.ratios(each.temperature > 0) for each in requests])}
        if any(each.temperature for each in requests):
            keys = [
                [each.sampling.key_at(len(each.tokens) + d) if each.sampling else 0 for d in range(depth)]
                for each in requests
            ]
            inputs |= {"keys": np.array(keys, np.uint64).view(np.int64)}
            inputs |= {"sampling": np.array(list(map(_sampling, requests)), float)}
        if self._ngrams:
            free = inputs["free_depths"] = np.zeros(len(requests), np.int64)
            for row, ngram in self._ngrams.items():
                free[row] = ngram.common_length(lookahead(requests[row], self._query))
        return inputs

    def _fixed_depth(self) -> int:
        """The depth with the best expected gain at recent acceptance rates."""
        round, rate = self._round, min(float(self._calibration.rank_rates.sum()), 0.97)
        reached = np.cumsum(rate ** np.arange(1, _FIXED_DEPTHS[-1] + 1))[_FIXED_DEPTHS - 1]
        price = self._cost_model.level_prices(round.batch * min(self._width, _FIXED_WIDTH))
        return int(_FIXED_DEPTHS[(round.batch * reached - price * _FIXED_DEPTHS).argmax()])

    def _fixed_row_prices(self, depth: int) -> Floats:
        """The pass takes the size that is best for a typical round's nodes. Its rows are then free."""
        typical = self._calibration.typical_tree_probs(self._round.batch, depth)
        probs = np.concatenate([typical, *(each.path_probs for each in self._ngrams.values())])
        size = filled_bucket(self._round, max(self._round.batch, self._cost_model.best_size(probs)))
        return np.where(np.arange(MAX_DRAFT_TOKENS + 1) <= size, 0, np.inf)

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


def _sampling(request: DraftRequest) -> tuple[float, float, float, float]:
    """As `calibrated_scores` takes it. An unset filter gets a value that drops nothing."""
    if not (params := request.sampling):
        return 0, np.inf, 2, 0
    top_p = params.top_p if params.top_p < 1 else 2
    return min(params.temperature, _MAX_TEMPERATURE), params.top_k or np.inf, top_p, params.min_p
