"""A small language model with the target's tokenizer. It costs one pass per level."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from draftwood.core.arrays import Bools
from draftwood.core.beam import Beam, Grown
from draftwood.core.drafting import Children, DraftRequest, Level, Query
from draftwood.core.span import Segment, Span
from draftwood.drafters.device_steps import PassGrower
from draftwood.drafters.scratch import CachingDrafter, all_skipped, chosen, chunks, level_segments, scatter
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import Decoder
from draftwood.models.language_model import LanguageModel, PassOutput

_SHORT_BACKLOG = 24  # tokens; more than a round usually adds


class SmallLMDrafter(CachingDrafter):
    def __init__(self, model: LanguageModel, target: ModelConfig) -> None:
        super().__init__(model.name, model.backend, model.new_cache, model.page_bytes, target.context)
        self._model, self.hidden_size = model, model.hidden_size
        # One tokenizer can be padded to different sizes. We neither propose nor embed ids past the smaller.
        self._vocab_size = min(model.config.vocab_size, target.vocab_size)

    def identity(self) -> object:
        return self._model.identity()

    def backlog(self, request: DraftRequest) -> int:
        return max(0, len(request.tokens) - int(request.state.cached) - _SHORT_BACKLOG)

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        return self._children(*self._read_roots(requests), query)

    def grow(self, requests: Sequence[DraftRequest], query: Query, beam: Beam) -> Grown | None:
        output, roots = self._read_roots(requests)
        if output is None or not roots.all():
            return None
        return self._grower.grow(requests, query, beam, output.logits, output.hidden)

    @cached_property
    def _grower(self) -> PassGrower:
        model = self._model
        assert isinstance(model, Decoder)
        return PassGrower(self.search, self.cache, lambda ops, _: model.network(ops), self._vocab_size)

    def _read_roots(self, requests: Sequence[DraftRequest]) -> tuple[PassOutput | None, Bools]:
        # Committed tokens are read only now, in the root's own pass, so a paused drafter costs nothing.
        roots, segments = self.start_round(requests, extra_cells=0), []
        # In a batch, long backlogs are read over several rounds, so that the other requests do not stall.
        # The allowance grows with the batch, as a round's own time does.
        chunk = self.backend.prefill_rows
        budget = chunk * len(requests) // 2 if len(requests) > 1 else len(requests[0].tokens)
        for index in np.flatnonzero(roots).tolist():
            request, length = requests[index], len(requests[index].tokens)
            start, end = min(request.state.cached, length - 1), length
            if self.backlog(request):
                end = min(length, start + budget)
                budget -= end - start
            pieces = chunks(start, end, chunk)
            roots[index] = end == length
            if end == length:
                segments.append(self._segment(request, pieces.pop(), wanted=1))
            for cells in pieces:
                self._model(Span.pack([self._segment(request, cells, wanted=0)]), self.cache)
                request.state.cached = cells.stop
        output = self._pass(segments)
        for request in chosen(requests, roots):
            request.state.cached = len(request.tokens)
        return output, roots

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        segments, placed = level_segments(requests, level, level.tokens, self.cache.pool)
        return self._children(self._pass(segments), placed, query)

    def _pass(self, segments: list[Segment]) -> PassOutput | None:
        return self._model(Span.pack(segments), self.cache) if segments else None

    def _segment(self, request: DraftRequest, cells: range, wanted: int) -> Segment:
        tokens = [token if token < self._vocab_size else 0 for token in request.tokens[cells.start : cells.stop]]
        return Segment(request.state.pages, cells.start, tokens, wanted)

    def _children(self, output: PassOutput | None, nodes: Bools, query: Query) -> Children:
        if output is None:
            return all_skipped(nodes)
        backend = self.backend
        top = backend.top_logprobs(output.logits, query.top_k, self._vocab_size)
        return scatter(nodes, top, backend.to_host(output.hidden) if query.hidden else None)
