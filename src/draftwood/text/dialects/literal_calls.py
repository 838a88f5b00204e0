"""Calls whose values look much like JSON: Python's literals, and Gemma's."""

import json
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from draftwood.text.dialects.parameters import bounds, branches, objects, properties, standalone
from draftwood.text.dialects.syntax import NAME, Call, Cursor, Function, Schema, Syntax
from draftwood.text.lark import LarkRules

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_NUMBER = r"-?\d+(\.\d*)?([eE][-+]?\d+)?"
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/"}
_GEMMA_QUOTE = '<|"|>'


class _LiteralCalls(Syntax):
    def literal(self, text: str) -> Any:
        cursor = Cursor(text)
        value = self._value(cursor)
        cursor.expect(r"\Z")
        return value

    @abstractmethod
    def _string(self, cursor: Cursor) -> str | None:
        """None if no string comes next."""

    def _value(self, cursor: Cursor) -> Any:
        if (text := self._string(cursor)) is not None:
            return text
        if cursor.accept(r"\["):
            return _items(cursor, r"\]", lambda: self._value(cursor))
        if cursor.accept(r"\{"):
            return dict(_items(cursor, r"\}", lambda: self._member(cursor)))
        if number := cursor.accept(_NUMBER):
            return float(number[0]) if number[1] or number[2] else int(number[0])
        return _WORDS[cursor.expect("|".join(_WORDS))[0]]

    def _member(self, cursor: Cursor) -> tuple[str, Any]:
        if (key := self._string(cursor)) is None:
            key = cursor.expect(r"[^:,{}\[\]]+")[0].strip()
        cursor.expect(":")
        return key, self._value(cursor)


def _items(cursor: Cursor, closing: str, item: Callable[[], Any]) -> list[Any]:
    items = []
    while not cursor.accept(closing):
        items.append(item())
        cursor.expect(f",|(?={closing})")
    return items


class PythonCalls(_LiteralCalls):
    """`[f(x=1, y="a"), g()]`.

    The templates do not escape strings, so a quote ends a string only if what follows could follow one.
    """

    quotes = {quote: rf"\\.|{quote}(?=\s{{0,16}}[,:)\]}}])" for quote in "'\""}  # noqa: RUF012
    listed = True

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], int]:
        cursor = Cursor(text)

        def argument() -> tuple[str, Any]:
            key = cursor.expect(rf"({NAME})\s*=")[1]
            string = self._string(cursor, rf"(?:,\s*)?\)\s*[,\]]|,\s*{NAME}\s*=")
            return key, self._value(cursor) if string is None else string

        def call() -> Call:
            return Call(cursor.expect(rf"({NAME})\(")[1], dict(_items(cursor, r"\)", argument)))

        cursor.expect(r"\[(?!\s*\])")
        return _items(cursor, r"\]", call), cursor.at

    def _string(self, cursor: Cursor, following: str = r"[,:\]}]|\Z") -> str | None:
        if not (quote := cursor.accept("['\"]")):
            return None
        for found in re.compile(rf"\\.|{quote[0]}(?=\s*(?:{following}))", re.DOTALL).finditer(cursor.text, cursor.at):
            if found[0] == quote[0]:
                cursor.at = found.end()
                text = _ESCAPE.sub(_unescaped, cursor.text[quote.end() : found.start()])
                return text.encode("utf-16", "surrogatepass").decode("utf-16")  # joins surrogate pairs
        raise ValueError("a string does not end")

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        calls = [
            f'{rules.literal(name + "(")} {self._arguments(rules, form, root)} ")"'
            for name, root, _ in functions
            for form in objects(root)
        ]
        return '"[" ' + rules.repeated(rules.either(calls), "/, ?/", 1, None if parallel else 1) + ' "]"'

    def _arguments(self, rules: LarkRules, schema: Schema, root: Schema) -> str:
        def value(given: object) -> str:
            """JSON, except that an argument may also be True, False or None."""
            words = [word for each in branches(given, root) for word in python_words(each)]
            return rules.either([rules.json(standalone(given, root)), *words])

        listed, others = properties(schema), schema.get("additionalProperties", True)
        if listed or others is False:
            members = [(f"{rules.literal(key + '=')} {value(each)}", needed) for key, each, needed in listed]
            return rules.members(members, "/, ?/")
        return rules.repeated(rules.rule(rf"/[\w.-]+=/ {value(others)}"), "/, ?/")


