"""Request bodies. A field that is not listed here is refused, so nothing that matters is ever ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from draftwood.server import limits

TokenId = Annotated[int, Field(ge=0)]
StopString = Annotated[str, StringConstraints(min_length=1, max_length=limits.STOP_LENGTH)]
Name = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: object) -> object:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Echoed(Body):
    """Clients send earlier answers back whole, with fields that only describe them."""

    model_config = ConfigDict(extra="ignore")


class TextPart(Echoed):
    type: Literal["text"]
    text: str


class CalledFunction(Echoed):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Echoed):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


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
    strict: bool = True  # the schema is always enforced


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationRequest(Body):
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
    prediction: dict[str, Any] | None = None


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] | None = None


class CompletionRequest(GenerationRequest):
    prompt: str | list[TokenId] | Annotated[list[str | list[TokenId]], Field(max_length=limits.CHOICES)]
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    echo: bool = False
    best_of: int | None = Field(None, ge=1)
    suffix: Literal[""] = ""
