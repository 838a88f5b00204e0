"""Reading a matrix inside a kernel. A packed one is unpacked in registers, a block of each row at a time.

Unpacking is most of a product's work, so it is done in the activations' type, two weights to a register. A block's
scales are rounded to that type first. The codes are centred on zero, so that this costs a weight no more than its
own rounding does.
"""
# mypy: ignore-errors

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.backends.cuda.ops import Card
from draftwood.backends.torch import codes
from draftwood.backends.torch.linear import LinearMethod
from draftwood.backends.torch.packed import PackedLinear

BLOCK, QUARTER = tl.constexpr(codes.BLOCK), tl.constexpr(codes.BLOCK // 4)


class Weights(NamedTuple):
    """A `DenseLinear` or a `PackedLinear`, for a kernel. The constants are those of its `Packing`."""

    data: Tensor  # the dense weight, or the codes' low bits
    high: Tensor | None
    scales: Tensor | None  # None if it is dense
    factors: Tensor | None  # both in one int32
    bias: Tensor | None
    outputs: int
    stride: int  # of a dense weight's rows; or the outputs of the fused matrix that a packed one is part of
    PAIRS: tl.constexpr = tl.constexpr(False)  # as in `Card.pairs`
    HIGH_BITS: tl.constexpr = tl.constexpr(0)
    OFFSET: tl.constexpr = tl.constexpr(0)
    MINS: tl.constexpr = tl.constexpr(0)
    RUN: tl.constexpr = tl.constexpr(0)  # weights that share a scale
    TABLE: tl.constexpr = tl.constexpr(0)  # sixteen bytes, lowest first, each 128 above its value

    @classmethod
    def of(cls, matrix: LinearMethod, card: Card) -> "Weights":
        if not isinstance(matrix, PackedLinear):
            return cls(matrix.weight, None, None, None, matrix.bias, matrix.outputs, matrix.weight.stride(0))
        packing, low = matrix.packing, matrix.low
        table = int.from_bytes(bytes(value + 128 for value in packing.table), "little")
        constants = card.pairs, packing.bits - 4, packing.offset, int(packing.mins), packing.sub_block or codes.GROUP
        factors = None if matrix.factors is None else matrix.factors.view(torch.int32)
        tensors = low, matrix.high, matrix.scales, factors, matrix.bias
        return cls(*tensors, matrix.outputs, low.stride(0) // low.shape[2], *map(tl.constexpr, (*constants, table)))


@triton.jit
def _recut(tiles, WIDTH: tl.constexpr):
    """A tuple of tiles that lie side by side, joined or split into tiles of WIDTH. No number leaves its thread."""
    ROWS: tl.constexpr = tiles[0].shape[0]
    for _ in tl.static_range(4):
        if tiles[0].shape[1] < WIDTH:
            joined = ()
            for index in tl.static_range(0, len(tiles), 2):
                both = tl.permute(tl.join(tiles[index], tiles[index + 1]), (0, 2, 1))
                joined += (tl.reshape(both, (ROWS, 2 * both.shape[2])),)
            tiles = joined
        elif tiles[0].shape[1] > WIDTH:
            halves = ()
            for index in tl.static_range(len(tiles)):
                first, second = tl.split(
                    tl.permute(tl.reshape(tiles[index], (ROWS, 2, tiles[0].shape[1] // 2)), (0, 2, 1))
                )
                halves += (first, second)
            tiles = halves
    return tiles


@triton.constexpr_function
def _field_assembly(shift: int, mask: int, leading: int | None) -> str:
    move = f"shr.u32 moved, $1, {shift}" if shift >= 0 else f"shl.b32 moved, $1, {-shift}"
    into = "$2" if leading is None else leading * 0x10001
    return f"{{ .reg .b32 moved; {move}; lop3.b32 $0, moved, {mask * 0x10001}, {into}, 0xea; }}"


@triton.jit
def _with_field(into, words, SHIFT: tl.constexpr, MASK: tl.constexpr, LEADING: tl.constexpr, PAIRS: tl.constexpr):
    """words >> SHIFT & MASK, added to `into` or else to LEADING. The compiler would not take two words at a time."""
    if not PAIRS:
        bits = (words >> SHIFT if SHIFT >= 0 else words << -SHIFT) & MASK | (LEADING if into is None else into)
    elif into is None:
        bits = tl.inline_asm_elementwise(_field_assembly(SHIFT, MASK, LEADING), "=r,r", [words], tl.int16, True, 2)
    else:
        bits = tl.inline_asm_elementwise(_field_assembly(SHIFT, MASK, None), "=r,r,r", [words, into], tl.int16, True, 2)
    return bits


@triton.jit
def _high_bits(w, at, SHIFT: tl.constexpr, LEADING: tl.constexpr, PLACE: tl.constexpr):
    MASK: tl.constexpr = (2**w.HIGH_BITS - 1) * 2**PLACE
    words = tl.load(w.high + at[:, None] * (16 * w.HIGH_BITS) + tl.arange(0, 16 * w.HIGH_BITS)[None, :])
    fields = ()
    for shift in tl.static_range(SHIFT, SHIFT + 4, w.HIGH_BITS):
        fields += (_with_field(None, words, shift - PLACE, MASK, LEADING, w.PAIRS),)
    return _recut(fields, QUARTER)[0]


@triton.jit
def _codes(w, at, SHIFT: tl.constexpr, LEADING: tl.constexpr, HIGH: tl.constexpr):
    """LEADING plus the codes of the quarter whose low bits lie at SHIFT, with or without their high bits."""
    words = tl.load(w.data + at[:, None] * QUARTER + tl.arange(0, QUARTER)[None, :])
    if HIGH and w.HIGH_BITS:
        bits = _with_field(_high_bits(w, at, SHIFT, LEADING, 4), words, SHIFT, 15, LEADING, w.PAIRS)
    else:
        bits = _with_field(None, words, SHIFT, 15, LEADING, w.PAIRS)
    return bits


@triton.jit
def _fma(a, b, c, PAIRS: tl.constexpr):
    """a * b + c. Left to itself, the compiler sometimes pairs numbers from different registers."""
    b, c = (tl.broadcast_to(tl.cast(b, a.dtype), a.shape), tl.broadcast_to(tl.cast(c, a.dtype), a.shape))
    if not PAIRS or a.dtype == tl.float32:
        result = tl.fma(a, b, c)
    elif a.dtype == tl.bfloat16:
        result = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    else:
        result = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    return result


@triton.jit
def _values(w, at, SHIFT: tl.constexpr, CENTRE: tl.constexpr, DTYPE: tl.constexpr):
    """Each code's value, less CENTRE. It is exact.

    A code is put under the exponent that makes its lowest bit worth 1, and the float's leading 1 is subtracted.
    """
    if w.TABLE:
        code = _codes(w, at, SHIFT, 0, False)
        first = tl.full((1, 1), w.TABLE & 2**64 - 1, tl.uint64)
        eight = tl.where(code < 8, first, tl.full((1, 1), w.TABLE >> 64, tl.uint64))
        byte = (eight >> (8 * (code & 7)).to(tl.uint64)).to(tl.int32) & 255
        values = ((byte | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 128)).to(DTYPE)
    elif tl.bfloat16 != DTYPE:
        floats = _codes(w, at, SHIFT, 0x6400, True).to(tl.float16, bitcast=True).to(DTYPE)
        values = _fma(floats, 1.0, -1024.0 - CENTRE, w.PAIRS)
    elif w.HIGH_BITS < 4:
        values = _fma(_codes(w, at, SHIFT, 0x4300, True).to(DTYPE, bitcast=True), 1.0, -128.0 - CENTRE, w.PAIRS)
    else:  # bfloat16 has only seven such bits, so the two halves of a code are converted apart
        high = _high_bits(w, at, SHIFT, 0x4300, 0).to(DTYPE, bitcast=True)
        low = _codes(w, at, SHIFT, 0x4300, False).to(DTYPE, bitcast=True)
        values = _fma(_fma(high, 16.0, -2048.0 - 128 - CENTRE, w.PAIRS), 1.0, low, w.PAIRS)
    return values


@triton.jit
def _scales(w, at, FIELD: tl.constexpr):
    """The scales (field 0) or the mins (field 1), as [outputs, runs] in float32."""
    RUNS: tl.constexpr = BLOCK // w.RUN
    scales = tl.load(w.scales + (at[:, None] * (1 + w.MINS) + FIELD) * RUNS + tl.arange(0, RUNS)[None, :]).to(
        tl.float32
    )
    if w.factors is not None:
        factor = (tl.load(w.factors + at) >> 16 * FIELD).to(tl.int16).to(tl.float16, bitcast=True)
        scales *= factor.to(tl.float32)[:, None]
    return scales


@triton.jit
def _for_each_weight(scales, DTYPE: tl.constexpr, ARITHMETIC: tl.constexpr):
    """Of a quarter, from those for its runs."""
    runs = scales.to(DTYPE).to(ARITHMETIC)[:, :, None]
    repeated = tl.broadcast_to(runs, (scales.shape[0], scales.shape[1], QUARTER // scales.shape[1]))
    return tl.reshape(repeated, (scales.shape[0], QUARTER))


@triton.jit
def unpacked(w, block, output, WIDTH: tl.constexpr, DTYPE: tl.constexpr):
    """One block of these outputs, as a tuple of [outputs, WIDTH]. In float32 it is exact. `output` is int64.

    The compiler merges the four quarters' loads of the same words.
    """
    ARITHMETIC: tl.constexpr = DTYPE if w.PAIRS else tl.float32
    CENTRE: tl.constexpr = 2 ** (3 + w.HIGH_BITS) if w.MINS and tl.float32 != DTYPE else w.OFFSET
    at = output + tl.cast(block, tl.int64) * w.stride
    scales = _scales(w, at, 0)
    if w.MINS:
        middles = _recut((_fma(scales, CENTRE, _scales(w, at, 1), False),), QUARTER // w.RUN)
    scales = _recut((scales,), QUARTER // w.RUN)
    quarters = ()
    for quarter in tl.static_range(4):
        values = _values(w, at, 4 * quarter, CENTRE, ARITHMETIC)
        middle = _for_each_weight(middles[quarter], DTYPE, ARITHMETIC) if w.MINS else -0.0
        quarters += (_fma(values, _for_each_weight(scales[quarter], DTYPE, ARITHMETIC), middle, w.PAIRS).to(DTYPE),)
    return _recut(quarters, WIDTH)


@triton.jit
def _prefetch(pointers):
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def prefetch_rows(rows, COUNT: tl.constexpr):
    """COUNT entries from each of these pointers."""
    LINE: tl.constexpr = min(COUNT, 512 // rows.dtype.element_ty.primitive_bitwidth)
    _prefetch(rows[:, None] + LINE * tl.arange(0, COUNT // LINE)[None, :])


@triton.jit
def prefetch(w, start, stop, output):
    """Have the L2 cache fetch these inputs' weights, while the kernel before this one still runs."""
    for first in range(start, stop, BLOCK):
        if w.scales is None:
            prefetch_rows(w.data + output * w.stride + first, BLOCK)
        else:
            at = output + tl.cast(first // BLOCK, tl.int64) * w.stride
            prefetch_rows(w.data + at * (BLOCK // 4), BLOCK // 4)
            _prefetch(w.scales + at * ((1 + w.MINS) * BLOCK // w.RUN))
            if w.high is not None:
                prefetch_rows(w.high + at * (16 * w.HIGH_BITS), 16 * w.HIGH_BITS)
            if w.factors is not None:
                _prefetch(w.factors + at)
