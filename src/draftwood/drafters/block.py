"""DFlash, Domino and DSpark. `begin` runs the block; the last two then correct it along each path."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from draftwood.core.arrays import Activations, Bools, Floats, Ints
from draftwood.core.beam import Beam, Grown
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import Children, DraftRequest, Level, Query
from draftwood.core.span import Segment, Span
from draftwood.drafters.caching import CachingDrafter, all_skipped, chosen, chunks, row_numbers, scatter, spread
from draftwood.drafters.device_steps import MOST_LOGITS, BlockSteps
from draftwood.models.block import BlockNetwork, block_shapes
from draftwood.models.corrections import correction_shapes, load_correction
from draftwood.models.draft_config import BlockConfig
from draftwood.models.hub import Checkpoint
from draftwood.models.language_model import LanguageModel
from draftwood.models.weights import BackendLoader, Weights, require_memory


@dataclass
class _Block:
    """One round's pass. Its rows are those of the requests that fit, one per depth."""

    first_rows: Ints  # [requests]
    logits: Activations
    hidden: Activations
    base: Children  # uncorrected, with depths in the place of nodes
    # The correction's states at the level asked about last, and each node's row among them.
    states: Activations = None
    state_rows: Ints = field(default_factory=lambda: np.zeros(0, np.int64))


