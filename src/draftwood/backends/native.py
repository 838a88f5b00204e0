"""The native CPU back end: packed weights, float32 arithmetic, and a whole forward pass per call."""

import hashlib
import importlib
import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from draftwood.backends import machine
from draftwood.backends.base import Backend, Matrix, Network, Program, TopLogprobs, Vector
from draftwood.cache.kv_cache import KVCache
from draftwood.cache.recurrent import StatePool
from draftwood.cache.specs import CacheSpec, kv_specs, padded
from draftwood.core.arrays import Activations, Floats, Ints
from draftwood.core.batch import PAGE_SIZE, ForwardBatch
from draftwood.core.errors import DraftwoodError, unknown
from draftwood.weights.codebooks import CODEBOOK_TYPES, codebook
from draftwood.weights.formats import BLOCK_FORMATS, FLOAT_FORMATS, INT4, INT8, StoredTensor, WeightFormat, block_format

_native: Any = importlib.import_module("draftwood.backends._native")
SEARCH_KERNELS = _native.search
_CODEBOOK_ENTRIES = 4096


def instruction_sets() -> list[str]:
    """The instruction sets that this processor can run, best first."""
    return list(_native.instruction_sets())


def native_codebook(name: str) -> bytes:
    """As a `Codebook` of csrc/isa/kernels.h."""
    values = codebook(name)
    distinct, places = np.unique(values, return_inverse=True)
    # An odd nibble is its even neighbour with a minus sign.
    codes = np.zeros(16, np.int8)
    codes[: 2 * len(distinct)] = values.max() + np.stack([distinct, -distinct], 1).ravel()
    nibbles = 2 * places.reshape(len(values), -1, 4)
    entries = np.zeros((_CODEBOOK_ENTRIES, 4), np.uint8)
    entries[: len(values)] = (nibbles << 4 * np.arange(nibbles.shape[1])[:, None]).sum(1)
    return codes.tobytes() + entries.tobytes()


@cache
def _shared_codebook(name: str) -> Any:
    return _native.Codebook(native_codebook(name)) if name in CODEBOOK_TYPES else None


class NativeCache(KVCache):
    def __init__(self, runtime: Any, specs: Sequence[CacheSpec], pages: int) -> None:
        super().__init__(
            pages, StatePool.of(specs, machine.free_memory, partial(np.zeros, dtype=np.float32), lazy=True)
        )
        self._runtime = runtime
        kv = kv_specs(specs)
        shapes = [(kv[layer].heads, *kv[layer].dims) if layer in kv else (0, 1, 1) for layer in range(len(specs))]
        self.storage = runtime.cache(kv[min(kv)].dtype or "float32", shapes, pages)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._runtime.copy(self.storage, sources, targets)


class NativeBackend(Backend):
    device_name = "cpu"
    prefill_rows = 224  # whole tiles of 14 rows
    quantized_formats = (INT8, INT4)
    is_native = True
    kv_dtypes = ("float32", "float16")

    def __init__(self, dtype: str = "auto") -> None:
        usable = instruction_sets()
        self._instructions = os.environ.get("DRAFTWOOD_INSTRUCTIONS") or usable[0]
        if self._instructions not in usable:
            raise unknown("DRAFTWOOD_INSTRUCTIONS for this processor,", self._instructions, usable)
        self._runtime = _native.Runtime(self._instructions, machine.usable_cores())
        self._dtype = dtype

    def describe(self) -> str:
        return f"{machine.processor_name()}, native {self._instructions}, {self._runtime.threads} threads"

    def build_id(self) -> str:
        return hashlib.sha256(Path(_native.__file__).read_bytes()).hexdigest()[:16]

    def free_bytes(self) -> int:
        return machine.free_memory()

    def weight_format(self, encoding: str, quantized: WeightFormat | None = None) -> WeightFormat:
        if encoding in BLOCK_FORMATS:
            return BLOCK_FORMATS[encoding]
        if encoding not in FLOAT_FORMATS:  # a type of GGUF's that is newer than the kernels
            encoding = "float32" if self._dtype == "float32" else "float16"
        # Arithmetic is float32 anyway, so widening 16-bit weights would only double the memory traffic.
        return quantized or FLOAT_FORMATS[encoding if self._dtype in ("auto", "float32") else self._dtype]

    def matrix(
        self, weight: StoredTensor, bias: StoredTensor | None = None, quantized: WeightFormat | None = None
    ) -> Matrix:
        weight = weight.converted(self.weight_format(weight.encoding).name)
        rows = weight.rows()
        encoding = getattr(_native.Encoding, weight.encoding, _native.Encoding.blocks)
        kept = block_format(self.weight_format(weight.encoding, quantized), weight.shape[1])
        try:
            biases = [] if bias is None else self.vector(bias)
            return self._runtime.matrix(rows, encoding, kept.name, biases, _shared_codebook(kept.name))
        except MemoryError as error:
            raise DraftwoodError("The model does not fit in memory. Free some, or use a smaller model.") from error

    def vector(self, weight: StoredTensor) -> Vector:
        return weight.numpy().tolist()

    def constant(self, numbers: np.ndarray) -> Vector:
        return numbers.astype(np.float32).ravel().tolist()

    def page_bytes(self, specs: Sequence[CacheSpec]) -> int:
        *_, last = kv = kv_specs(specs).values()  # with the spare head and the padding of csrc/runtime/kv_cache.h
        width = sum(spec.heads * sum(map(padded, spec.dims)) for spec in kv) + sum(map(padded, last.dims))
        return width * PAGE_SIZE * np.dtype(last.dtype or "float32").itemsize

    def cache(self, specs: Sequence[CacheSpec], pages: int) -> KVCache:
        return NativeCache(self._runtime, specs, pages)

    def compile(self, network: Network, input_widths: Sequence[int] = ()) -> Program:
        recording = self._runtime.program()
        recording.finish(network(recording, *map(recording.input, input_widths)))
        runtime = self._runtime

        def run(*inputs: Activations, batch: ForwardBatch | None = None, cache: Any = None) -> list[Activations]:
            if batch is None:
                return list(runtime.run(recording, inputs, None, None, [], []))
            plans = cache.states.plan(batch.slices) if cache.states else []
            tables = cache.states.tables(plans) if plans else []
            return list(
                runtime.run(recording, inputs, _native.Batch(**vars(batch.flat())), cache.storage, plans, tables)
            )

        return run

    def lookup(self, table: Matrix, ids: Ints) -> Activations:
        return self._runtime.lookup(table, ids.tolist())

    def linear_blocks(self, x: Activations, matrix: Matrix, blocks: Ints) -> Activations:
        return self._runtime.linear_panels(x, matrix, blocks.tolist())

    def stack(self, parts: Sequence[Activations]) -> Activations:
        return np.concatenate(parts)

    def from_host(self, rows: Floats) -> Activations:
        return np.ascontiguousarray(rows, np.float32)

    def to_host(self, rows: Activations) -> Floats:
        return np.asarray(rows)

    def log_sum_exp(self, logits: Floats) -> float:
        return float(self._runtime.log_sum_exp(logits))

    def top_logprobs(self, logits: Activations, count: int, width: int) -> TopLogprobs:
        tokens, logprobs, entropy = self._runtime.top(logits, width, min(count, width))
        return TopLogprobs(tokens, logprobs, entropy[:, 0])
