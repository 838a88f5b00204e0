"""Kernels that treat each row alone, and what all kernels of a pass share: launching, and reading a matmul's result."""
# mypy: ignore-errors

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from draftwood.backends.cuda.ops import Card
from draftwood.core.buckets import power_of_two

# Those of `ELEMENTWISE` that the kernels apply.
# A sum is left to the next norm, and the others run through PyTorch.
FUNCTIONS = ("swiglu", "geglu", "clamped_swiglu", "silu", "relu2", "sigmoid_gate", "multiply")
_COLUMNS = 1024  # of a row, per program


def launch(kernel, grid: tuple[int, ...], card: Card, *arguments, **options) -> None:
    """The compiler may not fuse a product and a sum, or one expression could round differently in two kernels.

    A large kernel states its `maxnreg`, or ptxas would spill a few registers to stay under a round number.
    """
    options |= {"PDL": card.dependent_launch, "enable_fp_fusion": False}
    if card.dependent_launch:
        options["launch_pdl"] = True
    if torch.version.hip:
        options.pop("maxnreg", None)
    if all(grid):
        kernel.run(*arguments, grid=grid, warmup=card.compile_only, **options)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """With programmatic dependent launch, a kernel starts while the last one runs, and after all earlier ones.

    So until it calls this, it writes nothing, and reads nothing that the last one writes.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


class Rows(NamedTuple):
    """Activations, perhaps still as the float32 partial sums of a split-K matmul, which their reader adds up."""

    data: Tensor  # [parts, rows, runs, columns in a run]
    part_stride: int
    row_stride: int
    PARTS: tl.constexpr
    RUN: tl.constexpr  # 0 if a row is one run
    RUN_STRIDE: tl.constexpr

    @classmethod
    def of(cls, x: Tensor) -> "Rows":
        """From [rows, columns], [parts, rows, columns] or the shape of `data`."""
        x = x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()
        x = x[None] if x.ndim == 2 else x
        x = x[:, :, None] if x.ndim == 3 else x
        run = (x.shape[3], x.stride(2)) if x.shape[2] > 1 else (0, 0)
        return cls(x, x.stride(0) if len(x) > 1 else 0, x.stride(1), *map(tl.constexpr, (len(x), *run)))

    @property
    def shape(self) -> tuple[int, int]:
        _, rows, runs, columns = self.data.shape
        return rows, runs * columns


@triton.jit
def load_rows(rows, row, column, mask, DTYPE: tl.constexpr):
    """In float32, but rounded to DTYPE: just what would be read if the matmul had added its parts itself."""
    if rows.RUN:
        column = column // rows.RUN * rows.RUN_STRIDE + column % rows.RUN
    at = rows.data + row.to(tl.int64) * rows.row_stride + column
    total = tl.load(at, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, rows.PARTS):
        total += tl.load(at + part * rows.part_stride, mask, 0.0).to(tl.float32)
    return total.to(DTYPE).to(tl.float32)


@triton.jit
def ordered_sum(x):
    """[n, a power of two] to [n, 1], by adding neighbours in pairs. A sum of two is the same in any layout."""
    for _ in tl.static_range(20):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.jit
def normalized(x, weights, eps, SIZE: tl.constexpr):
    """RMS norm of each row of [n, at least SIZE], whose further columns are zeros."""
    return x * tl.rsqrt(ordered_sum(x * x) * (1.0 / SIZE) + eps) * weights.to(tl.float32)


class Heads(NamedTuple):
    """Queries, keys or values, with the norm and the rotation that the kernel which reads them must still apply."""

    rows: Rows
    norm: Tensor | None
    eps: float
    rotations: Tensor | None  # from `Rotations.table`
    PAIRS: tl.constexpr  # of channels that are rotated


@triton.jit
def load_heads(heads, row, head, live, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, DTYPE: tl.constexpr):
    """[lanes, BLOCK_DIM], for a row and a head in each lane."""
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    mask = live[:, None] & (channel < DIM)
    x = load_rows(heads.rows, row[:, None], head[:, None] * DIM + channel, mask, DTYPE)
    if heads.norm is not None:
        weights = tl.load(heads.norm + channel, channel < DIM, 0.0)
        x = normalized(x, weights, heads.eps, DIM).to(DTYPE).to(tl.float32)
    if heads.rotations is not None:
        first = channel < heads.PAIRS
        rotated = channel < 2 * heads.PAIRS
        pair = channel % heads.PAIRS
        partner = tl.gather(x, tl.broadcast_to(tl.where(first, pair + heads.PAIRS, pair), x.shape), 1)
        at = heads.rotations + row.to(tl.int64)[:, None] * (2 * heads.PAIRS) + pair
        cos = tl.load(at, live[:, None], 0.0)
        sin = tl.load(at + heads.PAIRS, live[:, None], 0.0)
        x = tl.where(rotated, x * cos + tl.where(first, -partner, partner) * sin, x)
    return x.to(DTYPE)


@triton.jit
def activated(gate, x, NAME: tl.constexpr):
    """One of `FUNCTIONS`. Those with one operand take it as `gate`."""
    if NAME == "geglu":  # with the tanh approximation
        gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif NAME == "sigmoid_gate":
        gate = tl.sigmoid(gate)
    elif NAME == "relu2":
        gate *= tl.where(gate < 0, 0.0, gate)
    elif NAME == "clamped_swiglu":
        gate = tl.where(gate > 7, 7.0, gate)
        gate *= tl.sigmoid(1.702 * gate)
        x = tl.where(x > 7, 7.0, tl.where(x < -7, -7.0, x)) + 1
    elif NAME != "multiply":
        gate *= tl.sigmoid(gate)
    return gate if x is None else gate * x


@triton.jit
def _add_and_norm(
    terms, weight, gates, total, normed, width, eps,
    TERMS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, WEIGHTS: tl.constexpr,
    ACTIVATION: tl.constexpr, DTYPE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per row and run of SIZE columns."""
    row = tl.program_id(0).to(tl.int64)
    offset = tl.arange(0, BLOCK)[None, :]
    column = tl.program_id(1) * SIZE + offset
    mask = (offset < SIZE) & (column < width)
    if normed is not None:
        weights = tl.load(weight + (offset if WEIGHTS == SIZE else column % WEIGHTS), mask, 0.0)
    wait_for_inputs(PDL)
    values = load_rows(terms[0], row, column, mask, DTYPE)
    for index in tl.static_range(1, TERMS):
        values = (load_rows(terms[index], row, column, mask, DTYPE) + values).to(DTYPE).to(tl.float32)
    if gates is not None:
        gate = load_rows(gates, row, column, mask, DTYPE)
    if total is not None:
        tl.store(total + row * width + column, values.to(DTYPE), mask)
    if normed is not None:
        result = normalized(values, weights, eps, SIZE).to(DTYPE)
        if gates is not None:
            result = activated(gate, result.to(tl.float32), ACTIVATION).to(DTYPE)
        tl.store(normed + row * width + column, result, mask)


