"""A tokenizer as llguidance sees it, and compiling grammars for it."""

import json
from collections.abc import Collection, Mapping
from copy import copy
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLTokenizer, grammar_from
from llguidance.gbnf_to_lark import any_to_lark

from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.text.deep_stack import with_deep_stack
from draftwood.text.grammar import Grammar
from draftwood.text.lark import LarkRules, with_options
from draftwood.text.schemas import enforceable, fails_to_compile, require_few_optional_properties
from draftwood.text.tokenizer import Tokenizer


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._size, self._decode = vocab_size, tokenizer.decode
        self._tokenizer: Any = None
        self._added: dict[str, int] = {}
        try:
            known = copy(tokenizer.backend_tokenizer())
            known.no_padding()
            known.no_truncation()
            ends = sorted(token for token in end_tokens if 0 <= token < vocab_size) or tokenizer.end_token
            self._tokenizer = LLTokenizer(known.to_str(), max(vocab_size, known.get_vocab_size()), ends)
            self._added = {each.content: token for token, each in known.get_added_tokens_decoder().items()}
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

    def special_token(self, text: str) -> int | None:
        """Its id, if llguidance counts it as special. That includes added tokens such as `<think>`."""
        token = self._added.get(text)
        return token if token is not None and self._tokenizer.is_special_token(token) else None

    def compile(self, schema: Mapping[str, Any], strict: bool = True) -> Grammar:
        """Unless `strict`, the keywords that cannot be enforced are ignored."""
        require_few_optional_properties(schema)
        try:
            return self.compile_lark(_json_source(schema, strict))
        except DraftwoodError:
            return self.compile_lark(_json_source(enforceable(schema, strict), strict))

    def compile_structure(self, structure: Mapping[str, Any], strict: bool = False) -> Grammar:
        """`structure` is from `checked_structure`. Each answer needs its own `copy` of the result."""
        if not self.allows_grammars:
            raise DraftwoodError("This model's tokenizer allows no grammars.")
        [(kind, value)] = structure.items()
        if kind == "json":
            return self.compile(value, strict)
        try:
            return self.compile_lark(self.structure_source(structure, strict))
        except DraftwoodError as error:
            raise DraftwoodError(str(error).replace("The schema", f"The {kind}", 1)) from error

    def compile_lark(self, source: str, **named: str) -> Grammar:
        """`source` may refer to each of the `named` grammars as `@name`."""
        grammars = [{"lark_grammar": source}, *({"name": name, "lark_grammar": text} for name, text in named.items())]
        matcher = with_deep_stack(partial(LLMatcher, self._tokenizer, log_level=0), json.dumps({"grammars": grammars}))
        return Grammar(matcher, self._tokenizer, self._size)

    def structure_source(self, structure: Mapping[str, Any], strict: bool) -> str:
        """As a Lark grammar."""
        [(kind, value)] = structure.items()
        if kind == "json":
            return _json_source(self.usable_schema(value, strict), strict)
        if kind == "choice":
            rules = LarkRules(self.special_token)
            return rules.source(" | ".join(map(rules.literal, value)))
        if kind == "regex":
            return str(json.loads(grammar_from("regex", value))["grammars"][0]["lark_grammar"])
        try:
            return any_to_lark(value)
        except Exception as error:  # the GBNF converter raises plain Exception
            raise DraftwoodError(f"Cannot read the grammar: {brief(error)}.") from error

    def usable_schema(self, schema: Mapping[str, Any], strict: bool) -> Mapping[str, Any]:
        """What `compile` would enforce, for use in a larger grammar."""
        require_few_optional_properties(schema)
        if fails_to_compile(with_options(schema, strict)):
            self.compile(schema := enforceable(schema, strict), strict)  # raises if that did not help
        return schema


def _json_source(schema: Mapping[str, Any], strict: bool) -> str:
    return f"start: %json {json.dumps(with_options(schema, strict))}"
