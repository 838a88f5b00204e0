"""A model's architecture, in the one form that the rest of Draftwood reads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from draftwood.cache.specs import KVSpec
from draftwood.core.errors import DraftwoodError, Unsupported, brief
from draftwood.models.layers import LayerConfig

MAX_SIZE = 2**24
MAX_LAYERS = 4096
MAX_CONTEXT = 2**29


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    context: int
    eps: float  # of the final norm
    tied_head: bool
    stored: str  # the checkpoint's encoding
    wrapped: bool = False  # transformers runs it, and `layers` only guides the sizes of a new drafter

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def parameters(self) -> int:
        """The weights that a pass reads: the layers and the LM head. An estimate, if the model is `wrapped`."""
        shapes = (shape for layer in self.layers for shape in layer.shapes("").values())
        return sum(map(math.prod, shapes)) + self.vocab_size * self.hidden_size

    @property
    def cache_specs(self) -> list[KVSpec]:
        return [layer.cache_spec for layer in self.layers]

    @property
    def sizes(self) -> list[object]:
        """Those that decide speed, as JSON values."""
        return [self.vocab_size, *(layer.sizes for layer in self.layers)]


@contextmanager
def reading_config(name: str, source: str = "config.json") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a config can hold anything, and transformers raises many unrelated types
        cause = brief(error if isinstance(error, DraftwoodError) else error.__cause__ or error)
        kind = Unsupported if isinstance(error, Unsupported) else DraftwoodError
        raise kind(f"Cannot use the {source} of {name}: {cause}.") from error
