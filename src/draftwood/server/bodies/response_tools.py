"""The tools of the Responses API. The model sees each as a function with one flat name."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from draftwood.core.errors import DraftwoodError
from draftwood.server import limits
from draftwood.server.bodies.base import Body, Name
from draftwood.server.bodies.conversation import FlatTool, function_tool
from draftwood.server.errors import ApiError, invalid_schema
from draftwood.server.wire import Json

INPUT = "input"  # the one argument of the function that stands for a custom tool
TOOL_SEARCH = "tool_search"
_INPUT_SCHEMA = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
_STRING_START = f'{{"{INPUT}": "'
_STRING_REST = re.compile(r'(?:[^"\\]|\\.)*')


class FunctionTool(FlatTool):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None

    def for_chat(self, name: str, **more: object) -> Json:
        return function_tool(name, self.description, self.parameters, self.strict, returns=self.output_schema, **more)


class InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = Field(default="", max_length=limits.SCHEMA_BYTES)

    def lark(self) -> str:
        if not self.definition:
            raise invalid_schema("tools", DraftwoodError("A format of the type grammar needs a definition."))
        if self.syntax == "lark":
            return self.definition
        from llguidance import regex_to_lark  # a chat without a grammar does not need llguidance

        return f"start: /{regex_to_lark(self.definition, '')}/"


class CustomTool(FlatTool):
    """Its input is one text, which may have to follow a grammar."""

    type: Literal["custom"]
    format: InputFormat = InputFormat()

    def for_chat(self, name: str, **more: object) -> Json:
        if self.format.type == "text":
            return function_tool(name, self.description, _INPUT_SCHEMA, False, **more)
        rule = f"Its {INPUT} must match this {'grammar' if self.format.syntax == 'lark' else 'pattern'}:"
        description = "\n".join(filter(None, [self.description, rule, self.format.definition]))
        tool = function_tool(name, description, _INPUT_SCHEMA, True, **more)
        tool["function"]["input_grammar"] = self.format.lark()
        return tool


class Namespace(Body):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(max_length=limits.TOOLS)


class ToolSearch(Body):
    """Finds tools that the request left out. Only one that the client runs can work here."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def for_chat(self, name: str) -> Json:
        return function_tool(name, self.description, self.parameters, False)


class HostedTool(Body):
    """One that OpenAI's servers run, or that only OpenAI's models were trained to call."""

    type: Literal[
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
        "file_search",
        "code_interpreter",
        "image_generation",
        "mcp",
        "computer",
        "computer_use_preview",
        "local_shell",
        "shell",
        "apply_patch",
        "programmatic_tool_calling",
        "clock",
        "video_read",
    ]

    def drop_undeclared(self, place: tuple[str | int, ...] = ()) -> Iterator[str]:
        """The log names the whole tool."""
        (self.model_extra or {}).clear()
        return iter(())


AnyTool = FunctionTool | CustomTool | Namespace | ToolSearch | HostedTool
Tools = Annotated[list[Annotated[AnyTool, Field(discriminator="type")]], Field(max_length=limits.TOOLS, fail_fast=True)]


def is_hosted(tool: AnyTool) -> bool:
    return isinstance(tool, HostedTool) or (isinstance(tool, ToolSearch) and tool.execution == "server")


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str | None = None


class Toolbox:
    """All the tools of a request that the model can call."""

    def __init__(self, tools: Iterable[AnyTool]) -> None:
        self._callees: dict[str, Callee] = {}
        self._functions: dict[str, Json] = {}
        for tool in tools:
            if isinstance(tool, Namespace):
                for index, each in enumerate(tool.tools):
                    about = {} if index else {f"About all tools of {tool.name}": tool.description}
                    name = flat_name(tool.name, each.name)
                    self._add(Callee(each.type, each.name, tool.name), each.for_chat(name, **about))
            elif not isinstance(tool, HostedTool) and not is_hosted(tool):
                name = TOOL_SEARCH if isinstance(tool, ToolSearch) else tool.name
                self._add(Callee(tool.type, name), tool.for_chat(name))

    @property
    def functions(self) -> list[Json]:
        return list(self._functions.values())

    def callee(self, called: str) -> Callee:
        """A model may leave the namespace out, or write a dot after it. That counts if it fits only one tool."""
        if called in self._callees:
            return self._callees[called]
        fitting = [each for each in self._callees.values() if called in (each.name, f"{each.namespace}.{each.name}")]
        return fitting[0] if len(fitting) == 1 else Callee("function", called)

    def _add(self, callee: Callee, function: Json) -> None:
        name = function["function"]["name"]
        if self._callees.setdefault(name, callee) != callee:
            raise ApiError(400, f"Two tools would both be called {name!r}. Rename one.", "tools")
        self._functions[name] = function  # a search may find a tool again
        if len(self._functions) > limits.TOOLS:
            raise ApiError(400, f"There are over {limits.TOOLS:,} tools, counting those in namespaces.", "tools")


class CustomInput:
    """Takes a custom tool's input out of the arguments, as they arrive."""

    def __init__(self) -> None:
        self._before: str | None = ""  # the arguments so far, until the input starts
        self._ended = False

    def read(self, piece: str) -> str:
        """No piece ends inside an escape."""
        if self._before is not None:
            self._before += piece
            if not self._before.startswith(_STRING_START):
                return ""
            piece, self._before = self._before.removeprefix(_STRING_START), None
        if self._ended or not (found := _STRING_REST.match(piece)):
            return ""
        self._ended = found.end() < len(piece)
        return str(json.loads(f'"{found[0]}"'))

    def rest(self) -> str:
        """For whole arguments that start with another key. A lone string is the input, whatever the model calls it."""
        arguments = json.loads(self._before or "{}")
        values = [arguments[INPUT]] if INPUT in arguments else list(arguments.values()) or [""]
        return values[0] if len(values) == 1 and isinstance(values[0], str) else str(self._before)
