"""JSON Schema constraints, through llguidance.

Only the sampler holds one, and the sampler sees only emitted tokens. So each node of an accepted path gets the
mask of its own path, and a rejected draft token never touches the grammar's state.

Masks are computed on the engine's thread while that is cheap. If a request's grammars take more than a share of the
time, theirs move to a background thread, and each sits out the rounds until its mask is ready.
"""

import json
import re
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from draftwood.core.arrays import Bools
from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.text.reasoning import END_THINK, next_tag
from draftwood.text.schemas import enforceable, require_few_optional_properties
from draftwood.text.tokenizer import Tokenizer

# A space may follow a comma or a colon, and nothing else. Given more, a small model pads until its tokens run out.
_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_TIME_SHARE, _BURST_SECONDS = 0.2, 0.05
_background = ThreadPoolExecutor(1, "draftwood grammar")


class _TimeBudget:
    """A token bucket, which all copies of a grammar share."""

    def __init__(self) -> None:
        self._repaid_at = 0.0

    @property
    def exhausted(self) -> bool:
        return self._repaid_at - time.monotonic() > _BURST_SECONDS / _TIME_SHARE

    def charge(self, started: float) -> None:
        self._repaid_at = max(self._repaid_at, started) + (time.monotonic() - started) / _TIME_SHARE


class Grammar:
    """The text must match from its first token."""

    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self._matcher, self._vocab_size, self._budget = matcher, vocab_size, _TimeBudget()
        self._mask: bytes | Future[bytes] = matcher.compute_bitmask()
        self.complete = False
        self.allowed()  # raises if the schema cannot be enforced

    def copy(self) -> "Grammar":
        """Of one that has not advanced."""
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    @property
    def ready(self) -> bool:
        return isinstance(self._mask, bytes) or self._mask.done()

    def allowed(self) -> Bools | None:
        bits = np.frombuffer(self._mask if isinstance(self._mask, bytes) else self._mask.result(), np.uint8)
        if self._matcher.is_error():
            cause = brief(Exception(self._matcher.get_error())).split("failed to compile JSON schema: ")[-1]
            if re.search("too many|max is|fuel", cause, re.IGNORECASE):
                cause = "it has too many alternatives, such as optional properties, at one point"
            raise DraftwoodError(f"The schema could not be followed: {cause}.")
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)

    def advance(self, *tokens: int) -> None:
        self._mask = _background.submit(self._step, tokens) if self._budget.exhausted else self._step(tokens)

    def accepts(self, tokens: list[int]) -> bool:
        return bool(self._matcher.validate_tokens(tokens) == len(tokens))

    def _step(self, tokens: tuple[int, ...]) -> bytes:
        started = time.monotonic()
        self._matcher.consume_tokens(list(tokens))
        self.complete = self._matcher.is_stopped() and not self._matcher.is_error()
        mask: bytes = self._matcher.compute_bitmask()
        self._budget.charge(started)
        return mask


class TriggeredGrammar:
    """The text is free, but what follows each `trigger` outside the model's reasoning must match."""

    def __init__(self, grammar: Grammar, trigger: str, vocabulary: "Vocabulary", reasoning: bool = False) -> None:
        self._grammar, self._trigger, self._vocabulary, self._reasoning = grammar, trigger, vocabulary, reasoning
        self._recent = b""
        self._active: Grammar | None = None

    @property
    def ready(self) -> bool:
        return self._active is None or self._active.ready

    def allowed(self) -> Bools | None:
        return self._active.allowed() if self._active and not self._active.complete else None

    def advance(self, token: int) -> None:
        if self._active and not self._active.complete:
            self._active.advance(token)
            return
        known = self._recent[-len(self._trigger + END_THINK) :]
        self._recent, start = known + self._vocabulary.token_bytes(token), max(0, len(known) - len(END_THINK))
        while tag := next_tag(self._recent.decode("latin-1"), self._reasoning, start):  # a character for each byte
            self._recent, self._reasoning, start = self._recent[tag.end() :], not self._reasoning, 0
        _, found, rest = self._recent.partition(self._trigger.encode())
        if found:
            # The token that ends the trigger may hold more text. If that breaks the grammar, this was no call.
            started, tokens, self._recent = self._grammar.copy(), self._vocabulary.tokenize(rest), b""
            if not self._reasoning and started.accepts(tokens):
                self._active = started
                started.advance(*tokens)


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
        """Unless `strict`, the keywords that cannot be enforced are passed over."""
        require_few_optional_properties(schema)
        try:
            return self._compile(schema, strict, leading_space)
        except DraftwoodError:
            return self._compile(enforceable(schema, strict), strict, leading_space)

    def _compile(self, schema: Mapping[str, Any], strict: bool, leading_space: bool) -> Grammar:
        text = json.dumps({**schema, "x-guidance": _WHITESPACE | {"lenient": not strict}})
        space = r"/[ \n]/? " if leading_space else ""
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(f"start: {space}%json {text}"), log_level=0)
        return Grammar(matcher, self._size)
