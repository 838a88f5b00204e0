"""Running a drafter's steps inside the graph that grows the trees, on tensors that stay on the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from draftwood.backends.base import Network, Ops, Value
from draftwood.backends.cuda.backend import CudaGraphBackend
from draftwood.backends.cuda.layout import AttentionMetadata, BatchTensors, state_plans
from draftwood.backends.cuda.tree_ops import gather_parents
from draftwood.cache.kv_cache import SequenceCache
from draftwood.core.arrays import Array
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import Children, Query
from draftwood.core.plan import Plan
from draftwood.drafters.assistant import AssistantDrafter
from draftwood.drafters.autoregressive import AutoregressiveDrafter
from draftwood.drafters.base import Drafter, Round
from draftwood.drafters.block import BlockDrafter
from draftwood.drafters.network import CheckpointDrafter

_MAX_LOGITS = 2**26  # in one level; above this, trees grow on the host, which needs far less memory

# Takes a depth, and its nodes' tokens and parents as [requests, nodes]. It is called for each depth in turn, from 0.
# In the `Children` that it gives, the arrays are tensors, and a node axis of length 1 stands for every node.
Expand = Callable[[int, Tensor, Tensor], Children]


class FirstPass(NamedTuple):
    """The outputs of the drafter's pass that comes before the graph, with rows for each request in turn."""

    logits: Tensor
    hidden: Tensor
    by_request: dict[str, np.ndarray]  # further inputs of the graph
    cache: Any = None  # the KV cache that the levels' passes write. The drafter `self` has two


class Steps(ABC):
    def __init__(self, drafter: CheckpointDrafter) -> None:
        assert isinstance(drafter.backend, CudaGraphBackend)
        self._drafter = drafter
        self.backend = drafter.backend
        self.graphs = drafter.backend.graphs
        self._vocab_size = drafter.draft_vocab_size
        self._target_ids = None if drafter.target_ids is None else self.graphs.xp.constant(drafter.target_ids)

    @abstractmethod
    def first_pass(self, round: Round, plan: Plan) -> FirstPass | None:
        """None if this round's trees must grow on the host."""

    @abstractmethod
    def expander(self, plan: Plan, inputs: Mapping[str, Tensor], logits: Tensor, hidden: Tensor) -> Expand:
        """Called inside the graph, with the first pass's outputs."""

    def _best(self, logits: Tensor, count: int, query: Query) -> tuple[Array, Array, Array]:
        return self.graphs.tree_ops.top(logits[..., : self._vocab_size], count, query.hidden)  # a scorer reads entropy

    def _has_room_for_logits(self, round: Round, plan: Plan) -> bool:
        return power_of_two(round.batch) * max(self._frontier_sizes(plan)) * self._vocab_size <= _MAX_LOGITS

    def _frontier_sizes(self, plan: Plan) -> list[int]:
        return plan.frontier_sizes(min(plan.query.top_k, self._vocab_size))

    def _page_tables(self, sequences: Sequence[SequenceCache]) -> dict[str, np.ndarray]:
        width = power_of_two(max(len(each.pages) for each in sequences), self.graphs.pass_ops.min_pages)
        pages = np.zeros((len(sequences), width), np.int64)
        for row, each in zip(pages, sequences, strict=True):
            row[: len(each.pages)] = each.pages
        return {"pages": pages, "cached": np.array([each.length for each in sequences])}

    def _children(self, query: Query, ids: Array, logprobs: Array, entropy: Array, hidden: Array) -> Children:
        tokens: Array = ids if self._target_ids is None else self._target_ids[ids]
        return Children(tokens, logprobs, entropy=entropy, hidden=hidden if query.hidden else None)


def steps_of(drafter: Drafter) -> Steps:
    """`drafter` must be `capturable`."""
    if isinstance(drafter, AssistantDrafter):
        return _AssistantSteps(drafter)
    assert isinstance(drafter, BlockDrafter | AutoregressiveDrafter)
    return _BlockSteps(drafter) if isinstance(drafter, BlockDrafter) else _AutoregressiveSteps(drafter)


class _BlockSteps(Steps):
    """The block's one pass comes first, and each level only corrects its logits."""

    _drafter: BlockDrafter

    def first_pass(self, round: Round, plan: Plan) -> FirstPass | None:
        logits = round.batch * max(plan.frontier_sizes(plan.query.top_k)) * self._vocab_size
        if self._drafter.candidates(plan.query, self._drafter.block_depth - 1) == 0 and logits > _MAX_LOGITS:
            return None
        ready, outputs = self._drafter.run_block(round.requests)
        return FirstPass(outputs[0], outputs[1], {}) if ready.all() else None

    def expander(self, plan: Plan, inputs: Mapping[str, Tensor], logits: Tensor, hidden: Tensor) -> Expand:
        drafter = self._drafter
        query = plan.query
        tree_ops = self.graphs.tree_ops
        logits, hidden = (each.unflatten(0, (-1, drafter.block_depth)) for each in (logits, hidden))
        base_ids, base_logprobs, entropy = self._best(logits, drafter.base_top_k(query), query)
        correction = drafter.correction if query.corrected else None
        states = hidden.new_zeros(len(hidden), 1, correction.input_widths[2]) if correction else hidden

        def expand(depth: int, tokens: Tensor, parents: Tensor) -> Children:
            nonlocal states
            ids, logprobs = base_ids[:, depth, None, : query.top_k], base_logprobs[:, depth, None, : query.top_k]
            if correction:
                embedded = tree_ops.row_ops.lookup(correction.embedding, tokens)
                own_hidden = hidden[:, depth, None].expand(-1, tokens.shape[1], -1)
                above = gather_parents(states, parents) if correction.has_state else states
                code, states = correction.step(tree_ops.row_ops, embedded, own_hidden, above)
                if count := drafter.candidates(query, depth):
                    candidates = base_ids[:, depth, :count], base_logprobs[:, depth, :count]
                    ids, logprobs = tree_ops.correct(code, correction.table, *candidates, min(query.top_k, count))
                elif count == 0:
                    [corrected] = correction.apply(tree_ops.row_ops, logits[:, depth, None], code)
                    ids, logprobs, _ = self._best(corrected, query.top_k, query)
            own_entropy = entropy[:, depth, None] if query.hidden else None
            return self._children(query, ids, logprobs, own_entropy, hidden[:, depth, None, : drafter.hidden_size])

        return expand


