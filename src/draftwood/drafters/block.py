"""DFlash, DFlash2, Domino and DSpark. `begin` runs the block; the last three then correct it along each path."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from draftwood.core.arrays import Activations, Bools, Floats, Ints
from draftwood.core.batch import ForwardBatch
from draftwood.core.drafting import Children, DraftRequest, Level, Query, Round
from draftwood.core.plan import DeviceTrees, Plan
from draftwood.drafters.children import all_skipped, row_numbers, scatter, spread
from draftwood.drafters.network import DraftRound, NetworkDrafter, drafter_format
from draftwood.models.config import ModelConfig
from draftwood.models.draft.block import BlockNetwork, block_shapes
from draftwood.models.draft.block_config import BlockConfig, parse_block
from draftwood.models.draft.config import DrafterJson, is_block_drafter
from draftwood.models.draft.corrections import correction_shapes, load_correction
from draftwood.models.draft.weights import DraftWeights
from draftwood.models.language_model import LanguageModel
from draftwood.models.loader import BackendLoader, require_memory
from draftwood.weights.hub import MASK_EMBEDDING_FILE, Checkpoint

if TYPE_CHECKING:
    from draftwood.drafters.device.steps import BlockGrower

_TRAINING_TENSORS = ("verifier_lm_head.weight", "verifier_norm.weight")  # the target's, which speculators may store


class BlockDrafter(NetworkDrafter):
    """KV index t holds keys and values that are projected from the target's features at position t."""

    block_depth: int
    num_root_logits = 0

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> BlockConfig | None:
        if not is_block_drafter(checkpoint.config):
            return None
        if (checkpoint.folder / MASK_EMBEDDING_FILE).is_file():
            raise DrafterJson(checkpoint.name).unsupported(f"has its mask token's embedding in {MASK_EMBEDDING_FILE}")
        return parse_block(checkpoint.config, checkpoint.name, target, target_name)

    def __init__(self, checkpoint: Checkpoint, config: BlockConfig, target: LanguageModel, dtype: str) -> None:
        backend, backbone, quantized = target.backend, config.backbone, drafter_format(dtype)
        weights = DraftWeights(checkpoint, backbone, config.draft_vocab_size, config.adjacent_rope_pairs)
        weights.rename(lambda name: name.removeprefix("logit_head.").replace("_codebook.weight", "_codebook"))
        shapes = block_shapes(config) | correction_shapes(config) | weights.vocabulary_shapes()
        head_shape = {"lm_head.weight": (config.draft_vocab_size, backbone.hidden_size)}
        if "lm_head.weight" in weights.shapes or config.draft_vocab_size < backbone.vocab_size:
            shapes |= head_shape
        if "embed_tokens.weight" in weights.shapes:
            shapes["embed_tokens.weight"] = (backbone.vocab_size, backbone.hidden_size)
        weights.check(shapes, ignored=_TRAINING_TENSORS)
        self._format, self.target_ids = backend.weight_format(backbone.stored, quantized), weights.target_ids()
        require_memory(checkpoint.name, shapes | head_shape, self._format, backend)
        load = BackendLoader(weights, backend, quantized)
        embedding = load.matrix("embed_tokens") if "embed_tokens.weight" in shapes else target.embedding
        head = load.matrix("lm_head") if "lm_head.weight" in shapes else target.draft_head(quantized)
        network = BlockNetwork(config, load, embedding, head)
        self.config, self.correction = config, load_correction(config, load, embedding)

        specs = backbone.cache_specs
        super().__init__(checkpoint, backend, partial(backend.cache, specs), backend.page_bytes(specs), target.config)
        self.feature_layers, self.block_depth = config.aux_layers, config.depth
        self.hidden_size = backbone.hidden_size
        self._store_context = backend.compile(network.store_context, [len(self.feature_layers) * self.hidden_size])
        self._draft = backend.compile(network.draft)
        if self.correction:
            self.step_correction = backend.compile(self.correction.step, self.correction.input_widths)
            widths = [config.draft_vocab_size, config.correction_size]
            self.apply_correction = backend.compile(self.correction.apply, widths)

    def identity(self) -> object:
        config = self.config
        sizes = [len(config.aux_layers), config.block_size, config.gru_size, config.correction_size]
        if config.conv_kernel_size or config.draft_vocab_size < config.backbone.vocab_size:
            sizes += [config.conv_kernel_size, config.conv_groups, config.draft_vocab_size]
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

    def grow_on_device(self, round: Round, plan: Plan) -> DeviceTrees | None:
        def run_block() -> list[Activations] | None:
            ready, outputs = self.run_block(round.requests)
            return outputs if ready.all() else None

        return self._grower.grow(round, plan, run_block) if self.grows_on_device else None

    @cached_property
    def _grower(self) -> "BlockGrower":
        from draftwood.drafters.device.steps import BlockGrower

        return BlockGrower(self.device_executor, self.config, self.correction, self.target_ids)


