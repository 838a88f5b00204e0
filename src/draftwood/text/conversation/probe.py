"""Finding out what a chat template does, by rendering made-up conversations.

A template has a dialect if our parser, given the template's rendering of a call, reads that call back.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from draftwood.text.answer_parser import AnswerFormat, StreamParser
from draftwood.text.conversation import rewrites
from draftwood.text.conversation.marks import collecting, require_whole
from draftwood.text.conversation.rewrites import Rewrite, ToolSupport
from draftwood.text.dialects.table import DIALECTS, QWEN_JSON, SMOLLM2, Dialect
from draftwood.text.efforts import EFFORTS, effort_options
from draftwood.text.reasoning import HARMONY, THINK
from draftwood.text.templates.chat_template import Conversation
from draftwood.text.tokenizer import Tokenizer
from draftwood.text.worker import OverLimit

Found = TypeVar("Found")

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
_ASSISTANT = {"role": "assistant", "content": "PROBE_TEXT"}
_CALL: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": _CALLS[:1]}
# Some of Kimi's templates write only a call's id, which must hold its function's name.
_KIMI_CALL = _CALL | {"tool_calls": [_CALLS[0] | {"id": f"functions.{_NAME}:0"}]}
_RESULTS = [{"role": "tool", "content": "PROBE_RESULT", "tool_call_id": call["id"]} for call in _CALLS]
_RESULT = _RESULTS[0]
_NEXT_TURN = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Thanks."}]
# Each rewrite, in the order of use, with a conversation that a template shows only if it does not need the rewrite.
BEFORE_FITTING: dict[Rewrite, Conversation] = {
    rewrites.write_names: [_USER | {"name": "Ann"}],
    rewrites.join_first_systems: [_SYSTEM, _SYSTEM, _USER],
    rewrites.late_system_in_result: [_SYSTEM, _USER, _CALL, _RESULT, _SYSTEM],
    rewrites.late_system_as_user: [_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER],
    rewrites.first_system_as_user: [_SYSTEM, _USER, _ASSISTANT, _USER],
    rewrites.stray_results_as_user: [_USER, _ASSISTANT, _RESULT],
    partial(rewrites.join_turns, "assistant"): [_USER, _ASSISTANT, _ASSISTANT, _USER],
    rewrites.break_closing_tags: [_USER, _ASSISTANT | {"content": f"It ends in `{THINK.closing}`."}, _USER],
}
# These wait until `fit_to_template` has turned results into the user's messages, if it must.
AFTER_FITTING: dict[Rewrite, Conversation] = {
    partial(rewrites.join_turns, "user"): [_USER, _USER],
    rewrites.open_with_user: [_ASSISTANT, _USER],
    rewrites.answer_before_user: [_USER, _CALL, _RESULT, _USER],
    rewrites.add_empty_reasoning: [_USER, _ASSISTANT, _USER],
}

# For `marker_replacements`.
_CONTENT = "\ue000message\ue000"
_ROLES = ("user", "assistant", "user")
_OPTIONS: tuple[Mapping[str, Any], ...] = ({}, {"enable_thinking": False}, {"enable_thinking": True})
_SHORTEST = 5  # characters; a shorter marker could be ordinary text


_found: WeakKeyDictionary[Tokenizer, dict[object, Any]] = WeakKeyDictionary()


def _probe_once(
    probe: Callable[[Tokenizer, dict[str, Any]], Found], tokenizer: Tokenizer, options: Mapping[str, Any], **more: Any
) -> Found:
    """The result of `probe`, kept for each template. It gets the choice of a template from `options`, and `more`."""
    chosen = {name: options[name] for name in ("chat_template",) if name in options} | more
    known: dict[object, Found] = _found.setdefault(tokenizer, {})
    if (key := (probe, str(chosen), tokenizer.chat_template)) not in known:
        known[key] = probe(tokenizer, chosen)
    return known[key]


def tool_support(tokenizer: Tokenizer, options: Mapping[str, Any]) -> ToolSupport:
    return _probe_once(_probe_tools, tokenizer, options)


def needed_rewrites(tokenizer: Tokenizer, options: Mapping[str, Any]) -> set[Rewrite]:
    tools = {"tools": _TOOLS} if options.get("tools") else {}
    return _probe_once(_probe_rewrites, tokenizer, options, **tools)


def accepted_efforts(tokenizer: Tokenizer, options: Mapping[str, Any]) -> list[str]:
    """The levels that the template does not refuse."""
    return _probe_once(_probe_efforts, tokenizer, options)


def _probe_efforts(tokenizer: Tokenizer, options: Mapping[str, Any]) -> list[str]:
    accepted = []
    for effort in EFFORTS:
        with collecting([]):
            tokenizer.render_chat([_USER], {**options, **effort_options(effort, thinking=effort != "none")})
            accepted.append(effort)
    return accepted


def _probe_tools(tokenizer: Tokenizer, options: Mapping[str, Any]) -> ToolSupport:
    def render_with(variable: str, *messages: Mapping[str, Any]) -> str:
        for each in (messages, rewrites.add_empty_reasoning(list(map(dict, messages)))):
            try:
                return tokenizer.render(each, {**options, "add_generation_prompt": True, variable: _TOOLS}, None)
            except OverLimit:
                raise
            except Exception:  # a template can raise anything
                continue
        return ""

    source = tokenizer.template_source(options)
    if "SmolLM" in source and "tools" not in source:
        # Some copies of SmolLM3's template, which can reason, have lost the part about tools.
        return ToolSupport(replace(QWEN_JSON, describes_tools=True) if THINK.opening in source else SMOLLM2, None)
    variable = next((name for name in _VARIABLES if _NAME in render_with(name, _USER)), None)
    render = partial(render_with, variable or "tools")
    prompt = render(_USER)

    def after_user(*messages: Mapping[str, Any]) -> str:
        return render(_USER, *messages).partition("PROBE_USER")[2]

    def shows_text(*messages: Mapping[str, Any]) -> bool:
        return _NAME in after_user(*messages, _RESULT, *_NEXT_TURN).partition("PROBE_TEXT")[2]

    called = after_user(_CALL, _RESULT) or after_user(_CALL)
    if calls := "large" in called:
        header = os.path.commonprefix([after_user(), called])  # noqa: RUF071
        dialect = _dialect_of(called, len(header)) or _dialect_of(after_user(_KIMI_CALL), 0)
    else:
        text = prompt if variable else source
        dialect = next((each for each in DIALECTS if each.hint and re.search(each.hint, text, re.DOTALL)), None)
    called_twice = after_user(_CALL | {"tool_calls": _CALLS}, *_RESULTS)
    with_system = render(_SYSTEM, _USER, _CALL, _RESULT)
    return ToolSupport(
        dialect if variable or (dialect and dialect.describes_tools) else None,
        variable,
        calls,
        results="PROBE_RESULT" in after_user(_CALL if calls else _ASSISTANT, _RESULT),
        parallel_calls=called_twice.count("large") > called.count("large"),
        text_with_calls=shows_text(_CALL | _ASSISTANT),
        text_before_calls=shows_text(_ASSISTANT, _CALL),
        system_after_results=not with_system or "PROBE_SYSTEM" in with_system,
    )


def _dialect_of(text: str, answer_start: int) -> Dialect | None:
    """A parser for JSON reads calls with or without a list around them, so that decides between two dialects."""
    found = [each for each in DIALECTS if _reads_back(each, text, answer_start)]
    first = found[0].opening if found else ""
    listed = bool(first) and text.partition(first)[2].lstrip().startswith("[")
    return min(found, key=lambda each: each.opening != first or each.syntax.listed != listed, default=None)


def _reads_back(dialect: Dialect, text: str, answer_start: int) -> bool:
    start = text.find(dialect.opening) if dialect.opening else answer_start
    reasoning = THINK if dialect.opening or dialect.bare else HARMONY
    parser = StreamParser(AnswerFormat(reasoning, split=True, dialect=dialect, schemas={_NAME: _PARAMETERS}))
    parser.read(text[start:], last=True)
    calls = [(call.name, json.loads("".join(call.pieces))) for call in parser.calls]
    return calls == [(_NAME, _ARGUMENTS)]


def _probe_rewrites(tokenizer: Tokenizer, options: Mapping[str, Any]) -> set[Rewrite]:
    def render(messages: Conversation) -> str:
        return tokenizer.render_chat(messages, {**options, "add_generation_prompt": False})

    samples = BEFORE_FITTING | AFTER_FITTING
    needed = set(samples)
    for rewrite, sample in samples.items():
        with collecting([]):
            require_whole(sample, render, continued=False)
            needed.remove(rewrite)
    with collecting([]):  # a turn of its own is better, unless it changes the turns before it
        step: Conversation = [_USER, _CALL | {"reasoning_content": "Hmm."}, _RESULT]
        if render([*step, _USER]).startswith(render(step)):
            needed.discard(rewrites.late_system_in_result)
    return needed


def marker_replacements(target: Tokenizer, drafter: Tokenizer) -> dict[str, str]:
    """The text that the target's template puts between messages -> the drafter's in that place.

    With these, a drafter sees a conversation in its own template. Empty unless both have one.
    """
    replacements: dict[str, str] = {}
    for roles in (_ROLES, ("system", *_ROLES)):
        wanted = _markers(drafter, roles, {})
        for found in (_markers(target, roles, options) for options in _OPTIONS if wanted):
            pairs = list(zip(found, wanted, strict=False))
            if found and roles == _ROLES:  # a user's header alone, for when the text before it has another date
                header = next(found[2][i:] for i in range(len(found[2]) + 1) if found[0].endswith(found[2][i:]))
                pairs.append((header, wanted[2]))
            replacements = {old: new for old, new in pairs if len(old.strip()) >= _SHORTEST} | replacements
    return replacements


def _markers(tokenizer: Tokenizer, roles: Sequence[str], options: Mapping[str, Any]) -> list[str]:
    """The text before each message, and the generation prompt. Nothing if the template cannot give those."""
    messages = [{"role": role, "content": _CONTENT} for role in roles]
    if tokenizer.chat_template:
        with suppress(Exception):  # a template can raise anything
            parts = tokenizer.render(messages, {"add_generation_prompt": True, **options}, None).split(_CONTENT)
            return parts if len(parts) == len(roles) + 1 else []
    return []
