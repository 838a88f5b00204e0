"""A model's Markdown as HTML that can run nothing and load nothing. A worker process runs this file on its own."""

import time
from functools import cache, lru_cache
from typing import Any


def render(text: str) -> tuple[str, float]:
    """Also the seconds that it took, by which the page paces its requests."""
    parser = _parser()
    started = time.process_time()
    return parser.render(text), time.process_time() - started


@cache
def _parser() -> Any:
    """HTML stays text, and markdown-it makes no link of a `javascript:` URL."""
    from markdown_it import MarkdownIt

    options = {"html": False, "breaks": True, "highlight": _highlighted}
    parser = MarkdownIt("commonmark", options).enable(["table", "strikethrough"]).disable("image")
    parser.add_render_rule("link_open", _link)
    for cell in ("th_open", "td_open"):
        parser.add_render_rule(cell, _cell)
    return parser


def _link(renderer: Any, tokens: Any, index: int, *rest: Any) -> Any:
    tokens[index].attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
    return renderer.renderToken(tokens, index, *rest)


def _cell(renderer: Any, tokens: Any, index: int, *rest: Any) -> Any:
    """The page's security policy allows no `style` attribute."""
    if style := tokens[index].attrs.pop("style", None):
        tokens[index].attrs["class"] = style.removeprefix("text-align:")
    return renderer.renderToken(tokens, index, *rest)


@lru_cache(32)  # an answer is rendered again as it grows
def _highlighted(code: str, language: str, _: str) -> str:
    """Empty if markdown-it should escape the code itself."""
    from pygments import format, formatters, lexers, util

    try:
        tokens = (
            list(lexers.get_lexer_by_name(language, stripnl=False, ensurenl=False).get_tokens(code)) if language else []
        )
    except util.ClassNotFound:
        return ""
    is_whole = "".join(piece for _, piece in tokens) == code  # some lexers drop what they do not expect
    return str(format(tokens, formatters.HtmlFormatter(nowrap=True))) if is_whole else ""
