"""What stands behind the routes: one engine in this process, or replicas of that elsewhere."""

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
from draftwood.server.requests import Defaults, RequestPreparer
from draftwood.server.responses import ChatResponseBuilder, CompletionResponseBuilder, Json, ResponseBuilder
from draftwood.server.schema import ChatRequest, CompletionRequest
from draftwood.server.worker import Piece, Worker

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
    defaults: Defaults


class Service(Protocol):
    def answer(self, body: ChatRequest | CompletionRequest) -> AsyncGenerator[list[Json], None]:
        """Yields a stream's chunks, a few at a time and first once it is accepted, or else one whole answer.

        Raises only ApiError. Closing it cancels the request.
        """

    async def healthy(self) -> bool: ...

    async def metrics(self) -> Iterable[Metric]: ...

    def close(self) -> None: ...


class LocalService:
    def __init__(self, settings: ServerConfig, sharers: int = 1) -> None:
        """`sharers` services share this machine's memory."""
        method, source = parse_method(settings.method), ModelSource(settings.model)
        loaded = LoadedModel(source, [method], settings.options, sharers)
        engine = loaded.engine(method, settings.max_batch)
        if settings.prefixes:
            engine.reuse_prefixes(settings.prefixes)
        pages = loaded.cache.pool.capacity
        size = pages * loaded.target.page_bytes
        log.info(
            "Key/value cache: %d tokens, up to %.2f GB. Context: %d", pages * PAGE_SIZE, size / 1e9, loaded.context
        )
        self._name, self._preparer = settings.name, RequestPreparer(loaded, settings.defaults)
        self._worker = Worker(engine, settings.max_batch + settings.max_queue)

    async def answer(self, body: ChatRequest | CompletionRequest) -> AsyncGenerator[list[Json], None]:
        loop, pieces = asyncio.get_running_loop(), asyncio.Queue[Piece | ApiError]()

        def deliver(piece: Piece | ApiError) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        self._worker.require_room(body.n)
        try:
            prepared = await asyncio.to_thread(self._preparer.prepare, body)
        except Exception as error:
            raise as_api_error(error) from None
        spelling = self._preparer.vocabulary.token_bytes
        answer: ResponseBuilder = (
            ChatResponseBuilder(body, prepared, self._name, spelling)
            if isinstance(body, ChatRequest)
            else CompletionResponseBuilder(body, prepared, self._name, spelling)
        )
        self._worker.submit(prepared.generations, deliver)
        try:
            deltas = answer.opening()
            if body.stream:
                yield [chunk for delta in deltas for chunk in answer.chunks(delta)]
            while not answer.done:
                if isinstance(piece := await self._next(pieces), ApiError):
                    raise piece
                if (delta := answer.take(piece)) and body.stream:
                    yield answer.chunks(delta)
                elif delta:
                    deltas.append(delta)
            if not body.stream:
                yield [answer.whole(deltas)]
        finally:
            self._worker.cancel(prepared.generations)

    async def _next(self, pieces: asyncio.Queue[Piece | ApiError]) -> Piece | ApiError:
        while self._worker.alive:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_SECONDS):
                    return await pieces.get()
        return no_engine()

    async def healthy(self) -> bool:
        return self._worker.alive

    async def metrics(self) -> Iterable[Metric]:
        return list(self._worker.metrics.registry.collect())

    def close(self) -> None:
        self._worker.stop()
