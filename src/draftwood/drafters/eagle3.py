"""EAGLE-3. Its cell t holds the target's feature at t with the token at t + 1; each level costs a pass."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch

from draftwood.core.arrays import Activations, Bools
from draftwood.core.beam import Beam, Grown
from draftwood.core.drafting import Children, DraftRequest, Level, Query
from draftwood.core.span import Segment, Span
from draftwood.drafters.caching import CachingDrafter, all_skipped, chosen, chunks, level_segments, row_numbers, scatter
from draftwood.drafters.device_steps import PassGrower
from draftwood.models.draft_config import Eagle3Config
from draftwood.models.eagle3 import Eagle3Network, eagle3_shapes, target_ids
from draftwood.models.hub import Checkpoint
from draftwood.models.language_model import LanguageModel
from draftwood.models.weights import BackendLoader, Weights, require_memory


class Eagle3Drafter(CachingDrafter):
    def __init__(self, checkpoint: Checkpoint, config: Eagle3Config, target: LanguageModel, quantize: bool) -> None:
        backend, weights, layer = target.backend, Weights(checkpoint), config.layer
        shapes = eagle3_shapes(config)
        if "embed_tokens.weight" in weights.shapes or layer.hidden_size != config.feature_size:
            shapes["embed_tokens.weight"] = (layer.vocab_size, layer.hidden_size)
        if "d2t" in weights.shapes or config.draft_vocab_size < layer.vocab_size:
            shapes["d2t"] = (config.draft_vocab_size,)
        if "t2d" in weights.shapes:
            shapes["t2d"] = (layer.vocab_size,)
        weights.check(shapes, ignored=("rotary_emb.inv_freq",))
        require_memory(checkpoint.name, shapes, layer.stored, backend, quantize)
        self._target_ids, load = target_ids(config, weights), BackendLoader(weights, backend, quantize)
        embedding = load.matrix("embed_tokens") if "embed_tokens.weight" in shapes else target.embedding
        network = self._network = Eagle3Network(config, load, embedding)

        shape, context = layer.cache, target.config.context
        super().__init__(checkpoint.name, backend, partial(backend.cache, shape), backend.page_bytes(shape), context)
        self.feature_layers, self.hidden_size = config.taps, layer.hidden_size
        self._identity = ["eagle3", config.draft_vocab_size, *layer.sizes, backend.weight_bytes(layer.stored, quantize)]
        self._fuse = backend.compile(network.fuse, [len(config.taps) * config.feature_size])
        self._guess = backend.compile(network.guess, [layer.hidden_size])
        # The outputs of the level asked about last, and each node's row among them.
        self._outputs: Activations = None
        self._output_rows = np.zeros(0, np.int64)

    def identity(self) -> object:
        return self._identity

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        roots, outputs = self._read_roots(requests)
        return self._children(outputs, roots, query) if outputs else all_skipped(roots)

    def grow(self, requests: Sequence[DraftRequest], query: Query, beam: Beam) -> Grown | None:
        roots, outputs = self._read_roots(requests)
        return self._grower.grow(requests, query, beam, *outputs) if roots.all() else None

    @cached_property
    def _grower(self) -> PassGrower:
        ids = torch.as_tensor(self._target_ids, device=self.backend.device)
        return PassGrower(self.search, self.cache, self._network.guess, len(ids), ids)

    def _read_roots(self, requests: Sequence[DraftRequest]) -> tuple[Bools, list[Activations]]:
        """Which requests fit, and the network's outputs for them."""
        roots, segments, parts, last_rows = self.start_round(requests, extra_cells=-1), [], [], []
        for request in chosen(requests, roots):
            state, end = request.state, len(request.tokens) - 1
            features = self.backend.stack(state.pending or [state.last_feature])
            first = end - len(features)
            for cells in chunks(first, end, self.backend.prefill_rows):
                tokens = request.tokens[cells.start + 1 : cells.stop + 1]
                segments.append(Segment(state.pages, cells.start, tokens, wanted=int(cells.stop == end)))
                parts.append(features[cells.start - first : cells.stop - first])
                if cells.stop < end:
                    self._guess(*self._fuse(parts.pop()), span=Span([segments.pop()]), cache=self.cache)
            last_rows.append(features[[len(features) - 1]])
        if not segments:
            return roots, []
        outputs = self._guess(*self._fuse(self.backend.stack(parts)), span=Span(segments), cache=self.cache)
        for request, row in zip(chosen(requests, roots), last_rows, strict=True):
            request.state.cached, request.state.pending, request.state.last_feature = len(request.tokens) - 1, [], row
        return roots, outputs

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        segments, placed = level_segments(requests, level, level.tokens, self.cache.pool)
        if not segments:
            return all_skipped(placed)
        parents = self._output_rows[np.nonzero(placed)[0], level.parents[placed]]
        outputs = self._guess(self._outputs[parents], span=Span(segments), cache=self.cache)
        return self._children(outputs, placed, query)

    def _children(self, outputs: list[Activations], nodes: Bools, query: Query) -> Children:
        logits, self._outputs = outputs
        self._output_rows = row_numbers(nodes)
        top = self.backend.top_logprobs(logits, query.top_k, len(self._target_ids))
        hidden = self.backend.to_host(self._outputs) if query.hidden else None
        return scatter(nodes, top._replace(tokens=self._target_ids[top.tokens]), hidden)
