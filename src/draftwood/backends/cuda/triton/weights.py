"""Reading a matrix inside a kernel. A packed one is unpacked in registers, a block of each row at a time.

Unpacking is most of a product's work, so it is done in the activations' type, two weights to a register. A block's
scales are rounded to that type first. The codes are centred on zero, so that this costs a weight no more than its
own rounding does.
"""
# mypy: ignore-errors

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.backends.cuda.ops import Card
from draftwood.backends.torch import codes
from draftwood.backends.torch.linear import LinearMethod
from draftwood.backends.torch.packed import PackedLinear, index_layout, plane_bits

BLOCK, QUARTER = tl.constexpr(codes.BLOCK), tl.constexpr(codes.BLOCK // 4)


class Weights(NamedTuple):
    """A `DenseLinear` or a `PackedLinear`, for a kernel. The constants are those of its `Packing`."""

    data: Tensor | None  # the dense weight, or the codes' low bits
    bias: Tensor | None
    stride: int  # of a dense weight's rows; or the outputs of the fused matrix that a packed one is part of
    scales: Tensor | None = None  # None if it is dense
    factors: Tensor | None = None  # both in one int32
    high: Tensor | None = None
    indices: Tensor | None = None
    high_indices: Tensor | None = None
    codebook: Tensor | None = None
    PAIRS: tl.constexpr = tl.constexpr(False)  # as in `Card.pairs`
    LOW_BITS: tl.constexpr = tl.constexpr(0)
    HIGH_BITS: tl.constexpr = tl.constexpr(0)
    OFFSET: tl.constexpr = tl.constexpr(0)
    MINS: tl.constexpr = tl.constexpr(0)
    RUN: tl.constexpr = tl.constexpr(0)
    UNIT: tl.constexpr = tl.constexpr(1.0)
    FP4: tl.constexpr = tl.constexpr(False)  # whether a code is a 4-bit float
    TABLE: tl.constexpr = tl.constexpr(0)  # any other: sixteen bytes, lowest first, each 128 above its value
    ENTRY: tl.constexpr = tl.constexpr(0)  # these two are the `index_layout`
    INDEX_BITS: tl.constexpr = tl.constexpr(0)

    @classmethod
    def of(cls, matrix: LinearMethod, card: Card) -> "Weights":
        if not isinstance(matrix, PackedLinear):
            return cls(matrix.weight, matrix.bias, matrix.weight.stride(0))
        scales = matrix.scales
        factors = None if matrix.factors is None else matrix.factors.view(torch.int32)
        tensors = scales, factors, matrix.high, matrix.indices, matrix.high_indices, matrix.codebook
        stride = scales.stride(0) // scales.shape[2]
        return cls(matrix.low, matrix.bias, stride, *tensors, *_constants(matrix.packing, card.pairs))


@cache
def _constants(packing: codes.Packing, pairs: bool) -> list[tl.constexpr]:
    table = int.from_bytes(bytes(value + 128 for value in packing.table), "little")
    values = pairs, *plane_bits(packing), packing.offset, int(packing.mins), packing.run, packing.unit
    values += packing.table == codes.FP4_VALUES, table, *(index_layout(packing) if packing.codebook else ())
    return list(map(tl.constexpr, values))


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
        field = ((words.to(tl.int32) >> SHIFT if SHIFT >= 0 else words.to(tl.int32) << -SHIFT) & MASK).to(tl.int16)
        bits = field | (LEADING if into is None else into)
    elif into is None:
        bits = tl.inline_asm_elementwise(_field_assembly(SHIFT, MASK, LEADING), "=r,r", [words], tl.int16, True, 2)
    else:
        bits = tl.inline_asm_elementwise(_field_assembly(SHIFT, MASK, None), "=r,r,r", [words, into], tl.int16, True, 2)
    return bits


@triton.jit
def _fields(
    into, plane, at, BITS: tl.constexpr, SHIFT: tl.constexpr, PLACE: tl.constexpr, LEADING: tl.constexpr,
    PAIRS: tl.constexpr,
):  # fmt: skip
    """The fields of the quarter that starts at SHIFT in a plane's words, at PLACE, added to `into` or to LEADING."""
    WORDS: tl.constexpr = 16 * BITS
    words = tl.load(plane + at[:, None] * WORDS + tl.arange(0, WORDS)[None, :])
    if into is not None:
        parts = _recut((into,), WORDS)
    fields = ()
    for number in tl.static_range(4 // BITS):
        part = None if into is None else parts[number]
        fields += (_with_field(part, words, SHIFT + number * BITS - PLACE, (2**BITS - 1) * 2**PLACE, LEADING, PAIRS),)
    return _recut(fields, QUARTER)[0]


@triton.jit
def _codes(w, at, SHIFT: tl.constexpr, LEADING: tl.constexpr):
    """LEADING plus a quarter's codes."""
    high = None if w.high is None else _fields(None, w.high, at, w.HIGH_BITS, SHIFT, w.LOW_BITS, LEADING, w.PAIRS)
    return _fields(high, w.data, at, w.LOW_BITS, SHIFT, 0, LEADING, w.PAIRS)


@triton.jit
def _repeated(x, WIDTH: tl.constexpr):
    """Each number as many times in a row as gives this width."""
    runs = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], WIDTH // x.shape[1]))
    return tl.reshape(runs, (x.shape[0], WIDTH))


@triton.jit
def _entries(w, at):
    """A block's words of the codebook, each with four weights."""
    COUNT: tl.constexpr = BLOCK // w.ENTRY
    number = tl.arange(0, COUNT)[None, :]
    index = tl.load(w.indices + at[:, None] * COUNT + number).to(tl.int32)
    if w.high_indices is not None:
        high = _repeated(tl.load(w.high_indices + at[:, None] * 8 + tl.arange(0, 8)[None, :]).to(tl.int32), COUNT)
        index |= (high >> number % (COUNT // 8) * w.INDEX_BITS & 2**w.INDEX_BITS - 1) << 8
    if w.ENTRY == 8:
        index = 2 * _repeated(index, 2 * COUNT) + tl.arange(0, 2 * COUNT)[None, :] % 2
    return tl.load(w.codebook + index)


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
def _values(w, at, entries, SHIFT: tl.constexpr, CENTRE: tl.constexpr, DTYPE: tl.constexpr):
    """Each code's value, less CENTRE. It is exact.

    A code is put under the exponent that makes its lowest bit worth 1, and the float's leading 1 is subtracted.
    """
    BFLOAT: tl.constexpr = tl.bfloat16 == DTYPE
    HALF: tl.constexpr = tl.bfloat16 if BFLOAT else tl.float16
    LEADING: tl.constexpr = 0x4300 if BFLOAT else 0x6400
    LEAST: tl.constexpr = 128.0 if BFLOAT else 1024.0  # the value of LEADING
    if entries is not None:
        bits = (_repeated(entries, QUARTER) >> tl.arange(0, QUARTER)[None, :] % 4 * 8 & 127 | LEADING).to(tl.int16)
        values = (bits.to(HALF, bitcast=True) - (LEAST + CENTRE)).to(tl.int16, bitcast=True)
        if w.data is not None:
            values = _fields(values, w.data, at, 1, SHIFT, 15, 0, w.PAIRS)
        values = values.to(HALF, bitcast=True).to(DTYPE)
    elif w.FP4:  # its bits are those of a far smaller 16-bit float
        words = tl.load(w.data + at[:, None] * QUARTER + tl.arange(0, QUARTER)[None, :])
        PLACE: tl.constexpr = 6 if BFLOAT else 9
        signs = _with_field(None, words, SHIFT - 12, 0x8000, 0, w.PAIRS)
        small = _with_field(signs, words, SHIFT - PLACE, 7 * 2**PLACE, 0, w.PAIRS).to(HALF, bitcast=True).to(DTYPE)
        values = _fma(small, 2.0**127 if BFLOAT else 2.0**15, -0.0, w.PAIRS)
    elif w.TABLE:
        code = _codes(w, at, SHIFT, 0)
        first = tl.full((1, 1), w.TABLE & 2**64 - 1, tl.uint64)
        eight = tl.where(code < 8, first, tl.full((1, 1), w.TABLE >> 64, tl.uint64))
        byte = (eight >> (8 * (code & 7)).to(tl.uint64)).to(tl.int32) & 255
        values = ((byte | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 128)).to(DTYPE)
    elif not BFLOAT or w.HIGH_BITS < 4:
        values = _fma(_codes(w, at, SHIFT, LEADING).to(HALF, bitcast=True).to(DTYPE), 1.0, -LEAST - CENTRE, w.PAIRS)
    else:  # bfloat16 has only seven such bits, so the two halves of a code are converted apart
        high = _fields(None, w.high, at, 4, SHIFT, 0, LEADING, w.PAIRS).to(DTYPE, bitcast=True)
        low = _fields(None, w.data, at, 4, SHIFT, 0, LEADING, w.PAIRS).to(DTYPE, bitcast=True)
        values = _fma(_fma(high, 16.0, -2048.0 - 128 - CENTRE, w.PAIRS), 1.0, low, w.PAIRS)
    return values


@triton.jit
def _scales(w, at, FIELD: tl.constexpr):
    """The scales (field 0) or the mins (field 1), as [outputs, runs] in float32."""
    RUNS: tl.constexpr = BLOCK // w.RUN
    if w.scales.dtype.element_ty == tl.uint8:
        stored = tl.load(w.scales + at[:, None] * RUNS + tl.arange(0, RUNS)[None, :]) >> 4 * FIELD & 15
    else:
        stored = tl.load(w.scales + (at[:, None] * (1 + w.MINS) + FIELD) * RUNS + tl.arange(0, RUNS)[None, :])
    scales = stored.to(tl.float32)
    if w.factors is not None:
        factor = (tl.load(w.factors + at) >> 16 * FIELD).to(tl.int16).to(tl.float16, bitcast=True)
        scales *= (factor.to(tl.float32) * w.UNIT)[:, None]
    return scales


@triton.jit
def _for_each_weight(scales, DTYPE: tl.constexpr, ARITHMETIC: tl.constexpr):
    """Of a quarter, from those for its runs."""
    return _repeated(scales.to(DTYPE).to(ARITHMETIC), QUARTER)


@triton.jit
def unpacked(w, block, output, WIDTH: tl.constexpr, DTYPE: tl.constexpr):
    """One block of these outputs, as a tuple of [outputs, WIDTH]. In float32 it is exact. `output` is int64.

    The compiler merges the four quarters' loads of the same words.
    """
    ARITHMETIC: tl.constexpr = DTYPE if w.PAIRS else tl.float32
    CENTRE: tl.constexpr = 2 ** (w.LOW_BITS + w.HIGH_BITS - 1) if w.MINS and tl.float32 != DTYPE else w.OFFSET
    at = output + tl.cast(block, tl.int64) * w.stride
    scales = _scales(w, at, 0)
    if w.MINS:
        middles = _recut((_fma(scales, CENTRE, _scales(w, at, 1), False),), QUARTER // w.RUN)
    scales = _recut((scales,), QUARTER // w.RUN)
    if w.codebook is not None:
        entries = _recut((_entries(w, at),), QUARTER // 4)
    quarters = ()
    for quarter in tl.static_range(4):
        values = _values(w, at, None if w.codebook is None else entries[quarter], 4 * quarter, CENTRE, ARITHMETIC)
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
            _prefetch(w.scales + at * ((1 + w.MINS * (w.scales.dtype.element_ty != tl.uint8)) * BLOCK // w.RUN))
            if w.data is not None:
                prefetch_rows(w.data + at * (16 * w.LOW_BITS), 16 * w.LOW_BITS)
            if w.indices is not None:
                _prefetch(w.indices + at * (BLOCK // w.ENTRY))
            if w.high is not None:
                prefetch_rows(w.high + at * (16 * w.HIGH_BITS), 16 * w.HIGH_BITS)
            if w.factors is not None:
                _prefetch(w.factors + at)
