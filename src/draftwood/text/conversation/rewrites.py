"""Rewrites of a conversation, for chat templates that drop or refuse some of its messages, calls or results.

Each keeps every text in its place, and changes no more than the turn next to it. So the next request of a
conversation can reuse the KV cache of this one.
"""

import json
import re
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, groupby, takewhile
from typing import Any

from draftwood.core.errors import DraftwoodError
from draftwood.text.dialects.json_calls import write_objects
from draftwood.text.dialects.syntax import Call
from draftwood.text.dialects.table import DIALECTS, SMOLLM2, Dialect, TemplateId
from draftwood.text.messages import Message, has_tool_history
from draftwood.text.reasoning import QUOTES, THINK
from draftwood.text.templates.chat_template import Conversation

Rewrite = Callable[[list[Message]], list[Message]]
_NOTHING = " "  # the content of a turn that only keeps the roles alternating; some templates refuse an empty one
_END_OF_REASONING = re.compile(f"(?<![{QUOTES}]){THINK.closing}")
_TAGGED_RESULT = "<tool_response>\n{}\n</tool_response>"
# SmolLM2's template knows nothing of tools.
_SMOLLM2_INSTRUCTIONS = """You are an expert in calling functions. Given a question and some functions, make the \
function calls that answer it. If no function fits, or the question lacks a required parameter, say so instead.

These are the tools:
<tools>{tools}</tools>

Your output MUST follow this format exactly, with NO other text:
<tool_call>[
{{"name": "func_name1", "arguments": {{"argument1": "value1", "argument2": "value2"}}}},
... (more calls if needed)
]</tool_call>"""
_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write exactly this, with its name and its arguments:
{example}"""
_SMOLLM2_RESULT = "The function returned: {}\nUse this result to answer me in plain words."


def split_reasoning(content: str) -> tuple[str, str]:
    """An assistant's content as its reasoning, with the tags, and its answer. The prompt may have opened the block."""
    opens = content.lstrip().startswith(THINK.opening)
    if (end := _END_OF_REASONING.search(content)) and (opens or THINK.opening not in content[: end.start()]):
        return content[: end.end()], content[end.end() :]
    return (content, "") if opens else ("", content)


def named_roles(messages: list[Message]) -> set[str]:
    """The roles whose names tell the model something. A lone assistant would only copy its name into its answers."""
    assistants = {str(each["name"]) for each in messages if each["role"] == "assistant" and each.get("name")}
    return {"system", "developer", "user"} | ({"assistant"} if len(assistants) > 1 else set())


def speaker(message: Message, roles: set[str]) -> str:
    """The message's name, if the model should see it."""
    name = str(message.get("name") or "")
    return name if message["role"] in roles and name != message["role"] and message.get("content") else ""


def write_names(messages: list[Message]) -> list[Message]:
    roles = named_roles(messages)

    def written(message: Message, name: str) -> Message:
        content = message["content"]
        reasoning, answer = split_reasoning(content) if message["role"] == "assistant" else ("", content)
        return _without(message, "name") | {"content": f"{reasoning}{name}: {answer}"}

    return [written(each, name) if (name := speaker(each, roles)) else each for each in messages]


def break_closing_tags(messages: list[Message]) -> list[Message]:
    """Many templates drop all that precedes an assistant's last `</think>`, even if its answer only mentions that."""

    def broken(content: str) -> str:
        reasoning, answer = split_reasoning(content)
        return reasoning + answer.replace(THINK.closing, "</think >")

    return [each | {"content": broken(each["content"])} if each["role"] == "assistant" else each for each in messages]


def add_empty_reasoning(messages: list[Message]) -> list[Message]:
    """Some templates refuse an assistant's message that has no field for it."""
    lacking = (each["role"] == "assistant" and {"thinking", "reasoning"}.isdisjoint(each) for each in messages)
    return [{"reasoning_content": ""} | each if lacks else each for each, lacks in zip(messages, lacking, strict=True)]


def join_first_systems(messages: list[Message]) -> list[Message]:
    first = _first_systems(messages)
    return join_turns("system", first) + messages[len(first) :]


def late_system_in_result(messages: list[Message]) -> list[Message]:
    """After a tool's result, a message of the user's would be refused, or would hide the reasoning so far."""
    groups: list[list[Message]] = []
    for message in messages:
        if message["role"] == "system" and groups and groups[-1][0]["role"] == "tool":
            groups[-1].append(_from_system(message))
        else:
            groups.append([message])
    return [group[0] | {"content": _contents(group)} for group in groups]


