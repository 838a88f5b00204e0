"""What all bodies share: their types, and the treatment of fields that they do not declare."""

from collections.abc import Container, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from draftwood.server import limits
from draftwood.server.errors import unsupported

_MAX_FIELDS = 256
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
Parts = Annotated[list[Item], Field(max_length=limits.MESSAGES, fail_fast=True)]
TokenId = Annotated[int, Field(ge=0)]
Name = Annotated[str, StringConstraints(min_length=1, max_length=256)]
Harmless = tuple[str, ...]
Refused = Mapping[str, Container[Any]]


class Body(BaseModel):
    """A JSON object at any level of a request. A null counts as a field left out."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)
    # Unsupported fields that would change the answer. Each gets a 400, unless it has one of the neutral values listed.
    refused: ClassVar[Refused] = {}
    # Fields that are known to change nothing, so the log need not name them.
    harmless: ClassVar[Harmless] = ()

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        # Each bad entry would become an error object of its own, and millions of those stall the server.
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"an object is over the limit of {_MAX_FIELDS} fields")
        if isinstance(data.get("logit_bias"), dict | list) and len(data["logit_bias"]) > limits.BIASES:
            raise ValueError(f"logit_bias is over the limit of {limits.BIASES} entries")
        return {key: value for key, value in data.items() if value is not None}

    def drop_undeclared(self, place: tuple[str | int, ...] = ()) -> Iterator[str]:
        """Removes them at every level. Yields the dotted names of the unknown ones, and raises for a refused one."""
        undeclared = self.model_extra or {}
        for name, value in undeclared.items():
            if name in self.refused and value not in self.refused[name]:
                raise unsupported(".".join(map(str, (*place, name))))
            if name not in self.refused and name not in self.harmless:
                yield ".".join(step for step in (*place, name) if isinstance(step, str))
        undeclared.clear()
        for name, value in vars(self).items():
            if isinstance(value, Body):
                yield from value.drop_undeclared((*place, name))
            elif isinstance(value, list) and value and isinstance(value[0], Body):
                for index, item in enumerate(value):
                    yield from item.drop_undeclared((*place, name, index))


class RequestBody(Body):
    _size: int = 0  # in bytes
    _client: bytes = b""  # who sent it, from `Guard`
    model: str | None = None

    def left_out(self) -> Iterator[str]:
        """What the request offers and the server cannot use, such as a hosted tool. The log names each once."""
        return iter(())


class TextPart(Body):
    harmless = ("cache_control", "citations", "prompt_cache_breakpoint")
    type: Literal["text"]
    text: str
