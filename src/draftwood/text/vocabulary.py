"""A tokenizer as llguidance sees it, and compiling grammars for it."""

import json
from collections.abc import Collection, Mapping
from copy import copy
from typing import Any

from llguidance import LLMatcher, LLTokenizer, grammar_from

from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.text.grammar import Grammar
from draftwood.text.schemas import enforceable, require_few_optional_properties
from draftwood.text.tokenizer import Tokenizer

# A space may follow a comma or a colon, and nothing else. Given more, a small model pads until its tokens run out.
_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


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

    def compile_structure(self, structure: Mapping[str, Any], strict: bool = False) -> Grammar:
        """`structure` is from `checked_structure`. Each answer needs its own `copy` of the result."""
        if not self.allows_grammars:
            raise DraftwoodError("This model's tokenizer allows no grammars.")
        [(kind, value)] = structure.items()
        if kind == "json":
            return self.compile(value, strict)
        if kind == "choice":
            lark = "start: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in value)
        else:
            lark = value
        try:
            source = grammar_from("regex" if kind == "regex" else "gbnf", lark)
        except Exception as error:
            raise DraftwoodError(f"Cannot read the grammar: {brief(error)}.") from error
        return Grammar(LLMatcher(self._tokenizer, source, log_level=0), self._size)

    def _compile(self, schema: Mapping[str, Any], strict: bool, leading_space: bool) -> Grammar:
        text = json.dumps({**schema, "x-guidance": _WHITESPACE | {"lenient": not strict}})
        space = r"/[ \n]/? " if leading_space else ""
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(f"start: {space}%json {text}"), log_level=0)
        return Grammar(matcher, self._size)
