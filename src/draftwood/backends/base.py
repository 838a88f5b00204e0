"""The interface that every back end offers.

A network is written once, as a function over `Ops`. PyTorch runs that function on tensors; the native back end
records it once and then runs the recording in one call per pass.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from draftwood.core.arrays import Activations, Floats, Ints
from draftwood.core.pages import MAX_BATCH, PAGE_SIZE, PagePool, pages_for
from draftwood.core.span import Span

Value: TypeAlias = Any  # [rows, width] inside a network
Matrix: TypeAlias = Any  # from `Backend.matrix`
Vector: TypeAlias = Any  # from `Backend.vector`


class Ops(Protocol):
    def embed(self, table: Matrix) -> Value:
        """The table's rows for the span's tokens."""

    def norm(self, x: Value, weight: Vector, eps: float, group: int = 0) -> Value:
        """RMS norm over each run of `group` columns, by default `len(weight)`. The weight repeats along the row."""

    def linear(self, x: Value, matrices: Sequence[Matrix]) -> list[Value]:
        """One product per matrix, bias included."""

    def add(self, a: Value, b: Value) -> Value: ...

    def center(self, x: Value) -> Value:
        """Subtract each row's mean. With `norm`, this makes a layer norm."""

    def silu(self, x: Value) -> Value: ...

    def swiglu(self, gate: Value, up: Value) -> Value: ...

    def gru(self, gates: Sequence[Value], state: Value) -> Value:
        """The next state. `gates` are the input's reset, update and new products, then the state's."""

    def concat(self, parts: Sequence[Value]) -> Value: ...

    def select(self, x: Value) -> Value:
        """Only the span's wanted rows."""

    def store(self, keys: Value, values: Value, layer: int) -> None:
        """Rotate the keys by position, and write both to the rows' cells."""

    def attend(self, queries: Value, layer: int, window: int) -> Value:
        """Rotate the queries and attend to what each row sees, or its last `window` positions if not 0."""


Network: TypeAlias = Callable[..., Sequence[Value]]  # (ops, *inputs) -> outputs


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_dim: int
    frequencies: tuple[float, ...]  # RoPE's, [head_dim / 2]
    rope_scale: float


class Cache(ABC):
    """Keys and values in pages. Memory is committed as pages are first used."""

    def __init__(self, pages: int) -> None:
        cache = weakref.proxy(self)  # a cycle would keep gigabytes until the next collection
        self.pool = PagePool(pages, lambda sources, targets: cache.copy(sources, targets))

    @abstractmethod
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy slots. No target may be the source of a later pair."""


class Program(Protocol):
    def __call__(self, *inputs: Activations, span: Span | None = None, cache: Any = None) -> list[Activations]:
        """Run one pass. A network that neither embeds nor attends needs no span or cache."""


class Top(NamedTuple):
    """Each row's most likely tokens, best first."""

    tokens: Ints  # [rows, count]
    logprobs: Floats
    entropy: Floats  # [rows], in nats, of the whole distribution


class Backend(ABC):
    device: torch.device
    prefill_rows: int  # prompt tokens per pass: enough to run at full speed
    quantizes = False  # whether it has 8-bit kernels

    @abstractmethod
    def describe(self) -> str:
        """The processor and settings that decide this back end's speed."""

    @abstractmethod
    def build_id(self) -> str:
        """Changes whenever the code that runs a pass does."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def weight_bytes(self, stored: torch.dtype, quantize: bool) -> float:
        """Memory per weight, once loaded."""

    def page_bytes(self, shape: CacheShape) -> int:
        return 2 * shape.layers * shape.heads * shape.head_dim * PAGE_SIZE * 4

    @abstractmethod
    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None, quantize: bool = False) -> Matrix:
        """Take a copy of `weight` [outputs, inputs]. A back end with no 8-bit kernels ignores `quantize`."""

    def matrices(self, parts: Iterable[tuple[torch.Tensor, torch.Tensor | None]], quantize: bool) -> list[Matrix]:
        """Weights and biases that multiply the same input, which a back end may store as one."""
        return [self.matrix(weight, bias, quantize) for weight, bias in parts]

    @abstractmethod
    def vector(self, weight: torch.Tensor) -> Vector: ...

    @abstractmethod
    def cache(self, shape: CacheShape, pages: int) -> Cache: ...

    @abstractmethod
    def compile(self, network: Network, input_widths: Sequence[int] = ()) -> Program: ...

    @abstractmethod
    def lookup(self, table: Matrix, ids: Ints) -> Activations:
        """The matrix's rows for a flat array of ids."""

    @abstractmethod
    def stack(self, parts: Sequence[Activations]) -> Activations:
        """The parts' rows, one part after another."""

    @abstractmethod
    def from_host(self, rows: Floats) -> Activations: ...

    @abstractmethod
    def to_host(self, rows: Activations) -> Floats:
        """As float32. Waits for the device."""

    @abstractmethod
    def top_logprobs(self, logits: Activations, count: int, width: int) -> Top:
        """Each row's best `count`, of a softmax over its first `width` columns."""


def cache_pages(backend: Backend, page_bytes: int, context: int, share: float) -> int:
    """Pages for a full batch of full contexts, or as many as fit in `share` of the free memory."""
    return max(1, min(MAX_BATCH * pages_for(context), int(share * backend.free_bytes()) // page_bytes))
