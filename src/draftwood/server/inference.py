"""The one request that every route's body is translated into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from draftwood.core.params import SamplingParams
from draftwood.text.chat import Chat

Json = dict[str, Any]


@dataclass(frozen=True)
class Structure:
    """What the answer must conform to."""

    spec: Mapping[str, Any]  # from `checked_structure`
    strict: bool  # whether a schema keyword that cannot be enforced is an error
    param: str  # the field that asked for it


@dataclass(frozen=True)
class RawPrompts:
    """Texts or token ids, which no chat template touches."""

    prompts: Sequence[str | list[int]]
    add_special_tokens: bool = True
    echo: bool = False


@dataclass(frozen=True)
class InferenceRequest:
    source: Chat | RawPrompts
    source_param: str  # the field that it came from
    params: SamplingParams = field(default_factory=SamplingParams)
    structure: Structure | None = None
