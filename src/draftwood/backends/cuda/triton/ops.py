"""A network's operations as launches of the Triton kernels, each fused with its neighbours.

Most operations launch nothing, and return a `Deferred` value that says what is still to be done. The operation that
reads the value does that work in its own kernel if it can. A Llama layer then takes eight launches:

    residual + norm, QKV, attention (twice; with the heads' norms, RoPE and the cache write), O,
    residual + norm, gate + up + activation, down

A Gated DeltaNet layer has four in place of the two for attention: the convolution + SiLU, the heads' norms and gates,
the delta rule, and the output's norm + gate. Experts add a product and a launch for their routing.

A fused result has the same bits as an unfused one, except that gate and up then have no split-K.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from threading import Lock
from typing import Any
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.backends.base import AttentionSpec, DeltaHeads, Experts, RopeSpec, Router, SparseSpec
from draftwood.backends.cuda.graphs import eagerly
from draftwood.backends.cuda.layout import AttentionMetadata, CudaCache
from draftwood.backends.cuda.ops import Card, CudaOps, Deferred, computed
from draftwood.backends.cuda.sampling import best_tokens
from draftwood.backends.cuda.triton import attention, experts, kv_cache, matmul, ranking, recurrent, rowwise
from draftwood.backends.cuda.triton.rowwise import Heads, Rows
from draftwood.backends.machine import allowed_cores
from draftwood.backends.torch.linear import LinearMethod, joined
from draftwood.backends.torch.ops import best_groups, rotated
from draftwood.cache.specs import StateSpec
from draftwood.core.arrays import Floats
from draftwood.core.batch import PAGE_SIZE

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
        return _added(self.of.card, _rows(self), self.of.x.dtype)


@dataclass
class _Sum(Deferred):
    """A single term is a view, or has parts that are yet to be added."""

    card: Card
    terms: tuple[Rows, ...]
    dtype: torch.dtype

    def _compute(self) -> Tensor:
        first, *others = self.terms
        return rowwise.add(self.card, self.terms, self.dtype) if others else _added(self.card, first, self.dtype)


@dataclass
class _Normed(Deferred):
    card: Card
    x: Any
    weight: Tensor
    eps: float
    size: int
    dtype: torch.dtype

    def _compute(self) -> Tensor:
        return self.gated(None)

    def gated(self, gate: tuple[str, Rows] | None) -> Tensor:
        terms = self.x.terms if isinstance(self.x, _Sum) else (_rows(self.x),)
        total, normed = rowwise.add_and_norm(self.card, terms, self.weight, self.eps, self.size, self.dtype, gate)
        if total is not None:
            self.x.tensor = total  # the residual stream, which the next sum reads
        return normed


@dataclass
class _Convolved(Deferred):
    """It moves the state on, so it must run once."""

    run: Callable[[str | None], Tensor]  # takes an activation

    def _compute(self) -> Tensor:
        return self.run(None)


@dataclass
class _Rotated:
    """Only `store` and `attend` take it."""

    x: Any
    rotations: Tensor


def _rows(value: Any) -> Rows:
    if isinstance(value, _Sum) and len(value.terms) == 1:
        return value.terms[0]
    return Rows.of(value.of.parts[value.index] if isinstance(value, _Product) else computed(value))


def _added(card: Card, rows: Rows, dtype: torch.dtype) -> Tensor:
    parts, _, runs, _ = rows.data.shape
    return rows.data[0, :, 0] if parts == runs == 1 else rowwise.add(card, [rows], dtype)


def _operand(value: Any) -> Tensor:
    x: Tensor = computed(value)
    return x if x.stride(1) == 1 else x.contiguous()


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


def _choose_groups(
    seen: Tensor, index_queries: Tensor, index_keys: Tensor, metadata: AttentionMetadata, sparse: SparseSpec
) -> None:
    """Fills in `seen` for the rows past sparse attention's dense range, one at a time."""
    batch, size = metadata.rows, sparse.group_size
    sequences, roots = metadata.sequences.tolist(), batch.committed.tolist()
    for row, position in enumerate(metadata.positions[: int(batch.offsets[-1])].tolist()):
        if (position + 1) // size > sparse.groups:
            root = roots[sequences[row]]
            last = torch.arange(size - 1, position + 1, size, device=seen.device)
            above = (position - last).clamp(max=metadata.ancestors.shape[1] - 1)
            kv_indices = last.where(last < root, root + metadata.ancestors[row, above])
            slots = batch.pages[sequences[row], kv_indices // PAGE_SIZE] * PAGE_SIZE + kv_indices % PAGE_SIZE
            seen[row, : len(last)] = best_groups(index_queries[row], index_keys[slots], sparse)


class TritonOps(CudaOps):
    name = "Triton"
    min_pages = 128  # the kernels read only as far as each sequence goes

    scale = _in_pytorch(CudaOps.scale)
    shift_rows = _in_pytorch(CudaOps.shift_rows)
    # These three have sums, but only drafters use them.
    scale_by_rms = _in_pytorch(CudaOps.scale_by_rms)
    center = _in_pytorch(CudaOps.center)
    block_convolve = _in_pytorch(CudaOps.block_convolve)

    def __init__(self, metadata: AttentionMetadata, cache: CudaCache, card: Card, trees_only: bool) -> None:
        super().__init__(metadata, cache, card, trees_only)
        self._unstored: dict[int, tuple[Heads, Heads]] = {}  # by layer: keys and values that `attend` will write
        self._used = StateSpec(0, 0)  # by the recurrent layers so far

    @staticmethod
    def ranked(card: Card, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        fits = ranking.can_rank(logits.shape[1], count)
        normalizers, ids, _ = ranking.ranked(card, logits, count if fits else 0)
        return normalizers, ids if fits else best_tokens(logits, count)

    @staticmethod
    @contextmanager
    def compiling() -> Iterator[None]:
        threads = ThreadPoolExecutor(min(_COMPILER_THREADS, allowed_cores()))
        parse, lock = triton.JITFunction.parse, Lock()

        def parse_alone(function: Any) -> Any:
            """In Python 3.11, `ast.parse` can fail if two threads are in it."""
            with lock:
                return parse(function)

        with (
            patch.object(triton.JITFunction, "parse", parse_alone),
            threads,
            triton.AsyncCompileMode(threads, ignore_errors=True),  # a real launch raises the error again
        ):
            yield

    def run(self, network: Callable[..., Sequence[Any]], *inputs: Tensor) -> list[Tensor]:
        outputs = super().run(network, *inputs)
        for layer, (keys, values) in self._unstored.items():
            self._write(keys, values, layer)
        return outputs

    def embed(self, table: LinearMethod) -> Tensor:
        return matmul.lookup(self._card, table, self._metadata.rows.tokens)

    def linear(self, x: Any, matrices: Sequence[LinearMethod]) -> list[Any]:
        product = _Matmul(self._card, _operand(x), matrices)
        return [_Product(product, index) for index in range(len(matrices))]

    def linear_by_head(self, x: Any, matrices: Sequence[LinearMethod], kept: int) -> Tensor:
        return matmul.matmul_by_head(self._card, _operand(x), matrices, kept)

    def norm(self, x: Any, weight: Tensor, eps: float, group: int = 0) -> Any:
        return _Normed(self._card, x, weight, eps, group or len(weight), self._cache.dtype)

    def elementwise(self, name: str, *operands: Any) -> Any:
        first, second = operands[0], operands[-1]
        dtype = self._cache.dtype
        if name == "add":
            added = second.terms if isinstance(second, _Sum) and not second.is_computed else (_rows(second),)
            return _Sum(self._card, (*added, _rows(first)), dtype)
        if name not in rowwise.FUNCTIONS:
            return super().elementwise(name, *map(computed, operands))
        if len(operands) == 1:
            if isinstance(first, _Convolved) and not first.is_computed:
                return first.run(name)
        elif isinstance(second, _Normed):
            return second.gated((name, _rows(first)))
        elif isinstance(first, _Product) and isinstance(second, _Product) and first.of is second.of:
            both = joined([first.of.matrices[each.index] for each in operands])
            if len(both) == 1:
                return matmul.matmul(self._card, first.of.x, both, name)[0]
        return rowwise.elementwise(self._card, name, list(map(_rows, operands)), dtype)

    def gate_rows(self, x: Any, gate: Any) -> Tensor:
        rows = _rows(x)
        repeated = Rows.of(_rows(gate).data.expand(-1, -1, rows.shape[1], -1))
        return rowwise.elementwise(self._card, "sigmoid_gate", [repeated, rows], self._cache.dtype)

    def split(self, x: Any, widths: Sequence[int]) -> list[Any]:
        columns = _rows(x).data.flatten(2)
        runs = columns.unflatten(2, (columns.shape[2] // sum(widths), sum(widths)))
        return [_Sum(self._card, (Rows.of(each),), self._cache.dtype) for each in runs.split(list(widths), 3)]

    def select(self, x: Any) -> Any:
        batch = self._metadata.rows
        return x if len(batch.logits_indices) == len(batch.tokens) else super().select(computed(x))

    def route(self, logits: Any, router: Router) -> tuple[Tensor, Tensor]:
        return experts.route(self._card, _rows(logits), router, self._metadata.rows.offsets[-1:], self._cache.dtype)

    def experts(self, x: Any, chosen: Tensor, weights: Tensor, matrices: Experts) -> Any:
        parts = experts.apply(self._card, _operand(x), chosen, weights, matrices)
        return _Sum(self._card, (Rows.of(parts),), self._cache.dtype)

    def convolve(self, x: Any, weight: Tensor, bias: Tensor) -> Any:
        run = partial(recurrent.convolve, self._card, _rows(x), weight, bias)
        before = self._next_state(StateSpec.convolution(len(bias), len(weight) // len(bias)))
        return _Convolved(partial(run, metadata=self._metadata, before=before, dtype=self._cache.dtype))

    def delta_rule(
        self, queries: Any, keys: Any, values: Any, decay_inputs: Any, beta_inputs: Any, heads: DeltaHeads
    ) -> Tensor:
        count, value_rows = len(heads.key_heads), _rows(values)
        gates = _rows(decay_inputs), None if beta_inputs is None else _rows(beta_inputs)
        inputs = _heads(queries, heads.key_dim), _heads(keys, heads.key_dim), value_rows, *gates
        before = self._next_state(StateSpec.delta_rule(count, heads.key_dim, value_rows.shape[1] // count))
        return recurrent.delta_rule(self._card, *inputs, heads, self._metadata, before, self._cache.dtype)

    def state_space(self, queries: Any, keys: Any, values: Any, decay_inputs: Any, heads: DeltaHeads) -> Tensor:
        return self.delta_rule(queries, keys, values, decay_inputs, None, heads)

    def _next_state(self, spec: StateSpec) -> StateSpec:
        before = self._used
        self._used += spec
        return before

    def concat(self, parts: Sequence[Any]) -> Tensor:
        return super().concat(list(map(computed, parts)))

    def on_host(self, x: Any, function: Callable[[Floats], Floats], width: int) -> Tensor:
        given = computed(x)
        result: Tensor = given.new_empty(len(given), width)
        compute = partial(super().on_host, given, function, width)

        def step() -> None:
            result.copy_(compute())

        eagerly(step)
        return result

    def rope(self, x: Any, spec: RopeSpec) -> _Rotated:
        return _Rotated(x, self._rotations.table(spec))

    def store(self, keys: Any, values: Any, layer: int) -> None:
        key_dim, value_dim = self._cache.specs[layer].dims
        heads = _heads(keys, key_dim), _heads(values, value_dim)
        if self._trees_only:
            self._unstored[layer] = heads
        else:
            self._write(*heads, layer)

    def _write(self, keys: Heads, values: Heads, layer: int) -> None:
        cache = self._cache
        kv_cache.store(self._card, keys, values, cache.layers[layer], cache.specs[layer], self._metadata.slots)

    def attend(self, queries: Any, layer: int, spec: AttentionSpec, groups: attention.Groups | None = None) -> Tensor:
        kv, cache = self._cache.specs[layer], self._cache.layers[layer]
        heads = _heads(queries, kv.head_dim)
        unstored = self._unstored.pop(layer, None)
        return attention.attend(self._card, heads, unstored, cache, kv, self._metadata, spec, groups)

    def sparse_attend(
        self, queries: Any, index_queries: _Rotated, layer: int, spec: AttentionSpec, sparse: SparseSpec
    ) -> Tensor:
        most_groups = self._metadata.rows.pages.shape[1] * PAGE_SIZE // sparse.group_size
        if most_groups <= sparse.groups:
            return self.attend(queries, layer, spec)
        if unstored := self._unstored.pop(sparse.layer, None):
            self._write(*unstored, sparse.layer)
        head_dim = self._cache.specs[sparse.layer].head_dim
        turned = rotated(computed(index_queries.x), index_queries.rotations, head_dim)
        index_keys = self._cache.layers[sparse.layer][:, :head_dim]
        seen = turned.new_ones(len(turned), 16 * (most_groups // 16 + 1), dtype=torch.int8)
        eagerly(partial(_choose_groups, seen, turned, index_keys, self._metadata, sparse))
        return self.attend(
            queries, layer, spec, attention.Groups(seen, seen.stride(0), tl.constexpr(sparse.group_size))
        )
