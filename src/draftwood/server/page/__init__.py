"""The chat page at the server's root: its static files, and the route that renders an answer's Markdown."""

import json
from functools import partial
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from pydantic import Field

from draftwood.server import limits
from draftwood.server.bodies.base import RequestBody
from draftwood.server.errors import ApiError
from draftwood.server.page.markdown import render
from draftwood.server.threads import off_loop
from draftwood.server.wire import Json
from draftwood.text.worker import run_limited

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
# These hold nothing of the server's, and a browser must have them before it can ask for the key.
STATIC_PATHS = {"/": "index.html"} | {
    f"/page/{name}": name for name in ("chat.css", "chat.js", "api.js", "store.js", "view.js")
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class MarkdownRequest(RequestBody):
    text: str = Field(max_length=limits.MARKDOWN_CHARACTERS)


def add_page(app: FastAPI) -> None:
    for path, name in STATIC_PATHS.items():
        content = files(__name__).joinpath(name).read_bytes()
        app.add_route(path, partial(_static, content, _TYPES[name.rpartition(".")[2]]), include_in_schema=False)

    @app.post("/page/markdown", include_in_schema=False)
    async def markdown(body: MarkdownRequest) -> Response:
        return Response(json.dumps(await off_loop(body._size, _rendered, body.text)), media_type="application/json")


async def _static(content: bytes, kind: str, _: Request) -> Response:
    return Response(content, headers=_HEADERS, media_type=kind)


def _rendered(text: str) -> Json:
    """In a worker process, since some of Pygments' patterns take very long on some texts."""
    try:
        html, seconds = run_limited(
            "Rendering this Markdown", render, text, seconds=limits.MARKDOWN_SECONDS, memory=limits.MARKDOWN_MEMORY
        )
    except ValueError as error:
        raise ApiError(400, str(error), "text") from error
    return {"html": html, "seconds": seconds}
