"""Binding the port, running uvicorn, and shutting down gracefully."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from types import FrameType

import uvicorn

from draftwood.core.errors import DraftwoodError, warn
from draftwood.server import limits
from draftwood.server.access import AllowedHosts, Guard, allow_origins
from draftwood.server.app import create_app
from draftwood.server.connections import Drain, WatchedConnection, watch_requests
from draftwood.server.page import STATIC_PATHS
from draftwood.server.service import Service

log = logging.getLogger("draftwood")
_FLUSH_SECONDS = 1  # for the last errors to reach their clients


@dataclass(frozen=True)
class Access:
    """Who may use the server."""

    api_keys: Sequence[str]
    origins: Sequence[str]
    hosts: Sequence[str]  # beside its own


class _DrainingServer(uvicorn.Server):
    def __init__(self, app: Drain, drain_seconds: int, origins: Sequence[str]) -> None:
        config = uvicorn.Config(
            watch_requests(allow_origins(app, origins)),
            http=WatchedConnection,
            ws="none",  # no route takes one, and an upgraded connection would no longer be watched
            log_level="warning",
            access_log=False,  # a URL can hold anything
            lifespan="off",
            proxy_headers=False,  # or a local client could pass for any other
        )
        super().__init__(config)
        self._app, self._drain_seconds = app, drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            super().handle_exit(sig, frame)
        elif sig == signal.SIGINT:
            self._drain_seconds = 0

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := self._app.in_flight:
            log.info(
                "Stopping. The requests in flight (%d) get up to %d seconds; Ctrl-C ends them now.",
                count,
                self._drain_seconds,
            )
        deadline = asyncio.create_task(self._end_requests_when_due())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_requests_when_due(self) -> None:
        started = time.monotonic()
        while time.monotonic() - started < self._drain_seconds:
            await asyncio.sleep(0.1)
        self._app.end_requests()
        await asyncio.sleep(_FLUSH_SECONDS)
        WatchedConnection.drop_all()


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, limits.SOCKET_BYTES)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "that is no host name"
        raise DraftwoodError(
            f"Cannot listen on {host} port {port}: {cause}. Choose another --host or --port."
        ) from error
    return listener


def run_server(
    start: Callable[[], Service], names: Sequence[str], host: str, port: int, access: Access, drain_seconds: int
) -> None:
    """The port is taken first, so that a clash shows before the model loads. Nothing is accepted until it has."""
    with _bind(host, port) as listener, closing(start()) as service:
        address, port = listener.getsockname()[:2]
        if not access.api_keys and not ipaddress.ip_address(address).is_loopback:
            warn(f"Anyone who can reach {address} can use this server. Set --api-key.")
        if not access.api_keys and "*" in access.origins:
            warn("Any web page that a browser here opens can use this server. Set --api-key, or name the origins.")
        # A page that rebinds its domain has no key, so a server with one need not check the host.
        hosts = AllowedHosts(host, address, access.hosts) if access.hosts or not access.api_keys else None
        app = Drain(Guard(create_app(service, names), access.api_keys, hosts, ("/health", *STATIC_PATHS)))
        server = _DrainingServer(app, drain_seconds, access.origins)
        # uvicorn drains on SIGTERM, then raises it again for the handler that it found. That is a clean exit.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(server.config.backlog)
        root = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        log.info("Chat page: %s/", root)
        log.info("Serving %s at %s/v1", names[0], root)
        gc.freeze()  # a large body sets off full collections, which need not visit all that is loaded
        server.run([listener])