def late_system_as_user(messages: list[Message]) -> list[Message]:
    first = _first_systems(messages)
    return first + [_from_system(each) if each["role"] == "system" else each for each in messages[len(first) :]]


def first_system_as_user(messages: list[Message]) -> list[Message]:
    first = _first_systems(messages)
    return [each | {"role": "user"} for each in first] + messages[len(first) :]


def stray_results_as_user(messages: list[Message]) -> list[Message]:
    """Those that follow no call, as when a client has cut off the start of a conversation."""
    rewritten: list[Message] = []
    for message in messages:
        is_stray = message["role"] == "tool" and not _ends_in_tool_use(rewritten)
        rewritten.append(_result_as_user(message) if is_stray else message)
    return rewritten


def join_turns(role: str, messages: list[Message]) -> list[Message]:
    """Each run of messages with this role becomes one message."""
    joined: list[Message] = []
    for matches, group in groupby(messages, lambda each: each["role"] == role):
        run = list(group)
        if not matches or len(run) == 1:
            joined += run
            continue
        if len({str(each.get("name")) for each in run}) > 1:  # one message cannot have several names
            run = write_names(run)
        calls = [call for each in run for call in each.get("tool_calls", ())]
        joined.append(run[0] | {"content": _contents(run)} | ({"tool_calls": calls} if calls else {}))
    return joined


def open_with_user(messages: list[Message]) -> list[Message]:
    at = len(_first_systems(messages))
    if at < len(messages) and messages[at]["role"] == "user":
        return messages
    return [*messages[:at], {"role": "user", "content": _NOTHING}, *messages[at:]]


def answer_before_user(messages: list[Message]) -> list[Message]:
    """Mistral's templates let the user speak only once the assistant has answered in words."""
    rewritten: list[Message] = []
    for message in messages:
        if message["role"] == "user" and _ends_in_tool_use(rewritten):
            rewritten.append({"role": "assistant", "content": _NOTHING})
        rewritten.append(message)
    return rewritten


def _ends_in_tool_use(messages: list[Message]) -> bool:
    return any(map(has_tool_history, messages[-1:]))


def _first_systems(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda each: each["role"] == "system", messages))


def _from_system(message: Message) -> Message:
    return message | {"role": "user", "content": message["content"] and f"System: {message['content']}"}


def _result_as_user(result: Message, wording: str = _TAGGED_RESULT) -> Message:
    return {"role": "user", "content": wording.format(result["content"])}


def _contents(messages: list[Message]) -> str:
    return "\n\n".join(filter(None, (each["content"] for each in messages)))


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does with tools."""

    dialect: Dialect | None
    variable: str | None  # through which the template takes tools
    # Which parts of a conversation the template shows to the model:
    calls: bool = False
    results: bool = False
    parallel_calls: bool = False
    text_with_calls: bool = False  # a message's content, before its calls
    text_before_calls: bool = False  # the same as a message of its own
    system_after_results: bool = True

    def require_dialect(self) -> Dialect:
        if not self.dialect:
            known = ", ".join(each.name for each in (*DIALECTS, SMOLLM2))
            raise DraftwoodError(f"Tools need a model whose chat template writes calls in a known dialect: {known}.")
        return self.dialect


def tool_options(support: ToolSupport, tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The template's options that describe the tools."""
    return {support.variable: _described(tools)} if support.variable else {}


def fit_to_template(
    support: ToolSupport, messages: list[Message], tools: Sequence[dict[str, Any]], forced: bool
) -> list[Message]:
    """The conversation as the template needs it. This may change `messages`."""
    dialect = support.dialect
    ends_in_result = messages[-1]["role"] == "tool"
    if dialect and not dialect.syntax.takes_text:
        _require_objects(messages)
    if dialect and dialect.template_id:
        replace_ids(messages, dialect.template_id)
    if not support.calls:
        write = (dialect and dialect.write) or write_objects
        messages = [_calls_as_content(each, write, "" if dialect is SMOLLM2 else "\n") for each in messages]
    if support.text_before_calls and not support.text_with_calls:
        messages = [part for each in messages for part in _text_apart(each)]
    if not support.parallel_calls:
        messages = list(_one_call_at_a_time(messages))
    if not support.results:
        wording = _SMOLLM2_RESULT if dialect is SMOLLM2 else _TAGGED_RESULT
        messages = [_result_as_user(each, wording) if each["role"] == "tool" else each for each in messages]
    if ends_in_result and not support.system_after_results:
        messages = _system_in_last_question(messages)
    # Told of its tools after a result, SmolLM2 only repeats its call.
    if dialect is SMOLLM2 and tools and (forced or not ends_in_result):
        instructions = _SMOLLM2_INSTRUCTIONS.format(tools=json.dumps(_described(tools), ensure_ascii=False))
        return _with_instructions(messages, instructions)
    if dialect and dialect.describes_tools and dialect.write and tools and not support.variable:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in _described(tools))
        example = dialect.write([Call("tool_name", {"argument": "value"})])
        return _with_instructions(messages, _INSTRUCTIONS.format(tools=listed, example=example))
    return messages


