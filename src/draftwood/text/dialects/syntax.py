"""What a dialect needs to know about the text between its markers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from draftwood.text.grammars.lark import LarkRules
from draftwood.text.grammars.schema import Schema
from draftwood.text.text_stream import Reading, TextStream

NAME_CHARACTER = r"[^\s<>(){}\[\],=\"']"  # of a function
NAME = f"{NAME_CHARACTER}+"


class Call(NamedTuple):
    name: str
    arguments: Any


class Function(NamedTuple):
    name: str
    parameters: Schema
    strict: bool
    grammar: str = ""  # in Lark. If given, the function has one argument, a string that must follow it


class CallSink(Protocol):
    """Takes calls as they are read. Whatever the dialect, their arguments arrive as JSON."""

    schemas: Mapping[str, Schema]  # each tool's parameters

    def begin(self, name: str) -> None: ...

    def write(self, text: str) -> None:
        """More of what stands between the braces of the arguments."""

    def end(self) -> None: ...


class Syntax(ABC):
    markers: tuple[str, ...] = ()  # those inside a call, which may be special tokens
    tag_prefix = ""  # a marker that comes before every tag
    listed = False  # its calls are the items of one list
    takes_text = False  # templates can show arguments that are not a JSON object

    @abstractmethod
    def read(self, stream: TextStream, calls: CallSink) -> Reading[None]:
        """One call, or one list of them. Raises ValueError for any other text."""

    @abstractmethod
    def grammar(self, rules: LarkRules, functions: Sequence[Function], parallel: bool) -> str:
        """An expression for what `read` reads."""


def read_name(stream: TextStream) -> Reading[str]:
    yield from stream.spaces()
    if not (name := (yield from stream.span(NAME_CHARACTER))):
        raise ValueError("expected a name")
    return name