class _AutoregressiveSteps(Steps):
    """Each level takes a forward pass."""

    _drafter: AutoregressiveDrafter

    def first_pass(self, round: Round, plan: Plan) -> FirstPass | None:
        ready, outputs = self._drafter.catch_up(round.requests)
        sequences = [request.state.sequence for request in round.requests]
        nodes = sum(self._frontier_sizes(plan)[1:])
        if not (ready.all() and self._has_room_for_logits(round, plan)):
            return None
        if not all(each.reserve(each.length + nodes) for each in sequences):
            return None
        by_request = self._page_tables(sequences) | {"real": np.ones(round.batch, np.int64)}
        if nodes:
            trees = [each.slice([0] * nodes, parents=[-1] * nodes) for each in sequences]
            by_request |= state_plans(self._drafter.cache, trees, round.batch)
        return FirstPass(outputs[0], outputs[1], by_request, self._drafter.cache)

    def expander(self, plan: Plan, inputs: Mapping[str, Tensor], logits: Tensor, hidden: Tensor) -> Expand:
        real, cached = inputs["real"], inputs["cached"]
        real_before = functional.pad(real.cumsum(0), (1, 0))
        tree_parents = real.new_full((len(real), power_of_two(sum(self._frontier_sizes(plan)[1:]))), -1)
        logits, hidden = logits[:, None], hidden[:, None]
        above = first = 0  # where the last level and the next one start among the tree's nodes

        def expand(depth: int, tokens: Tensor, parents: Tensor) -> Children:
            nonlocal logits, hidden, above, first
            width = tokens.shape[1]
            if depth > 1:
                tree_parents[:, first : first + width] = above + parents
            if depth:
                every = self.graphs.xp.arange(tokens.numel())
                offsets = real_before * width
                tables = tree_parents, inputs["pages"], inputs.get("state_plans")
                rows = BatchTensors(tokens.flatten(), every, offsets, cached + first, cached, real, *tables)
                ops, _ = self.graphs.ops(rows, width, self._drafter.cache, trees_only=True)
                outputs = ops.run(self._drafter.level_network, gather_parents(hidden, parents).flatten(0, 1))
                logits, hidden = (each.unflatten(0, tokens.shape) for each in outputs)
                above, first = first, first + width
            return self._children(plan.query, *self._best(logits, plan.query.top_k, plan.query), hidden)

        return expand


class _AssistantSteps(Steps):
    """Each level takes a forward pass that reads the target's KV cache, the first one too."""

    _drafter: AssistantDrafter

    def __init__(self, drafter: AssistantDrafter) -> None:
        super().__init__(drafter)
        self._clusters = None if drafter.clusters is None else self.graphs.xp.constant(drafter.clusters)
        self._cache: Any = None

    def first_pass(self, round: Round, plan: Plan) -> FirstPass | None:
        sequences = list(filter(None, map(self._drafter.sequence, round.requests)))
        if len(sequences) < round.batch or not self._has_room_for_logits(round, plan):
            return None
        features = self.backend.stack([request.state.feature for request in round.requests])
        self._cache = sequences[0].cache
        return FirstPass(features, features, self._page_tables(sequences), self._cache)

    def expander(self, plan: Plan, inputs: Mapping[str, Tensor], logits: Tensor, hidden: Tensor) -> Expand:
        graphs, network, query = self.graphs, self._drafter.network, plan.query
        lengths = inputs["cached"].clamp(min=1)  # so that padding has a key too
        hidden = hidden[:, None]

        def expand(depth: int, tokens: Tensor, parents: Tensor) -> Children:
            nonlocal hidden
            metadata = AttentionMetadata.reading(tokens, inputs["pages"], lengths)
            ops = graphs.pass_ops(metadata, self._cache, graphs.card, False)
            level = self._with_logits(network.level if depth else network.first_level)
            outputs = ops.run(level, gather_parents(hidden, parents).flatten(0, 1))
            logits, scores, hidden, final = (each.unflatten(0, tokens.shape) for each in outputs)
            if self._clusters is None:
                return self._children(query, *self._best(logits, query.top_k, query), final)
            best, *_ = graphs.tree_ops.top(scores, self._drafter.ranked_clusters, False)
            by_cluster = logits.unflatten(2, self._clusters.shape)
            logits = by_cluster.take_along_dim(best[..., None], 2).flatten(2)
            places, logprobs, entropy = self._best(logits, query.top_k, query)
            return self._children(query, self._clusters[best].flatten(2).gather(2, places), logprobs, entropy, final)

        return expand

    def _with_logits(self, level: Network) -> Network:
        """Reading the whole LM head costs a GPU less than gathering each row's clusters would."""

        def network(ops: Ops, hidden: Value) -> list[Value]:
            scores, hidden, final = level(ops, hidden)
            [logits] = [scores] if self._clusters is None else ops.linear(final, [self._drafter.head])
            return [logits, scores, hidden, final]

        return network
