"""Matrix products and embedding lookups, on dense or packed weights. Packed ones are unpacked in registers.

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
from draftwood.backends.torch import codes
from draftwood.backends.torch.linear import LinearMethod
from draftwood.backends.torch.packed import PackedLinear
from draftwood.core.buckets import power_of_two

BLOCK, GROUP = tl.constexpr(codes.BLOCK), tl.constexpr(codes.GROUP)
_PROGRAMS = 264  # two for each multiprocessor of a large GPU. Changing it changes the bits
_MAX_PARTS = 8
_MAX_SPLIT_ROWS = 256  # more rows than this fill a GPU without split-K


class Weights(NamedTuple):
    """A `DenseLinear` or a `PackedLinear`, for a kernel. The constants are those of its `Packing`."""

    data: Tensor  # the dense weight, or the codes' low bits
    high: Tensor | None
    headers: Tensor | None  # None if it is dense
    bias: Tensor | None
    outputs: int
    stride: int  # of a dense weight's rows; or the outputs of the fused matrix that a packed one is part of
    ROUNDED: tl.constexpr = tl.constexpr(True)  # to the activations' type, which only tensor cores need
    HIGH_BITS: tl.constexpr = tl.constexpr(0)
    OFFSET: tl.constexpr = tl.constexpr(0)
    MINS: tl.constexpr = tl.constexpr(0)
    SUB_BLOCK: tl.constexpr = tl.constexpr(0)
    HEADER_WORDS: tl.constexpr = tl.constexpr(0)
    BFLOAT_SCALES: tl.constexpr = tl.constexpr(False)
    TABLE: tl.constexpr = tl.constexpr(0)  # sixteen bytes, lowest first, each 128 above its value

    @classmethod
    def of(cls, matrix: LinearMethod, card: Card) -> "Weights":
        if not isinstance(matrix, PackedLinear):
            return cls(matrix.weight, None, None, matrix.bias, matrix.outputs, matrix.weight.stride(0))
        packing, headers = matrix.packing, matrix.headers
        table = int.from_bytes(bytes(value + 128 for value in packing.table), "little")
        constants = card.tensor_cores, packing.bits - 4, 128 if table else packing.offset, int(packing.mins)
        constants += packing.sub_block, headers.shape[1], packing.scale_dtype == torch.bfloat16, table
        tensors = matrix.low, matrix.high, headers, matrix.bias
        return cls(*tensors, matrix.outputs, headers.stride(1), *map(tl.constexpr, constants))


@triton.jit
def _header_word(w, block, output, INDEX: tl.constexpr):
    return tl.load(w.headers + w.stride * (block * w.HEADER_WORDS + INDEX) + output, output < w.outputs, 0)


@triton.jit
def _header_half(w, block, output, INDEX: tl.constexpr):
    bits = _header_word(w, block, output, INDEX // 2) >> 16 * (INDEX % 2)
    if w.BFLOAT_SCALES:
        value = (bits << 16).to(tl.float32, bitcast=True)
    else:
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return value


@triton.jit
def _sub_scale(w, block, output, FIELD: tl.constexpr, INDEX: tl.constexpr):
    """A sub-block's scale (field 0) or min (field 1): its block's factor times its own signed byte."""
    AT: tl.constexpr = FIELD * (BLOCK // w.SUB_BLOCK) + INDEX
    byte = _header_word(w, block, output, 1 + AT // 4) << 24 - 8 * (AT % 4) >> 24
    return _header_half(w, block, output, FIELD) * byte.to(tl.float32)


@triton.jit
def _values(w, at, mask, J: tl.constexpr):
    """The values of group J's codes, in float32.

    A code is left where it lies in its word, under the exponent that makes its lowest bit worth 1. Subtracting the
    float's leading 1 then gives the code, which is several times faster than a shift and a conversion.
    """
    words = tl.load(w.data + at, mask, 0)
    PLACE: tl.constexpr = 0 if w.TABLE else 4 * (J % 4)
    if w.TABLE:
        code = words >> 4 * J & 15
        first = tl.full((1, 1), w.TABLE & 2**64 - 1, tl.uint64)
        eight = tl.where(code < 8, first, tl.full((1, 1), w.TABLE >> 64, tl.uint64))
        bits = (eight >> (8 * (code & 7)).to(tl.uint64)).to(tl.int32) & 255
    else:
        bits = words >> 16 * (J // 4) & 15 * 2**PLACE
    bits |= (150 - PLACE) * 2**23
    if w.HIGH_BITS:
        high = tl.load(w.high + at, mask, 0).to(tl.int32)
        SHIFT: tl.constexpr = PLACE + 4 - w.HIGH_BITS * J
        bits |= (high << SHIFT if SHIFT >= 0 else high >> -SHIFT) & (2**w.HIGH_BITS - 1) * 2 ** (PLACE + 4)
    return bits.to(tl.float32, bitcast=True) - (2.0 ** (23 - PLACE) + w.OFFSET)


@triton.jit
def _unpacked(w, block, output, J: tl.constexpr):
    """Group J of one block, [outputs, 32] in float32. The compiler merges the groups' loads of the same words."""
    lane = tl.arange(0, GROUP)[None, :]
    at = ((output + w.stride * block) * GROUP)[:, None] + lane
    value = _values(w, at, (output < w.outputs)[:, None], J)
    if w.SUB_BLOCK == 16:
        first, second = _sub_scale(w, block, output, 0, 2 * J), _sub_scale(w, block, output, 0, 2 * J + 1)
        scale = tl.where(lane < 16, first[:, None], second[:, None])
    elif w.SUB_BLOCK:
        scale = _sub_scale(w, block, output, 0, J)[:, None]
    else:
        scale = _header_half(w, block, output, (1 + w.MINS) * J)[:, None]
    if w.MINS:
        least = _sub_scale(w, block, output, 1, J) if w.SUB_BLOCK else _header_half(w, block, output, 2 * J + 1)
        weights = tl.fma(value, tl.broadcast_to(scale, value.shape), tl.broadcast_to(least[:, None], value.shape))
    else:
        weights = value * scale
    return weights