class _BlockRound(DraftRound):
    def __init__(self, drafter: BlockDrafter, requests: Sequence[DraftRequest], query: Query) -> None:
        self._drafter, self._backend, self._requests, self._query = drafter, drafter.backend, requests, query
        self._correction = drafter.correction if query.corrected else None
        self._vocab_size = drafter.config.draft_vocab_size
        self._base: Children | None = None  # uncorrected, in draft ids; its node axis is the depth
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
        candidates = self._drafter.config.candidates(query.candidates, 1) if self._correction else 0
        top = backend.top_logprobs(self._logits, max(query.top_k, candidates), self._vocab_size)
        self._base = scatter(ready.repeat(depth, axis=1), top, backend.to_host(self._hidden) if query.hidden else None)
        roots = np.array([[request.tokens[-1]] for request in self._requests])
        return self._in_target_ids(self._children(self._base, 0, roots, np.zeros_like(roots), ready))

    def expand(self, level: Level) -> Children:
        if self._base is None or level.depth >= self._drafter.block_depth or not level.live.any():
            return all_skipped(level.live)
        return self._in_target_ids(self._children(self._base, level.depth, level.tokens, level.parents, level.live))

    def _in_target_ids(self, children: Children) -> Children:
        if self._vocab_size == self._drafter.config.backbone.vocab_size:
            return children
        return replace(children, tokens=self._drafter.target_ids[children.tokens])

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
                if count := self._drafter.config.candidates(query.candidates, depth):
                    children = self._among_candidates(base, depth, spread(live, self._backend.to_host(code)), count)
                else:
                    [logits] = self._drafter.apply_correction(self._logits[rows], code)
                    children = scatter(live, self._backend.top_logprobs(logits, query.top_k, self._vocab_size))
                return replace(children, hidden=hidden, skipped=~live)
        shape = (*live.shape, min(query.top_k, base.tokens.shape[2]))
        return Children(
            np.broadcast_to(base.tokens[:, here, : query.top_k], shape),
            np.broadcast_to(base.logprobs[:, here, : query.top_k], shape),
            entropy=None if base.entropy is None else base.entropy[:, here],
            hidden=hidden,
            skipped=~live,
        )

    def _among_candidates(self, base: Children, depth: int, code: Floats, count: int) -> Children:
        """Correct only the depth's `count` best tokens, and normalise over them. `code` is [requests, nodes, code]."""
        assert self._correction is not None
        ids, logprobs = base.tokens[:, depth, :count], base.logprobs[:, depth, :count]
        table = self._backend.to_host(self._backend.lookup(self._correction.table, ids.ravel())).reshape(*ids.shape, -1)
        # einsum, since a BLAS call would wake threads that then compete with ours.
        logits = logprobs[:, None, :] + np.einsum("rnc,rkc->rnk", code, table)
        ranks = np.argsort(-logits, axis=2)[:, :, : self._query.top_k]
        with np.errstate(invalid="ignore"):  # a request that did not fit has no candidates
            logits -= logits.max(axis=2, keepdims=True)
            logits -= np.log(np.exp(logits).sum(axis=2, keepdims=True))
        best = np.fmax(np.take_along_axis(logits, ranks, axis=2), -np.inf)
        return Children(ids[np.arange(len(ids))[:, None, None], ranks], best)
