"""From a request's body to validated generations. This runs off the event loop, and touches no engine state."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from draftwood.core.errors import DraftwoodError, PromptTooLong, naming_prompt
from draftwood.core.params import SamplingParams, with_defaults
from draftwood.core.sampling import Constraint
from draftwood.loading.loaded import LoadedModel
from draftwood.server import limits
from draftwood.server.errors import ApiError, unsupported
from draftwood.server.schema import ChatRequest, CompletionRequest, GenerationRequest, JsonSchema, NamedTool
from draftwood.server.tools import ToolFormat, template_message
from draftwood.text.chat_template import RESERVED_OPTIONS
from draftwood.text.constraints import TriggeredGrammar
from draftwood.text.grammar import Grammar
from draftwood.text.output import Generation
from draftwood.text.reasoning import END_THINK, THINK, opens_reasoning
from draftwood.text.tool_calls import OPEN, ToolCallParser
from draftwood.text.vocabulary import Vocabulary

_TRANSLATED = (
    "logit_bias",
    "logprobs",
    "max_tokens",
    "n",
    "prompt_logprobs",
    "prediction",
    "structured_outputs",
    "skip_special_tokens",
)
_MakeConstraint = Callable[[], Constraint] | None


@dataclass(frozen=True)
class PreparedRequest:
    generations: list[Generation]  # `n` for each prompt
    tool_call_parser: Callable[[], ToolCallParser] | None = None
    echoes: Sequence[str] = ()  # per prompt


@dataclass(frozen=True)
class RequestDefaults:
    """Set on the command line, for what a request leaves out."""

    params: SamplingParams
    template_options: dict[str, Any]


class RequestPreparer:
    def __init__(self, loaded: LoadedModel, defaults: RequestDefaults) -> None:
        self._loaded, self._tokenizer, self._defaults = loaded, loaded.tokenizer, defaults
        self.vocabulary = Vocabulary(loaded.tokenizer, loaded.source.config.vocab_size, loaded.source.end_tokens)

    def prepare(self, body: ChatRequest | CompletionRequest) -> PreparedRequest:
        return self._chat(body) if isinstance(body, ChatRequest) else self._completion(body)

    def _completion(self, body: CompletionRequest) -> PreparedRequest:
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
            self._checked("prompt", partial(self._tokenizer.encode, each, self._loaded.context), index, len(given))
            for index, each in enumerate(given)
        ]
        generations = self._generations(body, prompts, body.max_tokens, body.logprobs, self._format(body))
        echoes = [each if isinstance(each, str) else self._tokenizer.decode(each) for each in given if body.echo]
        return PreparedRequest(generations, echoes=echoes)

    def _chat(self, body: ChatRequest) -> PreparedRequest:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        # Such as `chat_template`, which would run a client's code.
        if reserved := sorted(RESERVED_OPTIONS & body.chat_template_kwargs.keys()):
            raise unsupported("chat_template_kwargs", f"Leave out {reserved[0]}; it is not a template's variable.")
        forced = body.tool_choice not in ("auto", "none")
        if forced and not body.tools:
            raise ApiError(400, "This tool_choice needs tools.", "tool_choice")
        tools = [] if body.tool_choice == "none" else body.tools
        messages, opening = list(map(template_message, body.messages)), ""
        options = self._defaults.template_options | body.chat_template_kwargs
        constraint, tool_format = self._format(body), None
        if tools or any(message.tool_calls or message.role == "tool" for message in body.messages):
            tool_format = ToolFormat.of(self._tokenizer.chat_template, "tools" if tools else "messages")
            messages, tool_options = tool_format.present(messages, tools, forced)
            options |= tool_options
            if tools and constraint and not forced:
                raise unsupported("response_format", "With tools, it needs a tool_choice other than auto.")
            opening = tool_format.opening * forced
        encode = partial(self._tokenizer.encode_chat, messages, self._loaded.context, options, opening)
        prompt, max_tokens = self._checked("messages", encode), body.max_completion_tokens or body.max_tokens
        generations = partial(self._generations, body, [prompt], max_tokens, body.top_logprobs)
        if not (tools and tool_format):
            return PreparedRequest(generations(constraint))
        reasoning = opens_reasoning(self._tokenizer, prompt)
        return PreparedRequest(
            generations(self._call_constraint(body, tool_format, forced, reasoning), shown=(THINK, END_THINK)),
            partial(ToolCallParser, forced, body.parallel_tool_calls, reasoning),
        )

    def _checked(self, param: str, encode: Callable[[], list[int]], index: int = 0, count: int = 1) -> list[int]:
        try:
            with naming_prompt(index, count):
                self._loaded.check_prompt(tokens := encode())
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
        return self._compile(given.schema_, "response_format", given.strict).copy

    def _compile(self, schema: Mapping[str, Any], param: str, strict: bool, leading_space: bool = False) -> Grammar:
        if not self.vocabulary.allows_grammars:
            raise unsupported(param, "This model's tokenizer allows no grammars.")
        if len(json.dumps(schema)) > limits.SCHEMA_BYTES:
            raise ApiError(400, f"The schema in {param} is over the limit of {limits.SCHEMA_BYTES} bytes.", param)
        try:
            return self.vocabulary.compile(schema, strict, leading_space)
        except DraftwoodError as error:
            raise ApiError(400, f"Cannot use {param}. {error}", param, "invalid_schema") from error

    def _call_constraint(
        self, body: ChatRequest, tool_format: ToolFormat, forced: bool, reasoning: bool
    ) -> _MakeConstraint:
        functions = [tool.function for tool in body.tools]
        if isinstance(choice := body.tool_choice, NamedTool):
            functions = [each for each in functions if each.name == choice.function.name]
            if not functions:
                raise ApiError(400, "tool_choice names a function that is not among the tools.", "tool_choice")
        strict = any(each.strict for each in functions)
        if not forced and not strict:
            return None
        parallel = body.parallel_tool_calls and not isinstance(choice, NamedTool)
        grammar = self._compile(tool_format.schema(functions, parallel, not forced), "tools", strict, not forced)
        return grammar.copy if forced else partial(TriggeredGrammar, grammar, OPEN, self.vocabulary, reasoning)

    def _generations(
        self,
        body: GenerationRequest,
        prompts: list[list[int]],
        max_tokens: int | None,
        logprobs: int | None,
        constraint: _MakeConstraint,
        shown: Sequence[str] = (),
    ) -> list[Generation]:
        if constraint and body.ignore_eos:
            raise unsupported("ignore_eos", "Output that follows a schema must stop at the end token.")
        params = SamplingParams(
            max_tokens=max_tokens,
            logprobs=logprobs,
            logit_bias={int(token): bias for token, bias in (body.logit_bias or {}).items()},
            **{each.name: getattr(body, each.name) for each in fields(SamplingParams) if each.name not in _TRANSLATED},
        )
        params = with_defaults(params, self._defaults.params)
        return [
            self._loaded.generation(prompt, params, choice, constraint() if constraint else None, shown)
            for prompt in prompts
            for choice in range(body.n)
        ]
