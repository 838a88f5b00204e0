"""A small language model with the target's tokenizer. It costs one pass per level."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from draftwood.backends.base import Top
from draftwood.core.arrays import Bools
from draftwood.core.beam import Beam, Grown
from draftwood.core.drafting import Children, DraftRequest, Level, Query
from draftwood.core.pages import PAGE_SIZE
from draftwood.core.span import Segment, Span
from draftwood.drafters.caching import (
    CachedSequence,
    CachingDrafter,
    all_skipped,
    chosen,
    chunks,
    level_segments,
    scatter,
)
from draftwood.drafters.device_steps import PassGrower
from draftwood.drafters.read_ahead import ReadAhead
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import Decoder
from draftwood.models.language_model import LanguageModel, PassOutput

_SHORT_BACKLOG = 24  # tokens; more than a round usually adds
_OPENING = 2 * PAGE_SIZE  # tokens that are never left out; whole pages, since others may share them
_LEAST_WINDOW = 1024
_WINDOW_SHARE = 0.02  # of the target's layers, in bytes: how large the drafter's cache of one text may grow


@dataclass
class _Reading(CachedSequence):
    omitted: int = 0  # tokens after the opening that have no cells
    ahead: ReadAhead | None = None  # this round's


class SmallLMDrafter(CachingDrafter):
    window: int

    def __init__(self, model: LanguageModel, target: ModelConfig, whole_texts: bool = False) -> None:
        """Unless `whole_texts`, a drafter on the CPU leaves out the middle of a text that would slow it down."""
        super().__init__(model.name, model.backend, model.new_cache, model.page_bytes, target.context)
        self._model, self.hidden_size = model, model.hidden_size
        # One tokenizer can be padded to different sizes. We neither propose nor embed ids past the smaller.
        self._vocab_size = min(model.config.vocab_size, target.vocab_size)
        affordable = int(_WINDOW_SHARE * 24 * target.layers * target.hidden_size**2 * PAGE_SIZE / model.page_bytes)
        self.window = target.context if whole_texts or self.on_device else max(_LEAST_WINDOW, affordable)

    def identity(self) -> object:
        return self._model.identity()

    def open(self) -> _Reading:
        return _Reading()

    def fork(self, state: CachedSequence, tokens: Sequence[int]) -> _Reading:
        assert isinstance(state, _Reading)
        # A text that parts from this one early is better off with a window of its own.
        omitted = state.omitted if len(tokens) - state.omitted >= self.window // 4 else 0
        cells = len(tokens) - omitted if omitted == state.omitted else min(len(tokens), _OPENING)
        forked = super().fork(state, tokens[:cells])
        return _Reading(forked.pages, forked.cached, omitted=omitted)

    def backlog(self, request: DraftRequest) -> int:
        omitted, cached = self._window_for(request)
        return max(0, len(request.tokens) - omitted - cached - _SHORT_BACKLOG)

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        if len(requests) > 1 or query.read_ahead > 1 or query.hidden:
            return self._children(*self._read_roots(requests), query)
        ahead = ReadAhead(requests[0], query.read_ahead, self._vocab_size)
        paths = ahead.unread([()])
        output, roots = self._read_roots(requests, [path[-1] for path in paths[1:]])
        if output is None:
            return all_skipped(roots)
        requests[0].state.ahead = ahead
        ahead.place(paths[1:])
        ahead.store(paths, self._top(output, query))
        return replace(ahead.children([()], roots), rows=len(paths))

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        state: _Reading = requests[0].state
        pool = self.cache.pool
        if state.ahead is None:
            segments, placed = level_segments(requests, level, level.tokens, pool)
            return self._children(self._pass(segments), placed, query)
        paths = list(map(tuple, level.paths[level.live].tolist()))
        start, unread = state.cached + len(state.parents), state.ahead.unread(paths)
        if not paths or (unread and not pool.try_resize(state.pages, start + len(unread))):
            return all_skipped(level.live)
        if unread:
            state.ahead.place(unread)
            segment = Segment(state.pages, start, [path[-1] for path in unread], len(unread), state.parents)
            state.ahead.store(unread, self._top(self._model(Span([segment]), self.cache), query))
        return replace(state.ahead.children(paths, level.live), rows=len(unread))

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

    def _window_for(self, request: DraftRequest) -> tuple[int, int]:
        """The tokens to omit, and the cells that stay. A full window is halved, and its second part read anew."""
        state, length = request.state, len(request.tokens)
        if length - state.omitted <= self.window:
            return state.omitted, state.cached
        return length - self.window // 2, min(state.cached, _OPENING)

    def _shortened(self, request: DraftRequest) -> DraftRequest:
        state, tokens = request.state, request.tokens
        (state.omitted, state.cached), state.ahead = self._window_for(request), None
        if not state.omitted:
            return request
        return replace(request, tokens=[*tokens[:_OPENING], *tokens[_OPENING + state.omitted :]])

    def _read_roots(
        self, requests: Sequence[DraftRequest], guesses: Sequence[int] = ()
    ) -> tuple[PassOutput | None, Bools]:
        """Committed tokens are read only now, in the root's own pass, so a paused drafter costs nothing.

        `guesses` are a path below the root, to be read in the same pass.
        """
        requests = [self._shortened(request) for request in requests]
        roots, segments = self.start_round(requests, extra_cells=len(guesses)), []
        # In a batch, long backlogs are read over several rounds, so that the other requests do not stall.
        # The allowance grows with the batch, as a round's own time does.
        chunk = self.backend.prefill_rows
        budget = chunk * len(requests) // 2 if len(requests) > 1 else len(requests[0].tokens)
        for index in np.flatnonzero(roots).tolist():
            state, tokens = requests[index].state, requests[index].tokens
            start, end = min(state.cached, len(tokens) - 1), len(tokens)
            if end - start > _SHORT_BACKLOG:
                end = min(end, start + budget)
                budget -= end - start
            pieces = chunks(start, end, chunk)
            roots[index] = end == len(tokens)
            if end == len(tokens):
                first = pieces.pop().start
                segments.append(Segment(state.pages, first, self._known([*tokens[first:], *guesses]), 1 + len(guesses)))
            for cells in pieces:
                self._pass([Segment(state.pages, cells.start, self._known(tokens[cells.start : cells.stop]))])
                state.cached = cells.stop
        output = self._pass(segments)
        for request in chosen(requests, roots):
            request.state.cached = len(request.tokens)
        return output, roots

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _pass(self, segments: list[Segment]) -> PassOutput | None:
        return self._model(Span(segments), self.cache) if segments else None

    def _top(self, output: PassOutput, query: Query) -> Top:
        return self.backend.top_logprobs(output.logits, query.top_k, self._vocab_size)

    def _children(self, output: PassOutput | None, nodes: Bools, query: Query) -> Children:
        if output is None:
            return all_skipped(nodes)
        return scatter(nodes, self._top(output, query), self.backend.to_host(output.hidden) if query.hidden else None)
