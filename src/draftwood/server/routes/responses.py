"""/v1/responses. Nothing is stored, so each request carries its whole history."""

import json
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from draftwood.server.bodies.base import Body, Harmless, Items, Name, Parts, Refused
from draftwood.server.bodies.conversation import (
    CHAT_MESSAGE_FIELDS,
    History,
    TemplateFields,
    UnseenPart,
    joined,
    named_function,
)
from draftwood.server.bodies.generation import GenerationRequest, JsonSchema, TokenLimit, json_format
from draftwood.server.bodies.response_tools import (
    INPUT,
    TOOL_SEARCH,
    Callee,
    CustomInput,
    Toolbox,
    Tools,
    flat_name,
    is_hosted,
)
from draftwood.server.builders import BlockBuilder, OutputBlock, TokenFormatter, new_id
from draftwood.server.errors import unsupported
from draftwood.server.requests import InferenceRequest, PreparedRequest
from draftwood.server.wire import Json
from draftwood.text.efforts import ReasoningEffort
from draftwood.text.tool_calls import ToolCall

# For reasoning, text and each type of tool: the prefix of its item's id, and the name of its events.
_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "function": "fc_", "custom": "ctc_", TOOL_SEARCH: "tsc_"}
_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
# No chat template has a setting for it, so the model is told.
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give thorough and detailed answers."}
_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice", "tools", "reasoning", "user"}


class ContentPart(Body):
    harmless = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class InputItem(Body):
    harmless: ClassVar[Harmless] = (
        "id",
        "status",
        "phase",
        "encrypted_content",
        "parsed_arguments",
        "caller",
        "execution",
    )


class MessageItem(InputItem):
    refused = CHAT_MESSAGE_FIELDS
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts[ContentPart]


class ReasoningItem(InputItem):
    type: Literal["reasoning"]
    content: Parts[ContentPart] = Field([])
    summary: Parts[ContentPart] = Field([])


class FunctionCallItem(InputItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"


class CustomCallItem(InputItem):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class MediaPart(UnseenPart):
    type: Literal["input_image", "input_file", "input_audio", "encrypted_content"]


class CallOutputItem(InputItem):
    harmless = (*InputItem.harmless, "name", "namespace")  # those of its call
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: str | Parts[Annotated[ContentPart | MediaPart, Field(discriminator="type")]]


class ToolSearchCallItem(InputItem):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: dict[str, Any]


class ToolsItem(InputItem):
    """More tools, which a search found or the developer added."""

    harmless = (*InputItem.harmless, "role")
    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: Tools


def _message_by_default(item: object) -> object:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


AnyItem = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem | ToolSearchCallItem | ToolsItem,
    Field(discriminator="type"),
    BeforeValidator(_message_by_default),
]


class NamedChoice(Body):
    type: Literal["function", "custom"]
    name: Name
    namespace: str | None = None


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextConfig(Body):
    verbosity: Literal["low", "medium", "high"] = "medium"
    format: TextFormat = TextFormat(type="text")


class ReasoningConfig(Body):
    harmless = ("summary", "generate_summary")  # the whole reasoning is returned
    refused: ClassVar[Refused] = {"mode": ("standard",), "context": ("auto",), "experimental": ({},)}
    effort: ReasoningEffort | None = None


class ResponsesRequest(GenerationRequest, TemplateFields):
    harmless = (*GenerationRequest.harmless, "client_metadata")
    input: str | Parts[AnyItem]
    instructions: str | None = None
    max_output_tokens: TokenLimit = None
    tools: Tools = Field([])
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Items[str] = Field([])
    # These need a server that stores responses.
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None
    background: bool = False

    def left_out(self) -> Iterator[str]:
        return (f"hosted tool {tool.type}" for tool in self.tools if is_hosted(tool))

    @cached_property
    def toolbox(self) -> Toolbox:
        added = (tool for item in self._items() if isinstance(item, ToolsItem) for tool in item.tools)
        return Toolbox([*self.tools, *added])

    def translate(self) -> InferenceRequest:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise unsupported(name, "It stores no responses: send the whole history as input, and wait.")
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "For log-probabilities, use /v1/chat/completions.")
        choice = self.tool_choice
        if choice == "required" and self.tools and not self.toolbox.functions:
            raise unsupported("tool_choice", f"It requires the {next(self.left_out(), 'tool')}, which cannot run here.")
        chat = self._chat(
            self._messages(),
            tools=self.toolbox.functions,
            tool_choice=choice if isinstance(choice, str) else self._named(choice),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            split_reasoning=True,
        )
        params = self._params(max_tokens=self.max_tokens if self.max_output_tokens is None else self.max_output_tokens)
        return self._request(chat, "input", params, json_format("text.format", self.text.format.type, self.text.format))

    def _named(self, choice: NamedChoice) -> Json:
        callee = self.toolbox.callee(flat_name(choice.namespace, choice.name))
        return named_function(flat_name(callee.namespace, callee.name))

    def _items(self) -> list[AnyItem]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def _messages(self) -> list[Json]:
        history = History()
        for text in filter(None, [self.instructions, _VERBOSITY.get(self.text.verbosity)]):
            history.add_text("system", text)
        for item in self._items():
            match item:
                case MessageItem():
                    history.add_text(item.role, joined(item.content))
                case ReasoningItem():
                    history.add_reasoning(joined(item.content or item.summary))
                case FunctionCallItem():
                    history.add_call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
                case CustomCallItem():
                    history.add_call(item.call_id, flat_name(item.namespace, item.name), {INPUT: item.input})
                case ToolSearchCallItem():
                    history.add_call(item.call_id, TOOL_SEARCH, item.arguments)
                case CallOutputItem():
                    history.add_result(item.call_id, joined(item.output))
                case ToolsItem(type="tool_search_output"):
                    found = [each["function"]["name"] for each in Toolbox(item.tools).functions]
                    history.add_result(item.call_id, f"Found: {', '.join(found)}." if found else "Found no tool.")
        return history.messages()


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}


