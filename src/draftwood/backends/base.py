"""The interface that every back end offers.

A network is written once, as a function over `Ops`. PyTorch runs that function on tensors. The native back end records
it once, and then runs the recording in one call per forward pass.
"""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from draftwood.cache.kv_cache import KVCache
from draftwood.cache.specs import CacheSpec, StateSpec
from draftwood.core.arrays import Activations, Floats, Ints
from draftwood.core.batch import MAX_BATCH, ForwardBatch, pages_for
from draftwood.core.sampling import SamplerOutput, SamplingMetadata, log_sum_exp
from draftwood.weights.formats import StoredTensor, WeightFormat

Value: TypeAlias = Any  # [rows, width] inside a network
Matrix: TypeAlias = Any  # from `Backend.matrix`
Vector: TypeAlias = Any  # from `Backend.vector`
MatrixParts: TypeAlias = tuple[StoredTensor, StoredTensor | None, WeightFormat | None]  # for `Backend.matrix`
CACHE_SHARE = 0.6  # the most of the free memory that the target's KV cache takes
OUTPUT_BLOCK = 32  # neighbouring outputs of a matrix that `Backend.linear_blocks` takes together


@dataclass(frozen=True)
class RopeSpec:
    """Channel i of a head pairs with channel i + len(frequencies). The channels after those pairs are not rotated."""

    frequencies: tuple[float, ...]  # in radians per position
    head_dim: int
    scale: float = 1.0  # on the cosines and sines
    # The scale is also multiplied by 1 + growth * log(1 + position // growth_interval).
    growth: float = 0.0
    growth_interval: int = 1
    position_offset: int = 0  # added to each row's position


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer attends, within the batch's mask."""

    scale: float  # on the scores
    window: int = 0  # unless it is 0, keys that are this many positions away or more are hidden
    causal: bool = False  # whether later keys are hidden even under a bidirectional mask
    softcap: float = 0.0  # if set, each score becomes softcap * tanh(score / softcap)
    sinks: Vector | None = None  # for each query head, a score that joins the softmax and has no value
    output_width: int = 0  # of all heads together, if values are not as wide as keys


@dataclass(frozen=True)
class SparseSpec:
    """A row sees only its best whole groups of positions, and the unfinished group that it is in.

    A group's score is the sum, over the row's index queries, of relu(query @ the key at the group's last position).
    Of equal scores, the earlier group wins.
    """

    layer: int  # the part of the KV cache that has those keys, in one head
    group_size: int
    groups: int


@dataclass(frozen=True)
class Router:
    """How a row's logits choose its experts and their weights."""

    top_k: int
    normalize: bool  # whether the chosen experts' scores are made to add up to 1
    scales: Vector  # on each expert's weight
    sigmoid: bool = False  # whether the scores are the logits' sigmoids, and not their softmax
    bias: Vector | None = None  # added to sigmoid scores for choosing the experts, but not for weighting them
    # The experts form groups, which are ranked by their two best scores. Only those of the best groups are chosen.
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Experts:
    matrices: Sequence[Sequence[Matrix]]  # each expert's gate if any, up and down. Like ones are loaded together
    activation: str  # an element-wise function of the products before the down


@dataclass(frozen=True)
class DeltaHeads:
    """The heads of a Gated DeltaNet or Mamba-2 layer. The last three fields have an entry for each value head."""

    key_dim: int
    key_heads: Sequence[int]  # the query and key head that it uses
    decay_rates: Vector  # its state decays by exp(-rate * softplus(decay input + bias))
    decay_biases: Vector


