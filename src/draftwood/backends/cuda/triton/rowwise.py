"""Kernels that treat each row alone, and what all kernels of a pass share: launching, and reading a matmul's result."""
# mypy: ignore-errors

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from draftwood.backends.cuda.ops import Card
from draftwood.core.buckets import power_of_two

_COLUMNS = 1024  # of a row, per program
_VOCABULARY_BLOCK = 4096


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
    """Every kernel starts with this. With programmatic dependent launch, it has started before the last one ended."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


class Rows(NamedTuple):
    """Activations, perhaps still as the float32 partial sums of a split-K matmul, which their reader adds up."""

    data: Tensor  # [parts, rows, columns]
    part_stride: int
    row_stride: int
    PARTS: tl.constexpr

    @classmethod
    def of(cls, x: Tensor) -> "Rows":
        """From [rows, columns] or [parts, rows, columns]."""
        x = x if x.stride(-1) == 1 else x.contiguous()
        x = x if x.ndim == 3 else x[None]
        return cls(x, x.stride(0) if len(x) > 1 else 0, x.stride(1), tl.constexpr(len(x)))


@triton.jit
def load_rows(rows, row, column, mask, DTYPE: tl.constexpr):
    """In float32, but rounded to DTYPE: just what would be read if the matmul had added its parts itself."""
    at = rows.data + row.to(tl.int64) * rows.row_stride + column
    total = tl.load(at, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, rows.PARTS):
        total += tl.load(at + part * rows.part_stride, mask, 0.0)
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


@triton.jit
def activated(gate, up, ACTIVATION: tl.constexpr):
    """SwiGLU, or GeGLU with the tanh approximation. Both are the gate times a sigmoid."""
    argument = gate
    if ACTIVATION == "geglu":
        argument = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return gate * tl.sigmoid(argument) * up


@triton.jit
def _add_and_norm(
    x, residual, weight, total, normed, width, eps,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, WEIGHTS: tl.constexpr, DTYPE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per row and run of SIZE columns."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    offset = tl.arange(0, BLOCK)[None, :]
    column = tl.program_id(1) * SIZE + offset
    mask = (offset < SIZE) & (column < width)
    values = load_rows(x, row, column, mask, DTYPE)
    if residual is not None:
        values = (load_rows(residual, row, column, mask, DTYPE) + values).to(DTYPE).to(tl.float32)
    if total is not None:
        tl.store(total + row * width + column, values.to(DTYPE), mask)
    if normed is not None:
        weights = tl.load(weight + (offset if WEIGHTS == SIZE else column % WEIGHTS), mask, 0.0)
        tl.store(normed + row * width + column, normalized(values, weights, eps, SIZE).to(DTYPE), mask)


def add(card: Card, x: Rows, residual: Rows | None, dtype: torch.dtype) -> Tensor:
    """The sum of x's parts, and of the residual if there is one."""
    total = x.data.new_empty(x.data.shape[1:], dtype=dtype)
    rows, width = total.shape
    sizes = {"SIZE": _COLUMNS, "BLOCK": _COLUMNS, "WEIGHTS": 0, "DTYPE": triton_dtype(dtype)}
    grid = rows, triton.cdiv(width, _COLUMNS)
    launch(_add_and_norm, grid, card, x, residual, None, total, None, width, 0.0, **sizes)
    return total


def add_and_norm(
    card: Card, x: Rows, residual: Rows | None, weight: Tensor, eps: float, size: int, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor]:
    """The sum if there is a residual, and its RMS norm over each run of `size` columns."""
    normed = x.data.new_empty(x.data.shape[1:], dtype=dtype)
    total = None if residual is None else torch.empty_like(normed)
    rows, width = normed.shape
    block = power_of_two(size)
    sizes = {"SIZE": size, "BLOCK": block, "WEIGHTS": len(weight), "DTYPE": triton_dtype(dtype)}
    arguments = x, residual, weight, total, normed, width, eps
    launch(_add_and_norm, (rows, width // size), card, *arguments, num_warps=min(16, max(1, block // 256)), **sizes)
    return total, normed


@triton.jit
def _activate(gates, ups, output, width, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """One program per row and BLOCK of columns."""
    wait_for_inputs(PDL)
    DTYPE: tl.constexpr = output.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = load_rows(gates, row, column, column < width, DTYPE)
    up = load_rows(ups, row, column, column < width, DTYPE)
    tl.store(output + row * width + column, activated(gate, up, ACTIVATION).to(DTYPE), column < width)


def activate(card: Card, name: str, gates: Rows, ups: Rows, dtype: torch.dtype) -> Tensor:
    """For operands that are not plain products, as with LoRA. Otherwise the matmul applies the activation."""
    output = gates.data.new_empty(gates.data.shape[1:], dtype=dtype)
    rows, width = output.shape
    grid = rows, triton.cdiv(width, _COLUMNS)
    launch(_activate, grid, card, gates, ups, output, width, ACTIVATION=name, BLOCK=_COLUMNS)
    return output


@triton.jit
def _log_sum_exp(logits, output, stride, width, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """One program per row. Each lane keeps a running maximum and sum of its own."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    peaks = tl.full((1, BLOCK), -1e30, tl.float32)
    totals = tl.zeros((1, BLOCK), tl.float32)
    for start in tl.range(0, width, BLOCK, num_stages=3):
        column = start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(logits + row * stride + column, column < width, 0.0).to(tl.float32)
        values = tl.where(column < width, values, -float("inf"))
        new_peaks = tl.maximum(peaks, values)
        totals = totals * tl.exp(peaks - new_peaks) + tl.exp(values - new_peaks)
        peaks = new_peaks
    peak = tl.max(peaks, 1, keep_dims=True)
    tl.store(output + row + tl.zeros((1, 1), tl.int32), peak + tl.log(ordered_sum(totals * tl.exp(peaks - peak))))


def log_sum_exp(card: Card, logits: Tensor) -> Tensor:
    """[rows, 1] in float32. A logit minus this is its log-softmax."""
    output = logits.new_empty(len(logits), 1, dtype=torch.float32)
    block = min(_VOCABULARY_BLOCK, power_of_two(logits.shape[1]))
    arguments = logits, output, logits.stride(0), logits.shape[1]
    launch(_log_sum_exp, (len(logits),), card, *arguments, BLOCK=block, num_warps=8)
    return output


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))
