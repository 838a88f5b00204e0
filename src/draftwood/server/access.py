"""Who may use the server: the keys, hosts and origins, and the size of a body. This runs before any parsing."""

import asyncio
import hashlib
import hmac
import re
import socket
from collections.abc import Callable, Container, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftwood.core.errors import DraftwoodError
from draftwood.server import limits
from draftwood.server.errors import ApiError, overloaded
from draftwood.server.wire import error_response

_PROXY_HEADERS = ("x-forwarded-for", "x-real-ip", "forwarded")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::\d*)?")  # with an optional port
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#@*\s]+")


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that not even the key's length shows in the time taken."""
    return hashlib.sha256(key).digest()


def _offered_keys(headers: Headers) -> list[bytes]:
    """Their digests."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [_digest(key.strip().encode("latin-1")) for key in offered if key]


class Guard:
    """Middleware that checks the host, the API key and the limits on the body."""

    def __init__(
        self,
        app: ASGIApp,
        api_keys: Sequence[str] = (),
        hosts: Container[str] | None = None,
        public: Container[str] = (),
    ) -> None:
        """With no `hosts`, any is served. The `public` paths need no key."""
        self._app, self._hosts, self._public = app, hosts, public
        self._keys = [_digest(key.encode()) for key in api_keys]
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
            scope["state"] = {"client": self._client(scope, headers)}
            unread: list[Message] = [{"type": "http.request", "body": await _read_body(headers, receive, hold)}]
        except ApiError as error:
            return await error_response(scope, error)(scope, receive, send)

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)

    def _client(self, scope: Scope, headers: Headers) -> bytes:
        """Raises for a request that may not be served. Otherwise, a digest of its key and its address."""
        if self._hosts is not None and not all(host in self._hosts for host in headers.getlist("host")):
            message = "This server does not answer to the name in the Host header. Start it with --allow-host NAME."
            raise ApiError(403, message, code="host_not_allowed")
        keys = _offered_keys(headers)
        if self._keys:
            keys = [key for key in keys if any(hmac.compare_digest(key, known) for known in self._keys)]
            if not keys and scope["path"] not in self._public:
                message = "Send the server's key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
                raise ApiError(401, message, code="invalid_api_key")
        # What a proxy says of its client only adds to the peer's address, so a forged header gains nothing.
        peer, _ = scope.get("client") or (None, None)
        forwarded = [headers.getlist(name) for name in _PROXY_HEADERS]
        return _digest(repr((sorted(set(keys)), peer, forwarded)).encode())


async def _read_body(headers: Headers, receive: Receive, hold: Callable[[int], None]) -> bytes:
    too_large = ApiError(413, f"The body is over the limit of {limits.BODY_BYTES >> 20} MiB. Send less.")
    if int(headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    more = True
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


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _name(host: str) -> str | None:
    """In lower case, with no port or brackets. None if it is not a host."""
    host = host.strip().lower()
    if _address(host):
        return host
    return (found[1] or found[2]) if (found := _HOST.fullmatch(host)) else None


def checked_host(given: str) -> str:
    if name := given if given == "*" else _name(given):
        return name
    raise DraftwoodError(f"{given!r} is not a host name. Give --allow-host one like gpu-box.local, or '*'.")


class AllowedHosts:
    """The host names that a server answers to.

    A web page can point its own domain at this machine (DNS rebinding), and the browser then lets it read the answers.
    Such requests still carry the page's domain in their Host header.
    """

    def __init__(self, host: str, address: str, names: Sequence[str]) -> None:
        """The server listens on `address`, which `host` resolved to. `names` are from `checked_host`."""
        self._address = ip_address(address)
        self._names = {"localhost", _name(host), *names}
        if self._address.is_unspecified and (machine := _name(socket.gethostname())):
            self._names |= {machine, f"{machine.partition('.')[0]}.local"}

    def __contains__(self, header: object) -> bool:
        if "*" in self._names:
            return True
        if (name := _name(str(header))) is None:
            return False
        # A server on every interface takes any address, since port forwarding may hide the one that clients use.
        if (address := _address(name)) and (self._address.is_unspecified or address.is_loopback):
            return True
        return name in self._names or name.endswith(".localhost") or address == self._address


def checked_origin(given: str) -> str:
    """As a browser would write it in the Origin header."""
    origin = given.strip().lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise DraftwoodError(f"{given!r} is not an origin. Give --allow-origin one like http://localhost:3000, or '*'.")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def allow_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """This goes outside every other layer: a preflight has no key, and a page must be able to read any error."""
    if not origins:
        return app
    return CORSMiddleware(
        app, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=["Retry-After"]
    )
