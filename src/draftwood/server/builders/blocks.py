"""What /v1/responses and /v1/messages share: one answer as a run of blocks, each opened, filled and closed."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from draftwood.server.builders.base import BodyType, Builder
from draftwood.server.builders.tokens import TokenFormatter
from draftwood.server.engine_client import ChoiceUpdate
from draftwood.server.inference import Json
from draftwood.server.requests import PreparedRequest

Kind = Literal["reasoning", "text", "call"]


@dataclass
class OutputBlock:
    kind: Kind
    index: int
    name: str = ""  # of a call's function
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockBuilder(Builder[BodyType]):
    """Calls come last, so that the order of the blocks does not depend on where rounds end."""

    def __init__(self, body: BodyType, prepared: PreparedRequest, model: str, formatter: TokenFormatter) -> None:
        super().__init__(body, prepared, model, formatter)
        self._blocks: list[OutputBlock] = []  # the last one is open
        self._calls: list[Json] = []
        self._tokens: list[int] = []

    @abstractmethod
    def _opened(self, block: OutputBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _extended(self, block: OutputBlock, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: OutputBlock, cut_short: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _finished(self, reason: str) -> Iterator[Json]: ...

    def _events(self, update: ChoiceUpdate) -> list[Json]:
        reason = update.finish_reason
        read = self._prepared.parsers[0].read(update.text, last=reason is not None)
        self._calls += read.tool_calls
        self._tokens += update.tokens
        events = [*self._write("reasoning", read.reasoning), *self._write("text", read.content)]
        if reason is None:
            return events
        for call in self._calls:
            events += self._open("call", call["function"]["name"], call["id"])
            events += self._write("call", call["function"]["arguments"])
        if reason == "stop" and all(block.kind == "reasoning" for block in self._blocks):
            events += self._open("text")  # an agent's loop ends only at a message, even an empty one
        if self._blocks:
            events += self._closed(self._blocks[-1], cut_short=reason == "length" and not self._calls)
        return [*events, *self._finished(reason)]

    def _open(self, kind: Kind, name: str = "", call_id: str = "") -> Iterator[Json]:
        if self._blocks:
            yield from self._closed(self._blocks[-1], cut_short=False)
        self._blocks.append(OutputBlock(kind, len(self._blocks), name, call_id))
        yield from self._opened(self._blocks[-1])

    def _write(self, kind: Kind, piece: str) -> Iterator[Json]:
        if piece:
            if not self._blocks or self._blocks[-1].kind != kind:
                yield from self._open(kind)
            self._blocks[-1].pieces.append(piece)
            yield from self._extended(self._blocks[-1], piece)

    def _reasoning_tokens(self) -> int:
        counted = sum(self._formatter.count(block.text) for block in self._blocks if block.kind == "reasoning")
        return min(counted, len(self._tokens))
