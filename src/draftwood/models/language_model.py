"""The interface of a language model, whether our own decoder or transformers runs it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from draftwood.backends.base import Backend, Matrix, Ops, Value
from draftwood.cache.kv_cache import KVCache
from draftwood.core.arrays import Activations
from draftwood.core.batch import ForwardBatch
from draftwood.models.config import ModelConfig
from draftwood.weights.checkpoint import Checkpoint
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
    checkpoint: Checkpoint | None = None  # None for a model that the caller has loaded
    kv_dtype: str | None = None  # None for the back end's default
    hidden_size = 0  # set if it gives `ModelOutput.hidden`
    # Set to the reason if it cannot verify a tree. It then takes each sequence's tokens in order, and shares no pages.
    plain_only: str | None = None
    capturable = False  # whether its back end's graphs can capture `network`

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

    def check_kernels(self) -> None:  # noqa: B027
        """Called on a target, whose pass decides the output."""

    def close(self) -> None:  # noqa: B027
        """End any processes that it has started."""

    def training_tensors(self) -> tuple[Activations, Activations, Activations]:
        """In PyTorch: the embedding, the LM head (the same tensor if they are tied), and a sample of the head's input.

        A model that runs through transformers gives them. Training reads any other model's from its files.
        """
        raise NotImplementedError

    def network(self, ops: Ops, aux_layers: Sequence[int] = ()) -> list[Value]:
        """The forward pass as a function over `Ops`. A model that is `capturable` has one."""
        raise NotImplementedError
