"""The body of /v1/chat/completions."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from draftwood.server import limits
from draftwood.server.bodies.base import Body, Name, Parts, Refused, TextPart
from draftwood.server.bodies.conversation import TemplateFields, function_tool, joined, named_function
from draftwood.server.bodies.generation import ChoicesRequest
from draftwood.server.errors import ApiError
from draftwood.server.inference import InferenceRequest, Json
from draftwood.text.chat import Chat, ReasoningEffort


class CalledFunction(Body):
    harmless = ("parsed_arguments",)
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    harmless = ("index",)
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    harmless = ("annotations", "parsed", "refusal")  # clients send earlier responses back whole
    refused: ClassVar[Refused] = {"audio": (), "function_call": (), "prefix": (False,), "partial": (False,)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Parts[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for it
    tool_calls: Parts[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")
        return self

    def for_template(self) -> Json:
        fields = self.model_dump(exclude_none=True, exclude={"content", "reasoning"})
        if self.reasoning:
            fields.setdefault("reasoning_content", self.reasoning)
        return fields | {"content": joined(self.content or "")}


class FunctionDefinition(Body):
    refused: ClassVar[Refused] = {"input_schema": ()}  # Anthropic's name for `parameters`
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: FunctionDefinition


class NamedFunction(Body):
    name: Name


class NamedTool(Body):
    type: Literal["function"]
    function: NamedFunction


class ChatFields(TemplateFields):
    """All that decides the prompt, apart from the messages. /tokenize takes these too."""

    tools: list[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None

    def _chat_of(self, messages: list[ChatMessage]) -> Chat:
        choice = self.tool_choice
        return self._chat(
            [message.for_template() for message in messages],
            tools=[function_tool(**vars(tool.function)) for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else named_function(choice.function.name),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            split_reasoning=self.reasoning_effort is not None,
        )


class ChatRequest(ChoicesRequest, ChatFields):
    refused: ClassVar[Refused] = {
        **ChoicesRequest.refused,
        "audio": (),
        "modalities": (["text"], []),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "verbosity": ("medium",),
        "web_search_options": (),
        "echo": (False,),
        "add_special_tokens": (False,),
        # Other routes' spellings.
        "max_output_tokens": (),
        "stop_sequences": ([],),
        **dict.fromkeys(("system", "instructions", "reasoning", "thinking", "enable_thinking"), ()),
    }
    messages: Parts[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)

    def translate(self) -> InferenceRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        params = self._params(
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        structure = self._structure(self._response_format())
        return InferenceRequest(self._chat_of(self.messages), "messages", params, structure)
