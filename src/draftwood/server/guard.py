"""Middleware that checks the API key and the limits on the body, before any of a request is parsed."""

import asyncio
import hashlib
import hmac

import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftwood.server import limits
from draftwood.server.errors import ApiError
from draftwood.server.replies import error_response

_PUBLIC_ROUTE = "/health"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def json_depth(body: bytes) -> int:
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return int((_DEPTH_CHANGE[marks] * ~in_string).cumsum(dtype=np.int32).max(initial=0))


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that not even the key's length shows in the time taken."""
    return hashlib.sha256(key).digest()


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, None if api_key is None else _digest(api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            if self._key and scope["path"] != _PUBLIC_ROUTE:
                scheme, _, key = headers.get("authorization", "").partition(" ")
                if (
                    not hmac.compare_digest(_digest(key.strip().encode("latin-1")), self._key)
                    or scheme.lower() != "bearer"
                ):
                    raise ApiError(401, "Send the server's key as 'Authorization: Bearer KEY'.", code="invalid_api_key")
            body = await _read_body(headers, receive)
        except ApiError as error:
            return await error_response(error)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)


async def _read_body(headers: Headers, receive: Receive) -> bytes:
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
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {limits.BODY_SECONDS} seconds.") from None
    # This content type needs a CORS preflight, so a web page cannot make a browser use a local server.
    if body and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body as JSON, with the header 'Content-Type: application/json'.")
    if json_depth(bytes(body)) > limits.JSON_DEPTH:
        raise ApiError(400, f"The JSON is nested deeper than the limit of {limits.JSON_DEPTH}.")
    return bytes(body)
