"""DFlash, Domino and DSpark. `begin` runs the block; the last two then correct it along each path."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from draftwood.core.arrays import Activations, Bools, Floats, Ints
from draftwood.core.batch import ForwardBatch
from draftwood.core.beam import Beam, GrownLevels
from draftwood.core.drafting import Children, DraftRequest, Level, Query
from draftwood.drafters.children import all_skipped, row_numbers, scatter, spread
from draftwood.drafters.network import DraftRound, NetworkDrafter, drafter_format
from draftwood.models.config import ModelConfig
from draftwood.models.draft.block import BlockNetwork, block_shapes
from draftwood.models.draft.config import BlockConfig, is_block_drafter, parse_block
from draftwood.models.draft.corrections import correction_shapes, load_correction
from draftwood.models.language_model import LanguageModel
from draftwood.models.loader import BackendLoader, require_memory
from draftwood.weights.hub import Checkpoint
from draftwood.weights.source import WeightSource


class BlockDrafter(NetworkDrafter):
    """KV index t holds keys and values that are projected from the target's features at position t."""

    block_depth: int
    root_logits = 0

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> BlockConfig | None:
        raw = checkpoint.config
        return parse_block(raw, checkpoint.name, target) if is_block_drafter(raw) else None

    def __init__(self, checkpoint: Checkpoint, config: BlockConfig, target: LanguageModel, dtype: str) -> None:
        backend, weights, quantized = target.backend, WeightSource.of(checkpoint), drafter_format(dtype)
        weights.drop_prefix("logit_head.")
        table = (config.backbone.vocab_size, config.backbone.hidden_size)
        own = {name: table for name in ("embed_tokens.weight", "lm_head.weight") if name in weights.shapes}
        shapes = block_shapes(config) | correction_shapes(config) | own
        weights.check(shapes)
        self._format = backend.weight_format(config.backbone.stored, quantized)
        require_memory(checkpoint.name, shapes | {"lm_head.weight": table}, self._format, backend)
        load = BackendLoader(weights, backend, quantized)
        embedding = load.matrix("embed_tokens") if "embed_tokens.weight" in own else target.embedding
        head = load.matrix("lm_head") if "lm_head.weight" in own else target.draft_head(quantized)
        network = BlockNetwork(config, load, embedding, head)
        self.config, self.correction = config, load_correction(config, load, embedding)

        specs = config.backbone.cache_specs
        super().__init__(checkpoint, backend, partial(backend.cache, specs), backend.page_bytes(specs), target.config)
        self.feature_layers, self.block_depth = config.aux_layers, config.depth
        self.hidden_size = config.backbone.hidden_size
        self._store_context = backend.compile(network.store_context, [len(self.feature_layers) * self.hidden_size])
        self._draft = backend.compile(network.draft)
        if self.correction:
            self.step_correction = backend.compile(self.correction.step, self.correction.input_widths)
            self.apply_correction = backend.compile(self.correction.apply, [table[0], config.correction_size])

    def identity(self) -> object:
        config = self.config
        sizes = [len(config.aux_layers), config.block_size, config.gru_size, config.correction_size]
        return [config.kind, *sizes, *config.backbone.sizes, self._format.bytes_per_weight]

    def prefill(self, batch: ForwardBatch, features: Activations | None) -> list[Activations]:
        return self._store_context(features, batch=batch, cache=self.cache)

    def run_block(self, requests: Sequence[DraftRequest]) -> tuple[Bools, list[Activations]]:
        """Which requests are ready, and their logits and hidden states: a row for each depth."""
        ready, _ = self.catch_up(requests, spare=self.config.block_size)
        masks = [self.config.mask_token] * (self.config.block_size - 1)
        blocks = [
            each.state.sequence.slice([each.tokens[-1], *masks], self.block_depth, causal=False)
            for each in compress(requests, ready[:, 0])
        ]
        return ready, self._draft(batch=ForwardBatch(blocks), cache=self.cache) if blocks else []

    def new_round(self, requests: Sequence[DraftRequest], query: Query) -> DraftRound:
        return _BlockRound(self, requests, query)

    def grow_on_device(self, requests: Sequence[DraftRequest], query: Query, beam: Beam) -> GrownLevels | None:
        from draftwood.drafters.device.steps import grow_block

        def run_block() -> list[Activations] | None:
            ready, outputs = self.run_block(requests)
            return outputs if ready.all() else None

        return grow_block(self.device_beam, self.config, self.correction, requests, query, beam, run_block)


