"""Calls whose arguments are a JSON object."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from draftwood.text.dialects.syntax import NAME, Call, Cursor, Function, Schema, Syntax
from draftwood.text.lark import LarkRules


class JsonCalls(Syntax):
    """`{"name": "f", "arguments": {"x": 1}}`, or a list of those."""

    takes_text = True

    def __init__(self, key: str = "arguments", listed: bool = False) -> None:
        self._key, self.listed = key, listed

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], int]:
        cursor = Cursor(text)
        found = cursor.json()
        objects = found if isinstance(found, list) else [found]
        while cursor.accept(r";\s*(?=\{)"):  # as Llama separates calls
            objects.append(cursor.json())
        if not objects:
            raise ValueError("no calls")
        return list(map(self._call, objects)), cursor.at

    def _call(self, found: Any) -> Call:
        if isinstance(found, dict) and isinstance(found.get("name"), str):
            # Other keys may hold the arguments, so a call without them may have nothing but a name.
            absent: Any = {} if found.keys() <= {"name", "id", "type"} else None
            arguments = next((found[key] for key in (self._key, "arguments", "parameters") if key in found), absent)
            if isinstance(arguments, dict):
                return Call(found["name"], arguments)
        raise ValueError("not a call")

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        calls = []
        for index, function in enumerate(functions):
            # Its own id keeps its references to "#" pointing at itself.
            arguments = {**function.parameters, "$id": f"https://draftwood.invalid/{index}"}
            properties = {"name": {"const": function.name}, self._key: arguments}
            required = list(properties)
            calls.append(
                {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
            )
        if not self.listed:
            return rules.json({"anyOf": calls})
        limit = {} if parallel else {"maxItems": 1}
        return rules.json({"type": "array", "items": {"anyOf": calls}, "minItems": 1} | limit)


class MistralCalls(Syntax):
    """`f[ARGS]{"x": 1}`. Some models write `[CALL_ID]` and an id after the name."""

    markers, takes_text = ("[CALL_ID]", "[ARGS]"), True

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], int]:
        cursor = Cursor(text)
        name = cursor.expect(NAME)[0]
        cursor.accept(r"\[CALL_ID\]\s*\w+")
        cursor.expect(r"\[ARGS\]\s*(?=\{)")
        return [Call(name, cursor.json())], cursor.at

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        between = rules.rule(f"({rules.literal('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)? {rules.literal('[ARGS]')}")
        return rules.either(f"{rules.literal(each.name)} {between} {rules.json(each.parameters)}" for each in functions)


class HarmonyCalls(Syntax):
    """`<|channel|>commentary to=functions.f json<|message|>{"x": 1}`. The recipient may also come first."""

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], int]:
        cursor = Cursor(text)
        name = cursor.expect(rf".*?\bto=functions\.({NAME})")[1]
        cursor.expect(r".*?<\|message\|>")
        cursor.expect(r"(?=\{)")
        return [Call(name, cursor.json())], cursor.at

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        literal = rules.literal
        channel, to = literal("<|channel|>commentary"), literal(" to=functions.")
        kind = rules.rule(f'((" " | " "? {literal("<|constrain|>")} " "?) "json")? {literal("<|message|>")}')
        return rules.either(
            f"({channel} {to} {literal(name)} | {to} {literal(name)} {channel}) {kind} {rules.json(parameters)}"
            for name, parameters, _ in functions
        )


def write_objects(calls: Sequence[Call]) -> str:
    objects = (json.dumps(call._asdict(), ensure_ascii=False) for call in calls)
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)


def write_list(calls: Sequence[Call]) -> str:
    return f"<tool_call>{json.dumps([call._asdict() for call in calls], ensure_ascii=False)}</tool_call>"