def add(card: Card, terms: Sequence[Rows], dtype: torch.dtype) -> Tensor:
    """Each term is rounded to `dtype`, and so is each sum."""
    rows, width = terms[0].shape
    total = terms[0].data.new_empty(rows, width, dtype=dtype)
    sizes = {"TERMS": len(terms), "SIZE": _COLUMNS, "BLOCK": _COLUMNS, "WEIGHTS": 0, "DTYPE": triton_dtype(dtype)}
    arguments = tuple(terms), None, None, total, None, width, 0.0
    launch(_add_and_norm, (rows, triton.cdiv(width, _COLUMNS)), card, *arguments, ACTIVATION=None, **sizes)
    return total


def add_and_norm(
    card: Card,
    terms: Sequence[Rows],
    weight: Tensor,
    eps: float,
    size: int,
    dtype: torch.dtype,
    gate: tuple[str, Rows] | None = None,
) -> tuple[Tensor | None, Tensor]:
    """The sum if there are several terms, and its RMS norm over each run of `size` columns.

    A `gate` is a function and its first operand. The norm is then its second.
    """
    rows, width = terms[0].shape
    normed = weight.new_empty(rows, width, dtype=dtype)
    total = torch.empty_like(normed) if len(terms) > 1 else None
    activation, gates = gate or (None, None)
    block = power_of_two(size)
    sizes = {"TERMS": len(terms), "SIZE": size, "BLOCK": block, "WEIGHTS": len(weight), "DTYPE": triton_dtype(dtype)}
    arguments = tuple(terms), weight, gates, total, normed, width, eps
    warps = min(32, max(1, block // 256))
    threads = {"num_warps": warps, "maxnreg": min(255, 2048 // warps)}
    launch(_add_and_norm, (rows, width // size), card, *arguments, ACTIVATION=activation, **threads, **sizes)
    return total, normed


@triton.jit
def _elementwise(first, second, output, width, NAME: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """One program per row and BLOCK of columns."""
    wait_for_inputs(PDL)
    DTYPE: tl.constexpr = output.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = load_rows(first, row, column, column < width, DTYPE)
    if second is None:
        result = activated(gate, None, NAME)
    else:
        result = activated(gate, load_rows(second, row, column, column < width, DTYPE), NAME)
    tl.store(output + row * width + column, result.to(DTYPE), column < width)


def elementwise(card: Card, name: str, operands: Sequence[Rows], dtype: torch.dtype) -> Tensor:
    """For operands that no other kernel applies the function to."""
    first, second = (*operands, None)[:2]
    rows, width = first.shape
    output = first.data.new_empty(rows, width, dtype=dtype)
    grid = rows, triton.cdiv(width, _COLUMNS)
    launch(_elementwise, grid, card, first, second, output, width, NAME=name, BLOCK=_COLUMNS)
    return output


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))
