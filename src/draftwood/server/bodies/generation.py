"""The fields that every generating route takes: sampling, stopping and structured output."""

import secrets
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, StringConstraints, model_validator

from draftwood.core.errors import DraftwoodError
from draftwood.core.params import CONSTRAINING, SamplingParams, checked_structure
from draftwood.server import limits
from draftwood.server.bodies import foreign_fields
from draftwood.server.bodies.base import Body, Harmless, Item, Items, Parts, Refused, RequestBody, TextPart, TokenId
from draftwood.server.errors import ApiError, invalid_schema, unsupported
from draftwood.server.requests import InferenceRequest, RawPrompts, Structure
from draftwood.text.chat import Chat

StopString = Annotated[str, StringConstraints(min_length=1, max_length=limits.STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Field(max_length=limits.STOP_STRINGS)]
_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}  # with neutral values
_LLAMA_CPP_WINDOW = 64  # its default for `repeat_last_n`


def _pairs_as_mapping(given: object) -> object:
    """llama.cpp also takes `logit_bias` as a list of pairs."""
    if isinstance(given, list) and all(isinstance(each, list) and len(each) == 2 for each in given):
        return {repr(token): bias for token, bias in given}
    return given


Biases = Annotated[
    dict[Annotated[str, StringConstraints(pattern="^[0-9]{1,9}$")], float], BeforeValidator(_pairs_as_mapping)
]
# llama.cpp's -1 sets no limit.
TokenLimit = Annotated[int | None, Field(ge=-1), AfterValidator(lambda count: None if count == -1 else count)]


class PredictionContent(Body):
    type: str = "content"
    content: str | Parts[TextPart] = ""

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StructuredOutputs(Body):
    harmless = ("disable_fallback", "disable_any_whitespace")
    refused: ClassVar[Refused] = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_additional_properties": (False,),
        **dict.fromkeys(("choices", "schema", "json_schema"), ()),  # mistaken for `choice` and `json`
    }
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    choice: Items[str] | None = None
    regex: str | None = None
    grammar: str | None = None


class JsonSchema(Body):
    # A schema that was put here instead of under `schema` would be lost.
    refused: ClassVar[Refused] = dict.fromkeys((*CONSTRAINING, "json_schema"), ())
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")
    strict: bool = False  # if not, keywords that cannot be enforced are ignored


class ResponseFormat(Body):
    refused: ClassVar[Refused] = {"strict": (False,), **dict.fromkeys(CONSTRAINING, ())}  # these belong further in
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    # llama.cpp's spelling, with the type json_object.
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


def structure(param: str, given: dict[str, Any], strict: bool = True) -> Structure:
    try:
        return Structure(checked_structure(given), strict, param)
    except DraftwoodError as error:
        raise invalid_schema(param, error) from error


def agreed(param: str, value: Item | None, usual: Item | None) -> Item | None:
    """The setting that `param` and the field with the usual spelling give. None is a field left out."""
    if None not in (value, usual) and value != usual:
        raise ApiError(400, f"{param} is {value}, but another field sets the same to {usual}. Give only one.", param)
    return usual if value is None else value


