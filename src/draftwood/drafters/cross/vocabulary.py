"""A tokenizer on bytes, for pieces of text that may start or end anywhere, even inside a character."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from draftwood.core.arrays import Ints

_SPACE = "\u2581"  # as SentencePiece writes it
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Under `surrogateescape`: a byte that is no part of a whole character, and a word around such bytes.
_BROKEN_BYTE = re.compile("([\udc80-\udcff])")
_BROKEN_WORD = re.compile("( ?[^\0-\x7f\udc80-\udcff]{0,8}[\udc80-\udcff][^\0-\x7f]*)")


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
    def __init__(self, tokenizer: tokenizers.Tokenizer, size: int) -> None:
        """`size` is the model's, which may be padded. Raises ValueError for a tokenizer that does not keep its text."""
        model, parts = tokenizer.model, (tokenizer.pre_tokenizer, tokenizer.decoder)
        if not isinstance(model, tokenizers.models.BPE | tokenizers.models.Unigram) or any(
            getattr(model, affix, None) for affix in ("continuing_subword_prefix", "end_of_word_suffix")
        ):
            raise ValueError("it is neither byte-level BPE nor SentencePiece")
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
            self.pieces[token], self._ids[piece] = piece, token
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
        return not re.search(rb"[A-Za-z] ", b"\n".join(self._sorted))

    @cached_property
    def _sorted_ids(self) -> Ints:
        return np.array([self._ids[piece] for piece in self._sorted])

    def _encode_bytes(self, text: bytes) -> list[int]:
        """It bypasses the pre-tokenizer, which takes only whole characters."""
        if not self._characters:
            return [self._ids[text]] if text in self._ids else []
        return [token.id for token in self._encoder.model.tokenize(text.decode("latin-1").translate(self._characters))]
