"""JSON Schema constraints, through llguidance.

Only the sampler holds one, and the sampler sees only emitted tokens. So each node of an accepted path gets the
mask of its own path, and a rejected draft token never touches the grammar's state.
"""

import json
from collections.abc import Collection, Mapping
from copy import copy
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from draftwood.core.arrays import Bools
from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.text.tokenizer import Tokenizer

_WHITESPACE = r"[ \n\t]{1,40}"  # bounded, or a small model can pad for ever


class Grammar:
    """The text must match from its first token."""

    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self.matcher, self._vocab_size = matcher, vocab_size

    def copy(self) -> "Grammar":
        return Grammar(self.matcher.deep_copy(), self._vocab_size)

    def allowed(self) -> Bools | None:
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self.matcher.is_error():
            raise DraftwoodError(f"The schema could not be followed: {brief(Exception(self.matcher.get_error()))}.")


class TriggeredGrammar:
    """The text is free, but what follows each `trigger` must match."""

    def __init__(self, grammar: Grammar, trigger: str, vocabulary: "Vocabulary") -> None:
        self._grammar, self._trigger, self._vocabulary = grammar, trigger.encode(), vocabulary
        self._recent = b""
        self._active: Grammar | None = None

    def allowed(self) -> Bools | None:
        return self._active.allowed() if self._active else None

    def advance(self, token: int) -> None:
        if self._active:
            self._active.advance(token)
            self._active = None if self._active.matcher.is_stopped() else self._active
            return
        self._recent = self._recent[-len(self._trigger) :] + self._vocabulary.token_bytes(token)
        _, found, rest = self._recent.partition(self._trigger)
        if found:
            # The token that ends the trigger may hold more text. If that breaks the grammar, this was no call.
            started, self._recent = self._grammar.copy(), b""
            self._active = started if started.matcher.consume_tokens(self._vocabulary.tokenize(rest)) else None


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._size, self._decode = vocab_size, tokenizer.decode
        self._tokenizer: Any = None
        try:
            known = copy(tokenizer.backend_tokenizer())
            known.no_padding()
            known.no_truncation()
            ends = sorted(token for token in end_tokens if 0 <= token < vocab_size) or tokenizer.end_token
            self._tokenizer = LLTokenizer(known.to_str(), max(vocab_size, known.get_vocab_size()), ends)
        except (ValueError, TypeError, AttributeError) as error:
            warn(f"llguidance cannot read this tokenizer ({brief(error)}), so requests with a schema are refused.")

    def token_bytes(self, token: int) -> bytes:
        """Exact even for a token that holds part of a character."""
        if self._tokenizer is None or self._tokenizer.is_special_token(token):
            return self._decode([token], special=True).encode()
        return bytes(self._tokenizer.decode_bytes([token]))

    def tokenize(self, text: bytes) -> list[int]:
        return list(self._tokenizer.tokenize_bytes(text))

    @property
    def allows_grammars(self) -> bool:
        return self._tokenizer is not None

    def compile(self, schema: Mapping[str, Any], strict: bool = True, leading_space: bool = False) -> Grammar:
        text = json.dumps({**schema, "x-guidance": {"whitespace_pattern": _WHITESPACE, "lenient": not strict}})
        space = r"/[ \n]/? " if leading_space else ""
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(f"start: {space}%json {text}"), log_level=0)
        grammar = Grammar(matcher, self._size)
        grammar.copy().allowed()  # raises if the schema cannot be enforced
        return grammar
