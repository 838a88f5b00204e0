"""A small language model with the target's tokenizer. It costs one pass per level."""

from collections.abc import Sequence

import numpy as np

from draftwood.backends.base import Cache
from draftwood.core.arrays import Bools
from draftwood.core.drafting import Children, Drafter, DraftRequest, Level, Query
from draftwood.core.span import Segment, Span
from draftwood.drafters.scratch import CachedSequence, level_segments, scatter
from draftwood.models.decoder import Decoder


class SmallLMDrafter(Drafter):
    def __init__(self, model: Decoder, cache: Cache, target_vocab_size: int) -> None:
        self.name, self.cache = model.name, cache
        self._model = model
        # One tokenizer can be padded to different sizes. We neither propose nor embed ids past the smaller.
        self._vocab_size = min(model.config.vocab_size, target_vocab_size)

    def open(self) -> CachedSequence:
        return CachedSequence()

    def close(self, state: CachedSequence) -> None:
        self.cache.pool.resize(state.pages, 0)

    def identity(self) -> object:
        return self._model.identity()

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        # Committed tokens are read only now, in the root's own pass, so a paused drafter costs nothing.
        for request in requests:
            request.state.start_round(self.cache.pool)
        segments, fitting = [], np.zeros((len(requests), 1), bool)
        chunk = self._model.backend.prefill_rows
        for index, request in enumerate(requests):
            state, length = request.state, len(request.tokens)
            if length > self.cache.pool.room(state.pages):
                continue
            self.cache.pool.resize(state.pages, length)
            start = min(state.cached, length - 1)
            while length - start > chunk:
                self._model(Span.pack([self._segment(request, start, start + chunk, wanted=0)]), self.cache)
                start += chunk
            segments.append(self._segment(request, start, length, wanted=1))
            fitting[index] = True
        children = self._children(segments, fitting, query)
        for segment, index in zip(segments, np.flatnonzero(fitting).tolist(), strict=True):
            requests[index].state.cached = segment.start + len(segment.tokens)
        return children

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        return self._children(*level_segments(requests, level, level.tokens, self.cache.pool), query)

    def _segment(self, request: DraftRequest, start: int, end: int, wanted: int) -> Segment:
        tokens = [token if token < self._vocab_size else 0 for token in request.tokens[start:end]]
        return Segment(request.state.pages, start, tokens, wanted)

    def _children(self, segments: list[Segment], nodes: Bools, query: Query) -> Children:
        if not segments:
            return Children.empty(nodes.shape[0], nodes.shape[1], 1)
        logits = self._model(Span.pack(segments), self.cache).logits
        return scatter(nodes, *self._model.backend.top_logprobs(logits, query.top_k, self._vocab_size))
