"""MiniMax-M3's calls, in which lists and objects are nested tags too. A special token comes before every tag."""

import json
from collections.abc import Sequence

from draftwood.text.dialects.literals import escaped, separators
from draftwood.text.dialects.parameters import Field, object_rule
from draftwood.text.dialects.syntax import CallSink, Function, Syntax, read_name
from draftwood.text.dialects.tagged_calls import KEY, RawValue, raw_value, read_key, schema_of
from draftwood.text.grammars.lark import LarkRules
from draftwood.text.grammars.schema import Schema, bounds, branches, objects
from draftwood.text.text_stream import Reading, Sink, TextStream

PREFIX = "]<]minimax[>["
_OPEN, _CLOSE = f"{PREFIX}<", f"{PREFIX}</"
_INVOKE, _END = f'{_OPEN}invoke name="', f"{_CLOSE}invoke>"
_ITEM, _ITEM_END = f"{_OPEN}item>", f"{_CLOSE}item>"


class NestedCalls(Syntax):
    """`<invoke name="f"><x><item>1</item></x></invoke>`, where `x` is `[1]`."""

    markers = (PREFIX,)
    tag_prefix = PREFIX

    def read(self, stream: TextStream, calls: CallSink) -> Reading[None]:
        yield from stream.expect(_INVOKE)
        name = yield from read_name(stream)
        yield from stream.expect('">')
        calls.begin(name)
        root = calls.schemas.get(name, {})
        yield from _Reader(stream, calls.write, root).members(objects(root))
        yield from stream.expect(_END)
        calls.end()

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        prefix = rules.literal(PREFIX)  # a terminal of its own, since the lexer never backtracks
        calls = []
        for name, root, strict, grammar in functions:
            members = rules.either(_members(rules, form, Field(root, strict, grammar)) for form in objects(root))
            header = rules.literal(f'<invoke name="{name}">')
            calls.append(f"{prefix} {header} {members} {prefix} {rules.literal('</invoke>')}")
        return rules.either(calls)


class _Reader:
    def __init__(self, stream: TextStream, write: Sink, root: Schema) -> None:
        self._stream, self._write, self._root = stream, write, root

    def members(self, forms: Sequence[Schema]) -> Reading[None]:
        stream = self._stream
        for before in separators():
            yield from stream.spaces()
            if (yield from stream.sees(_CLOSE)):
                return
            yield from stream.expect(_OPEN)
            key = yield from read_key(stream, ">")
            self._write(f'{before}"{escaped(key)}": ')
            yield from self._value(schema_of(key, forms))
            yield from stream.expect(f"{_CLOSE}{key}>")

    def _value(self, schema: object) -> Reading[None]:
        stream, write = self._stream, self._write
        options = branches(schema, self._root)
        value = RawValue(write, schema, self._root)
        is_empty = yield from stream.sees(_CLOSE)
        is_nested = "string" not in value.kinds if is_empty else (yield from stream.sees(_OPEN))
        if not is_nested:
            stream.unread((yield from stream.until((PREFIX,), value.add)))
            value.close()
        elif "array" in value.kinds and (is_empty or (yield from stream.sees(_ITEM))):
            items = {"anyOf": [_items(each) for each in options if each["type"] == "array"]}
            before = separators()
            write("[")
            while (yield from stream.accept(_ITEM)):
                write(next(before))
                yield from self._value(items)
                yield from stream.expect(_ITEM_END)
            write("]")
        else:
            write("{")
            yield from self.members([each for each in options if each["type"] == "object"])
            write("}")


def _items(array: Schema) -> object:
    return True if isinstance(items := array.get("items", True), list) else items


def _members(rules: LarkRules, schema: Schema, field: Field) -> str:
    def member(name: str, value: object, inner: Field) -> str:
        opening, closing = rules.enclosed("<", name, ">"), rules.enclosed("</", name, ">")
        return rules.rule(f"{rules.literal(PREFIX)} {opening} {_value(rules, value, inner)} {closing}")

    return object_rule(rules, schema, field, member, rf"[^\/<>\n]({KEY})?", '""')


def _value(rules: LarkRules, schema: object, field: Field) -> str:
    """It ends with the prefix of its closing tag."""

    def body() -> str:
        alternatives = branches(schema, field.root)
        scalars = [each for each in alternatives if each["type"] not in ("array", "object")]
        options = [raw_value(rules, scalars, field, PREFIX)] if scalars else []
        nested = (_nested(rules, each, field) for each in alternatives if each not in scalars)
        return rules.either([*options, *(f"{each} {rules.literal(PREFIX)}" for each in nested)])

    return rules.recursive((id(field.root), json.dumps(schema)), body)


def _nested(rules: LarkRules, schema: Schema, field: Field) -> str:
    if schema["type"] == "object":
        return _members(rules, schema, field)
    field.require_plain(schema, "prefixItems", "enum")
    if not branches(items := _items(schema), field.root):
        return '""'
    item = rules.rule(f'{rules.literal(PREFIX)} "<item>" {_value(rules, items, field)} "</item>"')
    return rules.repeated(item, '""', *bounds(schema, "Items"))
