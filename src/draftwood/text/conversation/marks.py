"""Checking that a chat template shows all of a conversation.

A copy of the conversation is rendered with a unique mark on each text, name and call. No mark may be missing.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from draftwood.core.errors import DraftwoodError
from draftwood.text.conversation.rewrites import named_roles, speaker, split_reasoning
from draftwood.text.messages import Message
from draftwood.text.reasoning import THINK
from draftwood.text.templates.chat_template import Conversation
from draftwood.text.worker import OverLimit

Render = Callable[[Conversation], str]
# Digits survive escaping and changes of case. They are random, so that no text can forge a mark.
_MARK = f"{secrets.randbelow(10**15):015}"
_MARKS = re.compile(rf"{_MARK}(\d{{7}})")
_ONLY_FLAGS = re.compile(r"(?:\s*/\w++)++\s*")  # such as /no_think, which a template consumes


def require_whole(messages: Conversation, render: Render, continued: bool, in_place: bool = True) -> None:
    """With `in_place`, a later system message must also come after the messages before it."""
    marked: list[tuple[str, Message]] = []  # what each mark is on
    copies = [dict(each) for each in messages]
    roles = named_roles(copies)

    def mark(what: str, message: Message) -> str:
        marked.append((what, message))
        return f"{_MARK}{len(marked) - 1:07}"

    for index, message in enumerate(copies):
        # Rendering checks by itself that it shows the message that is continued.
        is_continued = continued and index == len(copies) - 1
        if not is_continued and (name := speaker(message, roles)):
            message["name"] = name + mark("the name", message)
        if not is_continued and isinstance(message.get("content"), str):
            message["content"] = _marked_text(message, index, mark)
        for key in ("refusal", "function_call"):
            if message.get(key):
                message[key] = mark(f"the {key}", message)
        if isinstance(calls := message.get("tool_calls"), list | tuple):
            message["tool_calls"] = [_marked_call(call, message, mark) for call in calls]
    shown = {int(found[1]): found.start() for found in _MARKS.finditer(render(copies))}
    if lost := next((each for number, each in enumerate(marked) if number not in shown), None):
        what, message = lost
        start = _MARKS.sub("", str(message.get("content") or "")[:200]).strip()[:40]
        quoted = f" ({start!r})" if start else ""
        raise DraftwoodError(
            f"The model's chat template leaves out {what} of a message with the role {message['role'][:40]!r}"
            f"{quoted}, and no rewrite of the conversation makes it show that. "
            "Leave it out, or put it into a message that the template shows."
        )
    others = 0  # where the last message with another role was shown
    for number, (_, message) in enumerate(marked if in_place else ()):
        if message["role"] != "system":
            others = shown[number]
        elif shown[number] < others:
            raise DraftwoodError("The model's chat template moves a later system message to the start.")


def _marked_text(message: Message, index: int, mark: Callable[[str, Message], str]) -> str:
    content: str = message["content"]
    if not content.strip() or (index == 0 and message["role"] == "system" and _ONLY_FLAGS.fullmatch(content)):
        return content
    if message["role"] != "assistant":
        return mark("the text", message) + content + mark("the text", message)
    # Templates may drop earlier reasoning, and each has its own tags for it. So only the end must be shown, unless
    # a `</think>` in the answer could be mistaken for the end of the reasoning.
    reasoning, answer = split_reasoning(content)
    if not answer.strip():
        return content
    start = mark("the text", message) if THINK.closing in answer else ""
    return reasoning + start + answer + mark("the text", message)


def _marked_call(call: Any, message: Message, mark: Callable[[str, Message], str]) -> Any:
    """The mark is among the arguments, since a template may write a function's name beside its result alone."""
    if not isinstance(call, Mapping):
        return call
    if isinstance(function := call.get("function"), Mapping):
        return {**call, "function": _marked_call(function, message, mark)}
    arguments = call.get("arguments")
    own = mark("a tool call", message)
    if isinstance(arguments, Mapping):
        return {**call, "arguments": {**arguments, own: own}}
    if arguments and arguments != "{}":
        return {**call, "arguments": f"{arguments}{own}"}
    return {**call, "name": f"{call.get('name')}{own}"}


@contextmanager
def collecting(errors: list[DraftwoodError]) -> Iterator[None]:
    """Adds a template's refusal to `errors`. One that passed a limit would do so again, so that error is raised."""
    try:
        yield
    except OverLimit:
        raise
    except DraftwoodError as error:
        errors.append(error)
