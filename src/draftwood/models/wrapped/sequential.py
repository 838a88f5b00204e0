"""A transformers model that cannot check trees. Each text goes through it alone and in order, as in `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from draftwood.backends.base import Cache
from draftwood.core.span import Segment, Span
from draftwood.models.config import ModelConfig
from draftwood.models.language_model import PassOutput
from draftwood.models.wrapped.base import CACHE_NAMES, Wrapped


@dataclass
class _Text:
    tokens: list[int] = field(default_factory=list)
    read: int = 0  # tokens that `state` covers
    state: Any = None  # the model's own cache


class TextCache(Cache):
    """Its pages hold nothing. They count a text's length, and its first one names it."""

    def __init__(self, pages: int) -> None:
        super().__init__(pages)
        self.texts: dict[int, _Text] = {}

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        raise RuntimeError("a model that decodes plainly has no cells to copy")


class SequentialModel(Wrapped):
    def __init__(self, model: Any, name: str, config: ModelConfig, reason: str, cached: bool) -> None:
        """Unless `cached`, the whole text is read again for each token."""
        super().__init__(model, name, config)
        self.plain_only, self._cached = reason, cached
        self.page_bytes = self.backend.page_bytes(config.cache)

    def new_cache(self, pages: int) -> Cache:
        return TextCache(pages)

    def __call__(self, span: Span, cache: Cache, taps: tuple[int, ...] = ()) -> PassOutput:
        assert isinstance(cache, TextCache)
        here = {segment.pages[0] for segment in span.segments}
        cache.texts = {page: text for page, text in cache.texts.items() if page in here or cache.pool.held(page)}
        logits = []
        for segment in span.segments:
            if not segment.start:
                cache.texts[segment.pages[0]] = _Text()
            logits += self._read(cache.texts[segment.pages[0]], segment)
        return PassOutput(torch.cat(logits) if logits else torch.zeros(0, self.config.vocab_size), None)

    def _read(self, text: _Text, segment: Segment) -> list[torch.Tensor]:
        assert len(text.tokens) == segment.start
        assert len(segment.parents) <= 1
        text.tokens += segment.tokens
        if not segment.wanted:  # many recurrent layers take a prompt only in one piece
            return []
        output = self.forward([text.tokens[text.read :]], segment.wanted, text.state, use_cache=self._cached)
        text.state = next((output[name] for name in CACHE_NAMES if self._cached and name in output), None)
        text.read = 0 if text.state is None else len(text.tokens)
        return [output.logits[0, -segment.wanted :].to(self.backend.device)]
