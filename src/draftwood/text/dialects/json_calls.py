"""Calls whose arguments are a JSON object."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from draftwood.text.dialects.literals import JsonLiterals, each_item
from draftwood.text.dialects.parameters import escaped_string
from draftwood.text.dialects.syntax import NAME, Call, CallSink, Function, Syntax
from draftwood.text.grammars.lark import LarkRules, quoted
from draftwood.text.text_stream import Reading, TextStream

_COLON, _COMMA = "/: ?/", "/, ?/"
_INDENT = r"/\n {0,4}/?"  # some models put each call of a list on a line of its own
_HEADER_WORDS = 8  # a text with more only mentions the marker before it


@dataclass
class JsonCalls(Syntax):
    """`{"name": "f", "arguments": {"x": 1}}`, or a list of those."""

    key: str = "arguments"
    name_key: str = "name"
    id_key: str = ""  # if the model numbers its calls
    listed: bool = False
    takes_text: bool = True

    def read(self, stream: TextStream, calls: CallSink) -> Reading[None]:
        if (yield from stream.accept("[")):
            yield from self._call(stream, calls)
            yield from stream.accept(",")
            yield from each_item(stream, "]", lambda: self._call(stream, calls))
            return
        yield from self._call(stream, calls)
        while (yield from stream.skip(";")):  # as Llama separates calls
            spaces = yield from stream.spaces()
            if not (yield from stream.sees("{")):
                return stream.unread(";" + spaces)
            yield from self._call(stream, calls)

    def _call(self, stream: TextStream, calls: CallSink) -> Reading[None]:
        argument_keys = self.key, "arguments", "parameters"
        held: dict[str, object] = {}  # the members that were not passed on as they came
        streamed = False

        def member() -> Reading[None]:
            nonlocal streamed
            pieces: list[str] = []
            literals = JsonLiterals(stream, pieces.append)
            key = yield from literals.key()
            name = held.get(self.name_key)
            if key in argument_keys and isinstance(name, str) and not streamed and (yield from stream.accept("{")):
                streamed = True
                calls.begin(name)
                yield from JsonLiterals(stream, calls.write).members()
            else:
                yield from literals.value()
                held[key] = json.loads("".join(pieces))

        yield from stream.expect("{")
        yield from member()
        while (yield from stream.accept(",")):
            yield from stream.spaces()
            if not (yield from stream.sees("}")):
                yield from member()
        # Models often forget the last brace before the closing tag.
        if not (streamed and (yield from stream.sees("</"))):
            yield from stream.expect("}")
        if not streamed:
            # Other keys may hold the arguments, so a call without them may have nothing but a name.
            absent: object = {} if held.keys() <= {self.name_key, self.id_key, "id", "type"} else None
            name, arguments = held.get(self.name_key), next((held[key] for key in argument_keys if key in held), absent)
            arguments = JsonLiterals.parse(arguments) if isinstance(arguments, str) else arguments
            if not (isinstance(name, str) and isinstance(arguments, dict)):
                raise ValueError("not a call")
            calls.begin(name)
            calls.write(json.dumps(arguments, ensure_ascii=False)[1:-1])
        calls.end()

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        call = rules.rule(f'"{{" {self._members(rules, functions)} "}}"')
        if not self.listed:
            return call
        calls = rules.repeated(call, f"{_COMMA} {_INDENT}", 1, None if parallel else 1)
        return f'"[" {_INDENT} {calls} {_INDENT} "]"'

    def _members(self, rules: LarkRules, functions: Sequence[Function]) -> str:
        number = f'{_string(self.id_key)} {_COLON} /"[0-9]{{1,4}}"/ {_COMMA}' if self.id_key else ""
        between = rules.rule(f"{_COMMA} {_string(self.key)} {_COLON}")
        named = rules.either(f"{_string(each.name)} {between} {_arguments(rules, each)}" for each in functions)
        return f"{number} {_string(self.name_key)} {_COLON} {named}"


class KeyedCalls(JsonCalls):
    """`[{"f": {"x": 1}}]`."""

    def _call(self, stream: TextStream, calls: CallSink) -> Reading[None]:
        literals = JsonLiterals(stream, calls.write)
        yield from stream.expect("{")
        name = yield from literals.key()
        yield from stream.expect("{")
        calls.begin(name)
        yield from literals.members()
        yield from stream.expect("}")
        calls.end()

    def _members(self, rules: LarkRules, functions: Sequence[Function]) -> str:
        return rules.either(f"{_string(each.name)} {_COLON} {_arguments(rules, each)}" for each in functions)


class CallId(NamedTuple):
    """The part of a header in which the model names its call. It is read and left out."""

    before: str
    pattern: str
    optional: bool = False


THE_NAME = None


class HeadedCalls(Syntax):
    """A header with the function's name, and then the arguments, as in `f[ARGS]{"x": 1}`."""

    takes_text = True

    def __init__(self, *header: str | CallId | None, end: str = "") -> None:
        """The parts of the `header` are texts, `THE_NAME`, and maybe a `CallId`."""
        self._header, self._end = header, end
        self.markers = (*(each.before if isinstance(each, CallId) else each or "" for each in header), end)
        self._pattern = re.compile(r"\s*".join(["", *map(_header_pattern, header), ""]))

    def read(self, stream: TextStream, calls: CallSink) -> Reading[None]:
        header = ""
        for _ in range(_HEADER_WORDS):
            header += (yield from stream.span(r"[^\s{]")) + (yield from stream.spaces())
        if not ((yield from stream.skip("{")) and (found := self._pattern.fullmatch(header))):
            raise ValueError("not a call")
        calls.begin(found[1])
        yield from JsonLiterals(stream, calls.write).members()
        calls.end()
        for marker in self._end.split():
            yield from stream.accept(marker)

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        def part(each: str | CallId | None, name: str) -> str:
            if isinstance(each, CallId):
                return f"({rules.literal(each.before)} /{each.pattern}/){'?' * each.optional}"
            return rules.literal(name if each is THE_NAME else each)

        headers = (" ".join(part(each, function.name) for each in self._header) for function in functions)
        calls = (f"{header} {_arguments(rules, each)}" for header, each in zip(headers, functions, strict=True))
        return f"{rules.either(calls)} {rules.literal(self._end)}"

    def text(self, call: Call) -> str:
        """Only for a header with no id."""
        header = "".join(call.name if each is THE_NAME else str(each) for each in self._header)
        return header + json.dumps(call.arguments, ensure_ascii=False) + self._end


