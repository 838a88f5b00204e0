"""The interface that the routes call, and its implementation with one engine in this process."""

import asyncio
import logging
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
from draftwood.server.errors import ApiError, as_api_error, no_engine
from draftwood.server.requests import RequestDefaults, RequestPreparer
from draftwood.server.responses import ChatResponseBuilder, CompletionResponseBuilder, Json, ResponseBuilder
from draftwood.server.schema import ChatRequest, CompletionRequest
from draftwood.server.worker import ChoiceUpdate, Worker

_WATCH_SECONDS = 2  # how soon a waiting request learns that the engine's thread has died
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


class Service(Protocol):
    def answer(self, body: ChatRequest | CompletionRequest) -> AsyncGenerator[list[Json], None]:
        """Yields a stream's chunks, a few at a time, or else one whole response.

        A stream first yields once it is queued. Raises only ApiError. Closing it cancels the request.
        """

    async def healthy(self) -> bool: ...

    async def metrics(self) -> Iterable[Metric]: ...

    def close(self) -> None: ...


class LocalService:
    def __init__(self, settings: ServerConfig, sharers: int = 1) -> None:
        """`sharers` is how many services share this machine's memory."""
        method, source = parse_method(settings.method), ModelSource(settings.model)
        loaded = LoadedModel(source, [method], settings.options, sharers)
        engine = loaded.engine(method, settings.max_batch)
        if settings.prefixes:
            engine.reuse_prefixes(settings.prefixes)
        pages = loaded.cache.pool.capacity
        size = pages * loaded.target.page_bytes
        log.info("KV cache: %d tokens, up to %.2f GB. Context: %d", pages * PAGE_SIZE, size / 1e9, loaded.context)
        self._name, self._preparer = settings.name, RequestPreparer(loaded, settings.defaults)
        self._worker = Worker(engine, settings.max_batch + settings.max_queue)

    async def answer(self, body: ChatRequest | CompletionRequest) -> AsyncGenerator[list[Json], None]:
        loop, updates = asyncio.get_running_loop(), asyncio.Queue[ChoiceUpdate | ApiError]()

        def deliver(update: ChoiceUpdate | ApiError) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(updates.put_nowait, update)

        self._worker.require_room(body.n)
        try:
            prepared = await asyncio.to_thread(self._preparer.prepare, body)
        except Exception as error:
            raise as_api_error(error) from None
        token_bytes = self._preparer.vocabulary.token_bytes
        builder: ResponseBuilder = (
            ChatResponseBuilder(body, prepared, self._name, token_bytes)
            if isinstance(body, ChatRequest)
            else CompletionResponseBuilder(body, prepared, self._name, token_bytes)
        )
        self._worker.submit(prepared.generations, deliver)
        try:
            deltas = builder.opening()
            if body.stream:
                yield [chunk for delta in deltas for chunk in builder.chunks(delta)]
            while not builder.done:
                if isinstance(update := await self._next(updates), ApiError):
                    raise update
                if (delta := builder.take(update)) and body.stream:
                    yield builder.chunks(delta)
                elif delta:
                    deltas.append(delta)
            if not body.stream:
                yield [builder.whole(deltas)]
        finally:
            self._worker.cancel(prepared.generations)

    async def _next(self, updates: asyncio.Queue[ChoiceUpdate | ApiError]) -> ChoiceUpdate | ApiError:
        while self._worker.alive:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_SECONDS):
                    return await updates.get()
        return no_engine()

    async def healthy(self) -> bool:
        return self._worker.alive

    async def metrics(self) -> Iterable[Metric]:
        return list(self._worker.metrics.registry.collect())

    def close(self) -> None:
        self._worker.stop()
