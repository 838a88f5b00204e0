"""Rendering a chat template as transformers' `apply_chat_template` does, with Jinja alone.

A template comes with the checkpoint and is not trusted. It runs in Jinja's sandbox, on copies of plain JSON data.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from datetime import datetime
from functools import partial
from inspect import isfunction, ismethod
from typing import Any

import numpy as np

from draftwood.text.templates.limits import render_limited

Conversation = Sequence[Mapping[str, Any]]

# The arguments of `apply_chat_template` that are not variables for the template, and the names that it sets itself.
RESERVED_OPTIONS = frozenset(
    "conversation tools chat_template tokenize sanitize_control_tokens padding truncation max_length return_tensors "  # noqa: SIM905
    "return_dict return_assistant_tokens_mask tokenizer_kwargs kwargs messages self".split()
)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_END_MARK = "\ue000end of the final message\ue000 "  # its last space shows whether the template strips the text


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


def render_template(
    templates: str | Mapping[str, str],
    special_tokens: Mapping[str, Any],
    conversation: Conversation,
    options: Mapping[str, Any],
    now: datetime | None,
) -> str:
    """`options` are keyword arguments of `apply_chat_template`. A template that writes the date takes `now`."""
    if options.get("sanitize_control_tokens"):
        raise ValueError("sanitize_control_tokens is not supported")
    variables = {"documents": None, "add_generation_prompt": False, **special_tokens}
    variables |= _plain({name: value for name, value in options.items() if name not in RESERVED_OPTIONS})
    continued = variables.pop("continue_final_message", False)
    tools = options.get("tools")
    variables["tools"] = None if tools is None else _plain(list(map(tool_schema, tools)))
    variables["messages"] = messages = list(map(_message, conversation))
    source = _choose(templates, options.get("chat_template"), tools)
    render = partial(render_limited, source, variables, now or datetime.now())
    if not continued:
        return render()
    if variables["add_generation_prompt"]:
        raise ValueError("continue_final_message needs add_generation_prompt to be false")
    return _render_unfinished(render, messages[-1], continued if isinstance(continued, str) else "content")


def _choose(templates: str | Mapping[str, str], wanted: str | None, tools: Any) -> str:
    """A model has one template, or several by name. `wanted` is a name, or the source of another template."""
    named = {"default": templates} if isinstance(templates, str) else templates
    if wanted is not None:
        return named.get(wanted, wanted)
    name = "tool_use" if tools is not None and "tool_use" in named else "default"
    if name not in named:
        raise ValueError(f"none of its templates is the default; choose one of {sorted(named)} as chat_template")
    return named[name]


def _render_unfinished(render: Callable[[], str], last: dict[str, Any], key: str) -> str:
    """The text up to the end of the `last` message's `key`, without whatever the template puts after that."""
    if not isinstance(text := last.get(key), str):
        raise ValueError(f"the final message has no {key} to continue")
    for alias in _REASONING_KEYS if key in _REASONING_KEYS else [key]:
        if last.get(alias) == text:
            last[alias] = text + _END_MARK
    before, mark, after = render().rpartition(_END_MARK.rstrip())
    if not mark or text.strip() not in before:
        raise ValueError("it leaves out the final message, which therefore cannot be continued")
    return before if after.startswith(" ") else before.rstrip()
