"""Finding out what a chat template does with tools, by rendering made-up conversations.

A template has a dialect if our parser, given the template's rendering of a call, reads that call back.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from draftwood.core.errors import DraftwoodError
from draftwood.text.answer_parser import AnswerFormat, StreamParser
from draftwood.text.dialects.table import DIALECTS, SMOLLM2, Dialect
from draftwood.text.reasoning import HARMONY, THINK
from draftwood.text.tokenizer import Tokenizer

_VARIABLES = ("tools", "xml_tools")
_NAME, _OTHER = "probe_function", "probe_other"
_ARGUMENTS = {"count": 2, "options": {"sizes": [1.5, "large"]}, "text": 'a "b" c'}
_TYPES = {"count": "integer", "options": "object", "text": "string"}
_PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": name} for name, kind in _TYPES.items()},
    "required": list(_TYPES),
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "PROBE_TOOL", "parameters": _PARAMETERS}}
    for name in (_NAME, _OTHER)
]
_CALLS = [
    {"id": f"probe000{index}", "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
    for index, name in enumerate((_NAME, _OTHER))
]
_SYSTEM = {"role": "system", "content": "PROBE_SYSTEM"}
_USER = {"role": "user", "content": "PROBE_USER"}
_TEXT = {"role": "assistant", "content": "PROBE_TEXT"}
_CALL = {"role": "assistant", "content": "", "tool_calls": _CALLS[:1]}
_RESULTS = [{"role": "tool", "content": "PROBE_RESULT", "tool_call_id": call["id"]} for call in _CALLS]
_NEXT_TURN = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Thanks."}]


@dataclass(frozen=True)
class ToolSupport:
    dialect: Dialect | None
    variable: str | None  # through which the template takes tools
    # Which parts of a conversation the template shows to the model:
    calls: bool = False
    results: bool = False
    parallel_calls: bool = False
    text_with_calls: bool = False  # a message's content, before its calls
    text_before_calls: bool = False  # the same as a message of its own
    system_after_results: bool = True

    def require(self, offering: bool) -> None:
        """Earlier calls need no dialect, if the template shows them."""
        if not (self.dialect or (self.calls and self.results and not offering)):
            known = ", ".join(each.name for each in (*DIALECTS, SMOLLM2))
            raise DraftwoodError(f"Tools need a model whose chat template writes calls in a known dialect: {known}.")


class _Render(Protocol):
    def __call__(self, *messages: Mapping[str, Any]) -> str: ...


_probed: WeakKeyDictionary[Tokenizer, tuple[str, ToolSupport]] = WeakKeyDictionary()


def tool_support(tokenizer: Tokenizer, options: Mapping[str, Any]) -> ToolSupport:
    """Of the `options`, only the choice of a template matters."""
    chosen = {name: options[name] for name in ("chat_template",) if name in options}
    key, known = f"{chosen}{tokenizer.chat_template}", _probed.get(tokenizer)
    if known is None or known[0] != key:
        known = _probed[tokenizer] = key, _probe(tokenizer, chosen)
    return known[1]


def _probe(tokenizer: Tokenizer, options: Mapping[str, Any]) -> ToolSupport:
    def render_with(variable: str, *messages: Mapping[str, Any]) -> str:
        with suppress(Exception):  # a template can raise anything
            return tokenizer.render(messages, {**options, "add_generation_prompt": True, variable: _TOOLS}, None)
        return ""

    source = tokenizer.template_source(options)
    if "SmolLM" in source and "tools" not in source:
        return ToolSupport(SMOLLM2, None)
    variable = next((name for name in _VARIABLES if _NAME in render_with(name, _USER)), None)
    render: _Render = partial(render_with, variable or "tools")
    prompt = render(_USER)

    def after_user(*messages: Mapping[str, Any]) -> str:
        return render(_USER, *messages).partition("PROBE_USER")[2]

    def shows_text(*messages: Mapping[str, Any]) -> bool:
        return _NAME in after_user(*messages, _RESULTS[0], *_NEXT_TURN).partition("PROBE_TEXT")[2]

    called = after_user(_CALL, _RESULTS[0]) or after_user(_CALL)
    if calls := "large" in called:
        header = os.path.commonprefix([after_user(), called])  # noqa: RUF071
        dialect = next((each for each in DIALECTS if _reads_back(each, called, len(header))), None)
    else:
        dialect = next((each for each in DIALECTS if each.hint and re.search(each.hint, prompt, re.DOTALL)), None)
    with_system = render(_SYSTEM, _USER, _CALL, _RESULTS[0])
    return ToolSupport(
        dialect if variable else None,
        variable,
        calls,
        results="PROBE_RESULT" in after_user(_CALL if calls else _TEXT, _RESULTS[0]),
        parallel_calls=after_user(_CALL | {"tool_calls": _CALLS}, *_RESULTS).count("large") > called.count("large"),
        text_with_calls=shows_text(_CALL | _TEXT),
        text_before_calls=shows_text(_TEXT, _CALL),
        system_after_results=not with_system or "PROBE_SYSTEM" in with_system,
    )


def _reads_back(dialect: Dialect, text: str, answer_start: int) -> bool:
    start = text.find(dialect.opening) if dialect.opening else answer_start
    reasoning = THINK if dialect.opening or dialect.bare else HARMONY
    parser = StreamParser(AnswerFormat(reasoning, split=True, dialect=dialect, schemas={_NAME: _PARAMETERS}))
    functions = [call["function"] for call in parser.read(text[start:], last=True).tool_calls]
    return [(each["name"], json.loads(each["arguments"])) for each in functions] == [(_NAME, _ARGUMENTS)]
