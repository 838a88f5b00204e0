"""Calls whose values look much like JSON: Python's literals, and Gemma's."""

import json
from collections.abc import Sequence
from itertools import takewhile

from draftwood.text.dialects.literals import GEMMA_QUOTE, GemmaLiterals, PythonLiterals, each_item, escaped, separators
from draftwood.text.dialects.parameters import Field, escaped_string, object_rule, raw_string, string_conditions
from draftwood.text.dialects.syntax import NAME, Call, CallSink, Function, Syntax, read_name
from draftwood.text.grammars.lark import LarkRules, quoted
from draftwood.text.grammars.schema import Schema, bounds, branches, objects, standalone
from draftwood.text.text_stream import Reading, TextStream

_GEMMA_KEY = r"[^\s:,{}\[\]<]([^\n:,{}\[\]<]*[^\s:,{}\[\]<])?"
_ABOUT_MEMBERS = (  # noqa: SIM905
    "items prefixItems minItems maxItems properties patternProperties additionalProperties required minProperties "
    "maxProperties"
).split()


class _PythonArgument(PythonLiterals):
    def _ends_string(self) -> Reading[bool]:
        return (yield from self._stream.sees_match(rf"\s*(?:(?:,\s*)?\)\s*[,\]]|,\s*{NAME}\s*=)"))


class PythonCalls(Syntax):
    """`[f(x=1, y="a"), g()]`."""

    listed = True

    def read(self, stream: TextStream, calls: CallSink) -> Reading[None]:
        yield from stream.expect("[")
        yield from self._call(stream, calls)
        yield from stream.accept(",")
        yield from each_item(stream, "]", lambda: self._call(stream, calls))

    def _call(self, stream: TextStream, calls: CallSink) -> Reading[None]:
        before = separators()

        def argument() -> Reading[None]:
            key = yield from read_name(stream)
            yield from stream.expect("=")
            yield from stream.spaces()
            calls.write(f'{next(before)}"{escaped(key)}": ')
            if not (yield from _PythonArgument(stream, calls.write).string()):
                yield from PythonLiterals(stream, calls.write).value()

        name = yield from read_name(stream)
        yield from stream.expect("(")
        calls.begin(name)
        yield from each_item(stream, ")", argument)
        calls.end()

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        calls = [
            f'{rules.literal(name + "(")} {self._arguments(rules, form, Field(root, strict, grammar))} ")"'
            for name, root, strict, grammar in functions
            for form in objects(root)
        ]
        return '"[" ' + rules.repeated(rules.either(calls), "/, ?/", 1, None if parallel else 1) + ' "]"'

    def _arguments(self, rules: LarkRules, schema: Schema, function: Field) -> str:
        def argument(name: str, given: object, field: Field) -> str:
            """JSON, except that it may also be True, False or None."""
            words = [quoted(str(word)) for each in branches(given, field.root) for word in keyword_values(each)]
            value = rules.either([rules.json(standalone(given, field.root)), *words])
            return f"{rules.enclosed('', name, '=')} {escaped_string(rules, field.grammar) if field.grammar else value}"

        return object_rule(rules, schema, function, argument, NAME, "/, ?/")


def keyword_values(branch: Schema) -> list[bool | None]:
    """Those of True, False and None that one branch of a schema allows."""
    values: list[bool | None] = [True, False] if branch["type"] == "boolean" else [None] * (branch["type"] == "null")
    return [value for value in values if value in branch.get("enum", values)]


def write_python(calls: Sequence[Call]) -> str:
    def text(value: object) -> str:
        return repr(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)

    written = (f"{name}({', '.join(f'{key}={text(value)}' for key, value in given.items())})" for name, given in calls)
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


class GemmaCalls(Syntax):
    """`call:f{x:1,y:<|"|>a<|"|>}`. Keys are bare and in alphabetical order, and strings have no escapes."""

    markers = (GEMMA_QUOTE,)

    def read(self, stream: TextStream, calls: CallSink) -> Reading[None]:
        yield from stream.expect("call:")
        name = yield from read_name(stream)
        yield from stream.expect("{")
        calls.begin(name)
        yield from GemmaLiterals(stream, calls.write).members()
        calls.end()

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        return rules.either(
            f"{rules.literal(f'call:{name}')} {self._rule(rules, root, Field(root, strict, grammar))}"
            for name, root, strict, grammar in functions
        )

    def _rule(self, rules: LarkRules, schema: object, field: Field) -> str:
        def body() -> str:
            return rules.either(self._branch(rules, each, field) for each in branches(schema, field.root))

        return rules.recursive((id(field.root), json.dumps(schema)), body)

    def _branch(self, rules: LarkRules, schema: Schema, field: Field) -> str:
        def member(name: str, value: object, inner: Field) -> str:
            return f"{rules.enclosed('', name, ':')} {self._rule(rules, value, inner)}"

        kind = schema["type"]
        if kind not in ("string", "array", "object"):
            return rules.json(standalone(schema, field.root))
        if kind == "string" and ((conditions := string_conditions(schema, field)) or "enum" not in schema):
            return f"{rules.literal(GEMMA_QUOTE)} {raw_string(rules, field, conditions, GEMMA_QUOTE)}"
        if "enum" in schema:
            field.require_plain(schema, *(() if kind == "string" else _ABOUT_MEMBERS))
            return rules.either(rules.literal(_gemma_text(value)) for value in schema["enum"])
        if kind == "array":
            return f'"[" {self._array(rules, schema, field)} "]"'
        members = object_rule(rules, schema, field, member, _GEMMA_KEY, '","', alphabetical=True)
        return f'"{{" {members} "}}"'

    def _array(self, rules: LarkRules, schema: Schema, field: Field) -> str:
        field.require_plain(schema)
        first, others = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(others, list):  # a tuple, as older drafts write it
            first, others = others, schema.get("additionalItems", True)
        fewest, most = bounds(schema, "Items")
        if first or others is False:  # a tuple gets all of its items, and only as many more as it must
            items = takewhile(lambda each: each is not False, first[:most])
            members = [(self._rule(rules, each, field), True) for each in items]
            if (missing := fewest - len(members)) > 0:
                members.append((rules.repeated(self._rule(rules, others, field), '","', missing, missing), True))
            return rules.members(members, '","')
        return rules.repeated(self._rule(rules, others, field), '","', fewest, most)


def _gemma_text(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_text, value))}]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else json.dumps(value)
