"""Calls with a pair of tags for each argument. A string is written as it is, and any other value as JSON.

Only the tool's schema tells the string "1" from the number 1.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftwood.text.dialects.literal_calls import PythonCalls, python_words
from draftwood.text.dialects.parameters import bounds, branches, objects, properties, standalone, type_name
from draftwood.text.dialects.syntax import NAME, Call, Cursor, Function, Schema, Syntax
from draftwood.text.lark import LarkRules

_NEWLINE = r"/\n/?"


@dataclass
class TaggedCalls(Syntax):
    name: tuple[str, str]  # the text before and after it
    key: tuple[str, str]
    value: tuple[str, str]
    end: str  # after the last argument
    block_end: str = "</tool_call>"
    padding: str = ""  # on both sides of a value

    def __post_init__(self) -> None:
        self.markers, self.needs_closing = (*self.name, *self.key, *self.value, self.end), not self.end
        # A value may contain its own closing tag, so that counts only if another argument or the end follows.
        closing, last = re.escape(self.value[1]), re.escape(self.end or self.block_end)
        self.quotes = {self.key[0]: rf"{closing}(?=\s{{0,16}}{last})"}
        self._value_end = re.compile(rf"{closing}(?=\s*(?:{re.escape(self.key[0])}|{last}|\Z))")

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], int]:
        cursor, arguments = Cursor(text), {}
        name = cursor.expect(f"{re.escape(self.name[0])}({NAME}){re.escape(self.name[1])}")[1]
        root = schemas.get(name, {})
        forms = objects(root)
        known = {key: schema for form in forms for key, schema, _ in properties(form)}
        others = forms[0].get("additionalProperties") if forms else None
        while found := cursor.accept(rf"{re.escape(self.key[0])}([^<>\n]+){re.escape(self.key[1])}"):
            if self.value[0]:
                cursor.expect(re.escape(self.value[0]))
            if not (end := self._value_end.search(text, cursor.at)):
                raise ValueError("a value does not end")
            raw = text[cursor.at : end.start()].removeprefix(self.padding).removesuffix(self.padding)
            arguments[found[1]], cursor.at = _typed(raw, known.get(found[1], others or True), root), end.end()
        cursor.expect(re.escape(self.end))
        return [Call(name, arguments)], cursor.at

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        calls = []
        for name, root, _ in functions:
            arguments = rules.either(self._arguments(rules, form, root) for form in objects(root))
            end = f"{_NEWLINE} {rules.literal(self.end)}" if self.end else ""
            calls.append(f"{rules.literal(name.join(self.name))} {arguments} {end}")
        return rules.either(calls)

    def _arguments(self, rules: LarkRules, schema: Schema, root: Schema) -> str:
        def argument(key: str, value: object) -> str:
            opening = f"{_NEWLINE} {rules.literal(self.value[0])}" if self.value[0] else rules.literal(self.padding)
            return rules.rule(f"{_NEWLINE} {key} {opening} {self._value(rules, value, root)}")

        listed, others = properties(schema), schema.get("additionalProperties", True)
        if listed or others is False:
            members = [(argument(rules.literal(key.join(self.key)), each), needed) for key, each, needed in listed]
            return rules.members(members, '""')
        return argument(rf"{rules.literal(self.key[0])} /[^<>\n]+/ {rules.literal(self.key[1])}", others) + "*"

    def _value(self, rules: LarkRules, schema: object, root: Schema) -> str:
        end, options = self.padding + self.value[1], []
        for each in branches(schema, root):
            if each["type"] != "string":
                value = rules.either([rules.json(standalone(each, root)), *python_words(each)])
                options.append(f"{value} {rules.literal(end)}")
            elif "enum" in each:
                options += [rules.literal(text + end) for text in each["enum"]]
            else:
                options.append(text := rules.text_until(end, *bounds(each, "Length")))
                if bounds(each, "Length") == (0, None):
                    return text  # which includes every other branch
        return rules.either(options)


def _typed(raw: str, schema: object, root: Schema) -> Any:
    """A value that its schema does not fit stays a string, for the caller to judge."""
    options = branches(schema, root)
    kinds = {each["type"] for each in options}
    if kinds == {"string"} or any(raw in each.get("enum", ()) for each in options):
        return raw
    try:
        value = PythonCalls().literal(raw)  # a superset of JSON, since templates also write True and None
    except (ValueError, RecursionError):
        return raw
    kind = type_name(value)
    fits = kind in kinds or (kind in ("integer", "number") and not kinds.isdisjoint({"integer", "number"}))
    return value if kind != "string" and (fits or "string" not in kinds) else raw
