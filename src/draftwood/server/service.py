"""The interface that the routes call, and its implementation with one engine in this process."""

import asyncio
import logging
import sys
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from prometheus_client import Metric

from draftwood.core.batch import PAGE_SIZE
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods import parse_method
from draftwood.server import limits
from draftwood.server.errors import ApiError, as_api_error, no_engine
from draftwood.server.requests import RequestDefaults, RequestPreparer
from draftwood.server.responses import ChatResponseBuilder, CompletionResponseBuilder, Json, ResponseBuilder
from draftwood.server.schema import ChatRequest, CompletionRequest
from draftwood.server.threads import off_loop
from draftwood.server.worker import ChoiceUpdate, Worker
from draftwood.text.output import Generation

_SWITCH_SECONDS = 0.0005
_WATCH_SECONDS = 2  # how soon a waiting request learns that the engine's thread has died
_ROUND_TOKENS = 16  # what one round may add to a choice, which is no lag yet
log = logging.getLogger("draftwood")


@dataclass(frozen=True)
class ServerConfig:
    model: str
    name: str  # what clients call the model
    method: str
    options: LoadOptions
    max_batch: int
    max_queue: int
    prefixes: int
    defaults: RequestDefaults
    lora: str | None = None


class Service(Protocol):
    def answer(self, body: ChatRequest | CompletionRequest) -> AsyncGenerator[list[Json], None]:
        """Yields a stream's chunks, a few at a time, or else one whole response.

        A stream first yields once it is queued. Raises only ApiError. Closing it cancels the request.
        """

    async def healthy(self) -> bool: ...

    async def metrics(self) -> Iterable[Metric]: ...

    def close(self) -> None: ...


class _Updates:
    """One request's output, on its way from the engine to the client. The request is paused while its reader lags."""

    def __init__(self, worker: Worker, generations: list[Generation]) -> None:
        self._worker, self._generations, self._loop = worker, generations, asyncio.get_running_loop()
        self._queue, self._unread_tokens, self._paused = asyncio.Queue[ChoiceUpdate | ApiError](), 0, False

    def deliver(self, update: ChoiceUpdate | ApiError) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._put, update)

    async def next(self) -> ChoiceUpdate:
        if self._paused and self._queue.empty():
            self._set_paused(False)
        while self._worker.alive:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_SECONDS):
                    update = await self._queue.get()
                if isinstance(update, ApiError):
                    raise update
                self._unread_tokens -= len(update.tokens)
                return update
        raise no_engine()

    def _put(self, update: ChoiceUpdate | ApiError) -> None:
        self._queue.put_nowait(update)
        self._unread_tokens += 0 if isinstance(update, ApiError) else len(update.tokens)
        if self._unread_tokens > limits.UNREAD_TOKENS + len(self._generations) * _ROUND_TOKENS and not self._paused:
            self._set_paused(True)

    def _set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._worker.set_paused(self._generations, paused)


class LocalService:
    def __init__(self, settings: ServerConfig, sharers: int = 1) -> None:
        """`sharers` is how many services share this machine's memory."""
        method, source = parse_method(settings.method), ModelSource(settings.model, lora=settings.lora)
        loaded = LoadedModel(source, [method], settings.options, sharers)
        engine = loaded.engine(method, settings.max_batch)
        if settings.prefixes:
            engine.reuse_prefixes(settings.prefixes)
        pages = loaded.cache.pool.capacity
        size = pages * loaded.target.page_bytes
        log.info("KV cache: %d tokens, up to %.2f GB. Context: %d", pages * PAGE_SIZE, size / 1e9, loaded.context)
        self._name, self._preparer = settings.name, RequestPreparer(loaded, settings.defaults)
        # The engine gives up the GIL many times a round, and must get it back soon from a thread that parses.
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._worker = Worker(engine, settings.max_batch + settings.max_queue)

    async def answer(self, body: ChatRequest | CompletionRequest) -> AsyncGenerator[list[Json], None]:
        self._worker.require_room(body.n)
        try:
            prepared = await off_loop(body._size, self._preparer.prepare, body)
        except Exception as error:
            raise as_api_error(error) from None
        token_bytes = self._preparer.vocabulary.token_bytes
        builder: ResponseBuilder = (
            ChatResponseBuilder(body, prepared, self._name, token_bytes)
            if isinstance(body, ChatRequest)
            else CompletionResponseBuilder(body, prepared, self._name, token_bytes)
        )
        updates = _Updates(self._worker, prepared.generations)
        self._worker.submit(prepared.generations, updates.deliver)
        try:
            listed = 0  # log-probabilities
            deltas = builder.opening()
            if body.stream:
                yield [chunk for delta in deltas for chunk in builder.chunks(delta)]
            while not builder.done:
                update = await updates.next()
                listed += sum(map(len, update.logprobs)) * (body.logprobs is not None and body.logprobs is not False)
                if listed > limits.WHOLE_LOGPROBS and not body.stream:
                    raise ApiError(
                        400, f"The answer has over {limits.WHOLE_LOGPROBS:,} log-probabilities. Stream it.", "logprobs"
                    )
                if (delta := builder.take(update)) and body.stream:
                    yield builder.chunks(delta)
                elif delta:
                    deltas.append(delta)
            if not body.stream:
                yield [builder.whole(deltas)]
        finally:
            self._worker.cancel(prepared.generations)

    async def healthy(self) -> bool:
        return self._worker.alive

    async def metrics(self) -> Iterable[Metric]:
        return list(self._worker.metrics.registry.collect())

    def close(self) -> None:
        self._worker.stop()
