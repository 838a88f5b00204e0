"""Turning values into JSON as they arrive, from JSON itself, from Python's literals, and from Gemma's.

What comes out is what `json.dumps` would write. Slips that models often make are read as they were meant: a line break
inside a string, an escape that JSON lacks, a comma before a bracket, and Python's True, False and None.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any

from draftwood.text.text_stream import Reading, Sink, TextStream

NUMBER = r"-?\d+(\.\d*)?([eE][-+]?\d+)?"
GEMMA_QUOTE = '<|"|>'
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/"}
_HIGH_SURROGATES = range(0xD800, 0xDC00)
_MAX_DEPTH = 100


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def separators() -> Iterator[str]:
    """What goes before each item."""
    return chain([""], repeat(", "))


def each_item(stream: TextStream, closing: str, read: Callable[[], Reading[None]]) -> Reading[None]:
    """Reads the items after an opening bracket, and the closing one."""
    while not (yield from stream.accept(closing)):
        yield from read()
        if not (yield from stream.accept(",")):
            return (yield from stream.expect(closing))


class JsonLiterals:
    code_lengths = {"u": 4}  # noqa: RUF012 (the escapes that give a character by its code)

    def __init__(self, stream: TextStream, write: Sink) -> None:
        self._stream, self._write = stream, write

    @classmethod
    def parse(cls, text: str) -> Any:
        """A whole text that holds one value."""
        stream = TextStream()
        stream.feed(text + "]", last=True)  # as if in a list, so that nothing may follow the value
        pieces: list[str] = []

        def read() -> Reading[None]:
            yield from cls(stream, pieces.append).value()
            yield from stream.expect("]")
            if (yield from stream.peek()):
                raise ValueError("text follows the value")

        next(read(), None)
        return json.loads("".join(pieces))

    def value(self, depth: int = 0) -> Reading[None]:
        stream, write = self._stream, self._write
        if depth > _MAX_DEPTH:
            raise ValueError("a value is nested too deeply")
        yield from stream.spaces()
        if (yield from self.string()):
            return
        if (yield from stream.skip("[")):
            before = separators()

            def item() -> Reading[None]:
                write(next(before))
                yield from self.value(depth + 1)

            write("[")
            yield from each_item(stream, "]", item)
            write("]")
        elif (yield from stream.skip("{")):
            write("{")
            yield from self.members(depth)
            write("}")
        else:
            write(_scalar((yield from stream.span(r"[\w.+-]"))))

    def members(self, depth: int = 0) -> Reading[None]:
        """The rest of an object after its opening brace. It writes neither brace."""
        before = separators()

        def member() -> Reading[None]:
            self._write(f'{next(before)}"{escaped((yield from self.key()))}": ')
            yield from self.value(depth + 1)

        yield from each_item(self._stream, "}", member)

    def key(self) -> Reading[str]:
        """With the colon after it."""
        pieces: list[str] = []
        yield from self._stream.spaces()
        if not (yield from self._text(pieces.append)):
            pieces.append((yield from self._bare_key()))
        yield from self._stream.expect(":")
        return "".join(pieces)

    def string(self) -> Reading[bool]:
        """False if no string comes next."""
        if not (yield from self._sees_string()):
            return False
        self._write('"')
        yield from self._text(lambda text: self._write(escaped(text)))
        self._write('"')
        return True

    def _bare_key(self) -> Reading[str]:
        if not (key := (yield from self._stream.span(r"[^:,{}\[\]]")).strip()):
            raise ValueError("expected a key")
        return key

    def _sees_string(self) -> Reading[bool]:
        return (yield from self._stream.sees('"'))

    def _ends_string(self) -> Reading[bool]:
        """Whether the quote that was just read does."""
        yield from ()
        return True

    def _text(self, sink: Sink) -> Reading[bool]:
        if not (yield from self._sees_string()):
            return False
        quote = yield from self._stream.take()
        while marker := (yield from self._stream.until((quote, "\\"), sink)):
            if marker != quote:
                sink((yield from self._escape()))
            elif (yield from self._ends_string()):
                return True
            else:
                sink(quote)
        raise ValueError("a string does not end")

    def _escape(self) -> Reading[str]:
        stream = self._stream
        letter = yield from stream.take()
        length = self.code_lengths.get(letter)
        if not length or not re.fullmatch(f"[0-9a-fA-F]{{{length}}}", (yield from stream.peek(length))):
            return _ESCAPED.get(letter, "\\" + letter)
        text = chr(min(int((yield from stream.take(length)), 16), 0x110000))
        if ord(text) in _HIGH_SURROGATES and (yield from stream.skip("\\u")):
            text += chr(int((yield from stream.take(4)), 16))
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # joins a pair, and raises for half of one


class PythonLiterals(JsonLiterals):
    """Templates do not escape these strings, so a quote ends one only if what follows could follow a string."""

    code_lengths = {"x": 2, "u": 4, "U": 8}  # noqa: RUF012

    def _sees_string(self) -> Reading[bool]:
        return (yield from self._stream.peek()) in ("'", '"')

    def _ends_string(self) -> Reading[bool]:
        spaces = yield from self._stream.spaces()
        following = yield from self._stream.peek()
        self._stream.unread(spaces)
        return following in (",", ":", "]", "}")


class GemmaLiterals(JsonLiterals):
    """Keys are bare, and strings have no escapes."""

    def _sees_string(self) -> Reading[bool]:
        return (yield from self._stream.sees(GEMMA_QUOTE))

    def _text(self, sink: Sink) -> Reading[bool]:
        if not (yield from self._stream.skip(GEMMA_QUOTE)):
            return False
        if not (yield from self._stream.until((GEMMA_QUOTE,), sink)):
            raise ValueError("a string does not end")
        return True


def _scalar(word: str) -> str:
    if number := re.fullmatch(NUMBER, word):
        return json.dumps(float(word) if number[1] or number[2] else int(word), allow_nan=False)
    if word not in _WORDS:
        raise ValueError("expected a value")
    return json.dumps(_WORDS[word])
