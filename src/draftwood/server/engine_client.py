"""The server's client of the engine. To the `Driver` it adds a bounded queue, metrics, and streamed updates."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from draftwood.engine.driver import Driver
from draftwood.engine.engine import Engine
from draftwood.engine.request import Stats
from draftwood.server.errors import ApiError, as_api_error, no_engine, overloaded
from draftwood.server.metrics import Metrics
from draftwood.text.output import Generation

log = logging.getLogger("draftwood")


@dataclass(frozen=True)
class ChoiceUpdate:
    """One choice's new output from one round."""

    choice: int
    text: str
    tokens: list[int]
    logprobs: list[dict[int, float]]
    finish_reason: str | None
    stats: Stats  # final once there is a finish reason
    prompt_logprobs: list[dict[int, float] | None] | None  # in the first update, if they were asked for


Deliver = Callable[[ChoiceUpdate | ApiError], None]


@dataclass
class _Stream:
    generation: Generation
    choice: int
    deliver: Deliver
    arrived: float = field(default_factory=time.monotonic)
    sent: int = 0  # tokens


class EngineClient:
    def __init__(self, engine: Engine, capacity: int) -> None:
        """`capacity` counts the choices that run and those that wait."""
        self._capacity, self.metrics = capacity, Metrics(engine)
        self._driver, self._target = Driver(engine, self.metrics.record_step), engine.target
        self._submitted = self._released = 0  # each is written by one thread only
        self._logged_failure: str | None = None

    @property
    def alive(self) -> bool:
        if (failure := self._target.failure) and failure != self._logged_failure:
            self._logged_failure = failure
            log.error("error: %s Restart the server.", failure)
        return self._driver.thread.alive and not failure

    def require_room(self, count: int) -> None:
        if count > self._capacity:
            raise ApiError(400, f"This server takes {self._capacity} choices at once. Ask for fewer.", "n")
        if not self.alive:
            raise no_engine()
        if self._submitted - self._released + count > self._capacity:
            raise overloaded()

    def submit(self, generations: list[Generation], deliver: Deliver) -> None:
        """`deliver` is called on the engine's thread."""
        self.require_room(len(generations))
        self._submitted += len(generations)
        streams = {each.request: _Stream(each, choice, deliver) for choice, each in enumerate(generations)}
        self._driver.submit(list(streams), lambda request: self._report(streams[request]))

    def cancel(self, generations: list[Generation]) -> None:
        self._driver.cancel([generation.request for generation in generations])

    def set_paused(self, generations: list[Generation], paused: bool) -> None:
        (self._driver.pause if paused else self._driver.resume)([generation.request for generation in generations])

    def stop(self) -> None:
        self._driver.thread.stop()

    def _report(self, stream: _Stream) -> None:
        request = stream.generation.request
        message = None if request.finish_reason == "abort" else self._next_update(stream)
        if request.finish_reason:
            self._released += 1
            self.metrics.record_finished(request, time.monotonic() - stream.arrived)
        if message:
            stream.deliver(message)

    def _next_update(self, stream: _Stream) -> ChoiceUpdate | ApiError | None:
        request, sent = stream.generation.request, stream.sent
        new = request.tokens[request.stats.prompt_tokens + sent :]
        if new and not sent:
            self.metrics.first_token.observe(time.monotonic() - stream.arrived)
        stream.sent += len(new)
        if not (new or request.finish_reason):
            return None
        try:
            text = stream.generation.take_text()
        except Exception as error:
            request.finish_reason = "error"
            return as_api_error(error, status=500 if request.failed_in_engine else 400)
        logprobs, request.logprobs = request.logprobs, []
        scores = None if sent else request.prompt_logprobs
        return ChoiceUpdate(stream.choice, text, new, logprobs, request.finish_reason, request.stats, scores)
