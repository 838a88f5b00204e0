"""What a dialect needs to know about the text between its markers."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from draftwood.text.lark import LarkRules

Schema = Mapping[str, Any]
NAME = r"[^\s<>(){}\[\],=\"']+"  # of a function
_SPACES = re.compile(r"\s*")
_JSON = json.JSONDecoder(parse_constant=int)  # int refuses NaN


class Call(NamedTuple):
    name: str
    arguments: Any


class Function(NamedTuple):
    name: str
    parameters: Schema
    strict: bool


class Syntax(ABC):
    # What opens a string -> a pattern for what ends it. A match that starts with a backslash is an escape instead.
    quotes: Mapping[str, str] = {'"': r'\\.|"'}
    markers: tuple[str, ...] = ()  # those inside a call, which may be special tokens
    listed = False  # one block holds all the calls
    needs_closing = False  # without its closing marker, a call that was cut short would look whole
    takes_text = False  # templates can show arguments that are not a JSON object

    @abstractmethod
    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], int]:
        """The calls that `text` starts with, and where they end. Raises ValueError if there are none."""

    @abstractmethod
    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        """An expression for what `read` reads."""


class Cursor:
    """A position in a whole text. Every method skips whitespace first."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def accept(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern, re.DOTALL).match(self.text, self._after_spaces()):
            self.at = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if not (found := self.accept(pattern)):
            raise ValueError(f"expected {pattern}")
        return found

    def json(self) -> Any:
        value, self.at = _JSON.raw_decode(self.text, self._after_spaces())
        return value

    def _after_spaces(self) -> int:
        found = _SPACES.match(self.text, self.at)
        return found.end() if found else self.at
