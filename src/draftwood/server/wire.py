"""How each API writes its errors and its server-sent events."""

import json
from collections.abc import Sequence

from starlette.responses import Response
from starlette.types import Scope

from draftwood.server.errors import ApiError
from draftwood.server.inference import Json

_SCOPE_KEY = "draftwood.wire"
_ANTHROPIC_ERRORS = {401: "authentication_error", 404: "not_found_error", 408: "timeout_error"}


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()  # ASCII, so that no text can break it


def _named_events(events: Sequence[Json]) -> bytes:
    return b"".join(b"event: %s\ndata: %s\n\n" % (event["type"].encode(), encode(event)) for event in events)


class WireFormat:
    """OpenAI's errors, and the streams of its completions. An instance serves one request."""

    def error(self, error: ApiError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        kind = "authentication_error" if error.status == 401 else kind
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def events(self, events: Sequence[Json]) -> bytes:
        return b"".join(b"data: %s\n\n" % encode(event) for event in events)

    def ending(self, error: ApiError | None) -> bytes:
        """The last bytes of a stream."""
        return self.events([self.error(error)] if error else []) + b"data: [DONE]\n\n"


class _ResponsesFormat(WireFormat):
    def __init__(self) -> None:
        self._sent = 0
        self._response: Json = {}  # the latest that an event carried

    def events(self, events: Sequence[Json]) -> bytes:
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
        return self.events(
            [event | self.error(error), {"type": "response.failed", "response": self._response | failure}]
        )


class _AnthropicFormat(WireFormat):
    def error(self, error: ApiError) -> Json:
        kind = _ANTHROPIC_ERRORS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        kind = "overloaded_error" if error.code == "overloaded" else kind
        return {"type": "error", "error": {"type": kind, "message": error.message, "code": error.code}}

    def events(self, events: Sequence[Json]) -> bytes:
        return _named_events(events)

    def ending(self, error: ApiError | None) -> bytes:
        return self.events([self.error(error)] if error else [])


def wire_format_of(scope: Scope) -> WireFormat:
    """The same object for every layer that handles the request."""
    if _SCOPE_KEY not in scope:
        kinds = {"/v1/responses": _ResponsesFormat, "/v1/messages": _AnthropicFormat}
        path = scope.get("path", "")
        scope[_SCOPE_KEY] = next((kind for prefix, kind in kinds.items() if path.startswith(prefix)), WireFormat)()
    wire: WireFormat = scope[_SCOPE_KEY]
    return wire


def error_response(scope: Scope, error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(error.status)
    return Response(encode(wire_format_of(scope).error(error)), error.status, headers, "application/json")
