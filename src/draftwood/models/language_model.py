"""The interface of a language model, whether our own decoder or transformers runs it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from draftwood.backends.base import Backend, Matrix, Ops, Value
from draftwood.cache.kv_cache import KVCache
from draftwood.core.arrays import Activations
from draftwood.core.batch import ForwardBatch
from draftwood.models.config import ModelConfig
from draftwood.weights.formats import FLOAT_FORMATS, WeightFormat


@dataclass(frozen=True)
class ModelOutput:
    logits: Activations  # [rows that need logits, vocabulary]
    features: Activations | None  # [rows, layers * hidden]: the auxiliary hidden states of `aux_layers`
    hidden: Activations = None  # [the same rows, the model's `hidden_size`]: the LM head's input


class LanguageModel(ABC):
    """Holds weights only. Every request's state is in the cache and the batch."""

    name: str
    config: ModelConfig
    backend: Backend
    page_bytes: int
    format = FLOAT_FORMATS["float32"]  # of its matrices, on average
    embedding: Matrix
    hidden_size = 0  # set if it gives `ModelOutput.hidden`
    # Set to the reason if it cannot verify a tree. It then takes each sequence's tokens in order, and shares no pages.
    plain_only: str | None = None

    @abstractmethod
    def __call__(self, batch: ForwardBatch, cache: KVCache, aux_layers: tuple[int, ...] = ()) -> ModelOutput: ...

    @abstractmethod
    def new_cache(self, pages: int) -> KVCache: ...

    @abstractmethod
    def draft_head(self, quantized: WeightFormat | None) -> Matrix:
        """The LM head, for a drafter that has none."""

    @abstractmethod
    def identity(self) -> object:
        """Whatever decides this model's speed on its back end."""

    @property
    def failure(self) -> str | None:
        """Why it can run no more passes, if that is so."""
        return None

    def free_bytes(self) -> int:
        """The memory that its cache could take."""
        return self.backend.free_bytes()

    def close(self) -> None:  # noqa: B027
        """End any processes that it has started."""

    def network(self, ops: Ops, aux_layers: Sequence[int] = ()) -> list[Value]:
        """The forward pass as a function over `Ops`. Every model on a back end that captures graphs has one."""
        raise NotImplementedError
