"""Rendering a chat template as transformers' `apply_chat_template` does, with Jinja alone.

A template comes with the checkpoint and is not trusted. It runs in Jinja's sandbox, on copies of plain JSON data.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from datetime import datetime
from functools import lru_cache
from inspect import isfunction, ismethod
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Conversation = Sequence[Mapping[str, Any]]

# The arguments of `apply_chat_template` that are not variables for the template, and the names that it sets itself.
RESERVED_OPTIONS = frozenset(
    "conversation tools chat_template tokenize sanitize_control_tokens padding truncation max_length return_tensors "  # noqa: SIM905
    "return_dict return_assistant_tokens_mask tokenizer_kwargs kwargs messages self".split()
)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_END_MARK = "\ue000end of the final message\ue000 "  # its last space shows whether the template strips the text


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(jinja2.utils.Namespace):
    """Jinja's own would let a template set private and special attributes."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            _Namespace.__setitem__(self, name, value)

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """Stands in for the class, through which a template could reach methods that the sandbox forbids."""
    return dict(*args, **kwargs)


_dict.fromkeys = lambda *args: dict.fromkeys(*args)  # type: ignore[attr-defined]


@lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_raise_exception, namespace=_Namespace, dict=_dict)
    return environment.from_string(source)


def _plain(value: Any) -> Any:
    """A copy with no objects whose methods a template could call."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # an enum's value, not its name
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, int | float):
        return (int if isinstance(value, int) else float)(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if is_dataclass(value) and not isinstance(value, type):
        return _plain(asdict(value))
    return _plain(value.model_dump()) if hasattr(value, "model_dump") else f"<{type(value).__name__}>"


def tool_schema(tool: Any) -> Any:
    if isfunction(tool) or ismethod(tool):
        from transformers.utils.chat_template_utils import get_json_schema

        return get_json_schema(tool)
    if not isinstance(tool, dict):
        raise ValueError("each tool must be a JSON schema or a documented function")
    return tool


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    """Without its nulls, and with any reasoning under the names that templates look for."""
    kept: dict[str, Any] = {key: value for key, value in _plain(message).items() if value is not None}
    reasoning = next((kept[key] for key in _REASONING_KEYS if key in kept), None)
    return kept if reasoning is None else {"thinking": reasoning} | kept | {"reasoning_content": reasoning}


class ChatTemplate:
    def __init__(self, source: str | Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        """`source` is one template, or several by name."""
        self._named = {"default": source} if isinstance(source, str) else source
        self._special_tokens = special_tokens

    def render(self, conversation: Conversation, options: Mapping[str, Any], now: datetime | None = None) -> str:
        """`options` are keyword arguments of `apply_chat_template`. A template that writes the date takes `now`."""
        if options.get("sanitize_control_tokens"):
            raise ValueError("sanitize_control_tokens is not supported")
        variables = {"documents": None, "add_generation_prompt": False, **self._special_tokens}
        variables |= _plain({name: value for name, value in options.items() if name not in RESERVED_OPTIONS})
        tools, continued = options.get("tools"), variables.pop("continue_final_message", False)
        variables["tools"] = None if tools is None else _plain(list(map(tool_schema, tools)))
        variables["strftime_now"] = lambda format: (now or datetime.now()).strftime(format)
        template, messages = self._choose(options.get("chat_template"), tools), list(map(_message, conversation))
        if not continued:
            return template.render(variables, messages=messages)
        if variables["add_generation_prompt"]:
            raise ValueError("continue_final_message needs add_generation_prompt to be false")
        return _render_unfinished(template, variables, messages, continued if isinstance(continued, str) else "content")

    def _choose(self, wanted: str | None, tools: Any) -> jinja2.Template:
        if wanted is not None:
            return _compiled(self._named.get(wanted, wanted))
        name = "tool_use" if tools is not None and "tool_use" in self._named else "default"
        if name not in self._named:
            raise ValueError(
                f"none of its templates is the default; choose one of {sorted(self._named)} as chat_template"
            )
        return _compiled(self._named[name])


def _render_unfinished(
    template: jinja2.Template, variables: Mapping[str, Any], messages: list[dict[str, Any]], key: str
) -> str:
    """The text up to the end of the last message's `key`, without whatever the template puts after that."""
    last = messages[-1]
    if not isinstance(text := last.get(key), str):
        raise ValueError(f"the final message has no {key} to continue")
    for alias in _REASONING_KEYS if key in _REASONING_KEYS else [key]:
        if last.get(alias) == text:
            last[alias] = text + _END_MARK
    before, mark, after = template.render(variables, messages=messages).rpartition(_END_MARK.rstrip())
    if not mark or text.strip() not in before:
        raise ValueError("it leaves out the final message, which therefore cannot be continued")
    return before if after.startswith(" ") else before.rstrip()
