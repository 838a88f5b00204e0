"""Reading text that arrives in pieces, for parsers that are written as generators.

A method that needs more text yields, and goes on after the next `feed`. Only a short tail is ever read twice.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]
_SPACES = re.compile(r"\s*")
_LONGEST_MATCH = 64  # characters, with any lookahead


class TextStream:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def spaces(self) -> Reading[str]:
        pieces = []
        while True:
            found = _SPACES.match(self._text, self._at)
            pieces.append(self._take(found.end() if found else self._at))
            if self._at < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def sees(self, marker: str) -> Reading[bool]:
        """Whether `marker` comes next."""
        while (ahead := self._text[self._at : self._at + len(marker)]) != marker:
            if self._ended or not marker.startswith(ahead):
                return False
            yield
        return True

    def skip(self, marker: str) -> Reading[bool]:
        if found := (yield from self.sees(marker)):
            self._at += len(marker)
        return found

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes text on as soon as it cannot be part of a marker. Returns the marker, or "" at the end."""

        def undecided() -> int:
            starts = (marker[:size] for marker in markers for size in range(1, len(marker)))
            return max((len(start) for start in starts if self._text.endswith(start, self._at)), default=0)

        return (yield from self._until("|".join(map(re.escape, markers)) or "(?!)", sink, undecided))

    def until_match(self, pattern: str, sink: Sink) -> Reading[str]:
        """The same for a regular expression, which holds more text back."""
        return (yield from self._until(pattern, sink, lambda: _LONGEST_MATCH))

    def _until(self, pattern: str, sink: Sink, undecided: Callable[[], int]) -> Reading[str]:
        search = re.compile(pattern, re.DOTALL).search
        while not (found := search(self._text, self._at)):
            sink(self._take(max(self._at, len(self._text) - (0 if self._ended else undecided()))))
            if self._ended:
                return ""
            yield
        sink(self._take(found.start()))
        return self._take(found.end())

    def _take(self, end: int) -> str:
        start, self._at = self._at, end
        return self._text[start:end]