def _header_pattern(part: str | CallId | None) -> str:
    if isinstance(part, CallId):
        return rf"(?:{re.escape(part.before)}\s*[\w-]+){'?' * part.optional}"
    return f"({NAME})" if part is THE_NAME else r"\s*".join(map(re.escape, part.split()))


class HarmonyCalls(HeadedCalls):
    """`<|channel|>commentary to=functions.f json<|message|>{"x": 1}`. The recipient may also come first."""

    takes_text = False

    def __init__(self) -> None:
        super().__init__()
        self._pattern = re.compile(rf".*?\bto=functions\.({NAME}).*?<\|message\|>\s*", re.DOTALL)

    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        literal = rules.literal
        channel, to = literal("<|channel|>commentary"), literal(" to=functions.")
        kind = rules.rule(f'((" " | " "? {literal("<|constrain|>")} " "?) "json")? {literal("<|message|>")}')
        # What all functions share comes first, or the parser would track it once for each.
        late = rules.either(f"{literal(each.name)} {kind} {_arguments(rules, each)}" for each in functions)
        early = rules.either(f"{literal(each.name)} {channel} {kind} {_arguments(rules, each)}" for each in functions)
        return f"({channel} {to} {late} | {to} {early})"


def _string(text: str) -> str:
    return quoted(json.dumps(text, ensure_ascii=False))


def _arguments(rules: LarkRules, function: Function) -> str:
    if not function.grammar:
        return rules.json(function.parameters)
    [key] = function.parameters["properties"]
    return f'"{{" {_string(key)} {_COLON} {escaped_string(rules, function.grammar)} "}}"'


def write_objects(calls: Sequence[Call]) -> str:
    objects = (json.dumps(call._asdict(), ensure_ascii=False) for call in calls)
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)


def write_list(opening: str, closing: str, calls: Sequence[Call]) -> str:
    return opening + json.dumps([call._asdict() for call in calls], ensure_ascii=False) + closing
