"""The tool calls of one answer, from a dialect's reader to the parts that a response is built from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from draftwood.text.dialects.table import Dialect
from draftwood.text.grammars.schema import Schema

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class ToolCall:
    id: str
    name: str
    index: int = 0  # among the calls that were passed on
    pieces: list[str] = field(default_factory=list)  # of the arguments, which are valid JSON only once it is `whole`
    whole: bool = False
    malformed: bool = False

    def described(self, arguments: str | None = None) -> dict[str, Any]:
        """In OpenAI's shape."""
        text = "".join(self.pieces) if arguments is None else arguments
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": text}}


class Part(NamedTuple):
    """More of an answer's reasoning, of its text, or of one call's arguments."""

    kind: Kind
    text: str
    call: ToolCall | None = None
    first: bool = False  # of its call


class CallCollector:
    """A `CallSink`. Unless it is `eager`, it holds each call back until that is whole or cut off."""

    def __init__(
        self, dialect: Dialect, schemas: Mapping[str, Schema], parallel: bool, eager: bool, emit: Callable[[Part], None]
    ) -> None:
        self.schemas = schemas
        self.calls: list[ToolCall] = []  # those that were passed on
        self.on_whole: Callable[[], None] = lambda: None
        self._dialect, self._parallel, self._eager, self._emit = dialect, parallel, eager, emit
        self._open: ToolCall | None = None

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def begin(self, name: str) -> None:
        if self._dialect.bare and name not in self.schemas:  # only its name tells such a call from an answer in JSON
            raise ValueError("not a tool")
        self._open = ToolCall(self._dialect.new_id(), name, pieces=["{"])
        if self._eager:
            self.pass_on()

    def write(self, text: str) -> None:
        if text and (call := self._open):
            call.pieces.append(text)
            if call in self.calls[-1:]:
                self._emit(Part("call", text, call))

    def end(self) -> None:
        self.write("}")
        self.pass_on()
        if self._open:
            self._open.whole = True
        self._open = None
        self.on_whole()

    def abandon(self) -> None:
        """The open call is malformed. If its start was passed on, it stays unfinished."""
        if self._open:
            self._open.malformed = True
        self._open = None

    def pass_on(self) -> None:
        """The open call, as far as it goes."""
        call = self._open
        if call and call not in self.calls[-1:] and (self._parallel or not any(each.whole for each in self.calls)):
            call.index = len(self.calls)
            self.calls.append(call)
            self._emit(Part("call", "".join(call.pieces), call, first=True))
