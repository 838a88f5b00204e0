"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from draftwood.server import limits
from draftwood.server.bodies.base import Body, Items, Name, Parts, Refused, TextPart
from draftwood.server.bodies.conversation import (
    CHAT_MESSAGE_FIELDS,
    FlatTool,
    History,
    TemplateFields,
    UnseenPart,
    function_tool,
    joined,
    named_function,
)
from draftwood.server.bodies.generation import GenerationRequest, StopStrings, agreed, structure
from draftwood.server.builders import BlockBuilder, OutputBlock, new_id
from draftwood.server.errors import ApiError
from draftwood.server.requests import InferenceRequest, Structure
from draftwood.server.wire import Json
from draftwood.text.efforts import ReasoningEffort

# Per kind of block: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # nothing checks it, but some clients drop a thinking block that has none
_MALFORMED = "\n<malformed>"  # no JSON can go on like this
# Claude Code starts its system prompt with this line, which has a new hash in each request.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")
# Claude Code compacts its history when it reads these words, and takes from the counts how much must go.
_OVERFLOW = "prompt is too long: {tokens} tokens > {most} maximum"


class ContentBlock(Body):
    harmless = ("cache_control", "citations", "parsed_output", "signature", "caller", "data")
    refused: ClassVar[Refused] = {"toolset_name": (), "status": ("completed",)}


class TextBlock(ContentBlock):
    type: Literal["text"]
    text: str


class ThinkingBlock(ContentBlock):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(ContentBlock):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MediaBlock(UnseenPart):
    type: Literal["image", "browser_state"]


class ToolReferenceBlock(ContentBlock):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"[A reference to the tool {self.tool_name} was left out: it is described with the other tools.]"


class DocumentSource(Body):
    harmless = ("media_type", "url", "file_id")
    type: str
    data: str = ""
    content: str | Parts[Annotated[TextPart | MediaBlock, Field(discriminator="type")]] = ""


class DocumentBlock(ContentBlock):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        source = self.source
        body = {"text": source.data, "content": joined(source.content)}.get(source.type)
        return "\n".join(filter(None, [self.title, self.context, body or UnseenPart(type=self.type).text]))


class SearchResultBlock(ContentBlock):
    type: Literal["search_result"]
    source: str
    title: str
    content: Parts[TextPart]

    @property
    def text(self) -> str:
        return f"{self.title} ({self.source})\n{joined(self.content)}"


ResultPart = TextPart | MediaBlock | ToolReferenceBlock | DocumentBlock | SearchResultBlock


class ToolResultBlock(ContentBlock):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Parts[Annotated[ResultPart, Field(discriminator="type")]] = ""
    is_error: bool = False


AnyBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class MessageParam(Body):
    refused: ClassVar[Refused] = {**CHAT_MESSAGE_FIELDS, "clear_at": ("never",), "output_config": ({},)}
    role: Literal["user", "assistant", "system"]
    content: str | Parts[AnyBlock]


class CustomTool(FlatTool):
    type: Literal["custom"] = "custom"
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] | None = None

    def for_chat(self) -> Json:
        return function_tool(self.name, self.description, self.input_schema, self.strict, examples=self.input_examples)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise ApiError(400, "A tool_choice of the type tool needs a name.", "tool_choice")
        return named_function(self.name)


