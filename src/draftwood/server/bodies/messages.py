"""The body of Anthropic's /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from draftwood.server import limits
from draftwood.server.bodies.base import Body, Name, Parts, Refused, TextPart
from draftwood.server.bodies.conversation import (
    History,
    TemplateFields,
    function_tool,
    joined,
    named_function,
)
from draftwood.server.bodies.generation import GenerationRequest, StopStrings, structure
from draftwood.server.errors import ApiError
from draftwood.server.inference import InferenceRequest, Json, Structure
from draftwood.text.chat import ReasoningEffort


class ContentBlock(Body):
    harmless = ("cache_control", "citations", "parsed_output", "signature", "caller", "data")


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


class ToolResultBlock(ContentBlock):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Parts[TextPart] = ""
    is_error: bool = False


AnyBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class MessageParam(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Parts[AnyBlock]


class CustomTool(Body):
    harmless = ("cache_control", "eager_input_streaming")
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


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
    harmless = ("budget_tokens", "display")
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Body):
    type: Literal["json_schema"] = "json_schema"
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessagesRequest(GenerationRequest, TemplateFields):
    harmless = (*GenerationRequest.harmless, "cache_control", "speed", "inference_geo", "diagnostics")
    refused: ClassVar[Refused] = {
        **GenerationRequest.refused,
        "container": (),
        "logprobs": (False,),
        "mcp_servers": ([],),
        "compaction": (),
        "thread": (),
        "resumption": (),
        **dict.fromkeys(("response_format", "max_completion_tokens", "max_output_tokens", "reasoning_effort"), ()),
        "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    }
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
        messages, thinking = self._messages(), self.thinking.type if self.thinking else None
        # The answer continues a final message of the assistant's.
        continued = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if continued and not messages[-1]["content"]:
            if messages[-1].get("reasoning_content"):
                raise ApiError(400, "The assistant's final message cannot end in a thinking block.", "messages")
            messages, continued = messages[:-1], False
        chat = self._chat(
            messages,
            tools=[function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            template_options={"enable_thinking": True} if thinking in ("enabled", "adaptive") else {},
            continue_final_message=continued,
            reasoning_effort="none" if thinking == "disabled" else self.output_config.effort,
            split_reasoning=True,
        )
        # A max_tokens of 0 fills the prefix cache. The engine generates nothing only for a prompt that it scores.
        params = self._params(
            stop=self.stop_sequences or self.stop, prompt_logprobs=0 if self.max_tokens == 0 else None
        )
        return InferenceRequest(chat, "messages", params, self._structure(self._format()))

    def _format(self) -> Structure | None:
        for param, given in (
            ("output_config.format", self.output_config.format),
            ("output_format", self.output_format),
        ):
            if given:
                return structure(param, {"json": given.schema_})
        return None

    def _messages(self) -> list[Json]:
        history = History()
        if system := joined(self.system):
            history.add_text("system", system)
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
