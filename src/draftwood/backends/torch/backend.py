"""The back end itself, and the choice of its device and dtype."""

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from draftwood.backends import machine
from draftwood.backends.base import OUTPUT_BLOCK, Backend, Matrix, Network, Program, TopLogprobs, Vector
from draftwood.backends.torch.cache import TorchCache, state_pool
from draftwood.backends.torch.codes import PACKINGS
from draftwood.backends.torch.linear import DenseLinear, LinearMethod, StoredLinear, to_torch
from draftwood.backends.torch.ops import BatchOps, RowOps, top_of
from draftwood.backends.torch.packed import PackedLinear
from draftwood.cache.kv_cache import KVCache
from draftwood.cache.specs import CacheSpec, kv_specs
from draftwood.core.arrays import Activations, Floats, Ints
from draftwood.core.batch import PAGE_SIZE, ForwardBatch
from draftwood.core.errors import DraftwoodError, brief
from draftwood.weights.formats import FLOAT_FORMATS, StoredTensor, WeightFormat, block_format

# By the name of a `WeightFormat`.
LINEAR_METHODS: dict[str, type[LinearMethod]] = {
    **dict.fromkeys(FLOAT_FORMATS, DenseLinear),
    **dict.fromkeys(PACKINGS, PackedLinear),
}


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Graphs and Triton kernels go to the current GPU, wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class TorchBackend(Backend):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.device_name = device, str(device)
        self.dtype, self.dtype_name = dtype, str(dtype).removeprefix("torch.")
        if chosen := machine.chosen_threads.get():
            torch.set_num_threads(chosen)
        elif torch.get_num_threads() > (cores := machine.allowed_cores()):  # PyTorch counts the host's
            torch.set_num_threads(cores)
        self.prefill_rows = 256 if device.type == "cpu" else 2048
        self.kv_dtypes = (self.dtype_name,)

    def describe(self) -> str:
        if self.device.type == "cpu":
            return f"{machine.processor_name()}, PyTorch {self.dtype_name}, {torch.get_num_threads()} threads"
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        return f"{name}, PyTorch {self.dtype_name}"

    def build_id(self) -> str:
        return str(torch.__version__)

    def free_bytes(self) -> int:
        if self.device.type != "cuda":
            return machine.free_memory()
        # An earlier model's memory counts as used until it is collected and handed back to the driver.
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def weight_format(self, encoding: str, quantized: WeightFormat | None = None) -> WeightFormat:
        return FLOAT_FORMATS[self.dtype_name]

    def matrix(
        self, weight: StoredTensor, bias: StoredTensor | None = None, quantized: WeightFormat | None = None
    ) -> Matrix:
        return self._load([(weight, bias)], self._format_of(weight, quantized))[0]

    def _format_of(self, weight: StoredTensor, quantized: WeightFormat | None) -> WeightFormat:
        return block_format(self.weight_format(weight.encoding, quantized), weight.shape[1])

    def _load(self, parts: Sequence[StoredLinear], format: WeightFormat) -> list[LinearMethod]:
        return LINEAR_METHODS[format.name].load(parts, format, self.device, self.dtype)

    def vector(self, weight: StoredTensor) -> Vector:
        return to_torch(weight).to(self.device, self.dtype, copy=True)

    def constant(self, numbers: np.ndarray) -> Vector:
        return torch.tensor(numbers.ravel(), dtype=torch.float32, device=self.device)

    def page_bytes(self, specs: Sequence[CacheSpec]) -> int:
        return sum(spec.numbers_per_token for spec in kv_specs(specs).values()) * PAGE_SIZE * self.dtype.itemsize

    def cache(self, specs: Sequence[CacheSpec], pages: int) -> KVCache:
        return TorchCache(specs, pages, self.device, self.dtype, state_pool(specs, self.free_bytes, self.device))

    def compile(self, network: Network, input_widths: Sequence[int] = ()) -> Program:
        @torch.inference_mode()
        def run(*inputs: Activations, batch: ForwardBatch | None = None, cache: Any = None) -> list[Activations]:
            return list(network(RowOps() if batch is None else BatchOps(batch, cache), *inputs))

        return run

    def lookup(self, table: Matrix, ids: Ints) -> Activations:
        return table.rows(torch.tensor(ids, device=self.device))

    def linear_blocks(self, x: Activations, matrix: Matrix, blocks: Ints) -> Activations:
        product = matrix.apply(x)
        outputs = np.minimum(OUTPUT_BLOCK * blocks[:, None] + np.arange(OUTPUT_BLOCK), product.shape[1] - 1)
        return product[:, torch.tensor(outputs.ravel(), device=self.device)]

    def stack(self, parts: Sequence[Activations]) -> Activations:
        return torch.cat(list(parts))

    def from_host(self, rows: Floats) -> Activations:
        return torch.tensor(rows, dtype=self.dtype, device=self.device)

    def to_host(self, rows: Activations) -> Floats:
        return np.asarray(rows.float().cpu().numpy())

    def top_logprobs(self, logits: Activations, count: int, width: int) -> TopLogprobs:
        tokens, logprobs, entropy = top_of(logits, count, width)
        return TopLogprobs(tokens.cpu().numpy(), self.to_host(logprobs), self.to_host(entropy))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def torch_backend(device: str, dtype: str, stored: str) -> TorchBackend:
    """`stored` is the model's `default_dtype`, which decides what the dtype "auto" means."""
    place = usable_device(device)
    if place.type == "cpu":  # 16-bit arithmetic is slow there, and its rounding would flip near-ties
        stored = "float32"
    elif place.type == "cuda" and stored != "float16":  # even where bfloat16 is slow, since float16 could overflow
        stored = "bfloat16"
    return TorchBackend(place, getattr(torch, stored if dtype == "auto" else dtype))


def usable_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=torch.device(name))
        probe.item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise DraftwoodError(f"Cannot use the device {name!r}: {brief(error)}. Try 'auto' or 'cpu'.") from error
    return probe.device  # with its index, since each thread has a current GPU of its own
