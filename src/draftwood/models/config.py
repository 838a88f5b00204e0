"""A model's architecture, in the one form that the rest of Draftwood reads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from draftwood.backends.base import Ops, Value
from draftwood.cache.specs import CacheSpec, common_spec
from draftwood.core.errors import DraftwoodError, Unsupported, brief
from draftwood.models.layers import LayerConfig
from draftwood.models.loader import Loader, TensorShapes

MAX_SIZE = 2**24
MAX_LAYERS = 4096
MAX_CONTEXT = 2**29


class LayerInputs(Protocol):
    def __call__(self, ops: Ops, embedded: Value) -> list[Value]:
        """A further input for each layer's `mlp_block`."""


class LayerInputsConfig(Protocol):
    @property
    def tables(self) -> tuple[str, ...]:
        """Its tensors that have a row for each token."""

    def shapes(self) -> TensorShapes: ...

    def build(self, load: Loader) -> LayerInputs: ...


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
    llama_like: bool = True  # whether a draft network can take over the RoPE settings of its config.json
    embedding_scale: float = 1.0
    logit_softcap: float = 0.0  # if set, the logits are softcap * tanh(logits / softcap)
    layer_inputs: LayerInputsConfig | None = None
    mtp_layer: LayerConfig | None = None  # that of its multi-token prediction head, if the checkpoint has one
    unadaptable_modules: tuple[str, ...] = ()  # ends of module names; stored in another form than an adapter expects
    multimodal: bool = False  # its checkpoint also holds other networks, which are left out
    module_names: Mapping[str, str] = field(default_factory=dict)  # the checkpoint's -> Llama's, where they differ

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def parameters(self) -> int:
        """The weights that a token's pass reads: the layers and the LM head. An estimate, if the model is `wrapped`."""
        return sum(layer.parameters for layer in self.layers) + self.vocab_size * self.hidden_size

    @property
    def has_static_shapes(self) -> bool:
        """Whether CUDA graphs can capture it."""
        return common_spec(self.cache_specs) is not None and not any(layer.experts for layer in self.layers)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [layer.cache_spec for layer in self.layers]

    @property
    def sizes(self) -> list[object]:
        """The sizes that decide its speed, as JSON values."""
        return [self.vocab_size, *(layer.sizes for layer in self.layers)]

    def shard(self, ranks: int) -> "ModelConfig":
        """With the layers that each rank runs under tensor parallelism. Raises if a size does not divide."""
        return replace(self, layers=tuple(layer.shard(ranks) for layer in self.layers))


@contextmanager
def reading_config(name: str, source: str = "config.json") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a config can hold anything, and transformers raises many unrelated types
        cause = brief(error if isinstance(error, DraftwoodError) else error.__cause__ or error)
        kind = Unsupported if isinstance(error, Unsupported) else DraftwoodError
        raise kind(f"Cannot use the {source} of {name}: {cause}.") from error
