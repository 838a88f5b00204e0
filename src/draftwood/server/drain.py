"""Middleware that ends the requests in flight with an error in the API's shape, when the server must stop."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftwood.server.errors import ApiError
from draftwood.server.wire import error_response, wire_format_of


class Drain:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._tasks, self._ended = app, set[asyncio.Future[None]](), False

    @property
    def in_flight(self) -> int:
        return len(self._tasks)

    def end_requests(self) -> None:
        self._ended = True
        for task in self._tasks:
            task.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last: Message = {}
        wire = wire_format_of(scope)

        async def remember(message: Message) -> None:
            nonlocal last
            await send(message)
            last = {"type": message["type"], "more_body": message.get("more_body")}

        self._tasks.add(task := asyncio.ensure_future(self._app(scope, receive, remember)))
        try:
            await task
        except asyncio.CancelledError:
            if not self._ended:
                raise
            error = ApiError(503, "The server stopped before this request was done. Send it again.", code="stopping")
            if not last:
                await error_response(scope, error)(scope, receive, send)
            elif last["more_body"]:
                await send({"type": "http.response.body", "body": wire.ending(error)})
        finally:
            self._tasks.remove(task)
