"""A tokenizer as llguidance sees it, and compiling grammars for it.

A keyword of a JSON Schema that llguidance cannot enforce is an error if the schema is strict, and else is left out.
"""

import json
from collections.abc import Collection, Mapping
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, grammar_from

from draftwood.core.arrays import Bools
from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.text.grammars.grammar import Grammar
from draftwood.text.grammars.lark import LarkRules, with_options
from draftwood.text.grammars.limits import compile_limited, lark_source
from draftwood.text.grammars.schema import (
    MAPS,
    NESTED,
    Schema,
    as_mapping,
    describe_place,
    required_names,
    standalone,
    subschemas,
)
from draftwood.text.grammars.schema_defaults import as_meant
from draftwood.text.tokenizer import Tokenizer
from draftwood.text.worker import OverLimit

# The parser needs four items for each property that could come next, and allows 2,000.
_MAX_OPTIONAL_PROPERTIES = 490
# These cannot be tested apart from the rest of their schema.
_NEED_CONTEXT = {*MAPS, *NESTED, "$ref", "$id", "$anchor", "$schema", "type", "required", "enum", "const"}
# These must be enforced even if the schema is not strict, so a bad value is an error either way.
_SIZES = {"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._size = vocab_size
        self._decode = tokenizer.decode
        self._tokenizer: Any = None
        self._added: dict[str, int] = {}
        self._end_tokens = [each for each in (*end_tokens, tokenizer.end_token) if each is not None]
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

    @property
    def allows_grammars(self) -> bool:
        return self._tokenizer is not None

    @cached_property
    def all_but_end(self) -> Bools:
        """The mask that allows every token but those that end an answer."""
        return ~np.isin(np.arange(self._size), self._end_tokens)

    def special_token(self, text: str) -> int | None:
        """Its id, if llguidance counts it as special. That includes added tokens such as `<think>`."""
        token = self._added.get(text)
        return token if token is not None and self._tokenizer.is_special_token(token) else None

    def compile(self, schema: Schema, strict: bool = True) -> Grammar:
        """Unless `strict`, the keywords that cannot be enforced are ignored."""
        _require_few_optional_properties(schema)
        try:
            return self._compile(_json_source(schema, strict), {}, only_schema=True)
        except OverLimit:
            raise
        except DraftwoodError:
            return self._compile(_json_source(_enforceable(schema, strict), strict), {}, only_schema=True)

    def compile_structure(self, structure: Mapping[str, Any], strict: bool = False) -> Grammar:
        """`structure` is from `checked_structure`. Each answer needs its own `copy` of the result."""
        if not self.allows_grammars:
            raise DraftwoodError("This model's tokenizer allows no grammars.")
        [(kind, value)] = structure.items()
        if kind == "json":
            return self.compile(value, strict)
        try:
            return self._compile(self.structure_source(structure, strict), {}, only_schema=kind == "choice")
        except DraftwoodError as error:
            raise DraftwoodError(str(error).replace("The schema", f"The {kind}", 1)) from error

    def compile_lark(self, source: str, **named: str) -> Grammar:
        """`source` may refer to each of the `named` grammars as `@name`."""
        return self._compile(source, named, only_schema=False)

    def _compile(self, source: str, named: Mapping[str, str], only_schema: bool) -> Grammar:
        grammars = [{"lark_grammar": source}, *({"name": name, "lark_grammar": text} for name, text in named.items())]
        new_matcher = partial(LLMatcher, self._tokenizer, log_level=0)
        matcher = compile_limited(new_matcher, json.dumps({"grammars": grammars}), only_schema)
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
        return lark_source(value)

    def usable_schema(self, schema: Schema, strict: bool) -> Schema:
        """What `compile` would enforce, for use in a larger grammar."""
        _require_few_optional_properties(schema)
        if _fails_to_compile(with_options(schema, strict)):
            schema = _enforceable(schema, strict)
            self.compile(schema, strict)  # raises if that did not help
        return schema


def _json_source(schema: Schema, strict: bool) -> str:
    return f"start: %json {json.dumps(with_options(schema, strict))}"


def _enforceable(schema: Schema, strict: bool) -> dict[str, Any]:
    """A copy without the keywords that cannot be enforced. If `strict`, the first of those is an error."""
    result = as_meant(schema, strict)
    for place, part in subschemas(result):
        for keyword in [each for each in part if each not in _NEED_CONTEXT | _SIZES]:
            if _is_at_fault(part, keyword):
                if strict:
                    raise _cannot_enforce(keyword, place)
                del part[keyword]
        if strict and "oneOf" in part:  # it is enforced only if no value can match two of its options
            as_any_of = {"anyOf" if key == "oneOf" else key: value for key, value in part.items()}
            if _fails_to_compile(standalone(part, result)) and not _fails_to_compile(standalone(as_any_of, result)):
                raise _cannot_enforce("oneOf", place)
    return result


def _is_at_fault(schema: Schema, keyword: str) -> bool:
    context = {key: schema[key] for key in ("type",) if key in schema}
    if keyword in ("minProperties", "maxProperties") and isinstance(listed := schema.get("properties"), dict):
        context["properties"] = dict.fromkeys(listed, True)
        context["required"] = schema.get("required", [])
        context["additionalProperties"] = schema.get("additionalProperties") is not False
    return _fails_to_compile(context | {keyword: schema[keyword]}) and not _fails_to_compile(context)


def _cannot_enforce(keyword: str, place: str) -> DraftwoodError:
    return DraftwoodError(
        f"The keyword {keyword[:80]!r} of {describe_place(place)} cannot be enforced. "
        "Leave it out, or give the schema as a response_format or tool whose strict is false."
    )


def _require_few_optional_properties(schema: Schema) -> None:
    for place, part in subschemas(schema):
        required = required_names(part)
        in_a_row = 0
        for name in as_mapping(part.get("properties")):
            in_a_row = 0 if name in required else in_a_row + 1
            if in_a_row > _MAX_OPTIONAL_PROPERTIES:
                raise DraftwoodError(
                    f"There are over {_MAX_OPTIONAL_PROPERTIES} optional properties in a row in "
                    f"{describe_place(place)}. Make some required, or group them in nested objects."
                )


def _fails_to_compile(schema: Schema) -> bool:
    source = json.dumps({"grammars": [{"json_schema": schema}]})
    return compile_limited(LLMatcher.validate_grammar_with_warnings, source)[0]
