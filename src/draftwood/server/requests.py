"""From an `InferenceRequest` to validated generations. This runs off the event loop, and touches no engine state."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from draftwood.core.errors import DraftwoodError, PromptTooLong, naming_prompt
from draftwood.core.params import SamplingParams, with_defaults
from draftwood.core.sampling import Constraint
from draftwood.loading.loaded import LoadedModel
from draftwood.server import limits
from draftwood.server.errors import ApiError, invalid_schema, unsupported
from draftwood.server.inference import InferenceRequest, RawPrompts, Structure
from draftwood.text.answer_parser import AnswerParser
from draftwood.text.chat import Chat, ChatError, PreparedChat, prepare_chat
from draftwood.text.output import Generation


@dataclass(frozen=True)
class PreparedRequest:
    params: SamplingParams  # with the operator's defaults
    prompts: list[list[int]]
    generations: list[Generation]  # `params.n` for each prompt
    parsers: Sequence[AnswerParser] = ()  # per generation, in a chat
    echoes: Sequence[str] = ()  # per prompt


@dataclass(frozen=True)
class RequestDefaults:
    """Set on the command line, for what a request leaves out."""

    params: SamplingParams
    template_options: dict[str, Any]
    split_reasoning: bool = False


class RequestPreparer:
    def __init__(self, loaded: LoadedModel, defaults: RequestDefaults) -> None:
        self._loaded, self._tokenizer, self._defaults = loaded, loaded.tokenizer, defaults
        self._vocabulary = loaded.vocabulary

    def prepare(self, request: InferenceRequest) -> PreparedRequest:
        source, params = request.source, with_defaults(request.params, self._defaults.params)
        if isinstance(source, Chat):
            chat = self._chat(source, request.source_param, request.structure)
            generations = self._generations(
                [chat.prompt], request.source_param, params, chat.new_constraint, chat.shown
            )
            return PreparedRequest(params, [chat.prompt], generations, [chat.new_parser() for _ in generations])
        prompts = self._encode(source, request.source_param)
        generations = self._generations(prompts, request.source_param, params, self._grammar(request.structure))
        echoes = [
            each if isinstance(each, str) else self._tokenizer.decode(each, special=not params.skip_special_tokens)
            for each in source.prompts
            if source.echo
        ]
        return PreparedRequest(params, prompts, generations, echoes=echoes)

    def prompt(self, request: InferenceRequest) -> list[int]:
        """The tokens of a request's first prompt, which need not fit in the context."""
        if isinstance(request.source, Chat):
            return self._chat(request.source, request.source_param, request.structure).prompt
        return self._encode(request.source, request.source_param)[0]

    def _encode(self, source: RawPrompts, param: str) -> list[list[int]]:
        prompts = []
        for index, prompt in enumerate(source.prompts):
            with _as_bad_request(param), naming_prompt(index, len(source.prompts)):
                prompts.append(self._tokenizer.encode(prompt, self._loaded.context, source.add_special_tokens))
        return prompts

    def _chat(self, chat: Chat, param: str, structure: Structure | None) -> PreparedChat:
        # A request that says how hard to think overrides the operator's choice of whether to think.
        defaults = {} if chat.reasoning_effort else self._defaults.template_options
        chat = replace(
            chat,
            template_options={**defaults, **chat.template_options},
            split_reasoning=chat.split_reasoning or self._defaults.split_reasoning,
        )
        if structure:
            _require_small(structure.spec, structure.param)
            chat = replace(chat, structure=structure.spec, strict=structure.strict)
        if chat.tool_choice != "none":  # only the tools that become a grammar count
            constrained = [tool for tool in chat.tools if chat.tool_choice != "auto" or tool["function"]["strict"]]
            named = chat.tool_choice["function"]["name"] if isinstance(chat.tool_choice, dict) else None
            functions = (tool["function"] for tool in constrained if named in (None, tool["function"]["name"]))
            _require_small([each.get("parameters") for each in functions], "tools")
        with _as_bad_request(param):
            try:
                return prepare_chat(chat, self._tokenizer, self._loaded.context, lambda: self._vocabulary)
            except ChatError as error:  # it names the fields of chat completions
                names = {"messages": param} | ({"structured_outputs": structure.param} if structure else {})
                name = names.get(error.param, error.param)
                message = str(error) if error.param == "messages" else str(error).replace(error.param, name, 1)
                raise ApiError(400, message, name, error.code) from error

    def _grammar(self, structure: Structure | None) -> Callable[[], Constraint] | None:
        if structure is None:
            return None
        if not self._vocabulary.allows_grammars:
            raise unsupported(structure.param, "This model's tokenizer allows no grammars.")
        _require_small(structure.spec, structure.param)
        try:
            return self._vocabulary.compile_structure(structure.spec, structure.strict).copy
        except DraftwoodError as error:
            raise invalid_schema(structure.param, error) from error

    def _generations(
        self,
        prompts: list[list[int]],
        param: str,
        params: SamplingParams,
        new_constraint: Callable[[], Constraint] | None,
        shown: Collection[str] = (),
    ) -> list[Generation]:
        if new_constraint and params.ignore_eos:
            raise unsupported("ignore_eos", "Output that follows a schema must stop at the end token.")
        for index, prompt in enumerate(prompts):
            with _as_bad_request(param), naming_prompt(index, len(prompts)):
                self._loaded.check_prompt(prompt)
        # A prompt's log-probabilities are sent in one piece, so the limit holds for a stream too.
        if params.prompt_logprobs is not None:
            count = sum(map(len, prompts)) * params.n * (params.prompt_logprobs + 1)
            if count > limits.WHOLE_LOGPROBS:
                message = f"The prompts have over {limits.WHOLE_LOGPROBS:,} log-probabilities. Ask for fewer at once."
                raise ApiError(400, message, param)
        return [
            self._loaded.generation(prompt, params, choice, new_constraint() if new_constraint else None, shown)
            for prompt in prompts
            for choice in range(params.n)
        ]


def _require_small(schema: object, param: str) -> None:
    if len(json.dumps(schema)) > limits.SCHEMA_BYTES:
        raise ApiError(400, f"The schema in {param} is over the limit of {limits.SCHEMA_BYTES} bytes.", param)


@contextmanager
def _as_bad_request(param: str) -> Iterator[None]:
    try:
        yield
    except DraftwoodError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise ApiError(400, str(error), param, code) from error
