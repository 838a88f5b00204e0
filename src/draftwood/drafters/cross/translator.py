"""From the target's tokens to the drafter's, and from the drafter's text to the target's tokens."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from draftwood.drafters.cross.vocabulary import ByteVocabulary

_REVISABLE = 12  # new text can change at most this many of the drafter's last tokens
_WORD_END = re.compile(rb"[A-Za-z] ")
_CACHED_TEXTS = 2**16


class FirstToken(NamedTuple):
    """The target's token at the start of a text."""

    token: int  # -1 if there is none
    length: int  # in bytes
    settled: bool  # whether more text would leave it as it is


_NO_TOKEN = FirstToken(-1, 0, False)


class Translator:
    def __init__(
        self, target: ByteVocabulary, drafter: ByteVocabulary, markers: Mapping[bytes, bytes], start: bytes
    ) -> None:
        """`markers` are replaced in the target's text, and the drafter's text always begins with `start`."""
        self.target, self.drafter, self._markers, self._start = target, drafter, markers, start
        self._marker = re.compile(b"|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or b"(?!)")
        # The drafter's special tokens stand for no text that the target could write, unless it has them too.
        self.draftable = list(drafter.pieces)
        for token in drafter.special:
            if drafter.pieces[token] not in target:
                self.draftable[token] = b""
        self._cached_first_token = lru_cache(_CACHED_TEXTS)(lambda text: _first_token(target, text))

    def translate(self, tokens: Sequence[int]) -> list[int]:
        """The drafter's tokens for a whole text. There is at least one."""
        text = self._start + self._text(tokens).removeprefix(self._start)
        return self.drafter.encode(text) or self.drafter.encode(b"\n") or [0]

    def extend(self, translated: list[int], tokens: Sequence[int]) -> int:
        """Add the target's `tokens` to their translation. Returns how many of its old tokens are unchanged."""
        start = self._restart(translated)
        old = translated[start:]
        new = translated[start:] = self.drafter.encode(self.drafter.decode(old) + self._text(tokens)) or old
        return start + common_length(old, new)

    def first_token(self, text: bytes) -> FirstToken:
        if self.target.splits_at_spaces and (end := _WORD_END.search(text)):
            text = text[: end.end()]  # the rest cannot matter, and without it the cache is hit far more often
        return self._cached_first_token(text)

    def merges(self, token: int, text: bytes) -> bool:
        """Whether the target would have written a longer token than this one, if `text` were to follow."""
        piece = self.target.pieces[token]
        return not (piece + text).isspace() and self.first_token(piece + text).length > len(piece)

    def _text(self, tokens: Sequence[int]) -> bytes:
        return self._marker.sub(lambda found: self._markers[found[0]], self.target.decode(tokens))

    def _restart(self, translated: Sequence[int]) -> int:
        """Where to tokenize again from: the start of the last word, or else of a character some tokens back."""
        pieces, earliest = self.drafter.pieces, max(0, len(translated) - _REVISABLE)
        for index in range(len(translated) - 1, earliest, -1) if self.drafter.splits_at_spaces else ():
            if _WORD_END.match(pieces[translated[index - 1]][-1:] + pieces[translated[index]]):
                return index
        starts = (index for index in range(earliest, len(translated)) if not _continues(pieces[translated[index]]))
        return next(starts, earliest)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _continues(piece: bytes) -> bool:
    """Whether it starts inside a UTF-8 character."""
    return b"\x80" <= piece[:1] < b"\xc0"


def _first_token(vocabulary: ByteVocabulary, text: bytes) -> FirstToken:
    if not (tokens := vocabulary.encode(text)):
        return _NO_TOKEN
    # Where a run of spaces is cut depends on what follows it.
    unsettled = vocabulary.has_extension(text) or not text.decode(errors="ignore").strip()
    return FirstToken(tokens[0], len(vocabulary.pieces[tokens[0]]), not unsettled)
