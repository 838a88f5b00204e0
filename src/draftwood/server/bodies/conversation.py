"""What the routes with a conversation share. Their messages and tools become those of chat completions."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from draftwood.server.bodies.base import Body, Name, Refused
from draftwood.server.errors import ApiError, unsupported
from draftwood.server.wire import Json
from draftwood.text.chat import Chat
from draftwood.text.templates.chat_template import RESERVED_OPTIONS


class _Callers:
    def __contains__(self, callers: object) -> bool:
        return isinstance(callers, list) and "direct" in callers


class FlatTool(Body):
    """A function as Responses and Messages describe it."""

    # There is no tool search, so the model is told of every tool.
    harmless = ("cache_control", "eager_input_streaming", "defer_loading")
    refused: ClassVar[Refused] = {"allowed_callers": _Callers(), "input_schema": (), "parameters": ()}
    type: str  # first, so that a hosted tool is refused for this, and not for what it lacks
    name: Name
    description: str | None = None
    strict: bool = False


# Fields of a chat completion's message. The other routes would lose them.
CHAT_MESSAGE_FIELDS: Refused = dict.fromkeys(("tool_calls", "function_call", "name", "refusal"), ("", []))


class TemplateFields(Body):
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies a default)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def _chat(self, messages: Sequence[Json], **fields: Any) -> Chat:
        """`fields` are those of `Chat`."""
        # Such as `chat_template`, which would run a client's code.
        if reserved := sorted(RESERVED_OPTIONS & self.chat_template_kwargs.keys()):
            raise unsupported("chat_template_kwargs", f"Leave out {reserved[0]}; it is not a template's variable.")
        options = fields.pop("template_options", {}) | self.chat_template_kwargs
        continued = fields.pop("continue_final_message", False) or self.continue_final_message
        if self.add_generation_prompt is not None:
            if continued and self.add_generation_prompt:
                message = "A message that is continued takes no generation prompt. Leave out add_generation_prompt."
                raise ApiError(400, message, "add_generation_prompt")
            options["add_generation_prompt"] = self.add_generation_prompt
        return Chat(messages, template_options=options, continue_final_message=continued, **fields)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool, **more: object) -> Json:
    """Templates have no place for `more`, such as examples, so that goes into the description."""
    notes = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in more.items() if value]
    description = "\n".join(filter(None, [description, *notes])) if notes else description
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def named_function(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


class History:
    """Collects a flat run of texts, reasoning, calls and results into messages, one for each turn."""

    def __init__(self) -> None:
        self._turns: list[dict[str, Any]] = []  # until the end, each text is a list of its parts

    def add_text(self, role: str, text: str) -> None:
        self._turn("system" if role == "developer" else role)["content"].append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str | None, text: str) -> None:
        self._turns.append({"role": "tool", "content": [text]} | ({"tool_call_id": call_id} if call_id else {}))

    def messages(self) -> list[Json]:
        return [
            turn | {key: "\n".join(filter(None, turn[key])) for key in ("content", "reasoning_content") if key in turn}
            for turn in self._turns
        ]

    def _turn(self, role: str) -> dict[str, Any]:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]


class UnseenPart(Body):
    """A part of a tool's result that the model cannot be shown. If it were refused, so would every later turn be."""

    type: str

    def drop_undeclared(self, place: tuple[str | int, ...] = ()) -> Iterator[str]:
        (self.model_extra or {}).clear()
        return iter(())

    @property
    def text(self) -> str:
        return f"[The {self.type.removeprefix('input_').replace('_', ' ')} was left out: this model reads only text.]"


def joined(content: str | list[Any]) -> str:
    """Content as one text, whether it came as that or as parts."""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
