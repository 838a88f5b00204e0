"""One round of `auto`: the plan that follows from its prices and calibration, and what the round then teaches."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.core.buckets import power_of_two
from draftwood.core.calibrated_scores import BIN_EDGES
from draftwood.core.drafting import Query
from draftwood.core.grammar_drafts import GrammarLookahead
from draftwood.core.plan import Plan
from draftwood.core.tree import Tree
from draftwood.drafters.base import DraftRequest, Emitted
from draftwood.methods.auto.calibration import Calibration
from draftwood.methods.auto.cost_model import MAX_DRAFT_TOKENS, CostModel, GainRecord, GainRule
from draftwood.methods.auto.ngram_draft import NgramDraft, ngram_inputs
from draftwood.methods.base import filled_bucket

_MAX_DEPTH = 16
_MAX_TEMPERATURE = 10.0  # beyond it, the noise alone decides
_FORCED_LEAVES = 3
# With fixed shapes: the most nodes in a frontier, and the depths to choose from, each of which needs a CUDA graph.
_FIXED_WIDTH = 16
_FIXED_DEPTHS = np.array([1, 2, 3, 4, 6, 8, 12, 16])


class Search:
    def __init__(
        self, cost_model: CostModel, calibration: Calibration, ngrams: dict[int, NgramDraft], lookahead: Query
    ) -> None:
        """`ngrams` is keyed by a request's index in the batch. `lookahead` is the query, but for its `top_k`."""
        round = self._round = cost_model.round
        self._cost_model = cost_model
        self._calibration = calibration
        self._ngrams = ngrams
        self._fixed = round.table.fixed_shapes
        # The search need be no wider than the rows per request that cost less than one token to verify.
        width = min(max(int(np.count_nonzero(cost_model.row_prices < round.batch)) // round.batch, 4), 64)
        self._width = power_of_two(width) if self._fixed else width
        self._query = replace(lookahead, top_k=min(max(self._width // 2, 4), 16))
        self._depth = round.drafter.block_depth or _MAX_DEPTH
        self.max_depth = min(self._depth, max(request.max_depth for request in round.requests))
        self._record: GainRecord | None = None

    def ngram_rows_pay(self) -> bool:
        """Whether any token of the n-gram drafts is worth verifying."""
        probs = [each.path_probs for each in self._ngrams.values()]
        return bool(probs) and self._cost_model.best_size(np.concatenate(probs)) > 0

    def plan(self, drafting: bool, on_trees: Callable[[list[Tree], float, float], None]) -> Plan:
        """`on_trees` takes the trees, and the seconds of drafting and of verifying them by the cost table."""
        round, cost_model = self._round, self._cost_model
        fixed = self._fixed and drafting
        if fixed:
            depth = min(self._depth, self._fixed_depth())
            row_prices = self._fixed_row_prices(depth)
        else:
            depth = self._depth if drafting else 0
            row_prices = cost_model.row_prices
        by_request = ngram_inputs(self._ngrams, round.batch, depth)
        limit = int(np.flatnonzero(row_prices <= self._most_tokens(depth))[-1])
        inputs = {"row_prices": np.where(np.arange(len(row_prices)) <= limit, row_prices, np.inf)}
        if drafting:
            level_prices = cost_model.level_prices(np.arange(power_of_two(round.batch) * self._width + 1))
            level_prices[0] = 0
            inputs |= {"level_prices": level_prices, "rates": self._calibration.child_rates, "bin_edges": BIN_EDGES}
            inputs["depth"] = np.array([self.max_depth])
            by_request |= self._scoring_inputs(depth)
        plan = Plan(
            self._query,
            level_widths=(self._width,) * depth,
            budget=filled_bucket(round, limit),  # few sizes, since each needs a CUDA graph
            frontier_width=_FIXED_WIDTH if fixed else None,
            rule=GainRule(prunes=not fixed),
            calibrated=True,
            batch_budget=limit,
            inputs=inputs,
            by_request=by_request,
        )

        def finish(trees: list[Tree], record: GainRecord) -> None:
            self._record = record
            for row, request in enumerate(round.requests):
                if request.grammar:
                    trees[row] = self._with_forced_tails(trees[row], request.grammar, _draft_tokens(trees))
            if fixed:  # every planned row and level is paid for
                rows = limit
                prices = level_prices[round.batch * np.array(plan.frontier_sizes(plan.query.top_k))][1:].sum()
            else:
                rows = _draft_tokens(trees)
                prices = sum(each.item() for each in record.level_prices)
            seconds = drafting * cost_model.first_level_seconds + prices / cost_model.rate
            on_trees(trees, seconds, float(round.verify_seconds(rows)))

        return replace(plan, finish=finish)

    def review(self, emitted: Emitted, probing: bool) -> None:
        """Calibrate on the tokens that each request went on to emit."""
        record = self._record
        drafted = record.ngram_drafted if record else None
        for row, ngram in self._ngrams.items():
            ngram.review(emitted[row], np.full(len(ngram.tokens), -1.0) if drafted is None else drafted[row])
        if record and record.confidences:
            sampled = [request.temperature > 0 for request in self._round.requests]
            self._calibration.review(record, self._width, emitted, sampled, probing)
            if self._fixed:
                self._calibration.observe_tree_probs(np.exp(record.scores[:, 1:]))

    def _most_tokens(self, depth: int) -> Floats:
        """That 0, 1, ... draft tokens could yield. A tree's path probabilities add up to at most 1 at each depth."""
        most = self._round.batch * depth + sum(len(each.tokens) for each in self._ngrams.values())
        return np.arange(MAX_DRAFT_TOKENS + 1.0).clip(max=most)

    def _scoring_inputs(self, depth: int) -> dict[str, np.ndarray]:
        requests = self._round.requests
        inputs = {"ratios": np.array([self._calibration.ratios(each.temperature > 0) for each in requests])}
        if any(each.temperature for each in requests):
            keys = [
                [each.sampling.key_at(len(each.tokens) + d) if each.sampling else 0 for d in range(depth)]
                for each in requests
            ]
            inputs["keys"] = np.array(keys, np.uint64).view(np.int64)
            inputs["sampling"] = np.array(list(map(_sampling, requests)), float)
        return inputs

    def _fixed_depth(self) -> int:
        """The depth with the best expected gain at recent acceptance rates."""
        batch = self._round.batch
        rate = min(float(self._calibration.child_rates.sum()), 0.97)
        reached = np.cumsum(rate ** np.arange(1, _FIXED_DEPTHS[-1] + 1))[_FIXED_DEPTHS - 1]
        price = self._cost_model.level_prices(batch * min(self._width, _FIXED_WIDTH))
        return int(_FIXED_DEPTHS[(batch * reached - price * _FIXED_DEPTHS).argmax()])

    def _fixed_row_prices(self, depth: int) -> Floats:
        """The pass takes the size that is best for a typical round's nodes. Its rows are then free."""
        typical = self._calibration.typical_tree_probs(self._round.batch, depth)
        probs = np.concatenate([typical, *(each.path_probs for each in self._ngrams.values())])
        size = filled_bucket(self._round, max(self._round.batch, self._cost_model.best_size(probs)))
        return np.where(np.arange(MAX_DRAFT_TOKENS + 1) <= size, 0, np.inf)

    def _with_forced_tails(self, tree: Tree, grammar: GrammarLookahead, draft_tokens: int) -> Tree:
        """Below its best leaves, as far as the rows pay. `draft_tokens` are those of the whole batch so far."""
        paths = [[], *tree.paths()]
        scores = tree.scores  # `with_path` reorders the nodes
        for leaf in tree.leaves()[:_FORCED_LEAVES]:
            prices = self._cost_model.row_prices[draft_tokens:]
            if forced := grammar.forced(paths[leaf])[: max(0, len(prices) - 1)]:
                probs = np.exp(scores[leaf]) * np.cumprod([prob for _, prob in forced])
                count = int(np.argmax([-prices[0], *(probs.cumsum() - prices[1 : len(probs) + 1])]))
                path_scores = np.concatenate([np.zeros(len(paths[leaf])), np.log(probs[:count])])
                tree = tree.with_path([*paths[leaf], *(token for token, _ in forced[:count])], path_scores)
                draft_tokens += count
        return tree


def _draft_tokens(trees: list[Tree]) -> int:
    return sum(map(len, trees)) - len(trees)


def _sampling(request: DraftRequest) -> tuple[float, float, float, float]:
    """As `calibrated_scores` takes it. An unset filter gets a value that drops nothing."""
    if not (params := request.sampling):
        return 0, np.inf, 2, 0
    top_p = params.top_p if params.top_p < 1 else 2
    return min(params.temperature, _MAX_TEMPERATURE), params.top_k or np.inf, top_p, params.min_p
