"""A network's operations as launches of the Triton kernels, each fused with its neighbours.

Most operations launch nothing, and return a `Deferred` value that says what is still to be done. The operation that
reads the value does that work in its own kernel if it can. A Llama layer then takes eight launches:

    residual + norm, QKV, attention (twice; with the heads' norms, RoPE and the cache write), O,
    residual + norm, gate + up + activation, down

A fused result has the same bits as an unfused one, except that gate and up then have no split-K.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.backends.base import AttentionSpec, RopeSpec
from draftwood.backends.cuda.layout import AttentionMetadata, CudaCache
from draftwood.backends.cuda.ops import Card, CudaOps, Deferred, computed
from draftwood.backends.cuda.triton import attention, matmul, rowwise
from draftwood.backends.cuda.triton.attention import Heads
from draftwood.backends.cuda.triton.rowwise import Rows
from draftwood.backends.machine import allowed_cores
from draftwood.backends.torch.linear import LinearMethod, joined

_ACTIVATIONS = ("swiglu", "geglu")
_COMPILER_THREADS = 16


@dataclass
class _Matmul:
    """One call of `linear`."""

    card: Card
    x: Tensor
    matrices: Sequence[LinearMethod]

    @cached_property
    def parts(self) -> Sequence[Tensor]:
        """Each matrix's product, as [parts, rows, outputs]."""
        result = matmul.matmul(self.card, self.x, joined(self.matrices))
        return torch.split(result, [each.outputs for each in self.matrices], 2)


@dataclass
class _Product(Deferred):
    of: _Matmul
    index: int

    def _compute(self) -> Tensor:
        parts = self.of.parts[self.index]
        return parts[0] if len(parts) == 1 else rowwise.add(self.of.card, Rows.of(parts), None, self.of.x.dtype)


@dataclass
class _Sum(Deferred):
    card: Card
    operands: tuple[Rows, Rows]
    dtype: torch.dtype

    def _compute(self) -> Tensor:
        return rowwise.add(self.card, *self.operands, self.dtype)


@dataclass
class _Normed(Deferred):
    card: Card
    x: Any
    weight: Tensor
    eps: float
    size: int
    dtype: torch.dtype

    def _compute(self) -> Tensor:
        x, residual = self.x.operands if isinstance(self.x, _Sum) else (_rows(self.x), None)
        total, normed = rowwise.add_and_norm(self.card, x, residual, self.weight, self.eps, self.size, self.dtype)
        if total is not None:
            self.x.tensor = total  # the residual stream, which the next sum reads
        return normed


@dataclass
class _Rotated:
    """Only `store` and `attend` take it."""

    x: Any
    rotations: Tensor


def _rows(value: Any) -> Rows:
    return Rows.of(value.of.parts[value.index] if isinstance(value, _Product) else computed(value))


def _heads(value: Any, head_dim: int) -> Heads:
    if isinstance(value, _Rotated):
        pairs = tl.constexpr(value.rotations.shape[1] // 2)
        return _heads(value.x, head_dim)._replace(rotations=value.rotations, PAIRS=pairs)
    if isinstance(value, _Normed) and value.size == len(value.weight) == head_dim:
        return Heads(_rows(value.x), value.weight, value.eps, None, tl.constexpr(0))
    return Heads(_rows(value), None, 0.0, None, tl.constexpr(0))


def _in_pytorch(operation: Callable[..., Any]) -> Callable[..., Any]:
    """For an operation that only moves numbers or treats each alone, and so is batch invariant in PyTorch too."""
    return lambda ops, x, *settings: operation(ops, computed(x), *map(computed, settings))


class TritonOps(CudaOps):
    name = "Triton"
    min_pages = 256  # the kernels read only as far as each sequence goes

    scale = _in_pytorch(CudaOps.scale)
    gate_rows = _in_pytorch(CudaOps.gate_rows)
    split = _in_pytorch(CudaOps.split)
    select = _in_pytorch(CudaOps.select)
    # These two have sums, but only drafters use them.
    center = _in_pytorch(CudaOps.center)
    block_convolve = _in_pytorch(CudaOps.block_convolve)

    def __init__(self, metadata: AttentionMetadata, cache: CudaCache, card: Card, trees_only: bool) -> None:
        super().__init__(metadata, cache, card, trees_only)
        self._unstored: dict[int, tuple[Heads, Heads]] = {}  # by layer: keys and values that `attend` will write

    @staticmethod
    def log_sum_exp(card: Card, logits: Tensor) -> Tensor:
        return rowwise.log_sum_exp(card, logits)

    @staticmethod
    @contextmanager
    def compiling() -> Iterator[None]:
        threads = ThreadPoolExecutor(min(_COMPILER_THREADS, allowed_cores()))
        with threads, triton.AsyncCompileMode(threads, ignore_errors=True):  # a real launch raises the error again
            yield

    def run(self, network: Callable[..., Sequence[Any]], *inputs: Tensor) -> list[Tensor]:
        outputs = super().run(network, *inputs)
        for layer, (keys, values) in self._unstored.items():
            self._write(keys, values, layer)
        return outputs

    def embed(self, table: LinearMethod) -> Tensor:
        return matmul.lookup(self._card, table, self._metadata.rows.tokens)

    def linear(self, x: Any, matrices: Sequence[LinearMethod]) -> list[Any]:
        x = computed(x)
        product = _Matmul(self._card, x if x.stride(1) == 1 else x.contiguous(), matrices)
        return [_Product(product, index) for index in range(len(matrices))]

    def norm(self, x: Any, weight: Tensor, eps: float, group: int = 0) -> Any:
        return _Normed(self._card, x, weight, eps, group or len(weight), self._cache.dtype)

    def elementwise(self, name: str, *operands: Any) -> Any:
        if name != "add" and name not in _ACTIVATIONS:
            return super().elementwise(name, *map(computed, operands))
        first, second = operands
        if name == "add":
            return _Sum(self._card, (_rows(second), _rows(first)), self._cache.dtype)
        if isinstance(first, _Product) and isinstance(second, _Product) and first.of is second.of:
            gate, up = (first.of.matrices[each.index] for each in operands)
            return matmul.gated_matmul(self._card, first.of.x, gate, up, name)
        return rowwise.activate(self._card, name, _rows(first), _rows(second), self._cache.dtype)

    def concat(self, parts: Sequence[Any]) -> Tensor:
        return super().concat(list(map(computed, parts)))

    def rope(self, x: Any, spec: RopeSpec) -> _Rotated:
        return _Rotated(x, self._rotations.table(spec))

    def store(self, keys: Any, values: Any, layer: int) -> None:
        head_dim = self._cache.specs[layer].head_dim
        heads = _heads(keys, head_dim), _heads(values, head_dim)
        if self._trees_only:
            self._unstored[layer] = heads
        else:
            self._write(*heads, layer)

    def _write(self, keys: Heads, values: Heads, layer: int) -> None:
        cache = self._cache
        attention.store(self._card, keys, values, cache.layers[layer], cache.specs[layer], self._metadata.slots)

    def _attend(self, queries: Any, layer: int, spec: AttentionSpec) -> Tensor:
        kv = self._cache.specs[layer]
        heads = _heads(queries, kv.head_dim)
        unstored = self._unstored.pop(layer, None)
        return attention.attend(self._card, heads, unstored, self._cache.layers[layer], kv, self._metadata, spec)
