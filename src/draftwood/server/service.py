"""The interface that the routes call, and its implementation with one engine in this process."""

import asyncio
import logging
import math
import sys
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Protocol

from prometheus_client import Metric

from draftwood.core.batch import PAGE_SIZE
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods import parse_method
from draftwood.server import limits
from draftwood.server.bodies.generation import GenerationRequest
from draftwood.server.builders import Builder, TokenFormatter
from draftwood.server.engine_client import EngineClient, Updates
from draftwood.server.errors import ApiError, as_api_error
from draftwood.server.requests import PreparedRequest, RequestDefaults, ServerInputs
from draftwood.server.routes.chat import ChatBuilder, ChatRequest
from draftwood.server.routes.completions import CompletionBuilder, CompletionRequest
from draftwood.server.routes.infill import InfillBuilder, InfillRequest
from draftwood.server.routes.messages import MessagesBuilder, MessagesRequest
from draftwood.server.routes.responses import ResponsesBuilder, ResponsesRequest
from draftwood.server.routes.tokenizer import TokenizerRequest, TokenizerRoutes
from draftwood.server.threads import off_loop
from draftwood.server.wire import Json
from draftwood.text.worker import Job

_SWITCH_SECONDS = 0.0005
_LOGPROB_BYTES = 32  # about the size of one log-probability in a response
_LONG_ANSWER = 2048  # tokens
_GROWING_CACHE = "It takes memory only as it fills, and %.2f GB when full"
log = logging.getLogger("draftwood")
AnyRequest = GenerationRequest | TokenizerRequest
_BUILDERS: dict[type[GenerationRequest], type[Builder[Any]]] = {
    ChatRequest: ChatBuilder,
    CompletionRequest: CompletionBuilder,
    ResponsesRequest: ResponsesBuilder,
    MessagesRequest: MessagesBuilder,
    InfillRequest: InfillBuilder,
}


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
    revision: str | None = None
    chat_template: str | None = None


class Service(Protocol):
    context: int  # in tokens

    def answer(self, body: AnyRequest) -> AsyncGenerator[list[Json], None]:
        """Yields a stream's events, a few at a time, or else one whole response.

        A stream first yields once it is queued. Raises only ApiError. Closing it cancels the request.
        """

    async def healthy(self) -> bool: ...

    async def metrics(self) -> Iterable[Metric]: ...

    def close(self) -> None: ...


class LocalService:
    def __init__(self, config: ServerConfig, sharers: int = 1, source: ModelSource | None = None) -> None:
        """`sharers` is how many services share this machine's memory. `source` is the model, if it is open already."""
        method = parse_method(config.method)
        source = source or ModelSource(config.model, None, config.lora, config.revision, config.chat_template)
        loaded = LoadedModel(source, [method], config.options, sharers)
        engine = loaded.engine(method, config.max_batch)
        if config.prefixes:
            engine.reuse_prefixes(config.prefixes)
        pages = loaded.cache.pool.capacity
        memory = "It is reserved now: %.2f GB" if loaded.target.backend.captures_graphs else _GROWING_CACHE
        size = pages * loaded.target.page_bytes / 1e9
        log.info(f"KV cache: room for %d tokens. {memory}. Context: %d", pages * PAGE_SIZE, size, loaded.context)
        self._config, self._loaded = config, loaded
        self.context = loaded.context
        self._formatter = TokenFormatter(loaded)
        self._tokenizer_routes = TokenizerRoutes(loaded, config.defaults)
        decode = loaded.tokenizer.decode
        self._markers = {token for token in loaded.tokenizer.added_ids() if decode([token]) != decode([token], True)}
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

    def _prepare(self, body: GenerationRequest) -> PreparedRequest:
        return ServerInputs(self._loaded, self._config.defaults, body.translate()).prepare(body._client, self._markers)

    async def _generate(self, body: GenerationRequest) -> AsyncGenerator[list[Json], None]:
        self._client.require_room(body.choices_per_prompt)
        job = Job()
        prepared = await off_loop(body._size, self._prepare, body, job=job)
        builder = _BUILDERS[type(body)](body, prepared, self._config.name, self._formatter)
        updates = Updates(self._client, prepared.outputs.generations)
        self._client.submit(prepared.outputs, updates.deliver)
        try:
            logprob_count = 0
            if body.stream:
                yield builder.start()
            else:
                builder.keep(builder.start())
            sent_at = time.monotonic() if body.stream else math.inf
            while not builder.done:
                if time.monotonic() >= sent_at + limits.HEARTBEAT_SECONDS:
                    yield builder.heartbeat()
                    sent_at = time.monotonic()
                if not (update := await updates.next(sent_at + limits.HEARTBEAT_SECONDS - time.monotonic())):
                    continue
                prompt_count = sum(map(len, filter(None, update.prompt_logprobs or ())))
                logprob_count += prompt_count + sum(map(len, update.logprobs)) * (prepared.params.logprobs is not None)
                if logprob_count > limits.WHOLE_LOGPROBS and not body.stream:
                    message = f"The answer has over {limits.WHOLE_LOGPROBS:,} log-probabilities. Stream it."
                    raise ApiError(400, message, "logprobs")
                if update.prompt_logprobs:  # formatting a long prompt's log-probabilities takes a while
                    events = await off_loop(prompt_count * _LOGPROB_BYTES, builder.events_for, update)
                    update.prompt_logprobs[:] = [None] * len(update.prompt_logprobs)  # the engine needs only the count
                elif update.finish_reason and update.stats.tokens > _LONG_ANSWER:  # its reasoning may be tokenized
                    events = await asyncio.to_thread(builder.events_for, update)
                else:
                    events = builder.events_for(update)
                if not body.stream:
                    builder.keep(events)
                elif events:
                    yield events
                    sent_at = time.monotonic()
            if not body.stream:
                yield [builder.full_response()]
        finally:
            job.cancelled = True
            self._client.cancel(prepared.outputs.generations)

    async def healthy(self) -> bool:
        return self._client.alive

    async def metrics(self) -> Iterable[Metric]:
        return list(self._client.metrics.registry.collect())

    def close(self) -> None:
        self._client.stop()
