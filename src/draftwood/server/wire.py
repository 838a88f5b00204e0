"""Sending a response, whole or as server-sent events, and how each API writes its events and errors."""

import asyncio
import json
import secrets
import zlib
from collections.abc import AsyncGenerator, Coroutine, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from itertools import islice
from typing import Any, Self, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from draftwood.server.errors import ApiError, as_api_error
from draftwood.text.worker import checkpoint

Json = dict[str, Any]
_SCOPE_KEY = "draftwood.wire"
_ANTHROPIC_ERRORS = {401: "authentication_error", 404: "not_found_error", 408: "timeout_error"}
_PLACEHOLDER = secrets.token_hex(16)  # stands for an `EncodedList`; no client can know it
_ITEMS_AT_ONCE = 256
_COMPRESSED_BYTES = 2**14  # a long list is compressed in runs of about this size
Result = TypeVar("Result")
_PART_BYTES = 2**18
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _Compressed:
    def __init__(self, data: bytes) -> None:
        self._size, self._data = len(data), zlib.compress(data, 1)

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return zlib.decompress(self._data)


Piece = bytes | _Compressed


class EncodedList:
    """A list that is kept as JSON. That takes far less memory, and spreads the encoding over the answer."""

    def __init__(self, items: Iterable[object] = ()) -> None:
        self._runs: list[_Compressed] = []
        self._rest = bytearray()
        remaining = iter(items)
        while some := list(islice(remaining, _ITEMS_AT_ONCE)):
            checkpoint()
            self._add([json.dumps(some, separators=(",", ":"))[1:-1].encode()])

    def __iadd__(self, other: "EncodedList") -> Self:
        self._add(other.pieces())
        return self

    def pieces(self) -> list[Piece]:
        """The items, with no brackets around them."""
        return [*self._runs, bytes(self._rest)]

    def _add(self, pieces: list[Piece]) -> None:
        if any(pieces) and (self._runs or self._rest):
            self._rest += b","
        for piece in pieces:
            self._rest += bytes(piece)
            if len(self._rest) >= _COMPRESSED_BYTES:
                self._runs.append(_Compressed(bytes(self._rest)))
                self._rest.clear()


def encode(value: object) -> Iterator[Piece]:
    """As JSON, in pieces. It is ASCII, so that no text can break it."""
    lists: list[EncodedList] = []

    def set_aside(encoded: EncodedList) -> list[str]:
        lists.append(encoded)
        return [_PLACEHOLDER]

    first, *rest = json.dumps(value, separators=(",", ":"), default=set_aside).split(f'"{_PLACEHOLDER}"')
    yield first.encode()
    for encoded, text in zip(lists, rest, strict=True):
        yield from (*encoded.pieces(), text.encode())


def _joined(pieces: Iterable[Piece]) -> bytes:
    return b"".join(map(bytes, pieces))


def _named_events(events: Sequence[Json]) -> Iterator[Piece]:
    for event in events:
        yield from (b"event: %s\ndata: " % event["type"].encode(), *encode(event), b"\n\n")


class WireFormat:
    """OpenAI's errors, and the streams of its completions. An instance serves one request."""

    def error(self, error: ApiError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        kind = "authentication_error" if error.status == 401 else kind
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def events(self, events: Sequence[Json]) -> Iterator[Piece]:
        for event in events:
            yield from (b"data: ", *encode(event), b"\n\n")

    def ending(self, error: ApiError | None) -> bytes:
        """The last bytes of a stream."""
        return _joined(self.events([self.error(error)] if error else [])) + b"data: [DONE]\n\n"


class _ResponsesFormat(WireFormat):
    def __init__(self) -> None:
        self._sent = 0
        self._response: Json = {}  # the latest that an event carried

    def events(self, events: Sequence[Json]) -> Iterator[Piece]:
        numbered = [event | {"sequence_number": number} for number, event in enumerate(events, self._sent)]
        self._sent += len(events)
        for event in events:
            self._response = event.get("response", self._response)
        return _named_events(numbered)

    def ending(self, error: ApiError | None) -> bytes:
        if error is None:
            return b""
        # The event's type has these fields at the top, but the official client raises only for a nested `error`.
        event = {"type": "error", "message": error.message, "param": error.param, "code": error.code}
        failure = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        failed = {"type": "response.failed", "response": self._response | failure}
        return _joined(self.events([event | self.error(error), failed]))


class _LlamaCppFormat(WireFormat):
    """A stream just ends."""

    def ending(self, error: ApiError | None) -> bytes:
        return _joined(self.events([self.error(error)] if error else []))


class _AnthropicFormat(_LlamaCppFormat):
    def error(self, error: ApiError) -> Json:
        kind = _ANTHROPIC_ERRORS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        kind = "overloaded_error" if error.code == "overloaded" else kind
        return {"type": "error", "error": {"type": kind, "message": error.message, "code": error.code}}

    def events(self, events: Sequence[Json]) -> Iterator[Piece]:
        return _named_events(events)


def wire_format_of(scope: Scope) -> WireFormat:
    """The same object for every layer that handles the request."""
    if _SCOPE_KEY not in scope:
        kinds = {"/v1/responses": _ResponsesFormat, "/v1/messages": _AnthropicFormat, "/infill": _LlamaCppFormat}
        path = scope.get("path", "")
        scope[_SCOPE_KEY] = next((kind for prefix, kind in kinds.items() if path.startswith(prefix)), WireFormat)()
    wire: WireFormat = scope[_SCOPE_KEY]
    return wire


def error_response(scope: Scope, error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(error.status)
    body = _joined(encode(wire_format_of(scope).error(error)))
    return Response(body, error.status, headers, "application/json")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result | None:
    """The result of `work`. If the client disconnects first, the work is cancelled and the result is None."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)
    return None if working.cancelled() else working.result()


class CancellableResponse(Response):
    """A disconnect cancels the answer at once, streamed or not, and while it is still in the queue."""

    def __init__(self, answer: AsyncGenerator[list[Json], None], stream: bool) -> None:
        super().__init__()
        self._answer, self._stream = answer, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(OSError):  # the connection broke
            await while_connected(receive, self._send(scope, receive, send))

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._answer):
            try:
                first = await anext(self._answer)
            except Exception as error:
                return await error_response(scope, as_api_error(error))(scope, receive, send)
            if not self._stream:
                pieces = list(encode(first[0]))
                headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, pieces)))]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                return await _send_body(send, pieces, more=False)
            wire = wire_format_of(scope)
            await send({"type": "http.response.start", "status": 200, "headers": [*EVENT_HEADERS]})
            try:
                await _send_body(send, wire.events(first))
                async for events in self._answer:
                    await _send_body(send, wire.events(events))
            except Exception as error:
                return await _send_body(send, [wire.ending(as_api_error(error))], more=False)
            return await _send_body(send, [wire.ending(None)], more=False)


async def _send_body(send: Send, pieces: Iterable[Piece], more: bool = True) -> None:
    """Small pieces go together. A large body goes a part at a time, so that it is not copied and others get a turn."""
    body = bytearray()
    for piece in map(bytes, pieces):
        for start in range(0, len(piece), _PART_BYTES):
            if len(body) >= _PART_BYTES:
                await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
                body.clear()
                await asyncio.sleep(0)
            body += piece[start : start + _PART_BYTES]
    await send({"type": "http.response.body", "body": bytes(body), "more_body": more})
