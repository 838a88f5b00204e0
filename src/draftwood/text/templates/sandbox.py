"""Jinja's sandbox, with the filters and globals that transformers gives a chat template.

A worker process runs this file, so it imports nothing of Draftwood's.
"""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_LONGEST_DATE_FORMAT = 1000


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _OwnList(list[Any]):
    """An empty list that a template put into a namespace. It may append to that and pop from it, as in llama.cpp."""


class _Namespace(jinja2.utils.Namespace):
    """Jinja's own would let a template set private and special attributes."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            _Namespace.__setitem__(self, name, value)

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, _OwnList() if type(value) is list and not value else value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    value = list(value) if isinstance(value, Iterator) else value  # such as the result of `map`
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """Stands in for the class, through which a template could reach methods that the sandbox forbids."""
    return dict(*args, **kwargs)


_dict.fromkeys = lambda *args: dict.fromkeys(*args)  # type: ignore[attr-defined]


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = _tojson
        self.globals.update(raise_exception=_raise_exception, namespace=_Namespace, dict=_dict)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is _OwnList and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


def render(template: jinja2.Template, variables: Mapping[str, Any], now: datetime) -> str:
    def strftime_now(format: str) -> str:
        if len(format) > _LONGEST_DATE_FORMAT:
            raise ValueError(f"a date's format is over the limit of {_LONGEST_DATE_FORMAT} characters")
        return now.strftime(format)

    return template.render(variables, strftime_now=strftime_now)


def render_source(source: str, variables: Mapping[str, Any], now: datetime) -> str:
    return render(_compiled(source), variables, now)


@lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    return Sandbox().from_string(source)
