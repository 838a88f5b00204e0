"""Sending a response, whole or as server-sent events, until the client disconnects."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from draftwood.server.errors import as_api_error
from draftwood.server.inference import Json
from draftwood.server.wire import encode, error_response, wire_format_of

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class CancellableResponse(Response):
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
                return await error_response(scope, as_api_error(error))(scope, receive, send)
            if not self._stream:
                return await Response(encode(first[0]), media_type="application/json")(scope, receive, send)

            async def send_body(body: bytes, more: bool = True) -> None:
                await send({"type": "http.response.body", "body": body, "more_body": more})

            wire = wire_format_of(scope)
            await send({"type": "http.response.start", "status": 200, "headers": [*_EVENT_HEADERS]})
            try:
                await send_body(wire.events(first))
                async for events in self._answer:
                    await send_body(wire.events(events))
            except Exception as error:
                return await send_body(wire.ending(as_api_error(error)), more=False)
            return await send_body(wire.ending(None), more=False)