class _BlockRound(DraftRound):
    def __init__(self, drafter: BlockDrafter, requests: Sequence[DraftRequest], query: Query) -> None:
        self._drafter, self._backend, self._requests, self._query = drafter, drafter.backend, requests, query
        self._correction = drafter.correction if query.corrected else None
        self._vocab_size = drafter.config.backbone.vocab_size
        self._base: Children | None = None  # uncorrected; its node axis is the depth
        # The correction's states at the level asked about last, and each node's row among them.
        self._states: Activations = None
        self._state_rows = np.zeros(0, np.int64)

    def begin(self) -> Children:
        backend, query, depth = self._backend, self._query, self._drafter.block_depth
        ready, outputs = self._drafter.run_block(self._requests)
        if not outputs:
            return all_skipped(ready)
        self._logits, self._hidden = outputs
        self._first_rows = row_numbers(ready)[:, 0] * depth
        count = max(query.top_k, query.candidates * bool(self._correction))
        top = backend.top_logprobs(self._logits, count, self._vocab_size)
        self._base = scatter(ready.repeat(depth, axis=1), top, backend.to_host(self._hidden) if query.hidden else None)
        roots = np.array([[request.tokens[-1]] for request in self._requests])
        return self._children(self._base, 0, roots, np.zeros_like(roots), ready)

    def expand(self, level: Level) -> Children:
        if self._base is None or level.depth >= self._drafter.block_depth or not level.live.any():
            return all_skipped(level.live)
        return self._children(self._base, level.depth, level.tokens, level.parents, level.live)

    def _children(self, base: Children, depth: int, tokens: Ints, parents: Ints, live: Bools) -> Children:
        """The children of the nodes at `depth`, whose tokens and parents are [requests, nodes]."""
        query, here = self._query, slice(depth, depth + 1)
        hidden = None if base.hidden is None else base.hidden[:, here]
        if self._correction:
            request_indices = np.nonzero(live)[0]
            rows = self._first_rows[request_indices] + depth
            if depth:
                states = self._states[self._state_rows[request_indices, parents[live]]]
            else:
                states = self._backend.from_host(np.zeros((len(rows), self._correction.input_widths[2]), np.float32))
            embedded = self._backend.lookup(self._correction.embedding, tokens[live])
            code, self._states = self._drafter.step_correction(embedded, self._hidden[rows], states)
            self._state_rows = row_numbers(live)
            if depth >= self._drafter.config.uncorrected_depths:
                if depth and 0 < query.candidates < self._vocab_size:
                    children = self._among_candidates(base, depth, spread(live, self._backend.to_host(code)), query)
                else:
                    [logits] = self._drafter.apply_correction(self._logits[rows], code)
                    children = scatter(live, self._backend.top_logprobs(logits, query.top_k, self._vocab_size))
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
        table = self._backend.to_host(self._backend.lookup(self._correction.table, ids.ravel())).reshape(*ids.shape, -1)
        # einsum, since a BLAS call would wake threads that then compete with ours.
        logits = logprobs[:, None, :] + np.einsum("rnc,rkc->rnk", code, table)
        ranks = np.argsort(-logits, axis=2)[:, :, : query.top_k]
        with np.errstate(invalid="ignore"):  # a request that did not fit has no candidates
            logits -= logits.max(axis=2, keepdims=True)
            logits -= np.log(np.exp(logits).sum(axis=2, keepdims=True))
        best = np.fmax(np.take_along_axis(logits, ranks, axis=2), -np.inf)
        return Children(ids[np.arange(len(ids))[:, None, None], ranks], best)