class Ops(Protocol):
    def embed(self, table: Matrix) -> Value:
        """The table's rows for the batch's tokens."""

    def norm(self, x: Value, weight: Vector, eps: float, group: int = 0) -> Value:
        """RMS norm over each run of `group` columns, by default `len(weight)`. The weight repeats along the row."""

    def scale(self, x: Value, weight: Vector) -> Value:
        """Multiply by the weight, which repeats along the row."""

    def gate_rows(self, x: Value, gate: Value) -> Value:
        """Multiply each row by the sigmoid of the gate, which has one column."""

    def scale_by_rms(self, x: Value, like: Value) -> Value:
        """Multiply each row by the root mean square of that row of `like`."""

    def center(self, x: Value) -> Value:
        """Subtract each row's mean. With `norm`, this makes a layer norm."""

    def linear(self, x: Value, matrices: Sequence[Matrix]) -> list[Value]:
        """One product per matrix, bias included."""

    def linear_by_head(self, x: Value, matrices: Sequence[Matrix], kept: int) -> Value:
        """Each head of a row times its own matrix, but for its first `kept` columns, which stay in front as they are.

        The matrices come from one call of `Backend.matrices`.
        """

    def route(self, logits: Value, router: Router) -> tuple[Value, Value]:
        """The ids of each row's best experts, best first, and their weights."""

    def experts(self, x: Value, ids: Value, weights: Value, experts: Experts) -> Value:
        """The weighted sum of each row's experts."""

    def elementwise(self, name: str, *operands: Value) -> Value:
        """One of the functions in `backends.torch.ops.ELEMENTWISE`, on operands of one shape."""

    def concat(self, parts: Sequence[Value]) -> Value: ...

    def split(self, x: Value, widths: Sequence[int]) -> list[Value]:
        """Cut each row into parts. If the widths add up to less than the row, they repeat along it."""

    def select(self, x: Value) -> Value:
        """Only the rows that need logits."""

    def rope(self, x: Value, spec: RopeSpec) -> Value:
        """Rotate each head by its row's position. Give the result only to `store` or `attend`, which may fuse it."""

    def store(self, keys: Value, values: Value, layer: int) -> None:
        """Write both to the rows' slots in the KV cache."""

    def attend(self, queries: Value, layer: int, spec: AttentionSpec) -> Value:
        """Attention over that layer's part of the KV cache."""

    def sparse_attend(
        self, queries: Value, index_queries: Value, layer: int, spec: AttentionSpec, sparse: SparseSpec
    ) -> Value:
        """`attend`, over the positions that the index queries choose. Beyond the dense range, it reads the host."""

    def on_host(self, x: Value, function: Callable[[Floats], Floats], width: int) -> Value:
        """A NumPy function that treats each row alone, for data that stays on the host."""

    def convolve(self, x: Value, weight: Vector, bias: Vector) -> Value:
        """A causal convolution of each channel, over a row and its ancestors. The weight is [channels][kernel].

        This and the next two keep a recurrent state. Each call takes the next part of the sequence's.
        """

    def delta_rule(
        self, queries: Value, keys: Value, values: Value, decay_inputs: Value, beta_inputs: Value, heads: DeltaHeads
    ) -> Value:
        """For each token and head: S *= decay; S += key * sigmoid(beta input) * (value - key @ S); output query @ S."""

    def state_space(self, queries: Value, keys: Value, values: Value, decay_inputs: Value, heads: DeltaHeads) -> Value:
        """Mamba-2's C, B and x: S *= decay; S += key * softplus(decay input + bias) * value; output query @ S."""

    def shift_rows(self, x: Value, first: Value, block_size: int) -> Value:
        """In each run of `block_size` rows: zeros, the first row of `first`, and then x's from the second on."""

    def block_convolve(self, x: Value, dynamic_weight: Value, weight: Vector, block_size: int) -> Value:
        """A causal convolution inside each run of `block_size` rows, with kernel index 0 on the row itself.

        Its weight is the sum of `weight`, [kernel][channels], and the row's `dynamic_weight`, [kernel][channel groups].
        """


Network: TypeAlias = Callable[..., Sequence[Value]]  # (ops, *inputs) -> outputs


class Program(Protocol):
    def __call__(self, *inputs: Activations, batch: ForwardBatch | None = None, cache: Any = None) -> list[Activations]:
        """Run one forward pass. A network that neither embeds nor attends needs no batch or cache."""


class TopLogprobs(NamedTuple):
    """Each row's most likely tokens, best first."""

    tokens: Ints  # [rows, count]
    logprobs: Floats
    entropy: Floats  # [rows], in nats, of the whole distribution


