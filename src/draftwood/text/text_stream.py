"""Reading text that arrives in pieces, for parsers that are written as generators.

A method that needs more text yields, and goes on after the next `feed`. Only a short tail is ever read twice.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]
_LOOKAHEAD = 64  # characters


class TextStream:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._recorded: list[str] | None = None

    def feed(self, text: str, last: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._ended = last

    def record(self) -> None:
        """Keep what is read from here on, until `recorded` takes it."""
        self._recorded = []

    def recorded(self) -> str:
        text, self._recorded = "".join(self._recorded or ()), None
        return text

    def unread(self, text: str) -> None:
        """Put back the text that was read last."""
        if self._at >= len(text):
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0
        surplus = len(text)
        while self._recorded and surplus > 0:
            piece = self._recorded.pop()
            if len(piece) > surplus:
                self._recorded.append(piece[:-surplus])
            surplus -= len(piece)

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters, without reading them. There are fewer only at the end."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def take(self, count: int = 1) -> Reading[str]:
        ahead = yield from self.peek(count)
        return self._take(self._at + len(ahead))

    def span(self, character: str) -> Reading[str]:
        """The longest run of characters that each match this pattern."""
        run = re.compile(f"{character}*")
        pieces = []
        while True:
            found = run.match(self._text, self._at)
            pieces.append(self._take(found.end() if found else self._at))
            if self._at < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def spaces(self) -> Reading[str]:
        return (yield from self.span(r"\s"))

    def sees(self, marker: str) -> Reading[bool]:
        """Whether `marker` comes next."""
        while (ahead := self._text[self._at : self._at + len(marker)]) != marker:
            if self._ended or not marker.startswith(ahead):
                return False
            yield
        return True

    def sees_match(self, pattern: str) -> Reading[bool]:
        """The same for a short regular expression. A no takes longer, since it needs all of the lookahead."""
        while not (found := re.compile(pattern).match(self._text, self._at, self._at + _LOOKAHEAD)):
            if self._ended or len(self._text) - self._at >= _LOOKAHEAD:
                break
            yield
        return bool(found)

    def skip(self, marker: str) -> Reading[bool]:
        if found := (yield from self.sees(marker)):
            self._take(self._at + len(marker))
        return found

    def accept(self, marker: str) -> Reading[bool]:
        """`skip`, after any whitespace."""
        yield from self.spaces()
        return (yield from self.skip(marker))

    def expect(self, marker: str) -> Reading[None]:
        if marker and not (yield from self.accept(marker)):
            raise ValueError(f"expected {marker}")

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes text on as soon as it cannot be part of a marker. Returns the marker, or "" at the end."""
        search = re.compile("|".join(map(re.escape, markers)) or "(?!)").search
        while not (found := search(self._text, self._at)):
            sink(self._take(len(self._text) - (0 if self._ended else self._undecided(markers))))
            if self._ended:
                return ""
            yield
        sink(self._take(found.start()))
        return self._take(found.end())

    def text_before(self, *markers: str) -> Reading[tuple[str, str]]:
        """`until`, for a text that is needed whole. Returns the text and the marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def _undecided(self, markers: tuple[str, ...]) -> int:
        starts = (marker[:size] for marker in markers for size in range(1, len(marker)))
        return max((len(start) for start in starts if self._text.endswith(start, self._at)), default=0)

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self._recorded is not None:
            self._recorded.append(text)
        return text
