"""The body of /v1/responses. Nothing is stored, so each request carries its whole history."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from draftwood.server import limits
from draftwood.server.bodies.base import Body, Items, Name, Parts, Refused
from draftwood.server.bodies.conversation import (
    History,
    TemplateFields,
    function_tool,
    joined,
    named_function,
)
from draftwood.server.bodies.generation import GenerationRequest, JsonSchema, json_format
from draftwood.server.errors import unsupported
from draftwood.server.inference import InferenceRequest, Json
from draftwood.text.chat import ReasoningEffort


class ContentPart(Body):
    harmless = ("annotations", "logprobs", "parsed")
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class InputItem(Body):
    harmless = ("id", "status", "phase", "encrypted_content", "parsed_arguments")


class MessageItem(InputItem):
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
    arguments: str = "{}"


class FunctionCallOutputItem(InputItem):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: str | Parts[ContentPart]


def _message_by_default(item: object) -> object:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


AnyItem = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | FunctionCallOutputItem,
    Field(discriminator="type"),
    BeforeValidator(_message_by_default),
]


class FunctionTool(Body):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FunctionChoice(Body):
    type: Literal["function"]
    name: Name


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextConfig(Body):
    refused: ClassVar[Refused] = {"verbosity": ("medium",)}
    format: TextFormat = TextFormat(type="text")


class ReasoningConfig(Body):
    harmless = ("summary", "generate_summary")  # the whole reasoning is returned
    refused: ClassVar[Refused] = {"mode": ("standard",)}
    effort: ReasoningEffort | None = None


class ResponsesRequest(GenerationRequest, TemplateFields):
    harmless = (*GenerationRequest.harmless, "stream_options", "max_tool_calls")  # the last counts hosted tools only
    refused: ClassVar[Refused] = {
        **GenerationRequest.refused,
        "prompt": (),
        "context_management": ([],),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        # Other routes' spellings.
        **dict.fromkeys(("response_format", "max_completion_tokens", "reasoning_effort", "stop_sequences"), ()),
        **dict.fromkeys(("messages", "system", "prompt_logprobs"), ()),
    }
    input: str | Parts[AnyItem]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[FunctionTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Items[str] = Field([])
    # These need a server that stores responses.
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None
    background: bool = False

    def translate(self) -> InferenceRequest:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise unsupported(name, "It stores no responses: send the whole history as input, and wait.")
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "For log-probabilities, use /v1/chat/completions.")
        choice = self.tool_choice
        chat = self._chat(
            self._messages(),
            tools=[function_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else named_function(choice.name),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            split_reasoning=True,
        )
        params = self._params(max_tokens=self.max_output_tokens or self.max_tokens)
        structure = self._structure(json_format("text.format", self.text.format.type, self.text.format))
        return InferenceRequest(chat, "input", params, structure)

    def _messages(self) -> list[Json]:
        history = History()
        if self.instructions:
            history.add_text("system", self.instructions)
        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            match item:
                case MessageItem():
                    history.add_text(item.role, joined(item.content))
                case ReasoningItem():
                    history.add_reasoning(joined(item.content or item.summary))
                case FunctionCallItem():
                    history.add_call(item.call_id, item.name, item.arguments)
                case FunctionCallOutputItem():
                    history.add_result(item.call_id, joined(item.output))
        return history.messages()
