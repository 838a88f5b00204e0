"""The FastAPI application, which maps each path to its body."""

import time
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from draftwood.server.errors import ApiError, no_engine
from draftwood.server.page import add_page
from draftwood.server.parsing import ParsingRoute
from draftwood.server.routes.chat import ChatRequest
from draftwood.server.routes.completions import CompletionRequest
from draftwood.server.routes.infill import InfillRequest
from draftwood.server.routes.messages import CountTokensRequest, MessagesRequest
from draftwood.server.routes.responses import ResponsesRequest
from draftwood.server.routes.tokenizer import DetokenizeRequest, TokenizeRequest
from draftwood.server.service import AnyRequest, Service
from draftwood.server.wire import CancellableResponse, Json, error_response

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "An error in OpenAI's shape, or under /v1/messages in Anthropic's"},
    503: {"description": "The queue is full, or no engine is running"},
}


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def create_app(service: Service, names: Sequence[str]) -> ASGIApp:
    """Clients may call the model by any of `names`."""
    # The interactive pages are left out: they load scripts from other hosts.
    app = FastAPI(title="Draftwood", version=version("draftwood"), docs_url=None, redoc_url=None, responses=_ERRORS)
    app.router.route_class = ParsingRoute
    card = {"object": "model", "created": int(time.time()), "owned_by": "draftwood", "max_model_len": service.context}
    cards = {name: {"id": name, **card} for name in names}

    def require_model(asked: str | None) -> None:
        if asked is not None and asked not in cards:
            message = f"No such model here. This server has {', '.join(map(repr, cards))}."
            raise ApiError(404, message, "model", "model_not_found")

    def reply(body: AnyRequest, stream: bool = False) -> Response:
        # Claude Code sends side requests, such as for a title, to a small model of Anthropic's whatever it is set to.
        if not (isinstance(body, MessagesRequest) and (body.model or "").startswith("claude-")):
            require_model(body.model)
        return CancellableResponse(service.answer(body), stream)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest) -> Response:
        return reply(body, body.stream)

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest) -> Response:
        return reply(body, body.stream)

    @app.post("/v1/responses")
    async def responses(body: ResponsesRequest) -> Response:
        return reply(body, body.stream)

    @app.post("/v1/messages")
    async def messages(body: MessagesRequest) -> Response:
        return reply(body, body.stream)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountTokensRequest) -> Response:
        return reply(body)

    @app.post("/infill")
    async def infill(body: InfillRequest) -> Response:
        return reply(body, body.stream)

    @app.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> Response:
        return reply(body)

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeRequest) -> Response:
        return reply(body)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": list(cards.values())}

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Json:
        require_model(model)
        return cards[model]

    @app.get("/health")
    async def health() -> Json:
        if not await service.healthy():
            raise no_engine()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(_Collected(await service.metrics())), media_type=CONTENT_TYPE_LATEST)

    add_page(app)

    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        return error_response(request.scope, error)

    @app.exception_handler(HTTPException)
    async def not_routed(request: Request, error: HTTPException) -> Response:
        response = error_response(request.scope, ApiError(error.status_code, f"{error.detail}."))
        response.headers.update(error.headers or {})
        return response

    return app
