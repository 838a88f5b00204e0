"""Calls with a pair of tags for each argument. A string is written as it is, and any other value as JSON.

Only the tool's schema tells the string "1" from the number 1.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftwood.core.params import CONSTRAINING
from draftwood.text.dialects.literal_calls import keyword_values
from draftwood.text.dialects.literals import NUMBER, PythonLiterals, escaped, separators
from draftwood.text.dialects.parameters import Field, object_rule, raw_string, string_conditions
from draftwood.text.dialects.syntax import CallSink, Function, Syntax, read_name
from draftwood.text.grammars.lark import LarkRules
from draftwood.text.grammars.schema import Schema, branches, has_type, objects, properties, standalone, type_name
from draftwood.text.text_stream import Reading, Sink, TextStream

_NEWLINE = r"/\n/?"
KEY, _QUOTED_KEY = r"[^<>\n]+", r'[^<>"\n]+'
_CDATA = "<![CDATA[", "]]>"
_LONGEST_SCALAR = 64  # characters; a longer text is no number
# For each type, the texts that could be read as a value of it.
_LOOKS_LIKE = {
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
    "number": NUMBER,
    "integer": r"-?\d+",
    "boolean": "[Tt]rue|[Ff]alse",
}
_LIMITING = CONSTRAINING - {"type"}


@dataclass
class TaggedCalls(Syntax):
    name: tuple[str, str]  # the text before and after it
    key: tuple[str, str]
    value: tuple[str, str]
    end: str  # after the last argument
    block_end: str = "</tool_call>"
    padding: str = ""  # on both sides of a value
    after_number: str = ""  # if the call's number follows its name, the text after that
    type_words: Mapping[str, str] | None = None  # if a word for the value's type follows its key: that of each type
    cdata: bool = False  # a string may be wrapped as in XML

    def __post_init__(self) -> None:
        self.markers = (*self.name, *self.key, *self.value, self.end, self.after_number)

    def read(self, stream: TextStream, calls: CallSink) -> Reading[None]:
        yield from stream.expect(self.name[0])
        name = yield from read_name(stream)
        yield from stream.expect(self.name[1])
        if self.after_number:
            yield from stream.span(r"\d")
            yield from stream.expect(self.after_number)
        yield from stream.spaces()
        if not (yield from self._sees_next_tag(stream)):
            raise ValueError("not a call")
        calls.begin(name)
        root = calls.schemas.get(name, {})
        before = separators()
        while (yield from stream.accept(self.key[0])):
            key = yield from read_key(stream, self.key[1])
            calls.write(f'{next(before)}"{escaped(key)}": ')
            schema = schema_of(key, objects(root))
            if self.type_words and (yield from stream.span(r"\w")) == self.type_words["string"]:
                schema = _unless_string(schema, root)
            yield from stream.expect(self.value[0])
            yield from self._read_value(stream, calls.write, schema, root)
        if not (yield from stream.sees(self.end or self.block_end)):
            raise ValueError("a call does not end")
        yield from stream.skip(self.end)
        calls.end()

    def _sees_next_tag(self, stream: TextStream) -> Reading[bool]:
        return (yield from stream.sees(self.key[0])) or (yield from stream.sees(self.end or self.block_end))

    def _read_value(self, stream: TextStream, write: Sink, schema: object, root: Schema) -> Reading[None]:
        closing = self.value[1]
        yield from stream.skip(self.padding)
        value = RawValue(write, schema, root)
        if "string" not in value.kinds and (yield from stream.peek()) in ("[", "{"):
            yield from PythonLiterals(stream, write).value()
            return (yield from stream.expect(closing))
        wrapped = self.cdata and (yield from stream.skip(_CDATA[0]))
        ends = (_CDATA[1] + closing,) if wrapped else (self.padding + closing, closing)
        # A value may contain its own closing tag, so that counts only if another argument or the end follows.
        while marker := (yield from stream.until(ends, value.add)):
            spaces = yield from stream.spaces()
            if (yield from self._sees_next_tag(stream)):
                return value.close()
            stream.unread(spaces)
            value.add(marker)
        raise ValueError("a value does not end")

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        number = f"/[0-9]{{1,4}}/ {rules.literal(self.after_number)}" if self.after_number else ""
        end = f"{_NEWLINE} {rules.literal(self.end)}" if self.end else ""
        calls = []
        for name, root, strict, grammar in functions:
            function = Field(root, strict, grammar)
            arguments = rules.either(self._arguments(rules, form, function) for form in objects(root))
            calls.append(f"{rules.literal(name.join(self.name))} {number} {arguments} {end}")
        return rules.either(calls)

    def _arguments(self, rules: LarkRules, schema: Schema, function: Field) -> str:
        def argument(name: str, value: object, field: Field) -> str:
            key = rules.enclosed(self.key[0], name, self.key[1])
            return rules.rule(f"{_NEWLINE} {key} {self._value(rules, value, field)}")

        return object_rule(rules, schema, function, argument, _QUOTED_KEY if '"' in self.key[1] else KEY, '""')

    def _value(self, rules: LarkRules, schema: object, field: Field) -> str:
        end = self.padding + self.value[1]
        alternatives = branches(schema, field.root)
        if self.type_words:
            return rules.either(
                f"{rules.literal(self.type_words[each['type']] + self.value[0])} {raw_value(rules, [each], field, end)}"
                for each in alternatives
            )
        opening = f"{_NEWLINE} {rules.literal(self.value[0])}" if self.value[0] else rules.literal(self.padding)
        value = raw_value(rules, alternatives, field, end)
        if self.cdata and field.grammar:
            value = f"({value} | {rules.literal(_CDATA[0])} {raw_value(rules, alternatives, field, _CDATA[1] + end)})"
        return f"{opening} {value}"


def raw_value(rules: LarkRules, alternatives: Sequence[Schema], field: Field, end: str) -> str:
    """An expression for a value whose type only its schema tells, and for the text that ends it."""
    # A string must not be mistaken for a value of another type, which might then break that type's rules.
    limited = {each["type"] for each in alternatives if not _LIMITING.isdisjoint(each)}
    unlike = [rf"~/\s*({pattern})\s*/" for kind, pattern in _LOOKS_LIKE.items() if kind in limited]
    options = []
    for each in alternatives:
        if words := keyword_values(each):
            options += [rules.literal(write(word) + end) for word in words for write in (json.dumps, str)]
        elif each["type"] != "string":
            options.append(f"{rules.json(standalone(each, field.root))} {rules.literal(end)}")
        elif (conditions := string_conditions(each, field)) or "enum" not in each:
            options.append(text := raw_string(rules, field, conditions + unlike * ("enum" not in each), end))
            if not (conditions or unlike):
                return text  # which includes every other branch
        else:
            options += [rules.literal(text + end) for text in each["enum"]]
    return rules.either(options)


class RawValue:
    """Writes a value as JSON. Its text is held back for as long as it could be anything but a string."""

    def __init__(self, write: Sink, schema: object, root: Schema) -> None:
        self._write = write
        self._options = branches(schema, root)
        self.kinds = {each["type"] for each in self._options}
        self._held: list[str] | None = []
        self._start = ""  # of the text, after any whitespace

    def add(self, text: str) -> None:
        if self._held is None:
            self._write(escaped(text))
            return
        self._held.append(text)
        self._start = (self._start + text).lstrip()[: _LONGEST_SCALAR + 1]
        if self._is_string():
            self._write('"' + escaped("".join(self._held)))
            self._held = None

    def close(self) -> None:
        held = self._held
        self._write('"' if held is None else json.dumps(self._typed("".join(held)), ensure_ascii=False))

    def _is_string(self) -> bool:
        """Whether that is certain, whatever follows."""
        if nested := {"[": "array", "{": "object"}.get(self._start[:1]):
            return "string" in self.kinds and nested not in self.kinds
        is_long = len(self._start.rstrip()) > _LONGEST_SCALAR and not re.fullmatch(r"[\d.eE+-]*", self._start)
        return is_long or self.kinds == {"string"}

    def _typed(self, raw: str) -> Any:
        """A value that its schema does not fit stays a string, for the caller to judge."""
        if any(raw in each.get("enum", ()) for each in self._options):
            return raw
        try:
            value = PythonLiterals.parse(raw)  # a superset of JSON, since templates also write True and None
        except ValueError:
            return raw
        kind = type_name(value)
        return value if kind != "string" and (has_type(self.kinds, kind) or "string" not in self.kinds) else raw


def read_key(stream: TextStream, end: str) -> Reading[str]:
    key, marker = yield from stream.text_before(end, "\n")
    if marker != end or not re.fullmatch(KEY, key):
        raise ValueError("expected a key")
    return key


def schema_of(name: str, forms: Sequence[Schema]) -> object:
    """What a member may be in any form of its object."""
    listed = [schema for form in forms for key, schema, _ in properties(form) if key == name]
    return {"anyOf": listed or [form.get("additionalProperties") or True for form in forms] or [True]}


def _unless_string(schema: object, root: Schema) -> object:
    """For a value that the model marked as a string. That holds unless the schema allows none."""
    return {"type": "string"} if any(each["type"] == "string" for each in branches(schema, root)) else schema
