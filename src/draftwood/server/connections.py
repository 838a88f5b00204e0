"""Bounding the connections that a client can hold: their number, and how long one may make no progress."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from draftwood.server import limits

_CHECKS = 6  # how often a connection is checked within `limits.STALL_SECONDS`


class WatchedConnection(H11Protocol):
    """It is dropped if its client reads none of what waits for it, or never finishes a request's headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._state: Any = None
        self._stalled_checks = 0
        self._watch()
        if len(self.connections) > limits.CONNECTIONS:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._state = None
        super().resume_writing()

    def _watch(self) -> None:
        unsent, answering = self.transport.get_write_buffer_size(), self.cycle and not self.cycle.response_complete
        state = unsent, self.cycle
        self._stalled_checks = self._stalled_checks + 1 if state == self._state and (unsent or not answering) else 0
        self._state, self._timer = state, self.loop.call_later(limits.STALL_SECONDS / _CHECKS, self._watch)
        if self._stalled_checks >= _CHECKS:
            self.transport.abort()
