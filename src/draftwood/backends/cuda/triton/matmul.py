"""Matrix products and embedding lookups, on dense or packed weights.

The weights are the tall side of the tensor-core instruction and the rows the short side, so few rows waste little.
The inputs are split into a number of parts that follows from the matrix's shape alone (split-K). With few rows, each
part has programs of its own, and the next kernel adds the parts in order. With many, one program does the same.
"""
# mypy: ignore-errors

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.backends.cuda.ops import Card
from draftwood.backends.cuda.triton.rowwise import activated, launch, wait_for_inputs
from draftwood.backends.cuda.triton.weights import BLOCK, Weights, prefetch, unpacked
from draftwood.backends.torch import codes
from draftwood.backends.torch.linear import LinearMethod
from draftwood.backends.torch.packed import PackedLinear
from draftwood.core.buckets import power_of_two

_PROGRAMS = 264  # two for each multiprocessor of a large GPU. Changing it changes the bits
_MAX_PARTS = 8
_MAX_SPLIT_ROWS = 256  # more rows than this fill a GPU without split-K
_PREFETCH_BYTES = 2**23  # of a matrix


@triton.jit
def _accumulate(total, w, output, start, x_rows, live, INPUTS: tl.constexpr, STEP: tl.constexpr):
    """Add the products from `start` on to `total`: over a block if it is packed, else over STEP inputs."""
    SPAN: tl.constexpr = STEP if w.scales is None else BLOCK
    if w.scales is not None:
        tiles = unpacked(w, start // BLOCK, output, STEP, x_rows.dtype.element_ty)
    for step in tl.static_range(SPAN // STEP):
        column = start + step * STEP + tl.arange(0, STEP)
        inside = column < INPUTS if INPUTS // SPAN * SPAN < INPUTS else tl.full((STEP,), True, tl.int1)
        if w.scales is None:
            weights = tl.load(w.data + output[:, None] * w.stride + column[None, :], inside[None, :], 0.0)
        else:
            weights = tiles[step]
        x = tl.load(x_rows[None, :] + column[:, None], live[None, :] & inside[:, None], 0.0)
        total = tl.dot(weights, x, total, input_precision="ieee")
    return total


@triton.jit
def product(w, output, part, x_rows, live, INPUTS: tl.constexpr, PART: tl.constexpr, STEP: tl.constexpr):
    """[outputs, rows], over one part's PART inputs. The first part has the bias. `x_rows` points to each row."""
    SPAN: tl.constexpr = STEP if w.scales is None else BLOCK
    total = tl.zeros((output.shape[0], live.shape[0]), tl.float32)
    for start in range(part * PART, tl.minimum(INPUTS, (part + 1) * PART), SPAN):
        total = _accumulate(total, w, output, tl.multiple_of(start, SPAN), x_rows, live, INPUTS, STEP)
    if w.bias is not None:
        total += tl.where(part == 0, tl.load(w.bias + output).to(tl.float32), 0.0)[:, None]
    return total


@triton.jit
def tile_outputs(tile, count, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr):
    """The outputs that a tile reads, of `count`. Past the end, it reads the last one again.

    With an ACTIVATION, the matrix has the gate's outputs and then the up's. A tile takes eight of each in turn, which
    brings both of a pair to one thread.
    """
    lane = tl.arange(0, OUTPUTS)
    if ACTIVATION is not None:
        own = tile * (OUTPUTS // 2) + lane // 16 * 8 + lane % 8
        output = tl.minimum(own, count - 1) + lane // 8 % 2 * count
    else:
        output = tl.minimum(tile * OUTPUTS + lane, count - 1)
    return output.to(tl.int64)


@triton.jit
def store_tile(result_rows, live, total, tile, count, ACTIVATION: tl.constexpr):
    """Write the products with `tile_outputs`. `result_rows` points to each row."""
    DTYPE: tl.constexpr = result_rows.dtype.element_ty
    if ACTIVATION is not None:
        pairs = tl.reshape(total.to(DTYPE).to(tl.float32), (total.shape[0] // 16, 2, 8, total.shape[1]))
        gates, ups = tl.split(tl.permute(pairs, (0, 2, 3, 1)))
        total = tl.reshape(activated(gates, ups, ACTIVATION), (total.shape[0] // 2, total.shape[1]))
    output = (tile * total.shape[0] + tl.arange(0, total.shape[0]))[:, None]
    tl.store(result_rows[None, :] + output, total.to(DTYPE), (output < count) & live[None, :])


@triton.jit(do_not_specialize=["rows", "ahead"])
def _matmul(
    x, matrices, counts, result, rows, x_stride, width, ahead,
    INPUTS: tl.constexpr, PART: tl.constexpr, SPLIT: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per tile of ROWS and OUTPUTS, and per part if SPLIT. The matrices' results lie side by side."""
    WRITTEN: tl.constexpr = OUTPUTS // 2 if ACTIVATION is not None else OUTPUTS
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tile, first_part = tl.program_id(1), tl.program_id(2)
    live = row < rows
    x_rows = x + row.to(tl.int64) * x_stride
    result_rows = result + (first_part * rows + row).to(tl.int64) * width
    for index in tl.static_range(len(counts)):
        count = counts[index]
        if (tile >= 0) & (tile * WRITTEN < count):
            output = tile_outputs(tile, count, OUTPUTS, ACTIVATION)
            if PDL:
                prefetch(matrices[index], first_part * PART, tl.minimum(first_part * PART + ahead, INPUTS), output)
            wait_for_inputs(PDL)
            if SPLIT or PART >= INPUTS:
                total = product(matrices[index], output, first_part, x_rows, live, INPUTS, PART, STEP)
            else:
                total = tl.zeros((OUTPUTS, ROWS), tl.float32)
                for part in range(first_part, tl.cdiv(INPUTS, PART)):
                    total += product(matrices[index], output, part, x_rows, live, INPUTS, PART, STEP)
            store_tile(result_rows, live, total, tile, count, ACTIVATION)
        tile -= (count + WRITTEN - 1) // WRITTEN
        result_rows += count


@triton.jit(do_not_specialize=["rows"])
def _matmul_by_head(
    x, w, result, rows, x_stride, count, KEPT: tl.constexpr, KEPT_BLOCK: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per tile and head. A head's first tile also copies its kept columns."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    tile, head = tl.program_id(1), tl.program_id(2)
    live = row < rows
    output = tile_outputs(tile, count, OUTPUTS, None) + head * count
    if PDL:
        prefetch(w, 0, tl.where(rows <= ROWS, INPUTS, 0), output)
    wait_for_inputs(PDL)
    x_rows = x + row * x_stride + head * (KEPT + INPUTS)
    result_rows = result + (row * tl.num_programs(2) + head) * (KEPT + count)
    if KEPT:
        column = tl.arange(0, KEPT_BLOCK)[None, :]
        mask = live[:, None] & (column < tl.where(tile == 0, KEPT, 0))
        tl.store(result_rows[:, None] + column, tl.load(x_rows[:, None] + column, mask), mask)
    store_tile(
        result_rows + KEPT, live, product(w, output, 0, x_rows + KEPT, live, INPUTS, INPUTS, STEP), tile, count, None
    )


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids"])
def _lookup(table, ids, result, count, INPUTS: tl.constexpr, IDS: tl.constexpr, PDL: tl.constexpr):
    """One program per IDS ids and block of the table's columns."""
    wait_for_inputs(PDL)
    row = tl.program_id(0) * IDS + tl.arange(0, IDS)
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    weights = unpacked(table, tl.program_id(1), tl.load(ids + row, row < count, 0).to(tl.int64), BLOCK, tl.float32)[0]
    mask = (row < count)[:, None] & (column < INPUTS)
    tl.store(result + row.to(tl.int64)[:, None] * INPUTS + column, weights.to(result.dtype.element_ty), mask)


def _part_inputs(outputs: int, inputs: int) -> int:
    """The inputs in each part: whole blocks, in enough parts to fill a large GPU with one tile of rows."""
    parts = min(_MAX_PARTS, max(1, round(_PROGRAMS / triton.cdiv(outputs, 64))))
    return triton.cdiv(inputs, parts * codes.BLOCK) * codes.BLOCK


class Tiling(NamedTuple):
    """All tilings sum in the same order. The check at load makes sure that the card agrees."""

    ROWS: int
    OUTPUTS: int
    STEP: int  # inputs at a time
    num_stages: int
    num_warps: int = 4
    maxnreg: int | None = 255  # found by trial, with benchmarks/compiled_kernels.py


def tiling_for(card: Card, rows: int, matrices: Sequence[LinearMethod]) -> Tiling:
    """The largest that spill no registers and fit in the card's shared memory."""
    packed = [each.packing for each in matrices if isinstance(each, PackedLinear)]
    if not card.tensor_cores:  # a padding row costs as much as a real one
        tile_rows = min(8, power_of_two(rows)) if card.large_tiles else 2
        return Tiling(tile_rows, 32, 64, 1, 8) if packed else Tiling(tile_rows, 64, 32, 1, 8, 128)
    if rows <= 32 or not card.large_tiles:
        tile_rows = power_of_two(rows, 16) if card.large_tiles else 16
        return Tiling(
            tile_rows, 64, 128, 3 if packed else 4, 8 if packed and tile_rows > 16 and not card.warpgroups else 4
        )
    ragged = any(each.outputs % 16 for each in matrices)  # they are stored one by one, each with an address of its own
    if packed and not card.warpgroups:
        return Tiling(32 if ragged else 64, 64, 64, 2, 8, None)
    if ragged:
        return Tiling(64, 64, 64, 2 if packed else 4, 8, None)
    if rows <= _MAX_SPLIT_ROWS:
        return Tiling(64, 64, 64, 2 if packed else 4)
    if packed:
        return Tiling(64, 64, 64, 2, 8)
    return Tiling(128, 128, 64, 4, 8) if card.warpgroups else Tiling(128, 128, 32, 4, 8)


def matmul(card: Card, x: Tensor, matrices: Sequence[LinearMethod], activation: str | None = None) -> Tensor:
    """The products side by side, as [parts, rows, outputs]: float32 partial sums, or one part in x's type.

    With an `activation`, each matrix is a gate and an up, and the result is that function of the two. An MLP is wide
    enough to need no split-K.
    """
    rows, inputs = x.shape
    pair = 2 if activation else 1
    counts = tuple(each.outputs // pair for each in matrices)
    width = sum(counts)
    part = inputs if activation else _part_inputs(width, inputs)
    parts = triton.cdiv(inputs, part) if rows <= _MAX_SPLIT_ROWS else 1
    result = x.new_empty(parts, rows, width, dtype=torch.float32 if parts > 1 else x.dtype)
    tiling = tiling_for(card, rows, matrices)
    tiles = sum(triton.cdiv(count * pair, tiling.OUTPUTS) for count in counts)
    ahead = min(part, part * _PREFETCH_BYTES // sum(each.nbytes for each in matrices)) if rows <= tiling.ROWS else 0
    arguments = x, tuple(Weights.of(each, card) for each in matrices), counts, result, rows, x.stride(0), width, ahead
    sizes = {"INPUTS": inputs, "PART": part, "SPLIT": parts > 1, "ACTIVATION": activation}
    launch(_matmul, (triton.cdiv(rows, tiling.ROWS), tiles, parts), card, *arguments, **sizes, **tiling._asdict())
    return result


def matmul_by_head(card: Card, x: Tensor, matrices: Sequence[LinearMethod], kept: int) -> Tensor:
    """The matrices are neighbouring parts of a fused one."""
    first, rows = matrices[0], len(x)
    result = x.new_empty(rows, len(matrices) * (kept + first.outputs))
    tiling = tiling_for(card, rows, matrices)
    grid = triton.cdiv(rows, tiling.ROWS), triton.cdiv(first.outputs, tiling.OUTPUTS), len(matrices)
    arguments = x, Weights.of(first, card), result, rows, x.stride(0), first.outputs
    sizes = {"KEPT": kept, "KEPT_BLOCK": power_of_two(kept), "INPUTS": first.inputs}
    launch(_matmul_by_head, grid, card, *arguments, **sizes, **tiling._asdict())
    return result


def lookup(card: Card, table: LinearMethod, ids: Tensor) -> Tensor:
    if not isinstance(table, PackedLinear):
        return table.rows(ids)
    result = ids.new_empty(*ids.shape, table.inputs, dtype=table.dtype)
    grid = triton.cdiv(ids.numel(), 4), len(table.scales)
    arguments = Weights.of(table, card), ids.contiguous(), result, ids.numel()
    launch(_lookup, grid, card, *arguments, INPUTS=table.inputs, IDS=4)
    return result