@triton.jit
def _accumulate(total, w, output, start, x_rows, live, INPUTS: tl.constexpr, STEP: tl.constexpr):
    """Add the products over STEP inputs from `start` to `total`, [outputs, rows]. `x_rows` points to each row."""
    DTYPE: tl.constexpr = x_rows.dtype.element_ty
    WIDTH: tl.constexpr = GROUP if w.headers is not None else STEP
    for j in tl.static_range(STEP // WIDTH):
        column = start + j * WIDTH + tl.arange(0, WIDTH)
        inside = column < INPUTS if INPUTS // STEP * STEP < INPUTS else tl.full((WIDTH,), True, tl.int1)
        if w.headers is not None:
            weights = _unpacked(w, start // BLOCK, output, j).to(DTYPE if w.ROUNDED else tl.float32)
        else:
            at = w.data + output.to(tl.int64)[:, None] * w.stride + column[None, :]
            weights = tl.load(at, (output < w.outputs)[:, None] & inside[None, :], 0.0)
        x = tl.load(x_rows[None, :] + column[:, None], live[None, :] & inside[:, None], 0.0)
        total = tl.dot(weights, x.to(weights.dtype), total, input_precision="ieee")
    return total


@triton.jit
def _with_bias(total, w, output, wanted):
    if w.bias is not None:
        total += tl.load(w.bias + output, output < tl.where(wanted, w.outputs, 0), 0.0).to(tl.float32)[:, None]
    return total


@triton.jit
def _part(w, output, part, x_rows, live, INPUTS: tl.constexpr, PART: tl.constexpr, DENSE_STEP: tl.constexpr):
    """The sum over one part's PART inputs. The first part has the bias."""
    STEP: tl.constexpr = BLOCK if w.headers is not None else DENSE_STEP
    total = tl.zeros((output.shape[0], live.shape[0]), tl.float32)
    for start in range(part * PART, tl.minimum(INPUTS, (part + 1) * PART), STEP):
        total = _accumulate(total, w, output, tl.multiple_of(start, STEP), x_rows, live, INPUTS, STEP)
    return _with_bias(total, w, output, part == 0)


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x, matrices, result, rows, x_stride, width,
    MATRICES: tl.constexpr, INPUTS: tl.constexpr, PART: tl.constexpr, SPLIT: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per tile of ROWS and OUTPUTS, and per part if SPLIT. The matrices' results lie side by side."""
    wait_for_inputs(PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    x_rows = x + row.to(tl.int64) * x_stride
    results = result + (tl.program_id(2) * rows + row).to(tl.int64)[None, :] * width
    tile = tl.program_id(1)
    for index in tl.static_range(MATRICES):
        outputs = matrices[index].outputs
        if (tile >= 0) & (tile * OUTPUTS < outputs):
            output = tile * OUTPUTS + tl.arange(0, OUTPUTS)
            if SPLIT or PART >= INPUTS:
                total = _part(matrices[index], output, tl.program_id(2), x_rows, live, INPUTS, PART, STEP)
            else:
                total = tl.zeros((OUTPUTS, ROWS), tl.float32)
                for part in range(tl.program_id(2), tl.cdiv(INPUTS, PART)):
                    total += _part(matrices[index], output, part, x_rows, live, INPUTS, PART, STEP)
            mask = (output < outputs)[:, None] & live[None, :]
            tl.store(results + output[:, None], total.to(result.dtype.element_ty), mask)
        tile -= (outputs + OUTPUTS - 1) // OUTPUTS
        results += outputs


@triton.jit(do_not_specialize=["rows"])
def _gated_matmul(
    x, gate, up, result, rows, x_stride,
    INPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per tile. An MLP is wide enough to need no split-K, so the activation is applied here."""
    wait_for_inputs(PDL)
    DTYPE: tl.constexpr = result.dtype.element_ty
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    x_rows = x + row.to(tl.int64) * x_stride
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    first = tl.program_id(2)
    at = result + row.to(tl.int64)[None, :] * gate.outputs + output[:, None]
    mask = (output < gate.outputs)[:, None] & live[None, :]
    gates = _part(gate, output, first, x_rows, live, INPUTS, INPUTS, STEP).to(DTYPE)
    if OUTPUTS > 64:  # two tiles this large would not fit in registers, so the first waits in memory
        tl.store(at, gates, mask)
    ups = _part(up, output, first, x_rows, live, INPUTS, INPUTS, STEP).to(DTYPE)
    if OUTPUTS > 64:
        tl.debug_barrier()
        gates = tl.load(at, mask, 0.0)
    tl.store(at, activated(gates.to(tl.float32), ups.to(tl.float32), ACTIVATION).to(DTYPE), mask)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids"])
def _lookup(table, ids, result, count, INPUTS: tl.constexpr, IDS: tl.constexpr, PDL: tl.constexpr):
    """One program per IDS ids and block of the table's columns."""
    wait_for_inputs(PDL)
    row = tl.program_id(0) * IDS + tl.arange(0, IDS)
    output = tl.load(ids + row, row < count, 0).to(tl.int32)
    for j in tl.static_range(BLOCK // GROUP):
        column = (tl.program_id(1) * BLOCK + j * GROUP + tl.arange(0, GROUP))[None, :]
        weights = _unpacked(table, tl.program_id(1), output, j).to(result.dtype.element_ty)
        mask = (row < count)[:, None] & (column < INPUTS)
        tl.store(result + row.to(tl.int64)[:, None] * INPUTS + column, weights, mask)


def _part_inputs(outputs: int, inputs: int) -> int:
    """The inputs in each part: whole blocks, in enough parts to fill a large GPU with one tile of rows."""
    parts = min(_MAX_PARTS, max(1, round(_PROGRAMS / triton.cdiv(outputs, 64))))
    return triton.cdiv(inputs, parts * codes.BLOCK) * codes.BLOCK


class _Tiling(NamedTuple):
    """All tilings sum in the same order. The check at load makes sure that the card agrees."""

    ROWS: int
    OUTPUTS: int
    STEP: int  # inputs at a time, of a dense matrix
    num_stages: int
    num_warps: int = 4
    maxnreg: int | None = 255  # found by trial, with benchmarks/compiled_kernels.py


def _tiling(card: Card, rows: int, matrices: Sequence[LinearMethod]) -> _Tiling:
    """The largest that spill no registers and fit in the card's shared memory."""
    packed = [each.packing for each in matrices if isinstance(each, PackedLinear)]
    if not card.tensor_cores:  # a padding row costs as much as a real one
        tile_rows = min(8, power_of_two(rows)) if card.large_tiles else 2
        return _Tiling(tile_rows, 32, 32, 1, 8, 80) if packed else _Tiling(tile_rows, 64, 32, 1, 8, 128)
    is_tight = card.capability >= 120  # its compiler takes more registers to unpack weights
    if rows <= 32 or not card.large_tiles:
        tile_rows = power_of_two(rows, 16) if card.large_tiles else 16
        has_table = any(each.table for each in packed)  # looking codes up takes more registers too
        outputs = 32 if is_tight and packed and (has_table or tile_rows > 16) else 64
        return _Tiling(tile_rows, outputs, 128, 3 if packed else 4, 8 if has_table or outputs == 32 else 4)
    if packed and not card.warpgroups:
        return _Tiling(64, 64, 64, 1 if is_tight and rows > _MAX_SPLIT_ROWS else 2, 8, None)
    if rows <= _MAX_SPLIT_ROWS:
        return _Tiling(64, 64, 64, 2 if packed else 4)
    if packed:
        return _Tiling(64, 128, 64, 2, 8)
    return _Tiling(128, 128, 64, 4, 8) if card.warpgroups else _Tiling(128, 128, 32, 4, 8)


def matmul(card: Card, x: Tensor, matrices: Sequence[LinearMethod]) -> Tensor:
    """The products side by side, as [parts, rows, outputs]: float32 partial sums, or one part in x's type."""
    rows, inputs = x.shape
    width = sum(each.outputs for each in matrices)
    part = _part_inputs(width, inputs)
    parts = triton.cdiv(inputs, part) if rows <= _MAX_SPLIT_ROWS else 1
    result = x.new_empty(parts, rows, width, dtype=torch.float32 if parts > 1 else x.dtype)
    tiling = _tiling(card, rows, matrices)
    tiles = sum(triton.cdiv(each.outputs, tiling.OUTPUTS) for each in matrices)
    arguments = x, tuple(Weights.of(each, card) for each in matrices), result, rows, x.stride(0), width
    grid = triton.cdiv(rows, tiling.ROWS), tiles, parts
    sizes = {"MATRICES": len(matrices), "INPUTS": inputs, "PART": part, "SPLIT": parts > 1}
    launch(_matmul, grid, card, *arguments, **sizes, **tiling._asdict())
    return result


def gated_matmul(card: Card, x: Tensor, gate: LinearMethod, up: LinearMethod, activation: str) -> Tensor:
    rows, inputs = x.shape
    result = x.new_empty(rows, gate.outputs)
    tiling = _tiling(card, rows, (gate, up))
    if not card.tensor_cores:
        tiling = tiling._replace(maxnreg=128)
    arguments = x, Weights.of(gate, card), Weights.of(up, card), result, rows, x.stride(0)
    grid = triton.cdiv(rows, tiling.ROWS), triton.cdiv(gate.outputs, tiling.OUTPUTS)
    launch(_gated_matmul, grid, card, *arguments, INPUTS=inputs, ACTIVATION=activation, **tiling._asdict())
    return result


def lookup(card: Card, table: LinearMethod, ids: Tensor) -> Tensor:
    if not isinstance(table, PackedLinear):
        return table.rows(ids)
    result = ids.new_empty(*ids.shape, table.inputs, dtype=table.dtype)
    grid = triton.cdiv(ids.numel(), 16), len(table.low)
    arguments = Weights.of(table, card), ids.contiguous(), result, ids.numel()
    launch(_lookup, grid, card, *arguments, INPUTS=table.inputs, IDS=16)
    return result
