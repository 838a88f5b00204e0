"""Binding the port, running uvicorn, and shutting down gracefully."""

import ipaddress
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import closing

import uvicorn

from draftwood.core.errors import DraftwoodError, warn
from draftwood.server.app import create_app
from draftwood.server.service import Service

log = logging.getLogger("draftwood")


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "that is no host name"
        raise DraftwoodError(
            f"Cannot listen on {host} port {port}: {cause}. Choose another --host or --port."
        ) from error
    return listener


def run_server(
    start: Callable[[], Service], name: str, host: str, port: int, api_key: str | None, drain_seconds: int
) -> None:
    """The port is taken first, so that a clash shows before the model loads. Nothing is accepted until it has."""
    with _bind(host, port) as listener, closing(start()) as service:
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            warn(f"Anyone who can reach {address} can use this server. Set --api-key.")
        # No access log: a URL can hold anything.
        config = uvicorn.Config(
            create_app(service, name, api_key),
            log_level="warning",
            access_log=False,
            lifespan="off",
            timeout_graceful_shutdown=drain_seconds,
        )
        server = uvicorn.Server(config)
        # uvicorn drains on SIGTERM, then raises it again for the handler that it found. That is a clean exit.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(config.backlog)
        log.info("Serving %s at http://%s:%d/v1", name, f"[{address}]" if ":" in address else address, port)
        server.run([listener])
