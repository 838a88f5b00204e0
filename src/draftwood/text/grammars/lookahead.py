"""Looking ahead in a grammar along draft paths. It works on a copy, so no draft token touches the request's state."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from draftwood.core.arrays import Bools, Ints

_RECENT_TOKENS = 64
_MAX_FORCED_BYTES = 256
_FORCED, _LIKELY = 0.995, 0.9  # the probability of a forced token, and of one that includes an optional space
_COMPACT_JSON = re.compile(rb'":[^ ]')

TokenPath = tuple[int, ...]


class MatcherLookahead:
    """Implements `GrammarLookahead`. Where it cannot tell, or has used up its time, it forbids and forces nothing."""

    def __init__(
        self,
        matcher: Any,
        tokenizer: Any,
        text: Sequence[int],
        ends_answer: bool,
        within_budget: Callable[[Callable[[], Any]], Any],
    ) -> None:
        """Unless the grammar `ends_answer`, any text may follow it.

        `within_budget` runs a function, or returns None if the time for drafting is used up.
        """
        self._original = matcher
        self._tokenizer = tokenizer
        self._text = text
        self._ends_answer = ends_answer
        self._within_budget = within_budget
        self._consumed: TokenPath = ()
        self._masks: dict[TokenPath, bytes | None] = {}
        self._forced: dict[TokenPath, list[tuple[int, float]]] = {}

    def mask(self, path: Sequence[int]) -> bytes | None:
        if (key := tuple(path)) not in self._masks:
            self._masks[key] = self._within_budget(lambda: self._mask(key))
        return self._masks[key]

    def allowed(self, path: Sequence[int], tokens: Ints) -> Bools:
        if (mask := self.mask(path)) is None:
            return np.ones(len(tokens), bool)
        return np.asarray(np.frombuffer(mask, np.uint8).take(tokens >> 3, mode="clip") >> (tokens & 7) & 1, bool)

    def valid_length(self, path: Sequence[int]) -> int:
        valid: int | None = self._within_budget(lambda: self._valid_length(tuple(path))) if path else 0
        return len(path) if valid is None else valid

    def forced(self, path: Sequence[int]) -> list[tuple[int, float]]:
        if (key := tuple(path)) not in self._forced:
            tokens = self._forced[key] = self._within_budget(lambda: self._forced_after(key)) or []
            for taken in range(1, len(tokens)):
                self._forced.setdefault((*key, *(token for token, _ in tokens[:taken])), tokens[taken:])
        return self._forced[key]

    @cached_property
    def _matcher(self) -> Any:
        return self._original.deep_copy()

    def _go_to(self, path: TokenPath) -> bool:
        """False if the grammar does not allow the path, or has failed."""
        pairs = enumerate(zip(path, self._consumed, strict=False))
        common = next((index for index, (new, old) in pairs if new != old), min(len(path), len(self._consumed)))
        if common < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - common)
        rest = list(path[common:])
        self._consumed = path[: common + (self._matcher.try_consume_tokens(rest) if rest else 0)]
        return self._consumed == path and not self._matcher.is_error()

    def _mask(self, path: TokenPath) -> bytes | None:
        if not self._go_to(path) or (self._matcher.is_stopped() and not self._ends_answer):
            return None
        mask: bytes = b"\0" if self._matcher.is_stopped() else self._matcher.compute_bitmask()
        return None if self._matcher.is_error() else mask

    def _valid_length(self, path: TokenPath) -> int | None:
        self._go_to(path)
        is_over = self._matcher.is_accepting() and not self._ends_answer
        return None if is_over or self._matcher.is_error() else len(self._consumed)

    def _forced_after(self, path: TokenPath) -> list[tuple[int, float]]:
        """JSON allows a space after each comma and colon. It is assumed there, unless the text has left one out."""
        if not self._go_to(path) or self._matcher.is_stopped():
            return []
        recent = bytes(self._tokenizer.decode_bytes([*self._text[-_RECENT_TOKENS:], *path]))
        space = b"" if _COMPACT_JSON.search(recent) else b" "
        certain = list(self._matcher.compute_ff_tokens())
        text = b""
        while len(text) < _MAX_FORCED_BYTES:
            more = bytes(self._matcher.compute_ff_bytes())[:_MAX_FORCED_BYTES]
            if not more and (recent + text).endswith((b'":', b",")):
                more = self._after_separator(space, (recent + text).endswith(b":"))
            if not more or not self._append(more):
                break
            text += more
        tokens = list(self._tokenizer.tokenize_bytes(text))
        if tokens[: len(certain)] != certain or not self._go_to((*path, *tokens)):
            tokens = certain
        return [(token, _FORCED if index < len(certain) else _LIKELY) for index, token in enumerate(tokens)]

    def _after_separator(self, space: bytes, is_colon: bool) -> bytes:
        """Inside a string, where a comma is no separator, nothing is forced after the space."""
        before = self._consumed
        if space:
            more = bytes(self._matcher.compute_ff_bytes()) if self._append(space) else None
        else:  # only a space or the next key may come, if a letter may not
            more = b'"' if not self._append(b"x") and self._append(b'"') else None
        self._go_to(before)
        return space + more if more or (more is not None and is_colon) else b""

    def _append(self, text: bytes) -> bool:
        return self._go_to((*self._consumed, *self._tokenizer.tokenize_bytes(text)))
