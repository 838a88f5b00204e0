"""What the engine and the drafters ask of a language model, whoever runs it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from draftwood.backends.base import Backend, Cache, Matrix
from draftwood.core.arrays import Activations
from draftwood.core.span import Span
from draftwood.models.config import ModelConfig


@dataclass(frozen=True)
class PassOutput:
    logits: Activations  # [wanted rows, vocabulary]
    features: Activations | None  # [rows, taps * hidden]
    hidden: Activations = None  # [wanted rows, the model's `hidden_size`]: what the head read


class LanguageModel(ABC):
    """Holds weights only. Every request's state is in the cache and the span."""

    name: str
    config: ModelConfig
    backend: Backend
    page_bytes: int
    embedding: Matrix
    hidden_size = 0  # set if it gives `PassOutput.hidden`
    # Set to the reason if it cannot check a tree. It then takes each text in order, and shares no pages.
    plain_only: str | None = None

    @abstractmethod
    def __call__(self, span: Span, cache: Cache, taps: tuple[int, ...] = ()) -> PassOutput: ...

    @abstractmethod
    def new_cache(self, pages: int) -> Cache: ...

    @abstractmethod
    def draft_head(self, quantize: bool) -> Matrix:
        """The head, for a drafter that has none."""

    @abstractmethod
    def identity(self) -> object:
        """Whatever decides this model's speed on its back end."""
