"""From the target's tokens to the drafter's, and from the drafter's text to the target's tokens."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from draftwood.core.arrays import Ints
from draftwood.core.ngrams import common_length

_SPACE = "\u2581"  # as SentencePiece writes it
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Under `surrogateescape`: a byte that is no part of a whole character, and a word around such bytes.
_BROKEN_BYTE = re.compile("([\udc80-\udcff])")
_BROKEN_WORD = re.compile("( ?[^\0-\x7f\udc80-\udcff]{0,8}[\udc80-\udcff][^\0-\x7f]*)")
_REVISABLE = 12  # new text can change at most this many of the drafter's last tokens
_WORD_END = re.compile(rb"[A-Za-z] ")
_CACHED_TEXTS = 2**16


def _byte_level_alphabet() -> dict[int, int]:
    """Character -> byte. Printable Latin-1 stands for itself, and the other bytes follow it in order."""
    characters = sorted(map(ord, tokenizers.pre_tokenizers.ByteLevel.alphabet()))
    shifted = zip((each for each in characters if each > 255), sorted({*range(256)} - {*characters}), strict=True)
    return dict(shifted)


def _without_prefix_space(pre_tokenizer: Any) -> Any:
    """A copy that does not take its input for the start of a text."""
    settings = json.loads(
        pre_tokenizer.__getstate__(),
        object_hook=lambda each: (
            each
            | ({"add_prefix_space": False} if each.get("type") == "ByteLevel" else {})
            | ({"prepend_scheme": "never"} if each.get("type") == "Metaspace" else {})
        ),
    )
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    return tokenizers.Tokenizer.from_str(json.dumps({"model": empty, "pre_tokenizer": settings})).pre_tokenizer


class ByteVocabulary:
    """A tokenizer on bytes, for pieces of text that may start or end anywhere, even inside a character."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, size: int) -> None:
        """`size` is the model's, which may be padded. Raises ValueError for a tokenizer that does not keep its text."""
        model = tokenizer.model
        if not isinstance(model, tokenizers.models.BPE | tokenizers.models.Unigram) or any(
            getattr(model, affix, None) for affix in ("continuing_subword_prefix", "end_of_word_suffix")
        ):
            raise ValueError("it is neither byte-level BPE nor SentencePiece")
        parts = tokenizer.pre_tokenizer, tokenizer.decoder
        byte_level = any(part and b'"ByteLevel"' in part.__getstate__() for part in parts)
        added = {token: each for token, each in tokenizer.get_added_tokens_decoder().items() if token < size}
        alphabet = _byte_level_alphabet()

        self.pieces = [b""] * size  # each token's text; empty for padding
        self._ids: dict[bytes, int] = {}
        for name, token in tokenizer.get_vocab().items():
            if token >= size:
                continue
            if not byte_level and (byte := _BYTE_TOKEN.fullmatch(name)):
                self.pieces[token] = bytes.fromhex(byte[1])
                self._ids.setdefault(self.pieces[token], token)  # the last resort for that text
                added.pop(token, None)
                continue
            if not byte_level:
                piece = name.replace(_SPACE, " ").encode()
            else:
                piece = name.encode() if token in added else name.translate(alphabet).encode("latin-1", "replace")
            self.pieces[token] = piece
            self._ids[piece] = token
        self.special = {token for token, each in added.items() if each.special}
        self._sorted = sorted(self._ids)
        self._characters = {byte: character for character, byte in alphabet.items()} if byte_level else None

        # It shares the model. It has no normalizer of the original's, so that the tokens spell the very same bytes.
        self._encoder = tokenizers.Tokenizer(model)
        if not byte_level:
            self._encoder.normalizer = tokenizers.normalizers.Replace(" ", _SPACE)
        if tokenizer.pre_tokenizer:
            self._encoder.pre_tokenizer = _without_prefix_space(tokenizer.pre_tokenizer)
        names = {self.pieces[token].decode(): token for token in added}
        self._encoder.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in names])
        self._renumbered = {self._encoder.token_to_id(name): token for name, token in names.items()}

    def __contains__(self, piece: bytes) -> bool:
        return piece in self._ids

    def token_of(self, piece: bytes) -> int | None:
        return self._ids.get(piece)

    def decode(self, tokens: Sequence[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    def encode(self, text: bytes) -> list[int]:
        """The tokens of text that follows a token boundary. Bytes that the vocabulary lacks are left out."""
        tokens: list[int] = []
        broken = _BROKEN_WORD if self._characters else _BROKEN_BYTE
        for index, part in enumerate(broken.split(text.decode(errors="surrogateescape"))):
            if index % 2:
                tokens += self._encode_bytes(part.encode(errors="surrogateescape"))
            elif part:
                tokens += [self._renumbered.get(token, token) for token in self._encoder.encode(part).ids]
        return [token for token in tokens if token < len(self.pieces)]

    def has_extension(self, text: bytes) -> bool:
        """Whether a longer token starts with this text."""
        after = bisect_right(self._sorted, text)
        return after < len(self._sorted) and self._sorted[after].startswith(text)

    def extensions(self, text: bytes) -> Ints:
        """The longer tokens that start with this text."""
        return self._sorted_ids[bisect_right(self._sorted, text) : bisect_left(self._sorted, text + b"\xff" * 4)]

    @cached_property
    def splits_at_spaces(self) -> bool:
        """Whether a space after a letter always starts a new token."""
        return not _WORD_END.search(b"\n".join(self._sorted))

    @cached_property
    def _sorted_ids(self) -> Ints:
        return np.array([self._ids[piece] for piece in self._sorted])

    def _encode_bytes(self, text: bytes) -> list[int]:
        """It bypasses the pre-tokenizer, which takes only whole characters."""
        if not self._characters:
            return [self._ids[text]] if text in self._ids else []
        return [token.id for token in self._encoder.model.tokenize(text.decode("latin-1").translate(self._characters))]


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
        self.target, self.drafter = target, drafter
        self._markers = markers
        self._start = start
        self._marker = re.compile(b"|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or b"(?!)")
        # The drafter's special tokens stand for no text that the target could write, unless it has them too.
        self.draftable = list(drafter.pieces)
        for token in drafter.special:
            if drafter.pieces[token] not in target:
                self.draftable[token] = b""
        self._count = lru_cache(_CACHED_TEXTS)(lambda token: len(drafter.encode(target.pieces[token])))
        self.first_token = lru_cache(_CACHED_TEXTS)(partial(_first_token, target))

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

    def count(self, tokens: Sequence[int]) -> int:
        """About how many of the drafter's tokens these of the target's take. Chat markers count as one."""
        return sum(1 if token in self.target.special else self._count(token) for token in tokens)

    def merges(self, token: int, text: bytes) -> bool:
        """Whether the target would have written a longer token than this one, if `text` were to follow."""
        piece = self.target.pieces[token]
        if piece + text[:1] not in self.target and not self.target.has_extension(piece + text[:1]):
            return False
        return not (piece + text).isspace() and self.first_token(piece + text).length > len(piece)

    def _text(self, tokens: Sequence[int]) -> bytes:
        return self._marker.sub(lambda found: self._markers[found[0]], self.target.decode(tokens))

    def _restart(self, translated: Sequence[int]) -> int:
        """Where to tokenize again from: the start of the last word, or else of a character some tokens back."""
        pieces = self.drafter.pieces
        earliest = max(0, len(translated) - _REVISABLE)
        for index in range(len(translated) - 1, earliest, -1) if self.drafter.splits_at_spaces else ():
            if _WORD_END.match(pieces[translated[index - 1]][-1:] + pieces[translated[index]]):
                return index
        starts = (index for index in range(earliest, len(translated)) if not _continues(pieces[translated[index]]))
        return next(starts, earliest)


def _continues(piece: bytes) -> bool:
    """Whether it starts inside a UTF-8 character."""
    return b"\x80" <= piece[:1] < b"\xc0"


def _first_token(vocabulary: ByteVocabulary, text: bytes) -> FirstToken:
    end = _WORD_END.search(text) if vocabulary.splits_at_spaces else None
    word = text[: end.start() + 1] if end else text
    token = vocabulary.token_of(word)  # the usual case, and far quicker than the tokenizer
    if token is None or word.isspace():
        if not (tokens := vocabulary.encode(word)):
            return _NO_TOKEN
        token = tokens[0]
    # Where a run of spaces is cut depends on what follows it.
    unsettled = not end and (vocabulary.has_extension(text) or not text.decode(errors="ignore").strip())
    return FirstToken(token, len(vocabulary.pieces[token]), not unsettled)
