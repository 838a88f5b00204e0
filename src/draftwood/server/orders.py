"""From a request's body to checked generations. This runs off the event loop, and touches no engine state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from inspect import signature
from typing import Any

from draftwood.core.errors import DraftwoodError, PromptTooLong
from draftwood.core.params import SamplingParams, with_defaults
from draftwood.core.sampling import Constraint
from draftwood.llm.generation import Generation
from draftwood.llm.loaded import Loaded
from draftwood.server import limits
from draftwood.server.errors import ApiError, unsupported
from draftwood.server.grammar import TriggeredGrammar, Vocabulary
from draftwood.server.schema import ChatRequest, CompletionRequest, GenerationRequest, JsonSchema, NamedTool
from draftwood.server.tools import OPEN, CallReader, Dialect, template_message

_TRANSLATED = ("logit_bias", "logprobs", "max_tokens")
_SAFE_TEMPLATE_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}
_MakeConstraint = Callable[[], Constraint] | None


@dataclass(frozen=True)
class Order:
    generations: list[Generation]  # `n` for each prompt
    call_reader: Callable[[], CallReader] | None = None
    echoes: Sequence[str] = ()  # per prompt


@dataclass(frozen=True)
class Defaults:
    """The operator's, for what a request leaves out."""

    params: SamplingParams
    template_options: dict[str, Any]


class Orders:
    def __init__(self, loaded: Loaded, defaults: Defaults) -> None:
        self._loaded, self._tokenizer, self._defaults = loaded, loaded.tokenizer, defaults
        self.vocabulary = Vocabulary(loaded.source)
        # Such as `chat_template`, which would run a client's code.
        arguments = signature(self._tokenizer.transformers.apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "self"} - _SAFE_TEMPLATE_ARGUMENTS

    def prepare(self, body: ChatRequest | CompletionRequest) -> Order:
        return self._chat(body) if isinstance(body, ChatRequest) else self._completion(body)

    def _completion(self, body: CompletionRequest) -> Order:
        if body.best_of not in (None, body.n):
            raise unsupported("best_of", "Use n, and choose among the answers.")
        if body.echo and body.logprobs is not None:
            raise unsupported("echo", "A prompt's log-probabilities are not computed; leave out echo or logprobs.")
        many = isinstance(body.prompt, list) and any(not isinstance(first, int) for first in body.prompt[:1])
        given: Sequence[Any] = body.prompt if many else [body.prompt]
        if len(given) * body.n > limits.CHOICES:
            raise ApiError(
                400, f"n times the number of prompts is over the limit of {limits.CHOICES}. Split them.", "n"
            )
        prompts = [
            self._checked("prompt", partial(self._tokenizer.encode, each, self._loaded.context)) for each in given
        ]
        generations = self._generations(body, prompts, body.max_tokens, body.logprobs, self._format(body))
        echoes = [each if isinstance(each, str) else self._tokenizer.decode(each) for each in given if body.echo]
        return Order(generations, echoes=echoes)

    def _chat(self, body: ChatRequest) -> Order:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if reserved := sorted(self._reserved & body.chat_template_kwargs.keys()):
            raise unsupported("chat_template_kwargs", f"Leave out {reserved[0]}; it is not a template's variable.")
        forced = body.tool_choice not in ("auto", "none")
        if forced and not body.tools:
            raise ApiError(400, "This tool_choice needs tools.", "tool_choice")
        tools = [] if body.tool_choice == "none" else body.tools
        messages, opening = list(map(template_message, body.messages)), ""
        options = self._defaults.template_options | body.chat_template_kwargs
        constraint, reader = self._format(body), None
        if tools or any(message.tool_calls or message.role == "tool" for message in body.messages):
            dialect = Dialect.of(self._tokenizer.chat_template, "tools" if tools else "messages")
            messages, tool_options = dialect.present(messages, tools, forced)
            options |= tool_options
            if tools:
                if constraint and not forced:
                    raise unsupported("response_format", "With tools, it needs a tool_choice other than auto.")
                constraint, opening = self._call_constraint(body, dialect, forced), dialect.opening * forced
                reader = partial(CallReader, forced, body.parallel_tool_calls)
        encode = partial(self._tokenizer.encode_chat, messages, self._loaded.context, options, opening)
        most = body.max_completion_tokens or body.max_tokens
        return Order(
            self._generations(body, [self._checked("messages", encode)], most, body.top_logprobs, constraint), reader
        )

    def _checked(self, param: str, encode: Callable[[], list[int]]) -> list[int]:
        try:
            tokens = encode()
            self._loaded.check_prompt(tokens)
        except DraftwoodError as error:
            code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
            raise ApiError(400, str(error), param, code) from error
        return tokens

    def _format(self, body: GenerationRequest) -> _MakeConstraint:
        wanted = body.response_format
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise ApiError(
                400, "Give response_format.json_schema if its type is json_schema, and only then.", "response_format"
            )
        if wanted.type == "text":
            return None
        given = wanted.json_schema or JsonSchema.model_validate({"schema": {"type": "object"}})
        return self.vocabulary.compile(given.schema_, "response_format", given.strict).copy

    def _call_constraint(self, body: ChatRequest, dialect: Dialect, forced: bool) -> _MakeConstraint:
        functions = [tool.function for tool in body.tools]
        if isinstance(choice := body.tool_choice, NamedTool):
            functions = [each for each in functions if each.name == choice.function.name]
            if not functions:
                raise ApiError(400, "tool_choice names a function that is not among the tools.", "tool_choice")
        strict = any(each.strict for each in functions)
        if not forced and not strict:
            return None
        parallel = body.parallel_tool_calls and not isinstance(choice, NamedTool)
        grammar = self.vocabulary.compile(dialect.schema(functions, parallel, not forced), "tools", strict, not forced)
        return grammar.copy if forced else partial(TriggeredGrammar, grammar, OPEN, self.vocabulary)

    def _generations(
        self,
        body: GenerationRequest,
        prompts: list[list[int]],
        max_tokens: int | None,
        logprobs: int | None,
        constraint: _MakeConstraint,
    ) -> list[Generation]:
        if constraint and body.ignore_eos:
            raise unsupported("ignore_eos", "A schema's text ends with the end token.")
        params = SamplingParams(
            max_tokens=max_tokens,
            logprobs=logprobs,
            logit_bias={int(token): bias for token, bias in (body.logit_bias or {}).items()},
            **{each.name: getattr(body, each.name) for each in fields(SamplingParams) if each.name not in _TRANSLATED},
        )
        params = with_defaults(params, self._defaults.params)
        return [
            self._loaded.generation(prompt, params, choice, constraint() if constraint else None)
            for prompt in prompts
            for choice in range(body.n)
        ]