class BlockDrafter(CachingDrafter):
    block_depth: int

    def __init__(self, checkpoint: Checkpoint, config: BlockConfig, target: LanguageModel, quantize: bool) -> None:
        backend, weights = target.backend, Weights(checkpoint)
        weights.drop_prefix("logit_head.")
        table = (config.backbone.vocab_size, config.backbone.hidden_size)
        own = {name: table for name in ("embed_tokens.weight", "lm_head.weight") if name in weights.shapes}
        shapes = block_shapes(config) | correction_shapes(config) | own
        weights.check(shapes)
        require_memory(checkpoint.name, shapes | {"lm_head.weight": table}, config.backbone.stored, backend, quantize)
        load = BackendLoader(weights, backend, quantize)
        embedding = load.matrix("embed_tokens") if "embed_tokens.weight" in own else target.embedding
        head = load.matrix("lm_head") if "lm_head.weight" in own else target.draft_head(quantize)
        network, self._correction = (
            BlockNetwork(config, load, embedding, head),
            load_correction(config, load, embedding),
        )

        shape, context = config.backbone.cache, target.config.context
        super().__init__(checkpoint.name, backend, partial(backend.cache, shape), backend.page_bytes(shape), context)
        self.feature_layers, self.block_depth, self.hidden_size = config.taps, config.depth, config.backbone.hidden_size
        self._config, self._vocab_size = config, config.backbone.vocab_size
        self._weight_bytes = backend.weight_bytes(config.backbone.stored, quantize)
        self._read_context = backend.compile(network.read_context, [len(self.feature_layers) * self.hidden_size])
        self._guess = backend.compile(network.guess)
        if self._correction:
            self._step = backend.compile(self._correction.step, self._correction.input_widths)
            self._apply = backend.compile(self._correction.apply, [self._vocab_size, config.correction_size])
        self._block: _Block | None = None

    def identity(self) -> object:
        config = self._config
        sizes = [len(config.taps), config.block_size, config.gru_size, config.correction_size]
        return [config.kind, *sizes, *config.backbone.sizes, self._weight_bytes]

    def _run_block(self, requests: Sequence[DraftRequest]) -> list[Activations]:
        self._catch_up(requests)
        masks = [self._config.mask_token] * (self._config.block_size - 1)
        blocks = [
            Segment(each.state.pages, each.state.cached, [each.tokens[-1], *masks], self.block_depth, causal=False)
            for each in requests
        ]
        return self._guess(span=Span(blocks), cache=self.cache)

    def grow(self, requests: Sequence[DraftRequest], query: Query, beam: Beam) -> Grown | None:
        whole = self._correction and query.corrected and not 0 < query.candidates < self._vocab_size
        if whole and len(requests) * beam.width * self._vocab_size > MOST_LOGITS:
            return None
        if not self.start_round(requests, extra_cells=self._config.block_size - 1).all():
            return None
        inputs = [(each, power_of_two(len(requests)) * self.block_depth) for each in self._run_block(requests)]
        steps = partial(BlockSteps, self._config, self._correction, query)
        return self.search.grow((self.search, query), requests, beam, steps, inputs)

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        config, backend, self._block = self._config, self.backend, None
        roots = self.start_round(requests, extra_cells=config.block_size - 1)
        if not roots.any():
            return all_skipped(roots)
        logits, hidden = self._run_block(chosen(requests, roots))
        corrects = self._correction is not None and query.corrected
        top = backend.top_logprobs(logits, max(query.top_k, query.candidates * corrects), self._vocab_size)
        base = scatter(roots.repeat(config.depth, axis=1), top, backend.to_host(hidden) if query.hidden else None)
        self._block = _Block(row_numbers(roots)[:, 0] * config.depth, logits, hidden, base)
        anchors = np.array([[request.tokens[-1]] for request in requests])
        return self._children(self._block, 0, anchors, np.zeros_like(anchors), roots, query)

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        if self._block is None or level.depth >= self.block_depth or not level.live.any():
            return all_skipped(level.live)
        return self._children(self._block, level.depth, level.tokens, level.parents, level.live, query)

    def _catch_up(self, requests: Sequence[DraftRequest]) -> None:
        """Turn the pending features into context keys and values: long runs alone, the rest in one pass."""
        segments, parts = [], []
        for state in (request.state for request in requests if request.state.pending):
            features = self.backend.stack(state.pending)
            for rows in chunks(0, len(features), self.backend.prefill_rows):
                segments.append(Segment(state.pages, state.cached + rows.start, [0] * len(rows)))
                parts.append(features[rows.start : rows.stop])
                if rows.stop < len(features):
                    self._read_context(parts.pop(), span=Span([segments.pop()]), cache=self.cache)
        if segments:
            self._read_context(self.backend.stack(parts), span=Span(segments), cache=self.cache)
        for request in requests:
            request.state.cached, request.state.pending = len(request.tokens) - 1, []

    def _children(self, block: _Block, depth: int, tokens: Ints, parents: Ints, live: Bools, query: Query) -> Children:
        """Of the nodes at `depth`, whose tokens and parents are [requests, nodes]."""
        base, here = block.base, slice(depth, depth + 1)
        hidden = None if base.hidden is None else base.hidden[:, here]
        if self._correction and query.corrected:
            owners = np.nonzero(live)[0]
            rows = block.first_rows[owners] + depth
            if depth:
                states = block.states[block.state_rows[owners, parents[live]]]
            else:
                states = self.backend.from_host(np.zeros((len(rows), self._correction.input_widths[2]), np.float32))
            embedded = self.backend.lookup(self._correction.embedding, tokens[live])
            code, block.states = self._step(embedded, block.hidden[rows], states)
            block.state_rows = row_numbers(live)
            if depth >= self._config.uncorrected_depths:
                if depth and 0 < query.candidates < self._vocab_size:
                    children = self._among_candidates(base, depth, spread(live, self.backend.to_host(code)), query)
                else:
                    [logits] = self._apply(block.logits[rows], code)
                    children = scatter(live, self.backend.top_logprobs(logits, query.top_k, self._vocab_size))
                return replace(children, hidden=hidden)
        shape = (*live.shape, min(query.top_k, base.tokens.shape[2]))
        return Children(
            np.broadcast_to(base.tokens[:, here, : query.top_k], shape),
            np.broadcast_to(base.logprobs[:, here, : query.top_k], shape),
            entropy=None if base.entropy is None else base.entropy[:, here],
            hidden=hidden,
            skipped=~live,
        )

    def _among_candidates(self, base: Children, depth: int, code: Floats, query: Query) -> Children:
        """Correct only the depth's best base tokens, and normalise over them. `code` is [requests, nodes, code]."""
        assert self._correction is not None
        ids, logprobs = base.tokens[:, depth, : query.candidates], base.logprobs[:, depth, : query.candidates]
        table = self.backend.to_host(self.backend.lookup(self._correction.table, ids.ravel())).reshape(*ids.shape, -1)
        # einsum, since a BLAS call would wake threads that then compete with ours.
        logits = logprobs[:, None, :] + np.einsum("rnc,rkc->rnk", code, table)
        ranks = np.argsort(-logits, axis=2)[:, :, : query.top_k]
        with np.errstate(invalid="ignore"):  # a request that did not fit has no candidates
            logits -= logits.max(axis=2, keepdims=True)
            logits -= np.log(np.exp(logits).sum(axis=2, keepdims=True))
        best = np.fmax(np.take_along_axis(logits, ranks, axis=2), -np.inf)
        return Children(ids[np.arange(len(ids))[:, None, None], ranks], best)
