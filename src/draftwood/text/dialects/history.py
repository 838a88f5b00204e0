"""Rewriting a conversation so that its tools, calls and results get through the model's chat template."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from draftwood.core.errors import DraftwoodError, warn
from draftwood.text.dialects.probe import ToolSupport
from draftwood.text.dialects.syntax import Call
from draftwood.text.dialects.table import SMOLLM2
from draftwood.text.messages import Message

_INSTRUCTIONS = """You are an expert in calling functions. Given a question and some functions, make the function \
calls that answer it. If no function fits, or the question lacks a required parameter, say so instead.

These are the tools:
<tools>{tools}</tools>

Your output MUST follow this format exactly, with NO other text:
<tool_call>[
{{"name": "func_name1", "arguments": {{"argument1": "value1", "argument2": "value2"}}}},
... (more calls if needed)
]</tool_call>"""
_RESULT = "The function returned: {}\nUse this result to answer me in plain words."


def fit_to_template(
    support: ToolSupport, messages: list[Message], tools: Sequence[dict[str, Any]], forced: bool
) -> tuple[list[Message], dict[str, Any]]:
    """The conversation as the template needs it, and the template's options. This may change `messages`."""
    dialect, ends_in_result = support.dialect, messages[-1]["role"] == "tool"
    described = [tool | {"function": _without(tool["function"], "strict")} for tool in tools]
    if dialect and not dialect.syntax.takes_text:
        _require_objects(messages)
    if dialect and dialect.id_length:
        _shorten_ids(messages, dialect.id_length)
    if dialect and dialect.write and not support.calls:
        messages = [_calls_as_content(each, dialect.write, "" if dialect is SMOLLM2 else "\n") for each in messages]
    if not support.text_with_calls:
        messages = [part for each in messages for part in _text_apart(each, support.text_before_calls)]
    if not support.parallel_calls:
        messages = list(_one_call_at_a_time(messages))
    if not support.results:
        wording = _RESULT if dialect is SMOLLM2 else "<tool_response>\n{}\n</tool_response>"
        messages = [
            {"role": "user", "content": wording.format(each["content"])} if each["role"] == "tool" else each
            for each in messages
        ]
    if ends_in_result and not support.system_after_results:
        messages = _system_in_last_question(messages)
    # Told of its tools after a result, SmolLM2 only repeats its call.
    if dialect is SMOLLM2 and tools and (forced or not ends_in_result):
        own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        instructions = _INSTRUCTIONS.format(tools=json.dumps(described, ensure_ascii=False))
        messages.insert(0, {"role": "system", "content": "\n\n".join([*own, instructions])})
    return messages, {support.variable: described} if support.variable and tools else {}


def require_tools_in(prompt: str, tools: Sequence[dict[str, Any]]) -> None:
    """Some templates leave the tools out of some conversations, as SmolLM3's does after `/system_override`."""
    for name in (tool["function"]["name"] for tool in tools):
        if re.fullmatch(r"[\w.-]+", name, re.ASCII) and name not in prompt:  # any other name may be escaped
            raise DraftwoodError(f"The model's chat template leaves the tool {name} out of this conversation.")


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def _require_objects(messages: Sequence[Message]) -> None:
    for index, message in enumerate(messages):
        for function in (call["function"] for call in message.get("tool_calls", ())):
            function["arguments"] = function["arguments"] or {}
            if not isinstance(function["arguments"], dict):
                raise DraftwoodError(f"The arguments of each tool call in message {index} must be a JSON object.")


def _shorten_ids(messages: Sequence[Message], length: int) -> None:
    """An id always gets the same replacement, so the next turn can reuse this prompt's KV cache."""

    def shortened(given: object) -> str:
        fits = isinstance(given, str) and re.fullmatch(f"[a-zA-Z0-9]{{{length}}}", given)
        return str(given) if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:length]

    unanswered: Iterator[str] = iter(())
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            for place, call in enumerate(calls):
                call["id"] = shortened(call.get("id", (index, place)))
            unanswered = iter([call["id"] for call in calls])
        elif message["role"] == "tool":
            message["tool_call_id"] = shortened(message.get("tool_call_id", next(unanswered, index)))


def _calls_as_content(message: Message, write: Callable[[Sequence[Call]], str], separator: str) -> Message:
    if "tool_calls" not in message:
        return message
    written = write([Call(**call["function"]) for call in message["tool_calls"]])
    return _without(message, "tool_calls") | {"content": separator.join(filter(None, [message["content"], written]))}


def _text_apart(message: Message, possible: bool) -> list[Message]:
    if "tool_calls" not in message or not message["content"].strip():
        return [message]
    if possible:
        return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
    warn("The model's chat template has no place for the text that came before a tool call, and may leave it out.")
    return [message]


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Each of a message's calls becomes a message, followed by its result."""
    at = 0
    while at < len(messages):
        message, results, at = messages[at], list[Message](), at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        while at < len(messages) and messages[at]["role"] == "tool":
            results.append(messages[at])
            at += 1
        places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        answers: list[list[Message]] = [[] for _ in calls]
        for place, result in enumerate(results):
            by_order = min(place, len(calls) - 1)
            has_ids = len(places) == len(calls)
            answers[places.get(str(result.get("tool_call_id")), by_order) if has_ids else by_order].append(result)
        for place, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if place else message) | {"tool_calls": [call]}
            yield from answers[place]


def _system_in_last_question(messages: list[Message]) -> list[Message]:
    """Older Mistral templates put the system message there, but only if that is the last message of all."""
    questions = [index for index, each in enumerate(messages) if each["role"] == "user"]
    if messages[0]["role"] != "system" or not questions:
        return messages
    question = messages[questions[-1]]
    question["content"] = f"{messages[0]['content']}\n\n{question['content']}"
    return messages[1:]