class Thinking(Body):
    harmless = ("display", "block_binding")
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(Body):
    type: Literal["json_schema"] = "json_schema"
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    refused: ClassVar[Refused] = {"task_budget": ()}
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessagesRequest(GenerationRequest, TemplateFields):
    messages: Parts[MessageParam] = Field(min_length=1)
    system: str | Parts[TextPart] = ""
    stop_sequences: StopStrings | None = None
    tools: list[CustomTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older spelling of `output_config.format`

    def translate(self) -> InferenceRequest:
        if self.stop and self.stop_sequences:
            raise ApiError(400, "Give only one of stop and stop_sequences.", "stop")
        messages = self._messages()
        thinking = self.thinking.type if self.thinking else None
        # The answer continues a final message of the assistant's.
        continued = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if thinking == "between_tools":
            thinking = "enabled" if messages and messages[-1]["role"] == "tool" else "disabled"
        if continued and not messages[-1]["content"]:
            if messages[-1].get("reasoning_content"):
                raise ApiError(400, "The assistant's final message cannot end in a thinking block.", "messages")
            messages, continued = messages[:-1], False
        chat = self._chat(
            messages,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            template_options={"enable_thinking": True} if thinking in ("enabled", "adaptive") else {},
            continue_final_message=continued,
            reasoning_effort="none" if thinking == "disabled" else self.output_config.effort,
            split_reasoning=True,
        )
        budget = self.thinking.budget_tokens if self.thinking else None
        # A max_tokens of 0 fills the prefix cache. The engine generates nothing only for a prompt that it scores.
        params = self._params(
            stop=self.stop_sequences or self.stop,
            prompt_logprobs=0 if self.max_tokens == 0 else None,
            thinking_token_budget=agreed("thinking.budget_tokens", budget, self.thinking_token_budget),
        )
        return replace(self._request(chat, "messages", params, self._format()), overflow_message=_OVERFLOW)

    def _format(self) -> Structure | None:
        if self.output_config.format:
            return structure("output_config.format", {"json": self.output_config.format.schema_})
        return structure("output_format", {"json": self.output_format.schema_}) if self.output_format else None

    def _messages(self) -> list[Json]:
        history = History()
        for text in [self.system] if isinstance(self.system, str) else [part.text for part in self.system]:
            if text := _BILLING_LINE.sub("", text):
                history.add_text("system", text)
        for turn in self.messages:
            for block in [TextBlock(type="text", text=turn.content)] if isinstance(turn.content, str) else turn.content:
                match block:
                    case TextBlock():
                        history.add_text(turn.role, block.text)
                    case ThinkingBlock():
                        history.add_reasoning(block.thinking)
                    case ToolUseBlock():
                        history.add_call(block.id, block.name, block.input)
                    case ToolResultBlock():
                        history.add_result(block.tool_use_id, "Error: " * block.is_error + joined(block.content))
        return history.messages()


class CountTokensRequest(MessagesRequest):
    """Asks only for the length of the prompt."""


def _content(block: OutputBlock, signature: str = _SIGNATURE) -> Json:
    if call := block.call:
        # A call that was cut off has the arguments that are whole, as in Anthropic's own answers.
        text = block.text or "{}"
        arguments = json.loads(text) if call.whole else from_json(text, allow_partial=True)
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _usage(prompt: int, reused: int, generated: int) -> Json:
    """Here the input tokens leave out those that were read from the cache."""
    return {
        "input_tokens": prompt - reused,
        "cache_read_input_tokens": reused,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }


class MessagesBuilder(BlockBuilder[MessagesRequest]):
    def start(self) -> list[Json]:
        message: Json = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(len(self._prepared.prompts[0]), 0, 0),
        }
        return [{"type": "message_start", "message": message}]

    def heartbeat(self) -> list[Json]:
        """Some versions of Claude Code count only a block's deltas as activity."""
        block = self._open_block
        return [{"type": "ping"}, *(self._extended(block, "") if block else ())]

    def full_response(self) -> Json:
        start, end = self._latest["message_start"], self._latest["message_delta"]
        results = {
            "content": list(map(_content, self._blocks)),
            "usage": end["usage"],
            "speculation": end["speculation"],
        }
        return {**start["message"], **end["delta"], **results}

    def _opened(self, block: OutputBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, signature="")}

    def _extended(self, block: OutputBlock, piece: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def _closed(self, block: OutputBlock, cut_short: bool) -> Iterator[Json]:
        if block.call and block.call.malformed:
            # Clients accept JSON that merely ends early, and would run the call with some of its arguments missing.
            yield from self._extended(block, _MALFORMED)
        if block.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signed}
        yield {"type": "content_block_stop", "index": block.index}

    def _finished(self, reason: str) -> Iterator[Json]:
        stats = self._stats[0]
        stop = None
        if reason == "length":
            reason = (
                "max_tokens" if stats.tokens == self._prepared.params.max_tokens else "model_context_window_exceeded"
            )
        elif self._has_calls(0):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if (stop := self._stop_string(self._tokens)) else "end_turn"
        usage = _usage(stats.prompt_tokens, stats.reused_tokens, stats.tokens)
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": reason, "stop_sequence": stop},
            "usage": usage | {"output_tokens_details": {"thinking_tokens": self._reasoning_tokens()}},
            "speculation": self._speculation(),
        }
        yield {"type": "message_stop"}
