"""The interface that the routes call, and its implementation with one engine in this process."""

import asyncio
import logging
import sys
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Protocol

from prometheus_client import Metric

from draftwood.core.batch import PAGE_SIZE
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods import parse_method
from draftwood.server import limits
from draftwood.server.bodies.generation import GenerationRequest
from draftwood.server.builders import BUILDERS
from draftwood.server.builders.tokens import TokenSpeller
from draftwood.server.errors import ApiError, as_api_error, no_engine
from draftwood.server.inference import Json
from draftwood.server.requests import RequestDefaults, RequestPreparer
from draftwood.server.threads import off_loop
from draftwood.server.tokenizing import TokenizerRequest, Tokenizing
from draftwood.server.worker import ChoiceUpdate, Worker
from draftwood.text.output import Generation

_SWITCH_SECONDS = 0.0005
_WATCH_SECONDS = 2  # how soon a waiting request learns that the engine's thread has died
_ROUND_TOKENS = 16  # what one round may add to a choice, which is no lag yet
_LOGPROB_BYTES = 32  # about what one takes in a response
log = logging.getLogger("draftwood")
AnyRequest = GenerationRequest | TokenizerRequest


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
    context: int  # in tokens

    def answer(self, body: AnyRequest) -> AsyncGenerator[list[Json], None]:
        """Yields a stream's events, a few at a time, or else one whole response.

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
        self.context, self._speller = loaded.context, TokenSpeller(loaded)
        self._tokenizing = Tokenizing(loaded, self._preparer)
        # The engine gives up the GIL many times a round, and must get it back soon from a thread that parses.
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._worker = Worker(engine, settings.max_batch + settings.max_queue)

    async def answer(self, body: AnyRequest) -> AsyncGenerator[list[Json], None]:
        try:
            if isinstance(body, TokenizerRequest):
                yield [await off_loop(body._size, self._tokenizing.answer, body)]
                return
            async with aclosing(self._generate(body)) as answer:
                async for events in answer:
                    yield events
        except Exception as error:
            raise as_api_error(error) from None

    async def _generate(self, body: GenerationRequest) -> AsyncGenerator[list[Json], None]:
        self._worker.require_room(body.choices_per_prompt)
        prepared = await off_loop(body._size, lambda: self._preparer.prepare(body.translate()))
        builder = BUILDERS[type(body)](body, prepared, self._name, self._speller)
        updates = _Updates(self._worker, prepared.generations)
        self._worker.submit(prepared.generations, updates.deliver)
        try:
            listed = 0  # log-probabilities
            held = builder.start()  # the events of a response that is not streamed
            if body.stream:
                yield held
            while not builder.done:
                update = await updates.next()
                of_prompt = sum(map(len, filter(None, update.prompt_logprobs or ())))
                listed += of_prompt + sum(map(len, update.logprobs)) * (prepared.params.logprobs is not None)
                if listed > limits.WHOLE_LOGPROBS and not body.stream:
                    raise ApiError(
                        400, f"The answer has over {limits.WHOLE_LOGPROBS:,} log-probabilities. Stream it.", "logprobs"
                    )
                if of_prompt:  # spelling a long prompt's tokens takes a while
                    events = await off_loop(of_prompt * _LOGPROB_BYTES, builder.take, update)
                else:
                    events = builder.take(update)
                if not body.stream:
                    held += events
                elif events:
                    yield events
            if not body.stream:
                yield [builder.whole(held)]
        finally:
            self._worker.cancel(prepared.generations)

    async def healthy(self) -> bool:
        return self._worker.alive

    async def metrics(self) -> Iterable[Metric]:
        return list(self._worker.metrics.registry.collect())

    def close(self) -> None:
        self._worker.stop()
