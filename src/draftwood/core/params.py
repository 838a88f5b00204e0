"""What a user asks of one generation."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from draftwood.core.errors import DraftwoodError, brief, unknown

MAX_LOGPROBS = 1024
MAX_CHOICES = 2**14

# Field: (type, minimum, maximum).
_RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (float, 0, math.inf),
    "top_k": (int, -1, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repeat_last_n": (int, 1, math.inf),
    "min_tokens": (int, 0, math.inf),
    "thinking_token_budget": (int, 0, math.inf),
    "n": (int, 1, MAX_CHOICES),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "seed": (int, -(2**63), 2**64 - 1),
}

_STRUCTURE_KINDS = ("json", "choice", "regex", "grammar")
# The keywords of JSON Schema that constrain a value, and those that only describe it.
CONSTRAINING = {"type", "enum", "const", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"}
CONSTRAINING |= {"properties", "patternProperties", "additionalProperties", "minProperties", "maxProperties"}
CONSTRAINING |= {"items", "prefixItems", "minItems", "maxItems", "pattern", "format", "minLength", "maxLength"}
CONSTRAINING |= {"required", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_DESCRIBING = ("title", "description", "default", "examples", "$schema", "$id", "$comment", "$defs", "definitions")


def checked_number(name: str, value: object, kind: type, least: float, most: float) -> Any:
    """`value` as a plain int or float, or an error that says what `name` may be."""
    if isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool):
        try:
            number = kind(value)
            if least <= number <= most and math.isfinite(number):
                return number
        except OverflowError:
            pass
    bounds = f" from {least} to {most}" if most < math.inf else f" of at least {least}" if least > -math.inf else ""
    raise DraftwoodError(f"{name} must be a {'whole ' if kind is int else ''}number{bounds}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. Fields left at None follow the model's generation config."""

    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 or -1 keeps every token
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None  # counts the prompt too
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None  # if set, all three penalties count just this many last tokens, the prompt's too
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None  # None runs to the end token or the context limit
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # alternatives to report beside each chosen token
    seed: int | None = None
    n: int = 1  # choices
    prompt_logprobs: int | None = None  # alternatives to report beside each token of the prompt
    prediction: str | None = None  # a text that the answer will probably resemble
    structured_outputs: Mapping[str, Any] | None = None  # one of json, choice, regex or grammar
    skip_special_tokens: bool = True
    thinking_token_budget: int | None = None  # the reasoning is closed after this many tokens

    def __post_init__(self) -> None:
        checked = {
            name: checked_number(name, value, *limits)
            for name, limits in _RANGES.items()
            if (value := getattr(self, name)) is not None
        }
        if self.max_tokens is not None:  # 0 only scores the prompt
            least = int(self.prompt_logprobs is None)
            checked["max_tokens"] = checked_number("max_tokens", self.max_tokens, int, least, math.inf)
        checked["n"] = checked.get("n", 1)
        for name, default in (("ignore_eos", False), ("skip_special_tokens", True)):
            if (value := getattr(self, name)) not in (True, False, None):
                raise DraftwoodError(f"{name} must be True or False, not {value!r}.")
            checked[name] = default if value is None else bool(value)
        if not isinstance(self.prediction, str | None):
            raise DraftwoodError(f"prediction must be a text, not {type(self.prediction).__name__}.")
        if self.structured_outputs is not None:
            checked["structured_outputs"] = checked_structure(self.structured_outputs)
            if self.ignore_eos:
                raise DraftwoodError("Structured output must stop at the end token. Leave out ignore_eos.")
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise DraftwoodError("logit_bias must map token ids to numbers.")
            checked["logit_bias"] = {
                _token_id("logit_bias", token): checked_number("Each bias in logit_bias", bias, float, -100, 100)
                for token, bias in self.logit_bias.items()
            }
        if self.stop is not None:
            checked["stop"] = _items("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
            if not all(isinstance(text, str) and text for text in checked["stop"]):
                raise DraftwoodError("stop must hold non-empty strings.")
        if self.stop_token_ids is not None:
            tokens = _items("stop_token_ids", self.stop_token_ids)
            checked["stop_token_ids"] = tuple(_token_id("stop_token_ids", token) for token in tokens)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise DraftwoodError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}); lower it.")


def with_defaults(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    unset = {
        field.name: getattr(defaults, field.name) for field in fields(params) if getattr(params, field.name) is None
    }
    if params.max_tokens is not None and unset.get("min_tokens"):
        unset["min_tokens"] = min(unset["min_tokens"], params.max_tokens)
    if params.min_tokens is not None and unset.get("max_tokens"):
        unset["max_tokens"] = max(unset["max_tokens"], params.min_tokens)
    if params.logit_bias is not None and defaults.logit_bias:  # tokens that the model bans stay banned, unless named
        unset["logit_bias"] = {**defaults.logit_bias, **params.logit_bias}
    return replace(params, **unset)


def _token_id(name: str, token: object) -> Any:
    return checked_number(f"Each token id in {name}", token, int, 0, math.inf)


def _items(name: str, values: object) -> tuple[Any, ...]:
    if not isinstance(values, Iterable):
        raise DraftwoodError(f"{name} must be a list, not {values!r}.")
    return tuple(values)


def checked_structure(given: object) -> dict[str, Any]:
    """A dict with one key: `json` and a schema as a dict, `choice` and a tuple of texts, or `regex` or `grammar`."""
    if not isinstance(given, Mapping):
        raise DraftwoodError("structured_outputs must be a dict, such as {'choice': ['yes', 'no']}.")
    wanted = {kind: value for kind, value in given.items() if value is not None}
    if wanted.pop("json_object", False):  # vLLM's spelling
        wanted["json_object" if "json" in wanted else "json"] = {"type": "object"}
    if len(wanted) != 1:
        raise DraftwoodError(f"structured_outputs needs exactly one of {', '.join(_STRUCTURE_KINDS)}.")
    [(kind, value)] = wanted.items()
    if kind not in _STRUCTURE_KINDS:
        raise unknown("key of structured_outputs,", kind, _STRUCTURE_KINDS)
    if kind == "json":
        return {kind: _schema(value)}
    if kind != "choice":
        if not (isinstance(value, str) and value):
            raise DraftwoodError(f"The {kind} in structured_outputs must be a non-empty text.")
        return {kind: value}
    if not (isinstance(value, list | tuple) and value and all(isinstance(each, str) and each for each in value)):
        raise DraftwoodError("The choice in structured_outputs must be a list of non-empty texts.")
    return {kind: tuple(value)}


def _schema(given: Any) -> dict[str, Any]:
    try:
        given = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        given = json.loads(given) if isinstance(given, str) else given
        schema = json.loads(json.dumps(given, allow_nan=False))
    except Exception as error:  # pydantic raises its own
        raise DraftwoodError(f"Cannot read the JSON schema: {brief(error)}.") from error
    if not isinstance(schema, dict):
        raise DraftwoodError("A JSON schema must be an object or a pydantic class.")
    if CONSTRAINING.isdisjoint(schema) and (others := [key for key in schema if key not in _DESCRIBING]):
        remedy = (
            'Give only its "schema".' if "schema" in schema else 'Give it a "type", and its fields in "properties".'
        )
        raise DraftwoodError(f"The JSON schema would allow any JSON, despite its key {others[0][:40]!r}. {remedy}")
    return schema
