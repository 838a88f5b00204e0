"""The server's client of the engine. To the `Driver` it adds a bounded queue, metrics, and streamed updates."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from draftwood.engine.driver import Driver
from draftwood.engine.engine import Engine
from draftwood.engine.request import Request
from draftwood.processing.output import ChoiceUpdate, Generation, OutputProcessor
from draftwood.server import limits
from draftwood.server.errors import ApiError, as_api_error, no_engine, overloaded
from draftwood.server.metrics import Metrics

_WATCH_SECONDS = 2  # how soon a waiting request learns that the engine's thread has died
_TOKENS_PER_ROUND = 16  # allowed for each choice, so that one round of many choices does not count as lag
log = logging.getLogger("draftwood")


class EngineClient:
    def __init__(self, engine: Engine, capacity: int) -> None:
        """`capacity` counts the choices that run and those that wait."""
        self._capacity = capacity
        self._target = engine.target
        self.metrics = Metrics(engine)
        self._driver = Driver(engine, self.metrics.record_step)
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

    def submit(self, outputs: OutputProcessor, deliver: Callable[[ChoiceUpdate | ApiError], None]) -> None:
        """Runs the generations of `outputs`. `deliver` is called on the engine's thread."""
        self.require_room(len(outputs.generations))
        self._submitted += len(outputs.generations)
        arrived = time.monotonic()
        choices = {each.request: choice for choice, each in enumerate(outputs.generations)}

        def report(request: Request) -> None:
            message = None if request.finish_reason == "abort" else self._update(outputs, choices[request], arrived)
            if request.finish_reason:
                self._released += 1
                self.metrics.record_finished(request, time.monotonic() - arrived)
            if message:
                deliver(message)

        self._driver.submit(list(choices), report)

    def cancel(self, generations: Sequence[Generation]) -> None:
        self._driver.cancel([generation.request for generation in generations])

    def set_paused(self, generations: Sequence[Generation], paused: bool) -> None:
        (self._driver.pause if paused else self._driver.resume)([generation.request for generation in generations])

    def stop(self) -> None:
        self._driver.thread.stop()

    def _update(self, outputs: OutputProcessor, choice: int, arrived: float) -> ChoiceUpdate | ApiError | None:
        request = outputs.generations[choice].request
        if request.stats.tokens and not outputs.sent_tokens[choice]:
            self.metrics.first_token.observe(time.monotonic() - arrived)
        try:
            return outputs.update(choice)
        except Exception as error:
            request.finish_reason = "error"
            return as_api_error(error, status=500 if request.failed_in_engine else 400)


class Updates:
    """One request's output, on its way from the engine to the client. The request is paused while its reader lags."""

    def __init__(self, client: EngineClient, generations: Sequence[Generation]) -> None:
        self._client, self._generations = client, generations
        self._loop = asyncio.get_running_loop()
        self._queue = asyncio.Queue[ChoiceUpdate | ApiError]()
        self._unread_tokens = 0
        self._paused = False

    def deliver(self, update: ChoiceUpdate | ApiError) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._put, update)

    async def next(self, seconds: float = math.inf) -> ChoiceUpdate | None:
        """None if there is none for this long."""
        deadline = self._loop.time() + seconds
        if self._paused and self._queue.empty():
            self._set_paused(False)
        if not self._queue.empty():
            await asyncio.sleep(0)  # or a backlog would hold the event loop
        while self._client.alive:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(deadline, self._loop.time() + _WATCH_SECONDS)):
                    update = await self._queue.get()
                if isinstance(update, ApiError):
                    raise update
                self._unread_tokens -= len(update.tokens)
                return update
            if self._loop.time() >= deadline:
                return None
        raise no_engine()

    def _put(self, update: ChoiceUpdate | ApiError) -> None:
        self._queue.put_nowait(update)
        self._unread_tokens += 0 if isinstance(update, ApiError) else len(update.tokens)
        if self._unread_tokens > limits.UNREAD_TOKENS + len(self._generations) * _TOKENS_PER_ROUND and not self._paused:
            self._set_paused(True)

    def _set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._client.set_paused(self._generations, paused)