def _part(block: OutputBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


class ResponsesBuilder(BlockBuilder[ResponsesRequest]):
    """Its events get their sequence numbers as they are sent."""

    def __init__(
        self, body: ResponsesRequest, prepared: PreparedRequest, model: str, formatter: TokenFormatter
    ) -> None:
        super().__init__(body, prepared, model, formatter)
        self._id = new_id("")
        self._input = CustomInput()  # of the open block
        self._input_pieces: list[str] = []
        self._output: list[Json] = []  # the items that are done
        self._response: Json = body.model_dump(include=_ECHOED) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": model,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "text": {"format": body.text.format.model_dump(by_alias=True, exclude_defaults=True)},
            "temperature": prepared.params.temperature,
            "top_p": prepared.params.top_p,
            "metadata": body.metadata or {},
            "previous_response_id": None,
            "background": False,
            "store": False,
            "truncation": "disabled",
        }

    def start(self) -> list[Json]:
        return [_event(kind, response=self._response) for kind in ("created", "in_progress")]

    def heartbeat(self) -> list[Json]:
        return [_event("in_progress", response=self._response)]

    def full_response(self) -> Json:
        last = self._latest.get("response.completed") or self._latest["response.incomplete"]
        response: Json = last["response"]
        return response

    def _opened(self, block: OutputBlock) -> Iterator[Json]:
        self._input, self._input_pieces = CustomInput(), []
        yield _event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            yield _event("content_part.added", **self._place(block), part=_part(block))

    def _extended(self, block: OutputBlock, piece: str) -> Iterator[Json]:
        if self._type(block) == "custom":
            self._input_pieces.append(piece := self._input.read(piece))
        if piece and self._type(block) != TOOL_SEARCH:  # which has no such events
            yield self._text_event(block, "delta", delta=piece)

    def _closed(self, block: OutputBlock, cut_short: bool) -> Iterator[Json]:
        if self._type(block) == "custom":
            if not cut_short and (rest := self._input.rest()):
                self._input_pieces.append(rest)
                yield self._text_event(block, "delta", delta=rest)
            yield self._text_event(block, "done", input="".join(self._input_pieces))
        elif block.call and self._type(block) == "function":
            yield self._text_event(block, "done", name=self._callee(block.call).name, arguments=block.text)
        elif not block.call:
            yield self._text_event(block, "done", text=block.text)
            yield _event("content_part.done", **self._place(block), part=_part(block))
        self._output.append(self._item(block, "incomplete" if cut_short else "completed"))
        yield _event("output_item.done", output_index=block.index, item=self._output[-1])

    def _finished(self, reason: str) -> Iterator[Json]:
        stats = self._stats[0]
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.reused_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": stats.prompt_tokens + stats.tokens,
        }
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        results = {"output": self._output, "usage": usage, "speculation": self._speculation()}
        yield _event(ending["status"], response=self._response | results | ending)

    def _callee(self, call: ToolCall) -> Callee:
        return self._body.toolbox.callee(call.name)

    def _type(self, block: OutputBlock) -> str:
        return self._callee(block.call).type if block.call else block.kind

    def _item_id(self, block: OutputBlock) -> str:
        return f"{_ID_PREFIXES[self._type(block)]}{self._id}{block.index}"

    def _call_fields(self, block: OutputBlock, call: ToolCall) -> Json:
        callee = self._callee(call)
        if callee.type == TOOL_SEARCH:
            arguments = json.loads(block.text) if block.closed and call.whole else {}
            return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        named = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
        if callee.type == "custom":
            return {"type": "custom_tool_call", **named, "input": "".join(self._input_pieces)}
        return {"type": "function_call", **named, "arguments": block.text}

    def _item(self, block: OutputBlock, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.call:
            return item | {"call_id": block.call.id} | self._call_fields(block, block.call)
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _place(self, block: OutputBlock) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: OutputBlock, stage: str, **fields: object) -> Json:
        event = _event(f"{_TEXT_EVENTS[self._type(block)]}.{stage}", **self._place(block), **fields)
        return event | {"logprobs": []} if block.kind == "text" else event
