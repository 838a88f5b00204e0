"""Splitting a streamed answer into reasoning, content and tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from draftwood.text.dialects.syntax import Call, Schema
from draftwood.text.dialects.table import Dialect
from draftwood.text.lark import MARKER
from draftwood.text.reasoning import HARMONY, QUOTES, THINK, ReasoningFormat, Start
from draftwood.text.text_stream import Reading, TextStream

_MESSAGE, _MESSAGE_ENDS = "<|message|>", ("<|end|>", "<|call|>")
_HEADER_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>")


@dataclass(frozen=True)
class AnswerDelta:
    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]  # whole calls, as OpenAI streams them


@dataclass(frozen=True)
class AnswerFormat:
    reasoning: ReasoningFormat = THINK
    start: Start = Start.TURN
    split: bool = False  # if not, the reasoning stays in the content, with its tags
    dialect: Dialect | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # each tool's parameters
    parallel: bool = True
    structured: bool = False  # the content follows a grammar, so a marker inside it is only text

    @property
    def special_tokens(self) -> frozenset[str]:
        """The markers that the parser must see, even if the tokenizer counts them as special."""
        markers = [self.reasoning.opening, self.reasoning.closing]
        markers += [_MESSAGE, *_MESSAGE_ENDS, *_HEADER_TOKENS] if self.reasoning is HARMONY else []
        markers += [self.dialect.opening, self.dialect.closing, *self.dialect.syntax.markers] if self.dialect else []
        return frozenset(token for marker in markers for token in MARKER.findall(marker))


class AnswerParser(Protocol):
    call_count: int  # the tool calls so far

    def read(self, text: str, last: bool) -> AnswerDelta:
        """The result does not depend on how the answer is cut into pieces."""


class PlainParser:
    """Everything is content."""

    call_count = 0

    def read(self, text: str, last: bool) -> AnswerDelta:
        return AnswerDelta("", text, [])


class _TextBuffer:
    """Text on its way out. Whitespace at its end is held back, since what follows may make it padding."""

    def __init__(self) -> None:
        self.started, self.last_character = False, " "
        self._ready: list[str] = []
        self._spaces: list[str] = []

    def add(self, text: str) -> None:
        self.last_character = text[-1:] or self.last_character
        if stripped := text.rstrip():
            self.keep_spaces()
            self._ready.append(stripped)
            self.started = True
        self._spaces.append(text[len(stripped) :])

    def keep_spaces(self) -> None:
        self._ready += self._spaces
        self._spaces = []

    def replace_spaces(self, separator: str = "") -> None:
        self._spaces, self.last_character = [separator] * self.started, " "

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class StreamParser:
    """Reads one answer. A malformed call stays content, and no call is read from reasoning."""

    def __init__(self, form: AnswerFormat) -> None:
        self.call_count = 0
        self._form, self._stream = form, TextStream()
        self._reasoning, self._content, self._calls = _TextBuffer(), _TextBuffer(), list[dict[str, Any]]()
        self._reading = self._harmony_messages() if form.reasoning is HARMONY else self._answer()

    def read(self, text: str, last: bool) -> AnswerDelta:
        self._stream.feed(text, last)
        next(self._reading, None)
        if last and not self.call_count:
            self._content.keep_spaces()
        calls, self._calls = self._calls, []
        return AnswerDelta(self._reasoning.take(), self._content.take(), calls)

    def _answer(self) -> Reading[None]:
        form, stream, content = self._form, self._stream, self._content
        dialect, opening = form.dialect, form.reasoning.opening
        if form.start is Start.REASONING:
            yield from self._reasoning_block("", form.split)
        elif form.start is Start.CALL and dialect:
            yield from self._call_block(dialect, "")
        elif form.start is not Start.CONTINUATION:
            content.add((yield from stream.spaces()))
            if (yield from stream.skip(opening)):
                yield from self._reasoning_block(opening, form.split)
        if dialect and not dialect.opening:
            content.add((yield from stream.spaces()))
            if form.start is not Start.CONTINUATION and (yield from stream.sees("{")):
                yield from self._call_block(dialect, "")
        elif dialect and form.structured and not (yield from stream.sees(dialect.opening)):
            dialect = None
        markers: tuple[str, ...] = (dialect.opening,) if dialect and dialect.opening else ()
        markers += () if form.structured else (opening,)
        while marker := (yield from stream.until(markers, content.add)):
            if dialect and marker == dialect.opening:
                yield from self._call_block(dialect, marker)
            elif content.last_character in QUOTES:
                content.add(marker)
            else:  # An answer may well be about `<think>`, so what follows it here is left in the content.
                yield from self._reasoning_block(marker, form.split and form.reasoning is not THINK)

    def _reasoning_block(self, opening: str, split: bool) -> Reading[None]:
        stream, closing = self._stream, (self._form.reasoning.closing,)
        if not split:
            self._content.add(opening)
            self._content.add((yield from stream.until(closing, self._content.add)))
            return
        self._reasoning.replace_spaces("\n")
        if opening:
            yield from stream.spaces()
        else:
            # The prompt opened the block, and may end in the middle of a sentence, so spaces are kept.
            self._reasoning.add((yield from stream.spaces()).lstrip("\n"))
        yield from stream.until(closing, self._reasoning.add)
        if not self._content.started:
            self._content.replace_spaces()
            yield from stream.spaces()

    def _call_block(self, dialect: Dialect, opening: str) -> Reading[None]:
        """The calls after an opening marker. Without a closing marker, they end at the next opening."""
        while True:
            body, end = yield from self._body(dialect, (dialect.closing or dialect.opening,))
            closing = end if dialect.closing else ""
            if not self._read_calls(dialect, body, bool(closing)):
                self._content.add(opening + body + closing)
                self._content.keep_spaces()
            if dialect.closing or not (opening := end):
                return

    def _body(self, dialect: Dialect, ends: tuple[str, ...]) -> Reading[tuple[str, str]]:
        """The text before the first of `ends` that is not inside a string, and that marker."""
        pieces, quotes = list[str](), dialect.syntax.quotes
        outside = "|".join(re.escape(marker) for marker in (*ends, *quotes) if marker)
        while (marker := (yield from self._stream.until_match(outside, pieces.append))) in quotes:
            pieces.append(marker)
            while (found := (yield from self._stream.until_match(quotes[marker], pieces.append))).startswith("\\"):
                pieces.append(found)
            pieces.append(found)
        return "".join(pieces), marker

    def _read_calls(self, dialect: Dialect, body: str, closed: bool) -> bool:
        if not closed and dialect.closing and body.rstrip().endswith(dialect.closing):  # hidden by a stray quote
            body, closed = body.rstrip().removesuffix(dialect.closing), True
        try:
            calls, end = dialect.syntax.read(body, self._form.schemas)
            functions = list(map(_function, calls))
        except (ValueError, RecursionError):
            return False
        rest = body[end:]
        if (dialect.closing and rest.strip()) or (dialect.syntax.needs_closing and not closed):
            return False
        # With no marker, only its name tells a call from an answer in JSON.
        if dialect.bare and not all(call.name in self._form.schemas for call in calls):
            return False
        for function in functions if self._form.parallel else functions[: not self.call_count]:
            self._calls.append(
                {"index": self.call_count, "id": dialect.new_id(), "type": "function", "function": function}
            )
            self.call_count += 1
        self._content.replace_spaces()
        self._content.add(rest if rest.strip() else "")
        return True

    def _harmony_messages(self) -> Reading[None]:
        """In Harmony an answer is a series of messages, each with a header that names its channel or a recipient."""
        form, stream, content = self._form, self._stream, self._content
        if form.start in (Start.REASONING, Start.CONTINUATION):
            begun = content if form.start is Start.CONTINUATION else self._reasoning
            yield from stream.until(_MESSAGE_ENDS, begun.add)
        while True:
            pieces = list[str]()
            complete = yield from stream.until((_MESSAGE,), pieces.append)
            header = "".join(pieces)
            if not complete:
                if not header.lstrip().startswith(("to=", *_HEADER_TOKENS)):
                    content.add(header)
                return
            if form.dialect and "to=" in header:
                body, end = yield from self._body(form.dialect, _MESSAGE_ENDS)
                if not self._read_calls(form.dialect, header + _MESSAGE + body, bool(end)):
                    content.add(body)
            elif "<|channel|>analysis" in header:
                yield from self._reasoning_block(form.reasoning.opening, split=True)
            else:
                content.replace_spaces("\n")
                yield from stream.until(() if form.structured else _MESSAGE_ENDS, content.add)


def without_index(calls: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Streamed calls, as a finished message lists them."""
    return [{key: value for key, value in call.items() if key != "index"} for call in calls]


def _function(call: Call) -> dict[str, str]:
    arguments = json.dumps(call.arguments, ensure_ascii=False, allow_nan=False)
    (call.name + arguments).encode()  # raises for half of a surrogate pair, which no response could carry
    return {"name": call.name, "arguments": arguments}
