"""The native CPU back end: packed weights, float32 arithmetic, and a whole pass per call."""

import hashlib
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from draftwood.backends import machine
from draftwood.backends.base import Backend, Cache, CacheShape, Matrix, Network, Program, Top, Vector
from draftwood.core.arrays import Activations, Floats, Ints
from draftwood.core.errors import DraftwoodError, unknown
from draftwood.core.pages import PAGE_SIZE
from draftwood.core.span import Span

_native: Any = importlib.import_module("draftwood.backends._native")
_QUANTIZED_BYTES = 1 + 2 / 32  # a 16-bit scale for every 32 weights


def instruction_sets() -> list[str]:
    """Those that this processor can run, best first."""
    return list(_native.instruction_sets())


class NativeCache(Cache):
    def __init__(self, runtime: Any, shape: CacheShape, pages: int) -> None:
        super().__init__(pages)
        self._runtime = runtime
        self.storage = _native.Cache(shape.layers, shape.heads, shape.head_dim, pages)
        self.rotary = _native.Rotary(shape.frequencies, shape.rope_scale)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._runtime.copy(self.storage, sources, targets)


class NativeBackend(Backend):
    device = torch.device("cpu")
    prefill_rows = 224  # whole tiles of 14 rows
    quantizes = True

    def __init__(self, dtype: torch.dtype | None = None) -> None:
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

    def weight_bytes(self, stored: torch.dtype, quantize: bool) -> float:
        return _QUANTIZED_BYTES if quantize else self._kept_as(stored).itemsize

    def page_bytes(self, shape: CacheShape) -> int:
        return 2 * (shape.layers * shape.heads + 1) * -(-shape.head_dim // 32) * 32 * PAGE_SIZE * 4

    def _kept_as(self, stored: torch.dtype) -> torch.dtype:
        # Arithmetic is float32 anyway, so widening 16-bit weights would only double the memory traffic.
        return stored if self._dtype in (None, torch.float32) else self._dtype

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None, quantize: bool = False) -> Matrix:
        weight = weight.to(self._kept_as(weight.dtype)).contiguous()
        layout = getattr(_native.Format, str(weight.dtype).removeprefix("torch."))
        try:
            return self._runtime.matrix(
                weight.view(torch.uint8).numpy(), layout, [] if bias is None else self.vector(bias), quantize
            )
        except MemoryError as error:
            raise DraftwoodError("The model does not fit in memory. Free some, or use a smaller model.") from error

    def vector(self, weight: torch.Tensor) -> Vector:
        return weight.tolist()

    def cache(self, shape: CacheShape, pages: int) -> Cache:
        return NativeCache(self._runtime, shape, pages)

    def compile(self, network: Network, input_widths: Sequence[int] = ()) -> Program:
        recording = _native.Program()
        recording.finish(network(recording, *map(recording.input, input_widths)))
        runtime = self._runtime

        def run(*inputs: Activations, span: Span | None = None, cache: Any = None) -> list[Activations]:
            place = () if span is None else (_native.Span(**vars(span.flat())), cache.storage, cache.rotary)
            return list(runtime.run(recording, inputs, *place))

        return run

    def lookup(self, table: Matrix, ids: Ints) -> Activations:
        return self._runtime.lookup(table, ids.tolist())

    def stack(self, parts: Sequence[Activations]) -> Activations:
        return np.concatenate(parts)

    def from_host(self, rows: Floats) -> Activations:
        return np.ascontiguousarray(rows, np.float32)

    def to_host(self, rows: Activations) -> Floats:
        return np.asarray(rows)

    def top_logprobs(self, logits: Activations, count: int, width: int) -> Top:
        tokens, logprobs, entropy = self._runtime.top(logits, width, min(count, width))
        return Top(tokens, logprobs, entropy[:, 0])
