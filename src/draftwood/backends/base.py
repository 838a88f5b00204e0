"""The interface that every back end offers.

A network is written once, as a function over `Ops`. PyTorch runs that function on tensors. The native back end records
it once, and then runs the recording in one call per forward pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from draftwood.cache.kv_cache import KVCache
from draftwood.cache.specs import KVSpec
from draftwood.core.arrays import Activations, Floats, Ints
from draftwood.core.batch import MAX_BATCH, ForwardBatch, pages_for
from draftwood.core.sampler_output import SamplerOutput, SamplingMetadata
from draftwood.weights.formats import StoredTensor, WeightFormat

Value: TypeAlias = Any  # [rows, width] inside a network
Matrix: TypeAlias = Any  # from `Backend.matrix`
Vector: TypeAlias = Any  # from `Backend.vector`
MatrixParts: TypeAlias = tuple[StoredTensor, StoredTensor | None, WeightFormat | None]  # for `Backend.matrix`


@dataclass(frozen=True)
class RopeSpec:
    """Channel i of a head pairs with channel i + head_dim / 2."""

    frequencies: tuple[float, ...]  # [head_dim / 2], in radians per position
    scale: float = 1.0  # on the cosines and sines


class Ops(Protocol):
    def embed(self, table: Matrix) -> Value:
        """The table's rows for the batch's tokens."""

    def norm(self, x: Value, weight: Vector, eps: float, group: int = 0) -> Value:
        """RMS norm over each run of `group` columns, by default `len(weight)`. The weight repeats along the row."""

    def center(self, x: Value) -> Value:
        """Subtract each row's mean. With `norm`, this makes a layer norm."""

    def linear(self, x: Value, matrices: Sequence[Matrix]) -> list[Value]:
        """One product per matrix, bias included."""

    def elementwise(self, name: str, *operands: Value) -> Value:
        """One of the functions in `backends.torch.ops.ELEMENTWISE`, on operands of one shape."""

    def concat(self, parts: Sequence[Value]) -> Value: ...

    def select(self, x: Value) -> Value:
        """Only the rows that need logits."""

    def rope(self, x: Value, spec: RopeSpec) -> Value:
        """Rotate each head by its row's position. Give the result only to `store` or `attend`, which may fuse it."""

    def store(self, keys: Value, values: Value, layer: int) -> None:
        """Write both to the rows' slots in the KV cache."""

    def attend(self, queries: Value, layer: int, scale: float, window: int = 0) -> Value:
        """Attention over the KV cache under the batch's mask, and over the last `window` positions only if not 0."""


Network: TypeAlias = Callable[..., Sequence[Value]]  # (ops, *inputs) -> outputs


class Program(Protocol):
    def __call__(self, *inputs: Activations, batch: ForwardBatch | None = None, cache: Any = None) -> list[Activations]:
        """Run one forward pass. A network that neither embeds nor attends needs no batch or cache."""


class TopLogprobs(NamedTuple):
    """Each row's most likely tokens, best first."""

    tokens: Ints  # [rows, count]
    logprobs: Floats
    entropy: Floats  # [rows], in nats, of the whole distribution


class Backend(ABC):
    device_name: str  # as PyTorch spells it
    prefill_rows: int  # prompt tokens per pass: enough to run at full speed
    quantized_formats: tuple[WeightFormat, ...] = ()  # those that it has kernels for
    kv_dtypes: tuple[str, ...]  # what its KV cache can hold
    row_buckets: tuple[int, ...] = ()  # if any, a pass is padded to one of these sizes and costs what that size does
    warm_up_passes = 0  # of a new shape, before it runs at full speed
    captures_graphs = False  # if so, a drafter can grow a whole tree without returning to the host

    @abstractmethod
    def describe(self) -> str:
        """The processor and settings that decide this back end's speed."""

    @abstractmethod
    def build_id(self) -> str:
        """Changes whenever the code that runs a pass does."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def weight_format(self, encoding: str, quantized: WeightFormat | None = None) -> WeightFormat:
        """How it keeps a matrix of this encoding: as stored or in `quantized` if it has the kernels, else in floats."""

    @abstractmethod
    def matrix(
        self, weight: StoredTensor, bias: StoredTensor | None = None, quantized: WeightFormat | None = None
    ) -> Matrix:
        """Take a copy of `weight` [outputs, inputs], in the format that `weight_format` names."""

    def matrices(self, parts: Iterable[MatrixParts]) -> list[Matrix]:
        """Weights and biases that multiply the same input, which a back end may store as one."""
        return [self.matrix(*each) for each in parts]

    @abstractmethod
    def vector(self, weight: StoredTensor) -> Vector: ...

    @abstractmethod
    def page_bytes(self, specs: Sequence[KVSpec]) -> int: ...

    @abstractmethod
    def cache(self, specs: Sequence[KVSpec], pages: int) -> KVCache:
        """With one spec per layer."""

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
    def top_logprobs(self, logits: Activations, count: int, width: int) -> TopLogprobs:
        """Each row's best `count`, of a softmax over its first `width` columns."""

    def sample(
        self, logits: Activations, requests: Sequence[SamplingMetadata], cache: Any, top_k: int
    ) -> SamplerOutput:
        """`requests` account for the rows of `logits`, in order. `top_k` is the width of the output's `top`."""
        return self.sample_on_host(logits, top_k)

    def sample_on_host(self, logits: Activations, top_k: int) -> SamplerOutput:
        top = self.top_logprobs(logits, top_k, logits.shape[1])[:2] if top_k else None
        return SamplerOutput(self.to_host(logits), top)

    def synchronize(self) -> None:  # noqa: B027
        """Wait until the device has finished its queued work."""

    def padded_rows(self, rows: int) -> int:
        """The rows that a pass over `rows` really computes."""
        return rows

    def for_host_work(self) -> "Backend":
        """The back end for a small network whose inputs and outputs are on the host."""
        return self


def cache_pages(backend: Backend, page_bytes: int, context: int, share: float) -> int:
    """Pages for a full batch of full contexts, or as many as fit in `share` of the free memory."""
    return max(1, min(MAX_BATCH * pages_for(context), int(share * backend.free_bytes()) // page_bytes))