class ModelSizes(NamedTuple):
    """What decides the memory that a model needs beside its weights."""

    vocab_size: int
    width: int  # the most activations that one row has at a time
    page_bytes: int
    state: StateSpec | None = None


class Backend(ABC):
    device_name: str  # as PyTorch spells it
    prefill_rows: int  # prompt tokens per pass: enough to run at full speed
    quantized_formats: tuple[WeightFormat, ...] = ()  # those that it has kernels for
    kernels = "eager"  # the name of those that a pass runs
    is_native = False  # if so, it also packs the matrices of models that run through transformers
    kv_dtypes: tuple[str, ...]  # what its KV cache can hold; the first is the default
    row_buckets: tuple[int, ...] = ()  # if any, a pass is padded to one of these sizes and costs what that size does
    warm_up_passes = 0  # of a new shape, before it runs at full speed
    captures_graphs = False  # if so, a whole round can run without the host
    max_rows = sys.maxsize  # of one pass's trees
    headroom = 0  # bytes that weights and a drafter's cache must leave free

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
        """Weights and biases with inputs of one width, which a back end may store as one."""
        return [self.matrix(*each) for each in parts]

    @abstractmethod
    def vector(self, weight: StoredTensor) -> Vector: ...

    @abstractmethod
    def constant(self, numbers: np.ndarray) -> Vector:
        """A flat vector that stays in float32, whatever the back end computes in."""

    @abstractmethod
    def page_bytes(self, specs: Sequence[CacheSpec]) -> int: ...

    @abstractmethod
    def cache(self, specs: Sequence[CacheSpec], pages: int) -> KVCache:
        """With one spec per layer."""

    @abstractmethod
    def compile(self, network: Network, input_widths: Sequence[int] = ()) -> Program: ...

    @abstractmethod
    def lookup(self, table: Matrix, ids: Ints) -> Activations:
        """The matrix's rows for a flat array of ids."""

    @abstractmethod
    def linear_blocks(self, x: Activations, matrix: Matrix, blocks: Ints) -> Activations:
        """Only these blocks of a product's outputs, side by side. Past the matrix's last output, they hold anything."""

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
        return SamplerOutput(self.to_host(logits), top, normalizer=self.log_sum_exp)

    def log_sum_exp(self, logits: Floats) -> float:
        """Of one row on the host."""
        return log_sum_exp(logits)

    def make_room_for(self, target: ModelSizes) -> None:  # noqa: B027
        """Called before the target's weights are loaded. It may set `headroom`."""

    def keep_free(self, size: int) -> None:  # noqa: B027
        """Where the KV cache is allocated whole at load, add this many bytes to `headroom`."""

    def divide_memory(self) -> float:
        """Called once all weights are loaded. It may lower its limits on rows, and gives the KV cache's share."""
        return CACHE_SHARE

    def check_kernels(self, network: Network, specs: Sequence[CacheSpec], embedding: Matrix, identity: object) -> None:  # noqa: B027
        """Make sure that this target's pass is right here. `identity` is a JSON value that stands for its shapes."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait until the device has finished its queued work."""

    def timestamp(self) -> Any:
        """The moment at which the device finishes the work that is queued now. It does not wait."""
        return time.perf_counter()

    def seconds_between(self, earlier: Any, later: Any) -> float:
        return float(later - earlier)

    def for_dynamic_shapes(self) -> "Backend":
        """The back end on this device for experts and recurrent layers, which PyTorch's operations cannot capture."""
        return self

    def for_host_work(self) -> "Backend":
        """The back end for a small network whose inputs and outputs are on the host."""
        return self


class Memory(Protocol):
    def free_bytes(self) -> int: ...


def cache_pages(memory: Memory, page_bytes: int, context: int, share: float, headroom: int = 0) -> int:
    """Pages for a full batch of full contexts, or as many as fit in `share` of the free memory and leave `headroom`."""
    free = memory.free_bytes()
    return max(1, min(MAX_BATCH * pages_for(context), int(min(share * free, free - headroom)) // page_bytes))
