"""Middleware that checks the API key and the limits on the body, before any of a request is parsed."""

import asyncio
import hashlib
import hmac
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftwood.server import limits
from draftwood.server.errors import ApiError, overloaded
from draftwood.server.wire import error_response

_PUBLIC_ROUTE = "/health"


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that not even the key's length shows in the time taken."""
    return hashlib.sha256(key).digest()


def _has_key(headers: Headers, digest: bytes) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any(hmac.compare_digest(_digest(key.strip().encode("latin-1")), digest) for key in offered if key)


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, None if api_key is None else _digest(api_key.encode())
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if size > limits.SMALL_BODY_BYTES:
                self._held_bytes, held = self._held_bytes + size - held, size
                if self._held_bytes > limits.HELD_BODY_BYTES:
                    raise overloaded()

        try:
            await self._serve(scope, receive, send, hold)
        finally:
            self._held_bytes -= held

    async def _serve(self, scope: Scope, receive: Receive, send: Send, hold: Callable[[int], None]) -> None:
        headers = Headers(scope=scope)
        try:
            if self._key and scope["path"] != _PUBLIC_ROUTE and not _has_key(headers, self._key):
                message = "Send the server's key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
                raise ApiError(401, message, code="invalid_api_key")
            unread: list[Message] = [{"type": "http.request", "body": await _read_body(headers, receive, hold)}]
        except ApiError as error:
            return await error_response(scope, error)(scope, receive, send)

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)


async def _read_body(headers: Headers, receive: Receive, hold: Callable[[int], None]) -> bytes:
    too_large = ApiError(413, f"The body is over the limit of {limits.BODY_BYTES >> 20} MiB. Send less.")
    if int(headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body, more = bytearray(), True
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ApiError(400, "The body ended early.")
                body += message.get("body", b"")
                more = message.get("more_body", False)
                if len(body) > limits.BODY_BYTES:
                    raise too_large
                hold(len(body))
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {limits.BODY_SECONDS} seconds.") from None
    # This content type needs a CORS preflight, so a web page cannot make a browser use a local server.
    if body and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body as JSON, with the header 'Content-Type: application/json'.")
    return bytes(body)
