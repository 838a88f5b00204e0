"""Request bodies. A field that is not listed here is refused, so nothing that matters is ever ignored."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from draftwood.server import limits

_MAX_FIELDS = 256
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
Parts = Annotated[list[Item], Field(max_length=limits.MESSAGES, fail_fast=True)]
TokenId = Annotated[int, Field(ge=0)]
StopString = Annotated[str, StringConstraints(min_length=1, max_length=limits.STOP_LENGTH)]
Name = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        # Each bad entry would become an error object of its own, and millions of those stall the server.
        if len(data) > _MAX_FIELDS:
            raise ValueError("too many fields")
        if isinstance(data.get("logit_bias"), dict) and len(data["logit_bias"]) > limits.BIASES:
            raise ValueError(f"logit_bias is over the limit of {limits.BIASES} entries")
        return {key: value for key, value in data.items() if value is not None}


class LenientBody(Body):
    """Ignores unknown fields, since clients send earlier responses back whole."""

    model_config = ConfigDict(extra="ignore")


class TextPart(LenientBody):
    type: Literal["text"]
    text: str


class CalledFunction(LenientBody):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(LenientBody):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Parts[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Parts[ToolCall] | None = None
    tool_call_id: str | None = None
    # Fields of an earlier response that clients send back. They are ignored.
    annotations: Any = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)
    refusal: Any = Field(None, exclude=True)

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")
        return self


class Function(Body):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class NamedFunction(Body):
    name: Name


class NamedTool(Body):
    type: Literal["function"]
    function: NamedFunction


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")
    strict: bool = False  # if not, keywords that cannot be enforced are passed over


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class GenerationRequest(Body):
    _size: int = 0  # of the body, in bytes
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.CHOICES)
    response_format: ResponseFormat = ResponseFormat(type="text")
    logit_bias: dict[Annotated[str, StringConstraints(pattern="^[0-9]{1,9}$")], float] | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=limits.STOP_STRINGS)] | None = None
    # These go to `SamplingParams` as they are.
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    stop_token_ids: Annotated[list[TokenId], Field(max_length=limits.STOP_STRINGS)] | None = None
    ignore_eos: bool = False
    seed: int | None = None
    # These cannot change an answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool = False
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prediction: dict[str, Any] | None = None


class ChatRequest(GenerationRequest):
    messages: Parts[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    modalities: Items[Literal["text"]] | None = None


class CompletionRequest(GenerationRequest):
    prompt: str | Items[TokenId] | Annotated[list[str | Items[TokenId]], Field(max_length=limits.CHOICES)]
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    echo: bool = False
    best_of: int | None = Field(None, ge=1)
    suffix: Literal[""] = ""