def _with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, instructions])}, *messages]


def render_text_before_calls(
    support: ToolSupport, render: Callable[[Conversation], str]
) -> Callable[[Conversation], str]:
    """`render` for a template that has no place for the text beside a call, such as Mistral Nemo's.

    The text is put into the rendered prompt just before the calls, which is where the model wrote it.
    """
    opening = support.dialect.opening if support.dialect else ""
    if support.text_with_calls or support.text_before_calls or not opening:
        return render

    def render_with_texts(messages: Conversation) -> str:
        mark = secrets.token_hex(8)
        marked = list(messages)
        texts = {}
        for index, message in enumerate(messages):
            if message.get("tool_calls") and message["content"].strip():
                first, *others = message["tool_calls"]
                function = first["function"] | {"name": f"{mark}{index}_{first['function']['name']}"}
                marked[index] = {**message, "content": "", "tool_calls": [first | {"function": function}, *others]}
                texts[str(index)] = message["content"]
        pieces = re.split(rf"{mark}(\d+)_", render(marked))  # text, then an index and text in turn
        for at in range(1, len(pieces), 2):
            before, found, after = pieces[at - 1].rpartition(opening)
            if found:
                pieces[at - 1] = before + texts.pop(pieces[at], "") + found + after
        return "".join(pieces[::2])

    return render_with_texts


def require_tools_in(prompt: str, tools: Sequence[dict[str, Any]]) -> None:
    """Some templates leave the tools out of some conversations, as SmolLM3's does after `/system_override`."""
    for name in (tool["function"]["name"] for tool in tools):
        if re.fullmatch(r"[\w.-]+", name, re.ASCII) and name not in prompt:  # any other name may be escaped
            raise DraftwoodError(f"The model's chat template leaves the tool {name} out of this conversation.")


def _described(tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [tool | {"function": _without(tool["function"], "strict", "input_grammar")} for tool in tools]


def _without(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in names}


def _require_objects(messages: Sequence[Message]) -> None:
    for index, message in enumerate(messages):
        for function in (call["function"] for call in message.get("tool_calls", ())):
            function["arguments"] = function["arguments"] or {}
            if isinstance(text := function["arguments"], str) and text.startswith("{"):  # an answer that was cut off
                function["arguments"] = {"unfinished_json": text}
            if not isinstance(function["arguments"], dict):
                raise DraftwoodError(f"The arguments of each tool call in message {index} must be a JSON object.")


def replace_ids(messages: Sequence[Message], template_id: TemplateId) -> None:
    """A result whose id is missing or unknown answers the next call that has no result yet."""
    numbers = count()
    unanswered: list[tuple[object, str]] = []  # each id as it was given, and its replacement
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [(c.get("id"), template_id(c.get("id"), c["function"]["name"], next(numbers))) for c in calls]
            for call, (_, replacement) in zip(calls, unanswered, strict=True):
                call["id"] = replacement
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            place = next((place for place, (old, _) in enumerate(unanswered) if old == given), 0)
            message["tool_call_id"] = unanswered.pop(place)[1] if unanswered else template_id(given, "unknown", 0)


def _calls_as_content(message: Message, write: Callable[[Sequence[Call]], str], separator: str) -> Message:
    if "tool_calls" not in message:
        return message
    written = write([Call(**call["function"]) for call in message["tool_calls"]])
    return _without(message, "tool_calls") | {"content": separator.join(filter(None, [message["content"], written]))}


def _text_apart(message: Message) -> list[Message]:
    if "tool_calls" not in message or not message["content"].strip():
        return [message]
    return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Each of a message's calls becomes a message, followed by its result."""
    remaining = deque(messages)
    while remaining:
        message = remaining.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = []
        while remaining and remaining[0]["role"] == "tool":
            results.append(remaining.popleft())
        places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        has_ids = len(places) == len(calls)
        answers: list[list[Message]] = [[] for _ in calls]
        for place, result in enumerate(results):
            by_order = min(place, len(calls) - 1)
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
