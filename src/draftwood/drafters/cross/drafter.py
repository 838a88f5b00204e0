"""A small language model whose tokenizer is not the target's. Methods see only the target's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from draftwood.core.drafting import Children, Drafter, DraftRequest, Level, Query
from draftwood.drafters.cross.round import CrossRound
from draftwood.drafters.cross.translator import Translator, common_length
from draftwood.drafters.small_lm import SmallLMDrafter


@dataclass
class _TranslatedState:
    inner: Any  # the small model's
    tokens: list[int] = field(default_factory=list)  # the drafter's; just after a fork, those of the text forked from
    translated: int = 0  # how many of the target's tokens they stand for


class CrossTokenizerDrafter(Drafter):
    def __init__(self, small: SmallLMDrafter, translator: Translator) -> None:
        small.draft_vocab_size, small.grows_on_device = len(translator.drafter.pieces), False
        small.fit_own_context()  # it may need more tokens for a text than the target does
        self.small, self._translator, self.kv_pages = small, translator, small.kv_pages
        self.name, self.window, self.checkpoint_folder = small.name, small.window, small.checkpoint_folder

    def identity(self) -> object:
        return ["cross-tokenizer", self.small.identity()]

    def for_profiling(self) -> Drafter:
        return self.small

    def open(self) -> _TranslatedState:
        return _TranslatedState(self.small.open())

    def fork(self, state: _TranslatedState, tokens: Sequence[int]) -> _TranslatedState:
        """It forks the whole state. `_translated` then rewinds it to where the two translations diverge."""
        return _TranslatedState(self.small.fork(state.inner, state.tokens), list(state.tokens))

    def mark_evictable(self, state: _TranslatedState) -> None:
        self.small.mark_evictable(state.inner)

    def close(self, state: _TranslatedState) -> None:
        self.small.close(state.inner)

    def backlog(self, request: DraftRequest) -> int:
        return self.small.backlog(self._translated(request))

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        translated = [self._translated(request) for request in requests]
        round = requests[0].scratch[self] = CrossRound(self.small, self._translator, translated, query.top_k)
        return round.begin([request.tokens[-1] for request in requests])

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        round: CrossRound = requests[0].scratch[self]
        return round.expand(level)

    def _translated(self, request: DraftRequest) -> DraftRequest:
        """The request as the small model sees it. Only the text that is new since the last call is translated."""
        state: _TranslatedState = request.state
        if not state.translated:
            old, state.tokens = state.tokens, self._translator.translate(request.tokens)
            self.small.rewind(state.inner, common_length(old, state.tokens))
        elif new := request.tokens[state.translated :]:
            self.small.rewind(state.inner, self._translator.extend(state.tokens, new))
        state.translated = len(request.tokens)
        return DraftRequest(state.tokens, state.inner, request.max_depth)
