"""Splitting a streamed answer into reasoning, content and tool calls."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from draftwood.text.dialects.table import Dialect
from draftwood.text.grammars.lark import MARKER
from draftwood.text.grammars.schema import Schema
from draftwood.text.reasoning import QUOTES, THINK, Channels, ReasoningFormat, Start
from draftwood.text.text_stream import Reading, Sink, TextStream
from draftwood.text.tool_calls import CallCollector, Kind, Part, ToolCall


@dataclass(frozen=True)
class AnswerDelta:
    parts: list[Part]  # in the order in which the model wrote them

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "text")

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """As OpenAI streams them: only a call's first delta has its id and name."""
        return [
            {"index": call.index} | (call.described(text) if first else {"function": {"arguments": text}})
            for _, text, call, first in self.parts
            if call
        ]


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
        markers = list(self.reasoning.markers)
        markers += [self.dialect.opening, self.dialect.closing, *self.dialect.syntax.markers] if self.dialect else []
        return frozenset(token for marker in markers for token in MARKER.findall(marker))


class PlainParser:
    """Everything is content."""

    calls: tuple[ToolCall, ...] = ()

    def read(self, text: str, last: bool, cut_off: bool = False) -> AnswerDelta:
        return AnswerDelta([Part("text", text)] if text else [])


class _TextBuffer:
    """Text on its way out. Whitespace at its end is held back, since what follows may make it padding."""

    def __init__(self, kind: Kind, emit: Callable[[Part], None]) -> None:
        self.started = False
        self.last_character = " "
        self._kind, self._emit = kind, emit
        self._spaces: list[str] = []

    def add(self, text: str) -> None:
        self.last_character = text[-1:] or self.last_character
        if stripped := text.rstrip():
            self._spaces.append(stripped)
            self.keep_spaces()
            self.started = True
        self._spaces.append(text[len(stripped) :])

    def keep_spaces(self) -> None:
        if text := self.take_spaces():
            self._emit(Part(self._kind, text))

    def take_spaces(self) -> str:
        text, self._spaces = "".join(self._spaces), []
        return text

    def replace_spaces(self, separator: str = "") -> None:
        self._spaces = [separator] if self.started else []
        self.last_character = " "


class _CallsInReasoning:
    """Holds back what looks like calls in the reasoning. They count if the model ends its turn with them."""

    def __init__(self, form: AnswerFormat, sink: Sink) -> None:
        self._form, self._sink = replace(form, start=Start.CONTINUATION, structured=False), sink
        self._trial: StreamParser | None = None
        self._held: list[str] = []

    def open(self, marker: str) -> None:
        if self._trial and not self._trial.read(marker, last=False).content:
            self._held.append(marker)
            return
        self.release()
        self._trial = StreamParser(self._form)
        self.add(marker)

    def add(self, text: str) -> None:
        self._held.append(text)
        if self._trial is None or self._trial.read(text, last=False).content:
            self.release()

    def release(self) -> None:
        """They were only reasoning."""
        self._sink("".join(self._held))
        self._trial, self._held = None, []

    def final_calls(self) -> list[ToolCall]:
        trial = self._trial
        if trial and not trial.read("", last=True).content and all(c.name in self._form.schemas for c in trial.calls):
            return trial.calls
        return []


