"""/v1/chat/completions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from draftwood.processing.output import ChoiceUpdate
from draftwood.server import limits
from draftwood.server.bodies.base import Body, Name, Parts, Refused, TextPart
from draftwood.server.bodies.conversation import TemplateFields, function_tool, joined, named_function
from draftwood.server.bodies.generation import ChoicesRequest, agreed
from draftwood.server.builders import ChoicesBuilder, finite, top_logprobs
from draftwood.server.errors import ApiError
from draftwood.server.requests import InferenceRequest
from draftwood.server.wire import EncodedList, Json
from draftwood.text.chat import Chat
from draftwood.text.efforts import ReasoningEffort

_REASONING_KEYS = ("reasoning_content", "reasoning")  # clients read one or the other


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
    harmless = ("annotations", "parsed")  # clients send earlier responses back whole
    refused: ClassVar[Refused] = {
        **dict.fromkeys(("audio", "function_call", "task"), ()),
        **dict.fromkeys(("prefix", "partial"), (False,)),
        **dict.fromkeys(("images", "tools"), ([],)),
    }
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Parts[TextPart] | None = None
    name: str | None = None
    refusal: str | None = None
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
    harmless = ("defer_loading",)  # there is no tool search, so the model is told of every tool
    refused: ClassVar[Refused] = {"input_schema": ()}  # Anthropic's name for `parameters`
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    harmless = ("cache_control", "defer_loading")
    refused: ClassVar[Refused] = {"strict": (False,), "parameters": ()}  # these belong in `function`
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
    messages: Parts[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    reasoning_format: Literal["auto", "deepseek", "none"] = "none"  # llama.cpp's; the first two split it off

    def translate(self) -> InferenceRequest:
        if self.n_probs:
            self.top_logprobs = agreed("n_probs", self.n_probs, self.top_logprobs or None) or 0
            self.logprobs = True
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        chat = self._chat_of(self.messages)
        if self.reasoning_format != "none":
            chat = replace(chat, split_reasoning=True)
        params = self._params(logprobs=self.top_logprobs if self.logprobs else None)
        return self._request(chat, "messages", params, self._response_format())


class ChatBuilder(ChoicesBuilder[ChatRequest]):
    id_prefix, chunk_object, response_object = "chatcmpl-", "chat.completion.chunk", "chat.completion"
    _scores: Mapping[str, EncodedList] = {}  # the prompt's log-probabilities

    def full_response(self) -> Json:
        return {**super().full_response(), **self._scores}

    def _events(self, update: ChoiceUpdate) -> list[Json]:
        """The choices share one prompt, so its log-probabilities get a chunk of their own."""
        scores = self._prompt_logprobs(update) if update.choice == 0 else {}
        self._scores = scores or self._scores
        own_chunk = [self._chunk(self._choice(0, {})) | scores] if scores else []
        return own_chunk + super()._events(update)

    def _opening(self) -> list[Json]:
        return [self._choice(index, {"role": "assistant", "content": ""}) for index in range(self._count)]

    def _empty_delta(self, index: int) -> Json:
        return self._choice(index, {})

    def _delta(self, update: ChoiceUpdate) -> Json | None:
        read = self._prepared.outputs.parse(update)
        reason = update.finish_reason
        if reason == "stop" and self._has_calls(update.choice):
            reason = "tool_calls"
        fields = dict.fromkeys(_REASONING_KEYS, read.reasoning) | {
            "content": read.content,
            "tool_calls": read.tool_calls,
        }
        delta = {key: value for key, value in fields.items() if value}
        logprobs = None
        if self._body.logprobs:
            count = self._body.top_logprobs
            entries = EncodedList(
                self._entry(token, candidates[token])
                | {"top_logprobs": [self._entry(*pair) for pair in top_logprobs(candidates, count).items()]}
                for token, candidates in zip(update.tokens, update.logprobs, strict=True)
            )
            logprobs = {"content": entries}
        return self._choice(update.choice, delta, logprobs, reason) if delta or logprobs or reason else None

    def _whole_choice(self, merged: Json) -> Json:
        message = merged.pop("delta")
        if calls := message.get("tool_calls"):
            listed = [{key: value for key, value in call.items() if key != "index"} for call in calls]
            message |= {"content": message["content"] or None, "tool_calls": listed}
        return merged | {"message": message}

    def _choice(self, index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._formatter.text(token),
            "logprob": finite(logprob),
            "bytes": list(self._formatter.bytes(token)),
        }
