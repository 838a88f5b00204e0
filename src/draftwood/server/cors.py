"""Letting web pages from the origins that the operator names call the server."""

import re
from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from draftwood.core.errors import DraftwoodError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#@*\s]+")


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
