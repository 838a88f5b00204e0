"""DFlash, DFlash2, Domino, DSpark and DSpine. `begin` runs the block; all but DFlash then correct it by each path."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from draftwood.core.arrays import Activations, Bools, Floats, Ints
from draftwood.core.batch import ForwardBatch
from draftwood.core.drafting import Children, Level, Query
from draftwood.drafters.base import DraftRequest
from draftwood.drafters.draft_round import DraftRound, LevelStates, all_skipped, row_numbers, scatter, spread
from draftwood.drafters.network import NetworkDrafter
from draftwood.models.config import ModelConfig
from draftwood.models.draft.block import BRIDGE, BlockConfig, BlockNetwork, block_shapes, parse_block
from draftwood.models.draft.config import DrafterJson, is_block_drafter
from draftwood.models.draft.corrections import load_correction
from draftwood.models.draft.weights import DraftWeights
from draftwood.models.language_model import LanguageModel
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.hub import MASK_EMBEDDING_FILE

_TRAINING_TENSORS = ("verifier_lm_head.weight", "verifier_norm.weight")  # the target's, which speculators may store


def _drop_bridge_markers(weights: DraftWeights) -> None:
    """DSpine's checkpoints mark their variant with tensors: version numbers, and a projection that is all zeros."""
    markers = {name: 1 for name in weights.shapes if name.endswith("_version")}
    markers |= {name: 0 for name in weights.shapes if name == f"{BRIDGE}.out.weight"}
    for name, expected in markers.items():
        if (weights.read(name).numpy() != expected).any():
            raise DrafterJson(weights.name).unsupported(f"has a tensor {name} that is not {expected}")
    weights.rename(lambda name: None if name in markers else name)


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
        super().__init__(checkpoint, config, target, dtype)
        backbone = config.backbone
        weights = DraftWeights(checkpoint, config)
        weights.rename(lambda name: name.removeprefix("logit_head.").replace("_codebook.weight", "_codebook"))
        if config.bridge_layers:
            _drop_bridge_markers(weights)
        shapes = block_shapes(config) | weights.vocabulary_shapes()
        head_shape = {"lm_head.weight": (config.draft_vocab_size, backbone.hidden_size)}
        if "lm_head.weight" in weights.shapes or config.draft_vocab_size < backbone.vocab_size:
            shapes |= head_shape
        if "embed_tokens.weight" in weights.shapes:
            shapes["embed_tokens.weight"] = (backbone.vocab_size, backbone.hidden_size)
        weights.check(shapes, ignored=_TRAINING_TENSORS)
        self.draft_vocab_size = config.draft_vocab_size
        target_ids = weights.target_ids()
        self.target_ids = target_ids if config.draft_vocab_size < backbone.vocab_size else None
        load, format = self._loader(weights, shapes | head_shape, backbone.stored)
        embedding = load.matrix("embed_tokens") if "embed_tokens.weight" in shapes else target.embedding
        head = load.matrix("lm_head") if "lm_head.weight" in shapes else target.draft_head(self._quantized)
        network = BlockNetwork(config, load, embedding, head)
        self.correction = load_correction(config, load, network)
        self._allocate_cache_of(backbone.cache_specs, target.config.context)

        self.config = config
        self.capturable = self.backend.captures_graphs
        self.feature_layers = config.aux_layers
        self.block_depth = config.depth
        self.hidden_size = backbone.hidden_size
        sizes = [len(config.aux_layers), config.block_size, config.gru_size, config.correction_size]
        sizes += [config.conv_kernel_size, config.conv_groups, config.draft_vocab_size]
        sizes += [len(config.bridge_layers), config.code_size, config.bridge_rank] * bool(config.bridge_layers)
        self._identity = [config.kind, *sizes, *backbone.sizes, format.bytes_per_weight]
        self._store_context = self.backend.compile(network.store_context, [len(config.aux_layers) * self.hidden_size])
        self._draft = self.backend.compile(network.draft)
        if self.correction:
            self.step_correction = self.backend.compile(self.correction.step, self.correction.input_widths)
            widths = [config.draft_vocab_size, config.correction_size]
            self.apply_correction = self.backend.compile(self.correction.apply, widths)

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

    def candidates(self, query: Query, depth: int) -> int | None:
        """How many of the best children at `depth` are corrected by their path. 0 is all of them, and None is none."""
        if self.correction and query.corrected and depth >= self.config.uncorrected_depths:
            return self.config.candidates(query.candidates, depth)
        return None

    def base_top_k(self, query: Query) -> int:
        """How many of each depth's best tokens a round needs, before any correction."""
        return max(query.top_k, *(self.candidates(query, depth) or 0 for depth in range(self.block_depth)))


