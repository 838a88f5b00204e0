"""Checking messages and tools in OpenAI's shapes, and turning them into what chat templates take."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from draftwood.core.errors import DraftwoodError, brief
from draftwood.text.templates.chat_template import tool_schema

Message = dict[str, Any]


def checked_messages(messages: object) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Each message with its index. Raises for anything but a list of messages with roles."""
    if not isinstance(messages, list | tuple) or not messages:
        raise DraftwoodError("A conversation is a non-empty list of messages, each with a role and content.")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise DraftwoodError(f"Message {index} needs a role, as in {{'role': 'user', 'content': 'Hello'}}.")
        yield index, message


def template_messages(messages: object) -> list[Message]:
    """Templates take content as one text, and a call's arguments as an object."""
    return [_message(message, index) for index, message in checked_messages(messages)]


def template_tools(tools: object) -> list[dict[str, Any]]:
    """A tool may also be a documented Python function, or the bare description of a function."""
    if not isinstance(tools, list | tuple):
        raise DraftwoodError("tools must be a list.")
    return [_tool(tool, index) for index, tool in enumerate(tools)]


def _message(message: Mapping[str, Any], index: int) -> Message:
    fields = _without_nulls(message)
    if fields["role"] == "developer":
        fields["role"] = "system"
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = [_call(call, index) for call in (calls if isinstance(calls, list | tuple) else [None])]
    content = fields.get("content", "" if fields["role"] == "assistant" else None)
    texts = content_text(content, index), str(fields.pop("refusal", ""))  # OpenAI keeps a refusal's text apart
    return fields | {"content": "\n".join(filter(None, texts))}


def content_text(content: object, index: int) -> str:
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise DraftwoodError(f"Message {index} needs text as its content: a string, or parts of the type 'text'.")
    return content


def with_parts_joined(messages: Any) -> Any:
    """Content in parts becomes one text. All else stays as it is, right or wrong."""
    if not isinstance(messages, list | tuple):
        return messages
    joined = list(messages)
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple):
            joined[index] = {**message, "content": content_text(parts, index)}
    return joined


def has_tool_calls(messages: object) -> bool:
    return isinstance(messages, list | tuple) and any(
        isinstance(each, Mapping) and each.get("tool_calls") for each in messages
    )


def has_tool_history(message: Mapping[str, Any]) -> bool:
    return bool(message.get("tool_calls")) or message["role"] == "tool"


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _call(call: object, index: int) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not _has_name(function := call.get("function", call)):
        raise DraftwoodError(f"Each tool call in message {index} needs a function with a name.")
    arguments = _without_nulls(function).get("arguments", {})
    try:
        parsed = json.loads(arguments, parse_constant=int) if isinstance(arguments, str) else None  # int refuses NaN
    except (ValueError, RecursionError):
        parsed = None
    function = {"name": function["name"], "arguments": parsed if isinstance(parsed, dict) else arguments}
    return _without_nulls({"id": call.get("id"), "type": "function", "function": function})


def _tool(tool: object, index: int) -> dict[str, Any]:
    try:
        described = json.loads(json.dumps(tool_schema(tool), allow_nan=False))
    except Exception as error:  # transformers raises its own, for a function that is poorly documented
        raise DraftwoodError(f"Cannot read tool {index}: {brief(error)}.") from error
    function = described.get("function", described)
    if _has_name(function) and "input_schema" in function:  # Anthropic's name for it
        function.setdefault("parameters", function.pop("input_schema"))
    if not _has_name(function) or not isinstance(function.get("parameters") or {}, dict):
        raise DraftwoodError(f"Tool {index} needs a function with a name, and a JSON schema as its parameters.")
    return {"type": "function", "function": _without_nulls(function)}


def with_all_fields(tool: dict[str, Any]) -> dict[str, Any]:
    """Many templates fail on a tool that lacks a description or parameters, or on a parameter with no description."""

    def described(schema: Any) -> Any:
        return schema | {"description": schema.get("description", "")} if isinstance(schema, dict) else schema

    def with_items(schema: Any) -> Any:
        return {"items": {}} | schema if isinstance(schema, dict) and schema.get("type") == "array" else schema

    function = tool["function"]
    parameters = {"type": "object", "properties": {}, "required": []} | (function.get("parameters") or {})
    if isinstance(listed := parameters["properties"], dict):
        parameters["properties"] = {name: described(with_items(each)) for name, each in listed.items()}
    return tool | {"function": described(function) | {"parameters": parameters}}


def _has_name(function: object) -> bool:
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