class GenerationRequest(RequestBody):
    harmless: ClassVar[Harmless] = foreign_fields.HARMLESS
    refused = foreign_fields.REFUSED
    stream: bool = False
    logit_bias: Biases | None = None
    prediction: PredictionContent | str | None = None
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older spellings of `structured_outputs`.
    guided_json: dict[str, Any] | str | None = None
    guided_choice: Items[str] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    # llama.cpp's spellings.
    grammar: str = ""
    json_schema: dict[str, Any] | None = None
    n_predict: TokenLimit = None
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: int | None = Field(None, ge=-1)  # how many tokens the penalties look at; -1 is all of them
    # These go to `SamplingParams` as they are.
    stop: StopString | StopStrings | None = None
    max_tokens: TokenLimit = None
    thinking_token_budget: TokenLimit = None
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
    skip_special_tokens: bool = True
    seed: int | None = None
    # These say whose cached prefixes the request may reuse.
    cache_salt: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    # These cannot change an answer.
    metadata: dict[str, Any] | None = None
    store: bool = False
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _without_idle_samplers(self) -> Self:
        undeclared = self.model_extra or {}
        for sampler, (setting, off) in foreign_fields.SWITCHED_OFF.items():
            if undeclared.get(setting) in off:
                undeclared.pop(sampler, None)
        return self

    @property
    def choices_per_prompt(self) -> int:
        return 1

    @abstractmethod
    def translate(self) -> InferenceRequest: ...

    def _request(
        self, source: Chat | RawPrompts, source_param: str, params: SamplingParams, own: Structure | None
    ) -> InferenceRequest:
        """`own` comes from the route's own field for an output format."""
        user = self.user, self.safety_identifier
        return InferenceRequest(source, source_param, params, self._structure(own), self.cache_salt, user, self.stream)

    def _params(self, **own: Any) -> SamplingParams:
        """`own` are the parameters that a route spells in its own way."""
        prediction = self.prediction.text if isinstance(self.prediction, PredictionContent) else self.prediction
        shared = GenerationRequest.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        translated: dict[str, Any] = {
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()},
            "prediction": prediction or None,
            "structured_outputs": None,
        }
        if self.seed == -1:  # llama.cpp's and vLLM's request for a random one
            translated["seed"] = secrets.randbits(63)
        given = {name: getattr(self, name) for name in shared} | translated | self._penalties() | own
        given["max_tokens"] = agreed("n_predict", self.n_predict, given["max_tokens"])
        return SamplingParams(**given)

    def _penalties(self) -> dict[str, Any]:
        penalties = {name: getattr(self, name) for name in _PENALTIES}
        penalties["repetition_penalty"] = agreed("repeat_penalty", self.repeat_penalty, self.repetition_penalty)
        window = self.repeat_last_n
        if window is None and self.repeat_penalty not in (None, 1) and self.repetition_penalty is None:
            window = _LLAMA_CPP_WINDOW
        return (_PENALTIES if window == 0 else penalties) | {"repeat_last_n": None if window in (0, -1) else window}

    def _structure(self, own: Structure | None) -> Structure | None:
        found = [own] if own else []
        if self.structured_outputs and (given := self.structured_outputs.model_dump(by_alias=True, exclude_none=True)):
            found.append(structure("structured_outputs", given))
        for kind in ("json", "choice", "regex", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                found.append(structure(f"guided_{kind}", {kind: value}))
        if self.grammar:
            found.append(structure("grammar", {"grammar": self.grammar}))
        # Some clients always send both fields, empty. Alone, an empty schema asks for any object.
        if self.json_schema or (self.json_schema is not None and "grammar" not in self.model_fields_set):
            found.append(structure("json_schema", {"json": self.json_schema or {"type": "object"}}, strict=False))
        if len(found) > 1:
            raise ApiError(400, f"Give only one of {found[0].param} and {found[1].param}.", found[1].param)
        return found[0] if found else None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's: every chunk with output has the usage so far
    include_obfuscation: bool = False


class ChoicesRequest(GenerationRequest):
    """What chat completions and completions share."""

    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    max_completion_tokens: TokenLimit = None
    n_probs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)  # llama.cpp's way to ask for log-probabilities
    best_of: int | None = Field(None, ge=1)
    response_format: ResponseFormat = ResponseFormat(type="text")
    prompt_logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)

    @property
    def choices_per_prompt(self) -> int:
        return self.n

    def _params(self, **own: Any) -> SamplingParams:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "Use n, and choose among the answers.")
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super()._params(**{"n": self.n, "prompt_logprobs": self.prompt_logprobs, "max_tokens": limit} | own)

    def _response_format(self) -> Structure | None:
        wanted = self.response_format
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise ApiError(
                400, "Give response_format.json_schema if its type is json_schema, and only then.", "response_format"
            )
        if wanted.schema_ is not None:
            if wanted.type != "json_object":
                raise ApiError(400, "Give response_format.schema only if its type is json_object.", "response_format")
            return structure("response_format", {"json": wanted.schema_}, strict=False)
        return json_format("response_format", wanted.type, wanted.json_schema or JsonSchema())


def json_format(param: str, kind: str, given: JsonSchema) -> Structure | None:
    """`kind` is the type of one of OpenAI's formats."""
    if kind == "text":
        return None
    return structure(param, {"json": given.schema_ if kind == "json_schema" else {"type": "object"}}, given.strict)
