"""The fields that every generating route takes: sampling, stopping and structured output."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StringConstraints

from draftwood.core.errors import DraftwoodError
from draftwood.core.params import SamplingParams
from draftwood.core.structure import CONSTRAINING, checked_structure
from draftwood.server import limits
from draftwood.server.bodies.base import Body, Items, Parts, Refused, RequestBody, TextPart, TokenId
from draftwood.server.errors import ApiError, invalid_schema, unsupported
from draftwood.server.inference import InferenceRequest, Structure

StopString = Annotated[str, StringConstraints(min_length=1, max_length=limits.STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Field(max_length=limits.STOP_STRINGS)]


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
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    # llama.cpp's spelling, with the type json_object.
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


def structure(param: str, given: dict[str, Any], strict: bool = True) -> Structure:
    try:
        return Structure(checked_structure(given), strict, param)
    except DraftwoodError as error:
        raise invalid_schema(param, error) from error


class GenerationRequest(RequestBody):
    harmless: ClassVar[tuple[str, ...]] = ("priority", "request_id", "guided_decoding_backend")
    refused: ClassVar[Refused] = {
        "n": (1,),
        "best_of": (1,),
        "moderation": (),
        # vLLM's.
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "logits_processors": ([],),
        "truncate_prompt_tokens": (),
        "include_stop_str_in_output": (False,),
        "spaces_between_special_tokens": (True,),
        "return_tokens_as_token_ids": (False,),
        "return_token_ids": (False,),
        "guided_whitespace_pattern": (),
        "structural_tag": (),
        "prompt_embeds": (),
        "thinking_token_budget": (),
        "include_reasoning": (True,),
        "chat_template": (),
        "documents": ([],),
    }
    stream: bool = False
    logit_bias: dict[Annotated[str, StringConstraints(pattern="^[0-9]{1,9}$")], float] | None = None
    prediction: PredictionContent | str | None = None
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older spellings of `structured_outputs`.
    guided_json: dict[str, Any] | str | None = None
    guided_choice: Items[str] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    # These go to `SamplingParams` as they are.
    stop: StopString | StopStrings | None = None
    max_tokens: int | None = Field(None, ge=0)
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
    # These cannot change an answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool = False
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None

    @property
    def choices_per_prompt(self) -> int:
        return 1

    @abstractmethod
    def translate(self) -> InferenceRequest: ...

    def _params(self, **own: Any) -> SamplingParams:
        """`own` are the parameters that a route spells in its own way."""
        prediction = self.prediction.text if isinstance(self.prediction, PredictionContent) else self.prediction
        shared = GenerationRequest.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        translated: dict[str, Any] = {
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()},
            "prediction": prediction or None,
            "structured_outputs": None,
        }
        return SamplingParams(**{name: getattr(self, name) for name in shared} | translated | own)

    def _structure(self, own: Structure | None) -> Structure | None:
        """`own` comes from the route's own field for an output format."""
        found = [own] if own else []
        if self.structured_outputs and (given := self.structured_outputs.model_dump(by_alias=True, exclude_none=True)):
            found.append(structure("structured_outputs", given))
        for kind in ("json", "choice", "regex", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                found.append(structure(f"guided_{kind}", {kind: value}))
        if len(found) > 1:
            raise ApiError(400, f"Give only one of {found[0].param} and {found[1].param}.", found[1].param)
        return found[0] if found else None


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class ChoicesRequest(GenerationRequest):
    """What chat completions and completions share."""

    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.CHOICES)
    best_of: int | None = Field(None, ge=1)
    response_format: ResponseFormat = ResponseFormat(type="text")
    prompt_logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)

    @property
    def choices_per_prompt(self) -> int:
        return self.n

    def _params(self, **own: Any) -> SamplingParams:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "Use n, and choose among the answers.")
        return super()._params(**{"n": self.n, "prompt_logprobs": self.prompt_logprobs} | own)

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