def python_words(branch: Schema) -> list[str]:
    """Expressions for those of True, False and None that one branch of a schema allows."""
    words: list[bool | None] = [True, False] if branch["type"] == "boolean" else [None] * (branch["type"] == "null")
    return [f'"{word}"' for word in words if word in branch.get("enum", words)]


def _unescaped(found: re.Match[str]) -> str:
    return chr(int(found[1][1:], 16)) if len(found[1]) > 1 else _ESCAPED.get(found[1], found[0])


def write_python(calls: Sequence[Call]) -> str:
    def text(value: object) -> str:
        return repr(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)

    written = (f"{name}({', '.join(f'{key}={text(value)}' for key, value in given.items())})" for name, given in calls)
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


class GemmaCalls(_LiteralCalls):
    """`call:f{x:1,y:<|"|>a<|"|>}`. Keys are bare and in alphabetical order, and strings have no escapes."""

    quotes = {_GEMMA_QUOTE: re.escape(_GEMMA_QUOTE)}  # noqa: RUF012
    markers = (_GEMMA_QUOTE,)

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], int]:
        cursor = Cursor(text)
        name = cursor.expect(rf"call:({NAME})(?=\{{)")[1]
        return [Call(name, self._value(cursor))], cursor.at

    def _string(self, cursor: Cursor) -> str | None:
        if not cursor.accept(re.escape(_GEMMA_QUOTE)):
            return None
        start, end = cursor.at, cursor.text.index(_GEMMA_QUOTE, cursor.at)
        cursor.at = end + len(_GEMMA_QUOTE)
        return cursor.text[start:end]

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        return rules.either(
            f"{rules.literal(f'call:{name}')} {self._rule(rules, root, root)}" for name, root, _ in functions
        )

    def _rule(self, rules: LarkRules, schema: object, root: Schema) -> str:
        def body() -> str:
            return " | ".join(self._branch(rules, each, root) for each in branches(schema, root))

        return rules.recursive((id(root), json.dumps(schema)), body)

    def _branch(self, rules: LarkRules, schema: Schema, root: Schema) -> str:
        if "enum" in schema:
            return rules.either(rules.literal(_gemma_text(value)) for value in schema["enum"])
        if schema["type"] == "string":
            return f"{rules.literal(_GEMMA_QUOTE)} {rules.text_until(_GEMMA_QUOTE, *bounds(schema, 'Length'))}"
        if schema["type"] == "array":
            return f'"[" {self._array(rules, schema, root)} "]"'
        if schema["type"] != "object":
            return rules.json(standalone(schema, root))
        listed, others = properties(schema), schema.get("additionalProperties", True)
        if listed or others is False:
            listed.sort(key=lambda each: each[0].lower())
            members = [
                (f"{rules.literal(key + ':')} {self._rule(rules, each, root)}", needed) for key, each, needed in listed
            ]
            inside = rules.members(members, '","')
        else:
            inside = rules.repeated(rules.rule(rf"/[\w.-][\w. -]*:/ {self._rule(rules, others, root)}"), '","')
        return f'"{{" {inside} "}}"'

    def _array(self, rules: LarkRules, schema: Schema, root: Schema) -> str:
        if first := schema.get("prefixItems"):  # a tuple
            return rules.members([(self._rule(rules, each, root), True) for each in first], '","')
        if (items := schema.get("items", True)) is False:
            return '""'
        return rules.repeated(self._rule(rules, items, root), '","', *bounds(schema, "Items"))


def _gemma_text(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_text, value))}]"
    return f"{_GEMMA_QUOTE}{value}{_GEMMA_QUOTE}" if isinstance(value, str) else json.dumps(value)
