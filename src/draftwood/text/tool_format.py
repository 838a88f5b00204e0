"""Offering tools to a model, in the two formats that wrap JSON in <tool_call> tags.

Qwen's templates render tools themselves, and the model writes one object per pair of tags. SmolLM2's template
knows nothing of tools: they go in the system message, and the model writes one list of calls.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftwood.text.tool_calls import CLOSE, OPEN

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
class ToolFormat:
    listed: bool  # all calls go in one JSON list, as SmolLM2 writes them

    @classmethod
    def of(cls, template: str) -> "ToolFormat | None":
        if OPEN in template and "<function=" not in template:
            return cls(listed=False)
        if "SmolLM" in template and "tools" not in template:
            return cls(listed=True)
        return None

    @property
    def opening(self) -> str:
        """Ends the prompt when a call is required."""
        return OPEN if self.listed else OPEN + "\n"

    def schema(self, functions: Sequence[Any], parallel: bool, only_strict: bool) -> dict[str, Any]:
        """The JSON Schema of the text between the tags."""
        calls = []
        for index, function in enumerate(functions):
            arguments: dict[str, Any] = {"type": "object"}
            if function.get("strict") or not only_strict:
                # Its own id keeps its references to "#" pointing at itself.
                given = function.get("parameters") or {"additionalProperties": False}
                arguments |= given | {"$id": f"https://draftwood.invalid/{index}"}
            properties = {"name": {"const": function["name"]}, "arguments": arguments}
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
        self, messages: list[dict[str, Any]], tools: Sequence[Any], forced: bool
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The conversation as the template needs it, and the template's options."""
        described = [
            tool | {"function": {k: v for k, v in tool["function"].items() if k != "strict"}} for tool in tools
        ]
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