class _BlockRound(DraftRound):
    _states: LevelStates  # the correction's, at the level asked about last

    def __init__(self, drafter: BlockDrafter, requests: Sequence[DraftRequest], query: Query) -> None:
        self._drafter = drafter
        self._backend = drafter.backend
        self._requests = requests
        self._query = query
        self._correction = drafter.correction if query.corrected else None
        self._base: Children | None = None  # uncorrected, in draft ids; its node axis is the depth

    def begin(self) -> Children:
        drafter = self._drafter
        ready, outputs = drafter.run_block(self._requests)
        if not outputs:
            return all_skipped(ready)
        self._logits, self._hidden = outputs
        self._first_rows = row_numbers(ready)[:, 0] * drafter.block_depth
        top = self._backend.top_logprobs(self._logits, drafter.base_top_k(self._query), drafter.draft_vocab_size)
        hidden = self._backend.to_host(self._hidden)[:, : drafter.hidden_size] if self._query.hidden else None
        self._base = scatter(ready.repeat(drafter.block_depth, axis=1), top, hidden)
        roots = np.array([[request.tokens[-1]] for request in self._requests])
        return self._in_target_ids(self._children(self._base, 0, roots, np.zeros_like(roots), ready))

    def expand(self, level: Level) -> Children:
        if self._base is None or level.depth >= self._drafter.block_depth or not level.live.any():
            return all_skipped(level.live)
        return self._in_target_ids(self._children(self._base, level.depth, level.tokens, level.parents, level.live))

    def _in_target_ids(self, children: Children) -> Children:
        ids = self._drafter.target_ids
        return children if ids is None else replace(children, tokens=ids[children.tokens])

    def _children(self, base: Children, depth: int, tokens: Ints, parents: Ints, live: Bools) -> Children:
        """The children of the nodes at `depth`, whose tokens and parents are [requests, nodes]."""
        top_k = self._query.top_k
        here = slice(depth, depth + 1)
        hidden = None if base.hidden is None else base.hidden[:, here]
        if self._correction:
            rows = self._first_rows[np.nonzero(live)[0]] + depth
            if depth:
                states = self._states.of_parents(live, parents)
            else:
                states = self._backend.from_host(np.zeros((len(rows), self._correction.input_widths[2]), np.float32))
            embedded = self._backend.lookup(self._correction.embedding, tokens[live])
            code, states = self._drafter.step_correction(embedded, self._hidden[rows], states)
            self._states = LevelStates(live, states)
            if (count := self._drafter.candidates(self._query, depth)) is not None:
                if count:
                    children = self._among_candidates(base, depth, spread(live, self._backend.to_host(code)), count)
                else:
                    [logits] = self._drafter.apply_correction(self._logits[rows], code)
                    children = scatter(live, self._backend.top_logprobs(logits, top_k, self._drafter.draft_vocab_size))
                return replace(children, hidden=hidden, skipped=~live)
        shape = (*live.shape, min(top_k, base.tokens.shape[2]))
        return Children(
            np.broadcast_to(base.tokens[:, here, :top_k], shape),
            np.broadcast_to(base.logprobs[:, here, :top_k], shape),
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
        order = np.argsort(-logits, axis=2)[:, :, : self._query.top_k]
        with np.errstate(invalid="ignore"):  # a request that did not fit has no candidates
            logits -= logits.max(axis=2, keepdims=True)
            logits -= np.log(np.exp(logits).sum(axis=2, keepdims=True))
        best = np.fmax(np.take_along_axis(logits, order, axis=2), -np.inf)
        return Children(ids[np.arange(len(ids))[:, None, None], order], best)
