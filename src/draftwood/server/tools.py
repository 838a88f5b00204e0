"""Tool calls, in the two dialects that wrap JSON in <tool_call> tags.

Qwen's templates render tools themselves, and the model writes one object per pair of tags. SmolLM2's template
knows nothing of tools: they go in the system message, and the model writes one list of calls.
"""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftwood.server.errors import unsupported
from draftwood.server.schema import Function, Message, Tool

OPEN, CLOSE = "<tool_call>", "</tool_call>"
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


@dataclass(frozen=True)
class Dialect:
    listed: bool  # SmolLM2's

    @classmethod
    def of(cls, template: str, param: str) -> "Dialect":
        if OPEN in template and "<function=" not in template:
            return cls(listed=False)
        if "SmolLM" in template and "tools" not in template:
            return cls(listed=True)
        raise unsupported(param, "Tools need a model with a Qwen-style or SmolLM2 chat template.")

    @property
    def opening(self) -> str:
        """Ends the prompt when a call is required."""
        return OPEN if self.listed else OPEN + "\n"

    def schema(self, functions: Sequence[Function], parallel: bool, only_strict: bool) -> dict[str, Any]:
        """Of what stands between the tags."""
        calls = []
        for index, function in enumerate(functions):
            arguments: dict[str, Any] = {"type": "object"}
            if function.strict or not only_strict:
                # Its own id keeps its references to "#" pointing at itself.
                given = function.parameters or {"additionalProperties": False}
                arguments |= given | {"$id": f"https://draftwood.invalid/{index}"}
            properties = {"name": {"const": function.name}, "arguments": arguments}
            calls.append(
                {
                    "type": "object",
                    "properties": properties,
                    "required": list(properties),
                    "additionalProperties": False,
                }
            )
        if not self.listed:
            return {"anyOf": calls}
        return {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | ({} if parallel else {"maxItems": 1})

    def present(
        self, messages: list[dict[str, Any]], tools: Sequence[Tool], forced: bool
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The conversation as the template needs it, and the template's options."""
        described = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
        if not self.listed:
            return messages, {"tools": described} if tools else {}
        plain = [_as_plain_text(message) for message in messages]
        # Told of its tools after a result, SmolLM2 only repeats its call.
        if tools and (forced or messages[-1]["role"] != "tool"):
            own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
            instructions = _INSTRUCTIONS.format(tools=json.dumps(described, ensure_ascii=False))
            plain.insert(0, {"role": "system", "content": "\n\n".join([*own, instructions])})
        return plain, {}


def _as_plain_text(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"role": "user", "content": _RESULT.format(message["content"])}
    if calls := [call["function"] for call in message.get("tool_calls", ())]:
        return {
            "role": "assistant",
            "content": f"{message['content']}{OPEN}{json.dumps(calls, ensure_ascii=False)}{CLOSE}",
        }
    return message


def template_message(message: Message) -> dict[str, Any]:
    """Templates take content as one text, and a call's arguments as an object."""
    content = message.content or ""
    fields = message.model_dump(exclude_none=True, exclude={"content"})
    fields["role"] = "system" if message.role == "developer" else message.role
    fields["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    for call in fields.get("tool_calls", ()):
        if isinstance(parsed := _parse(call["function"]["arguments"]), dict):
            call["function"]["arguments"] = parsed
    return fields


def _parse(text: object) -> object:
    try:
        return json.loads(text, parse_constant=int) if isinstance(text, str) else None  # int refuses NaN
    except (ValueError, RecursionError):
        return None


class CallReader:
    """Splits one answer into content and calls, the same way wherever its pieces end. A bad call stays content."""

    def __init__(self, opened: bool, parallel: bool) -> None:
        self.count = 0
        self._inside, self._parallel = opened, parallel
        self._held = ""  # inside a call, its text so far; outside, a tail that may lead to one
        self._lead = ""  # the spaces and tag that opened the call

    def read(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        content, calls, searched = "", list[dict[str, Any]](), max(0, len(self._held) - len(CLOSE))
        self._held += text
        while True:
            if self._inside:
                end = self._end_of_call(searched)
                if end < 0 and not last:
                    return content, calls
                body, closing = (self._held, "") if end < 0 else (self._held[:end], CLOSE)
                found = self._calls(body)
                content += self._lead + body + closing if found is None else ""
                calls += found or []
                self._held, self._inside = self._held[len(body + closing) :], False
            before, tag, after = self._held.partition(OPEN)
            if not tag:
                break
            content += before.rstrip()
            self._lead, self._held, self._inside, searched = before[len(before.rstrip()) :] + tag, after, True, 0
        if last:
            return content + (self._held.rstrip() if self.count else self._held), calls
        partial = next((size for size in range(len(OPEN) - 1, 0, -1) if self._held.endswith(OPEN[:size])), 0)
        sure = self._held[: len(self._held) - partial].rstrip()
        self._held = self._held[len(sure) :]
        return content + sure, calls

    def _end_of_call(self, start: int) -> int:
        """A closing tag inside a JSON string closes nothing."""
        while (end := self._held.find(CLOSE, start)) >= 0:
            if self._held[:end].replace("\\\\", "").replace('\\"', "").count('"') % 2 == 0:
                break
            start = end + 1
        return end

    def _calls(self, body: str) -> list[dict[str, Any]] | None:
        parsed = _parse(body)
        listed: list[Any] = parsed if isinstance(parsed, list) else [parsed]
        if not listed or not all(
            isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments", {}), dict)
            for call in listed
        ):
            return None
        calls = []
        for call in listed if self._parallel else listed[: not self.count]:
            function = {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}), ensure_ascii=False)}
            calls.append(
                {"index": self.count, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            )
            self.count += 1
        return calls
