"""The one request that every route's body is translated into, and its way through the `InputProcessor`.

The server adds its defaults, its limits and the names of its fields. This runs off the event loop.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from draftwood.core.errors import DraftwoodError, PromptTooLong, naming_prompt
from draftwood.core.params import SamplingParams, with_defaults
from draftwood.core.sampling import Constraint
from draftwood.engine.prefixes import Scope
from draftwood.loading.loaded import LoadedModel
from draftwood.processing.input import InputProcessor
from draftwood.processing.output import OutputProcessor
from draftwood.server import limits
from draftwood.server.errors import ApiError, invalid_schema, unsupported
from draftwood.text.chat import Chat, ChatError, PreparedInput
from draftwood.text.infill import Infill
from draftwood.text.worker import checkpoint


@dataclass(frozen=True)
class Structure:
    """What the answer must conform to."""

    spec: Mapping[str, Any]  # from `checked_structure`
    strict: bool  # whether a schema keyword that cannot be enforced is an error
    param: str  # the field that asked for it


@dataclass(frozen=True)
class RawPrompts:
    """Texts or token ids, which no chat template touches."""

    prompts: Sequence[str | list[int] | Infill]
    add_special_tokens: bool = True
    echo: bool = False


@dataclass(frozen=True)
class InferenceRequest:
    source: Chat | RawPrompts
    source_param: str  # the field that it came from
    params: SamplingParams = field(default_factory=SamplingParams)
    structure: Structure | None = None
    # These say whose cached prefixes the request may reuse.
    cache_salt: str | None = None
    user: tuple[str | None, str | None] = (None, None)  # the body's `user` and `safety_identifier`
    streamed: bool = False
    # If given, the message for a prompt that does not fit, with `tokens` and `most` to fill in.
    overflow_message: str | None = None


@dataclass(frozen=True)
class PreparedRequest:
    params: SamplingParams  # with the operator's defaults
    prompts: list[list[int]]
    outputs: OutputProcessor  # with `params.n` generations for each prompt
    echoes: Sequence[str]  # per prompt, if they were asked for


@dataclass(frozen=True)
class RequestDefaults:
    """Set on the command line, for what a request leaves out."""

    params: SamplingParams
    template_options: dict[str, Any]
    split_reasoning: bool = False


class ServerInputs:
    """One request's steps through the `InputProcessor`, with a check of the server's limits after each."""

    def __init__(self, loaded: LoadedModel, defaults: RequestDefaults, request: InferenceRequest) -> None:
        self._loaded, self._defaults, self._request = loaded, defaults, request
        self._processor = InputProcessor(loaded)
        self._params = with_defaults(request.params, defaults.params)

    def prepare(self, client: bytes, markers: set[int]) -> PreparedRequest:
        """`client` stands for the sender's key and address. It and `markers` make the request's `Scope`."""
        request, params = self._request, self._params
        source = request.source
        echoes: list[str] = []
        if isinstance(source, Chat):
            # A prompt that cannot fit is counted to its end only for a client that needs the count.
            limit = max(self._loaded.context, limits.TOKENIZER_TOKENS if request.overflow_message else 0)
            inputs = [self._chat(source, limit)]
            prompts = self._checked([inputs[0].prompt], 1)
        else:
            prompts = self._checked(self._encode(source, self._loaded.context), len(source.prompts))
            if isinstance(first := source.prompts[0], Infill):
                params = self._for_infill(first)
            echoes = self._echoes(source) if source.echo else []
            new_constraint = self._grammar(request.structure) if request.structure else None
            inputs = [PreparedInput(prompt, new_constraint) for prompt in prompts]
        if inputs[0].new_constraint and params.ignore_eos:
            raise unsupported("ignore_eos", "Output that follows a schema must stop at the end token.")
        generations = [choice for each in inputs for choice in self._processor.generations(each, params, parsed=True)]
        owner = hashlib.sha256(client + json.dumps([request.cache_salt, request.user]).encode()).digest()
        for generation in generations:
            generation.request.restrict(Scope(owner, markers), shares_memory=bool(request.cache_salt))
        return PreparedRequest(
            params, prompts, OutputProcessor(self._loaded.tokenizer, generations, request.streamed), echoes
        )

    def first_prompt(self, limit: int) -> list[int]:
        """Its tokens, which need not fit in the context."""
        source = self._request.source
        return self._chat(source, limit).prompt if isinstance(source, Chat) else next(self._encode(source, limit))

    def _encode(self, source: RawPrompts, limit: int) -> Iterator[list[int]]:
        shared: dict[int, int] = {}  # one object for each id, which takes a fifth of the memory
        for index, prompt in enumerate(source.prompts):
            with self._as_bad_request(), naming_prompt(index, len(source.prompts)):
                if isinstance(prompt, Infill):
                    tokens = self._loaded.infill_format.encode(prompt, limit)
                else:
                    tokens = self._loaded.tokenizer.encode(prompt, limit, source.add_special_tokens)
            yield list(map(shared.setdefault, tokens, tokens))

    def _for_infill(self, infill: Infill) -> SamplingParams:
        """The answer ends at any of the format's tokens, and the suffix is drafted from as a prediction is."""
        params = self._params
        ends = [] if params.ignore_eos else self._loaded.infill_format.end_tokens
        prediction = params.prediction or infill.suffix or None
        return replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *ends], prediction=prediction)

    def _checked(self, prompts: Iterable[list[int]], count: int) -> list[list[int]]:
        """It reads no further than the first prompt that is past a limit."""
        param, params = self._request.source_param, self._params
        most = max(limits.PROMPT_TOKENS, self._loaded.context)
        checked = []
        total = 0
        for index, prompt in enumerate(prompts):
            with self._as_bad_request(), naming_prompt(index, count):
                self._processor.check_prompt(prompt)
            total += len(prompt) * params.n
            if total > most:
                message = f"n times the prompts' tokens is over the limit of {most:,}. Split the request."
                raise ApiError(400, message, param)
            # A prompt's log-probabilities are sent in one piece, so the limit holds for a stream too.
            if params.prompt_logprobs is not None and total * (params.prompt_logprobs + 1) > limits.WHOLE_LOGPROBS:
                message = f"The prompts have over {limits.WHOLE_LOGPROBS:,} log-probabilities. Ask for fewer at once."
                raise ApiError(400, message, param)
            checkpoint(heavy=total > limits.HEAVY_BYTES)
            checked.append(prompt)
        return checked

    def _echoes(self, source: RawPrompts) -> list[str]:
        echoes: list[str] = []
        special = not self._params.skip_special_tokens
        for each in (each for each in source.prompts if not isinstance(each, Infill)):
            echoes.append(each if isinstance(each, str) else self._loaded.tokenizer.decode(each, special))
            if sum(map(len, echoes)) * self._params.n > limits.ECHO_CHARACTERS:
                message = f"The echo is over the limit of {limits.ECHO_CHARACTERS:,} characters. Split the request."
                raise ApiError(400, message, "echo")
        return echoes

    def _chat(self, chat: Chat, limit: int) -> PreparedInput:
        param, structure = self._request.source_param, self._request.structure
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
            constrained = [tool for tool in chat.tools if chat.forces_call or tool["function"]["strict"]]
            named = chat.tool_choice["function"]["name"] if isinstance(chat.tool_choice, dict) else None
            functions = (tool["function"] for tool in constrained if named in (None, tool["function"]["name"]))
            _require_small([each.get("parameters") for each in functions], "tools")
        with self._as_bad_request():
            try:
                return self._processor.prepare_chat(chat, limit)
            except ChatError as error:  # it names the fields of chat completions
                names = {"messages": param} | ({"structured_outputs": structure.param} if structure else {})
                name = names.get(error.param, error.param)
                message = str(error) if error.param == "messages" else str(error).replace(error.param, name, 1)
                raise ApiError(400, message, name, error.code) from error

    def _grammar(self, structure: Structure) -> Callable[[], Constraint]:
        if not self._loaded.vocabulary.allows_grammars:
            raise unsupported(structure.param, "This model's tokenizer allows no grammars.")
        _require_small(structure.spec, structure.param)
        try:
            return self._processor.compile_structure(structure.spec, structure.strict)
        except DraftwoodError as error:
            raise invalid_schema(structure.param, error) from error

    @contextmanager
    def _as_bad_request(self) -> Iterator[None]:
        request = self._request
        try:
            yield
        except PromptTooLong as error:
            own = request.overflow_message
            message = own.format(tokens=error.tokens, most=self._loaded.context - 1) if own else str(error)
            raise ApiError(400, message, request.source_param, "context_length_exceeded") from error
        except DraftwoodError as error:
            raise ApiError(400, str(error), request.source_param) from error


def _require_small(schema: object, param: str) -> None:
    if len(json.dumps(schema)) > limits.SCHEMA_BYTES:
        raise ApiError(400, f"The schema in {param} is over the limit of {limits.SCHEMA_BYTES} bytes.", param)