class StreamParser:
    """Reads one answer. A malformed call becomes content.

    If it is `eager`, a call's arguments are passed on as they come, before they are known to be well formed.
    """

    def __init__(self, form: AnswerFormat, eager: bool = False) -> None:
        self._form = form
        self._stream = TextStream()
        self._parts: list[Part] = []
        self._reasoning, self._content = _TextBuffer("reasoning", self._emit), _TextBuffer("text", self._emit)
        self._collector: CallCollector | None = None
        if form.dialect:
            self._collector = CallCollector(form.dialect, form.schemas, form.parallel, eager, self._emit)
        self._in_calls = self._cut_off = False
        self._reading = self._messages(form.reasoning.channels) if form.reasoning.channels else self._answer()

    @property
    def calls(self) -> list[ToolCall]:
        """Those passed on so far. One that is not `whole` was cut off or malformed, or is still being written."""
        return self._collector.calls if self._collector else []

    def read(self, text: str, last: bool, cut_off: bool = False) -> AnswerDelta:
        """The result does not depend on how the answer is cut into pieces. `cut_off` is whether a limit ended it."""
        self._stream.feed(text, last=False)
        next(self._reading, None)
        self._cut_off = cut_off
        if last and cut_off and self._collector and (self._in_calls or self._collector.is_open):
            self._collector.pass_on()
        elif last:
            self._stream.feed("", last=True)
            next(self._reading, None)
            if not self.calls:
                self._content.keep_spaces()
        runs = (list(run) for _, run in groupby(self._parts, lambda part: (part.kind, part.call)))
        delta = AnswerDelta([run[0]._replace(text="".join(part.text for part in run)) for run in runs])
        self._parts = []
        return delta

    def _emit(self, part: Part) -> None:
        if part.first:
            self._content.replace_spaces()
        self._parts.append(part)

    def _answer(self) -> Reading[None]:
        form, stream, content = self._form, self._stream, self._content
        dialect, reasoning = form.dialect, form.reasoning
        if form.start is Start.REASONING:
            yield from self._reasoning_block("", form.split)
        elif form.start is Start.CALL and dialect:
            yield from self._call_block(dialect, "")
        elif form.start is not Start.CONTINUATION:
            content.add((yield from stream.spaces()))
            if (yield from stream.skip(reasoning.opening)):
                yield from self._reasoning_block(reasoning.opening, form.split)
            elif not reasoning.readable and (yield from stream.skip(reasoning.closing)):  # it chose not to reason
                yield from stream.spaces()
        wrappers = reasoning.wrappers if form.split else ()
        wrapped = False
        for wrapper in wrappers:
            wrapped |= yield from stream.skip(wrapper)
        if dialect and not dialect.opening:
            content.add((yield from stream.spaces()))
            if form.start is not Start.CONTINUATION and (yield from stream.sees("{")):
                yield from self._call_block(dialect, "")
        elif dialect and form.structured and not (yield from stream.sees(dialect.opening)):
            dialect = None
        # A readable tag, such as Granite's `<response>`, is a part of the answer unless the answer began with it.
        markers = wrappers if wrapped or not reasoning.readable else ()
        markers += (dialect.opening,) if dialect and dialect.opening else ()
        markers += () if form.structured else (reasoning.opening,)
        while marker := (yield from stream.until(markers, content.add)):
            if dialect and marker == dialect.opening:
                yield from self._call_block(dialect, marker)
            elif marker in wrappers:
                continue
            elif content.last_character in QUOTES:
                content.add(marker)
            else:  # An answer may well be about `<think>`, so what follows it here is left in the content.
                yield from self._reasoning_block(marker, form.split and not reasoning.readable)

    def _reasoning_block(self, opening: str, split: bool) -> Reading[None]:
        stream = self._stream
        if not split:
            self._content.add(opening)
            self._content.add((yield from self._rest_of_reasoning(self._content.add)))
            return
        self._reasoning.replace_spaces("\n")
        if opening:
            yield from stream.spaces()
        else:
            # The prompt opened the block, and may end in the middle of a sentence, so spaces are kept.
            self._reasoning.add((yield from stream.spaces()).lstrip("\n"))
        yield from self._rest_of_reasoning(self._reasoning.add)
        if not self._content.started:
            self._content.replace_spaces()
            yield from stream.spaces()

    def _rest_of_reasoning(self, sink: Sink) -> Reading[str]:
        """Returns the closing tag, if there is one."""
        form, calls = self._form, self._collector
        closing = form.reasoning.closing
        if not (calls and form.dialect and form.dialect.opening) or form.reasoning.channels:
            return (yield from self._stream.until((closing,), sink))
        held = _CallsInReasoning(form, sink)
        opening = form.dialect.opening
        while (marker := (yield from self._stream.until((closing, opening), held.add))) == opening:
            held.open(marker)
        if not (final := [] if marker or self._cut_off else held.final_calls()):
            held.release()
        for call in final:
            calls.begin(call.name)
            calls.write("".join(call.pieces)[1:-1])
            calls.end()
        return marker

    def _call_block(self, dialect: Dialect, opening: str, header: str = "") -> Reading[None]:
        """The calls after an opening marker. `header` is the start of the first one, which is never content."""
        stream, calls = self._stream, self._collector
        assert calls is not None
        # If a call is malformed, this and the stream's recording become content.
        unused = self._content.take_spaces() + opening

        def forget() -> None:
            nonlocal unused
            unused = ""
            stream.record()

        calls.on_whole = forget
        stream.unread(header)
        stream.record()
        self._in_calls = not dialect.bare  # which may still turn out to be an answer in JSON
        try:
            yield from dialect.syntax.read(stream, calls)
            while dialect.closing and not (yield from stream.accept(dialect.closing)) and (yield from stream.peek()):
                if (yield from stream.sees(dialect.opening)):  # the model left the block open, and starts another
                    break
                if not (yield from stream.skip("}")):  # a brace too many
                    yield from dialect.syntax.read(stream, calls)
            stream.recorded()
        except (ValueError, RecursionError):
            calls.abandon()
            self._content.add(unused + stream.recorded().removeprefix(header))
        self._in_calls = False

    def _messages(self, channels: Channels) -> Reading[None]:
        """An answer that is a series of messages, each with a header that names its channel or its recipient."""
        form, stream, content, dialect = self._form, self._stream, self._content, self._form.dialect
        if form.start in (Start.REASONING, Start.CONTINUATION):
            begun = content if form.start is Start.CONTINUATION else self._reasoning
            yield from stream.until(channels.message_ends, begun.add)
        while True:
            text, marker = yield from stream.text_before(*channels.header_ends)
            header = text + marker
            if not marker:
                if not re.match(r"\s*(to=|<\|)", header):
                    content.add(header)
                return
            if dialect and marker == dialect.opening:
                yield from self._call_block(dialect, marker)
            elif dialect and not dialect.opening and "to=" in header:
                yield from self._call_block(dialect, "", header)
                yield from stream.until(channels.message_ends, content.add)
            elif re.search(channels.reasoning, header):
                yield from self._reasoning_block(form.reasoning.opening, split=True)
            else:
                content.replace_spaces("\n")
                yield from self._text_message(channels)

    def _text_message(self, channels: Channels) -> Reading[None]:
        """In some models, calls stand inside such a message."""
        form, stream, dialect = self._form, self._stream, self._form.dialect
        opening = dialect.opening if dialect else ""
        if form.structured and not (opening and (yield from stream.sees(opening))):
            yield from stream.until((), self._content.add)
        markers = (*channels.message_ends, opening) if opening else channels.message_ends
        while (marker := (yield from stream.until(markers, self._content.add))) and dialect and marker == opening:
            yield from self._call_block(dialect, marker)


def new_parser(form: AnswerFormat | None, eager: bool = False) -> StreamParser | PlainParser:
    return StreamParser(form, eager) if form else PlainParser()
