"""What chat completions and completions share: chunks that each hold one choice's delta."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

from draftwood.server.bodies.generation import ChoicesRequest
from draftwood.server.builders.base import Builder, new_id
from draftwood.server.engine_client import ChoiceUpdate
from draftwood.server.inference import Json

BodyType = TypeVar("BodyType", bound=ChoicesRequest)


class ChoicesBuilder(Builder[BodyType]):
    id_prefix: str
    chunk_object: str  # the values of the field `object`
    response_object: str

    @abstractmethod
    def _opening(self) -> list[Json]:
        """Each choice's first delta, if it has one before any output."""

    @abstractmethod
    def _delta(self, update: ChoiceUpdate) -> Json | None:
        """None if there is nothing to send yet."""

    @abstractmethod
    def _merge(self, deltas: Sequence[Json]) -> Json:
        """One choice's deltas merged, without its index and finish reason."""

    def start(self) -> list[Json]:
        return list(map(self._chunk, self._opening()))

    def full_response(self, events: Sequence[Json]) -> Json:
        by_choice: list[list[Json]] = [[] for _ in range(self._count)]
        for delta in (delta for chunk in events for delta in chunk["choices"]):
            by_choice[delta["index"]].append(delta)
        choices = [
            {"index": index, **self._merge(own), "finish_reason": own[-1]["finish_reason"]}
            for index, own in enumerate(by_choice)
        ]
        return self._head | {
            "object": self.response_object,
            "choices": choices,
            "usage": self._usage(),
            "speculation": self._speculation(),
        }

    def _events(self, update: ChoiceUpdate) -> list[Json]:
        """The last delta carries the speculation statistics, and the usage follows it if it was asked for."""
        if (delta := self._delta(update)) is None:
            return []
        if not self.done:
            return [self._chunk(delta)]
        chunk = self._chunk(delta) | {"speculation": self._speculation()}
        return [chunk, chunk | {"choices": [], "usage": self._usage()}][: 1 + self._body.stream_options.include_usage]

    @cached_property
    def _head(self) -> Json:
        return {"id": new_id(self.id_prefix), "created": self._created, "model": self._model}

    def _chunk(self, delta: Json) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [delta]}

    def _prompt_logprobs(self, update: ChoiceUpdate) -> Json:
        """vLLM's field, if it was asked for and this is the choice's first update."""
        if update.prompt_logprobs is None or (count := self._body.prompt_logprobs) is None:
            return {}
        prompt = self._prepared.prompts[update.choice // self._body.n]
        return {"prompt_logprobs": self._formatter.prompt_logprobs(prompt, update.prompt_logprobs, count)}

    def _usage(self) -> Json:
        prompt, generated = self._total("prompt_tokens", every=self._body.n), self._total("tokens")
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": self._total("reused_tokens", every=self._body.n)},
        }
