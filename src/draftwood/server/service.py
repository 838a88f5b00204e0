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
from draftwood.server.builders.tokens import TokenFormatter
from draftwood.server.engine_client import ChoiceUpdate, EngineClient
from draftwood.server.errors import ApiError, as_api_error, no_engine
from draftwood.server.inference import Json
from draftwood.server.requests import RequestDefaults, RequestPreparer
from draftwood.server.threads import off_loop
from draftwood.server.tokenizing import TokenizerRequest, TokenizerRoutes
from draftwood.text.output import Generation

_SWITCH_SECONDS = 0.0005
_WATCH_SECONDS = 2  # how soon a waiting request learns that the engine's thread has died
_TOKENS_PER_ROUND = 16  # allowed for each choice, so that one round of many choices does not count as lag
_LOGPROB_BYTES = 32  # about the size of one log-probability in a response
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

    def __init__(self, client: EngineClient, generations: list[Generation]) -> None:
        self._client, self._generations, self._loop = client, generations, asyncio.get_running_loop()
        self._queue, self._unread_tokens, self._paused = asyncio.Queue[ChoiceUpdate | ApiError](), 0, False

    def deliver(self, update: ChoiceUpdate | ApiError) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._put, update)

    async def next(self) -> ChoiceUpdate:
        if self._paused and self._queue.empty():
            self._set_paused(False)
        while self._client.alive:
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
        if self._unread_tokens > limits.UNREAD_TOKENS + len(self._generations) * _TOKENS_PER_ROUND and not self._paused:
            self._set_paused(True)

    def _set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._client.set_paused(self._generations, paused)


class LocalService:
    def __init__(self, config: ServerConfig, sharers: int = 1) -> None:
        """`sharers` is how many services share this machine's memory."""
        method, source = parse_method(config.method), ModelSource(config.model, lora=config.lora)
        loaded = LoadedModel(source, [method], config.options, sharers)
        engine = loaded.engine(method, config.max_batch)
        if config.prefixes:
            engine.reuse_prefixes(config.prefixes)
        pages = loaded.cache.pool.capacity
        size = pages * loaded.target.page_bytes
        log.info("KV cache: %d tokens, up to %.2f GB. Context: %d", pages * PAGE_SIZE, size / 1e9, loaded.context)
        self._name, self._preparer = config.name, RequestPreparer(loaded, config.defaults)
        self.context, self._formatter = loaded.context, TokenFormatter(loaded)
        self._tokenizer_routes = TokenizerRoutes(loaded, self._preparer)
        # The engine gives up the GIL many times a round, and must get it back soon from a thread that parses.
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._client = EngineClient(engine, config.max_batch + config.max_queue)

    async def answer(self, body: AnyRequest) -> AsyncGenerator[list[Json], None]:
        try:
            if isinstance(body, TokenizerRequest):
                yield [await off_loop(body._size, self._tokenizer_routes.answer, body)]
                return
            async with aclosing(self._generate(body)) as answer:
                async for events in answer:
                    yield events
        except Exception as error:
            raise as_api_error(error) from None

    async def _generate(self, body: GenerationRequest) -> AsyncGenerator[list[Json], None]:
        self._client.require_room(body.choices_per_prompt)
        prepared = await off_loop(body._size, lambda: self._preparer.prepare(body.translate()))
        builder = BUILDERS[type(body)](body, prepared, self._name, self._formatter)
        updates = _Updates(self._client, prepared.generations)
        self._client.submit(prepared.generations, updates.deliver)
        try:
            logprob_count = 0
            buffered = builder.start()  # the events of a response that is not streamed
            if body.stream:
                yield buffered
            while not builder.done:
                update = await updates.next()
                prompt_count = sum(map(len, filter(None, update.prompt_logprobs or ())))
                logprob_count += prompt_count + sum(map(len, update.logprobs)) * (prepared.params.logprobs is not None)
                if logprob_count > limits.WHOLE_LOGPROBS and not body.stream:
                    raise ApiError(
                        400, f"The answer has over {limits.WHOLE_LOGPROBS:,} log-probabilities. Stream it.", "logprobs"
                    )
                if prompt_count:  # formatting a long prompt's log-probabilities takes a while
                    events = await off_loop(prompt_count * _LOGPROB_BYTES, builder.events_for, update)
                else:
                    events = builder.events_for(update)
                if not body.stream:
                    buffered += events
                elif events:
                    yield events
            if not body.stream:
                yield [builder.full_response(buffered)]
        finally:
            self._client.cancel(prepared.generations)

    async def healthy(self) -> bool:
        return self._client.alive

    async def metrics(self) -> Iterable[Metric]:
        return list(self._client.metrics.registry.collect())

    def close(self) -> None:
        self._client.stop()
