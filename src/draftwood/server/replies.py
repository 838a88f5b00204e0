"""Sending a response, whole or as server-sent events, until the client disconnects."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from draftwood.server.errors import ApiError, as_api_error
from draftwood.server.responses import Json

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()  # ASCII, so that no text can break it


def error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(error.status)
    return Response(_encode(error.body()), error.status, headers, "application/json")


def last_events(error: ApiError | None = None) -> Message:
    return {"type": "http.response.body", "body": _events([error.body()] if error else []) + b"data: [DONE]\n\n"}


def _events(events: list[Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % _encode(event) for event in events)


class Reply(Response):
    """A disconnect cancels the answer at once, streamed or not, and while it is still in the queue."""

    def __init__(self, answer: AsyncGenerator[list[Json], None], stream: bool) -> None:
        super().__init__()
        self._answer, self._stream = answer, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(self._send(scope, receive, send)), asyncio.create_task(disconnect())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._answer):
            try:
                first = await anext(self._answer)
            except Exception as error:
                return await error_response(as_api_error(error))(scope, receive, send)
            if not self._stream:
                return await Response(_encode(first[0]), media_type="application/json")(scope, receive, send)

            async def send_events(events: list[Json]) -> None:
                await send({"type": "http.response.body", "body": _events(events), "more_body": True})

            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            try:
                await send_events(first)
                async for chunks in self._answer:
                    await send_events(chunks)
            except Exception as error:
                return await send(last_events(as_api_error(error)))
            return await send(last_events())
