"""Ending connections: those over the limit, those that make no progress, and all of them when the server must stop.

uvicorn has no setting for the first two, so this extends its HTTP protocol. It relies on asyncio's and ASGI's
interfaces alone, and reads none of that protocol's attributes.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import ClassVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from draftwood.server import limits
from draftwood.server.errors import ApiError
from draftwood.server.wire import EVENT_HEADERS, error_response, wire_format_of

_Ends = tuple[tuple[object, ...], tuple[object, ...]]  # the client's host and port, and the server's
_CHECKS = 6  # how often a connection is checked within `limits.STALL_SECONDS`


class WatchedConnection(H11Protocol):
    """It is dropped if its client reads none of what waits for it, or never finishes a request's headers.

    The application must be wrapped in `watch_requests`.
    """

    by_ends: ClassVar[dict[_Ends, "WatchedConnection"]] = {}  # all that are open

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watched = transport
        self._ends = _ends(transport.get_extra_info("peername"), transport.get_extra_info("sockname"))
        self._answering = 0  # requests
        self._last_unsent: int | None = None  # in bytes; None if there has been progress since the last check
        self._stalled_checks = 0
        self.by_ends[self._ends] = self
        self._watch()
        if len(self.by_ends) > limits.CONNECTIONS:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self.by_ends.get(self._ends) is self:  # a new connection may have the same ports already
            del self.by_ends[self._ends]
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._last_unsent = None
        super().resume_writing()

    @contextmanager
    def answering(self) -> Iterator[None]:
        """While a request is being answered, its client may be silent for any time."""
        self._last_unsent = None
        self._answering += 1
        try:
            yield
        finally:
            self._answering -= 1

    @classmethod
    def drop_all(cls) -> None:
        for connection in list(cls.by_ends.values()):
            connection._watched.abort()

    def _watch(self) -> None:
        unsent = self._watched.get_write_buffer_size()
        stalled = unsent == self._last_unsent and (unsent or not self._answering)
        self._stalled_checks = self._stalled_checks + 1 if stalled else 0
        self._last_unsent = unsent
        self._timer = asyncio.get_running_loop().call_later(limits.STALL_SECONDS / _CHECKS, self._watch)
        if self._stalled_checks >= _CHECKS:
            self._watched.abort()


def watch_requests(app: ASGIApp) -> ASGIApp:
    """Middleware that tells each `WatchedConnection` of its requests."""

    async def watched(scope: Scope, receive: Receive, send: Send) -> None:
        connection = WatchedConnection.by_ends.get(_ends(scope["client"], scope["server"]))
        with connection.answering() if connection else nullcontext():
            await app(scope, receive, send)

    return watched


def _ends(client: Sequence[object] | None, server: Sequence[object] | None) -> _Ends:
    return tuple(client or ())[:2], tuple(server or ())[:2]


class Drain:
    """Middleware that ends the requests in flight with an error in the API's shape, when the server must stop."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._tasks: set[asyncio.Future[None]] = set()
        self._ended = False

    @property
    def in_flight(self) -> int:
        return len(self._tasks)

    def end_requests(self) -> None:
        self._ended = True
        for task in self._tasks:
            task.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last: Message = {}
        streaming = False
        wire = wire_format_of(scope)

        async def remember(message: Message) -> None:
            nonlocal last, streaming
            await send(message)
            last = {"type": message["type"], "more_body": message.get("more_body")}
            streaming = streaming or EVENT_HEADERS[0] in message.get("headers", ())

        self._tasks.add(task := asyncio.ensure_future(self._app(scope, receive, remember)))
        try:
            await task
        except asyncio.CancelledError:
            if not self._ended:
                raise
            error = ApiError(503, "The server stopped before this request was done. Send it again.", code="stopping")
            if not last:
                await error_response(scope, error)(scope, receive, send)
            elif last["more_body"] and streaming:
                await send({"type": "http.response.body", "body": wire.ending(error)})
        finally:
            self._tasks.remove(task)
