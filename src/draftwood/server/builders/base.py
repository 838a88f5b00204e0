"""What every builder does: turn updates into a stream's events, and those into the whole response."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from draftwood.engine.request import Stats
from draftwood.server.builders.tokens import TokenFormatter
from draftwood.server.engine_client import ChoiceUpdate
from draftwood.server.inference import Json
from draftwood.server.requests import PreparedRequest

BodyType = TypeVar("BodyType")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Builder(ABC, Generic[BodyType]):
    def __init__(self, body: BodyType, prepared: PreparedRequest, model: str, formatter: TokenFormatter) -> None:
        self._body, self._prepared, self._model, self._formatter = body, prepared, model, formatter
        self._created, self._count = int(time.time()), len(prepared.generations)
        self._stats: dict[int, Stats] = {}  # of the choices that have finished

    @property
    def done(self) -> bool:
        return len(self._stats) == self._count

    @abstractmethod
    def start(self) -> list[Json]:
        """The events that come before any output."""

    def events_for(self, update: ChoiceUpdate) -> list[Json]:
        if update.finish_reason:
            self._stats[update.choice] = update.stats
        return self._events(update)

    @abstractmethod
    def full_response(self, events: Sequence[Json]) -> Json:
        """The response that is not streamed, given all the events."""

    @abstractmethod
    def _events(self, update: ChoiceUpdate) -> list[Json]: ...

    def _total(self, name: str, every: int = 1) -> Any:
        """The sum of a field of `Stats`. With `every=n`, a prompt counts once and not for each of its choices."""
        return sum(getattr(stats, name) for choice, stats in self._stats.items() if choice % every == 0)

    def _speculation(self) -> Json:
        totals = {
            name: self._total(name) for name in ("rounds", "drafted", "accepted", "prefill_seconds", "decode_seconds")
        }
        later_tokens = self._total("tokens") - self._count  # each choice's first token comes from its prefill
        return totals | {"tokens_per_round": later_tokens / totals["rounds"] if totals["rounds"] else 1.0}
