"""Quantized weights in one form, whatever format they came in: a small integer code for each weight, and its scales.

    weight = scale * (value of the code) + min

In the IQ1, IQ2 and IQ3 types, the values come from a codebook, and a code is at most a sign.
GGUF's blocks are decoded into this form with no loss, and `int8` and `int4` are rounded into it. Both happen on the
device, a few rows at a time.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import gguf
import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32  # weights that share a scale, in most formats
BLOCK = 256  # weights that share a factor on their scales, in the K formats


class Packing(NamedTuple):
    """What a format's codes and scales mean."""

    bits: int
    offset: int = 0  # a code's value is the code minus this
    mins: bool = False
    run: int = GROUP  # weights that share a scale
    # A whole number multiplies a 16-bit factor of its block. A uint8 has a scale in its low nibble, and a min above.
    scale_dtype: torch.dtype = torch.float16
    table: tuple[int, ...] = ()  # if set, a code's value is this table's entry
    codebook: str = ""  # the type's name, if it has one
    unit: float = 1.0  # multiplies the factor

    @property
    def has_factors(self) -> bool:
        return not self.scale_dtype.is_floating_point


_IQ4_VALUES = tuple(gguf.quants.IQ4_NL.kvalues)
FP4_VALUES = tuple(gguf.quants.MXFP4.kvalues)  # twice those of a 4-bit float
_with_factors = partial(Packing, scale_dtype=torch.int8)
# By the name of a `WeightFormat`.
PACKINGS = {
    "Q4_0": Packing(4, offset=8),
    "Q4_1": Packing(4, mins=True),
    "Q5_0": Packing(5, offset=16),
    "Q5_1": Packing(5, mins=True),
    "Q8_0": Packing(8, offset=128),
    "IQ4_NL": Packing(4, table=_IQ4_VALUES),
    "MXFP4": Packing(4, scale_dtype=torch.bfloat16, table=FP4_VALUES),
    "NVFP4": Packing(4, run=16, table=FP4_VALUES),
    "Q2_K": Packing(2, mins=True, run=16, scale_dtype=torch.uint8),
    "Q3_K": _with_factors(3, offset=4, run=16),
    "Q4_K": _with_factors(4, mins=True),
    "Q5_K": _with_factors(5, mins=True),
    "Q6_K": _with_factors(6, offset=32, run=16),
    "TQ1_0": Packing(2, offset=1, run=64),
    "TQ2_0": Packing(2, offset=1, run=64),
    "IQ1_S": _with_factors(0, offset=9, codebook="IQ1_S", unit=1 / 8),
    "IQ1_M": _with_factors(0, offset=9, run=16, codebook="IQ1_M", unit=1 / 8),
    "IQ2_XXS": _with_factors(1, codebook="IQ2_XXS", unit=1 / 8),
    "IQ2_XS": _with_factors(1, run=16, codebook="IQ2_XS", unit=1 / 8),
    "IQ2_S": _with_factors(1, run=16, codebook="IQ2_S", unit=1 / 8),
    "IQ3_XXS": _with_factors(1, codebook="IQ3_XXS", unit=1 / 4),
    "IQ3_S": _with_factors(1, codebook="IQ3_S"),
    "IQ4_XS": _with_factors(4, table=_IQ4_VALUES),
    "int8": Packing(8, offset=128, scale_dtype=torch.bfloat16),
}


class Codes(NamedTuple):
    """Each is [rows, runs or blocks, entries]."""

    codes: Tensor | None  # uint8
    scales: Tensor  # 16-bit floats: a run's scale or a block's factor, and then the min's if the format has one
    sub_scales: Tensor | None = None  # with factors: the runs' scales, and then their mins
    indices: Tensor | None = None  # into the codebook


def decoded(name: str, rows: Tensor) -> Codes:
    """From the bytes of one of GGUF's types, [rows, bytes]."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    return _DECODERS[name](rows.unflatten(1, (-1, block_bytes)), PACKINGS[name])


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Bytes cut into fields of `bits`. Each `run` of bytes gives its lowest fields, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return torch.flatten(data.unflatten(-1, (-1, 1, run)) >> shifts & (1 << bits) - 1, -3)


def _halves(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _small_blocks(blocks: Tensor, packing: Packing) -> Codes:
    """A scale, perhaps a min, perhaps the fifth bits, and the nibbles."""
    scales, fifth_bits, nibbles = blocks.tensor_split([2 + 2 * packing.mins, -16], -1)
    codes = _fields(nibbles, 4, 16)
    return Codes(codes | _fields(fifth_bits, 1, 1) << 4 if packing.bits == 5 else codes, _halves(scales))


def _q8_0(blocks: Tensor, packing: Packing) -> Codes:
    return Codes(blocks[..., 2:] ^ packing.offset, _halves(blocks[..., :2]))


def _k_blocks(blocks: Tensor, packing: Packing) -> Codes:
    """Q4_K and Q5_K: two factors, sixteen 6-bit scales and mins, perhaps the fifth bits, and the nibbles."""
    factors, first, last, fifth_bits, nibbles = blocks.tensor_split([4, 12, 16, -128], -1)
    # The first four scales and mins have a byte each, whose top bits belong to the last four.
    halves = first & 63, _fields(last, 4, 4) | first >> 6 << 4
    sub_scales = torch.cat([half.unflatten(-1, (2, 4)) for half in halves], -1).flatten(-2)
    codes = _fields(nibbles, 4, 32)
    scales = _halves(factors)
    scales[..., 1].neg_()  # GGUF subtracts the mins
    return Codes(codes | _fields(fifth_bits, 1, 32) << 4 if packing.bits == 5 else codes, scales, sub_scales.char())


def _q6_k(blocks: Tensor, packing: Packing) -> Codes:
    nibbles, high_bits, sub_scales, factor = blocks.tensor_split([128, 192, 208], -1)
    return Codes(_fields(nibbles, 4, 64) | _fields(high_bits, 2, 32) << 4, _halves(factor), sub_scales.char())


def _iq4_xs(blocks: Tensor, packing: Packing) -> Codes:
    factor, high_bits, low_bits, nibbles = blocks.tensor_split([2, 4, 8], -1)
    sub_scales = (_fields(low_bits, 4, 1) | _fields(high_bits, 2, 1) << 4).char() - 32
    return Codes(_fields(nibbles, 4, 16), _halves(factor), sub_scales)


def _mxfp4(blocks: Tensor, packing: Packing) -> Codes:
    exponents = blocks[..., :1].short()
    scales = torch.where(exponents < 2, exponents + 1 << 5, exponents - 1 << 7)
    return Codes(_fields(blocks[..., 1:], 4, 16), scales.view(torch.bfloat16))


def _nvfp4(blocks: Tensor, packing: Packing) -> Codes:
    """A scale is half of an 8-bit float, whose bits are those of a float16 that is 256 times smaller."""
    small = blocks[..., :4].flatten(1)[..., None]
    scales = ((small & 127).short() << 7).view(torch.float16) * 128
    return Codes(_fields(blocks[..., 4:], 4, 8), scales.where(small != 127, 0))


def _q2_k(blocks: Tensor, packing: Packing) -> Codes:
    sub_scales, codes, factors = blocks.tensor_split([16, 80], -1)
    scales = _halves(factors)
    scales[..., 1].neg_()
    return Codes(_fields(codes, 2, 32), scales, sub_scales)


def _q3_k(blocks: Tensor, packing: Packing) -> Codes:
    high_bits, low_bits, low_scales, high_scales, factor = blocks.tensor_split([32, 96, 104, 108], -1)
    sub_scales = (_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4).char() - 32
    return Codes(_fields(low_bits, 2, 32) | _fields(high_bits, 1, 32) << 2, _halves(factor), sub_scales)


def _ternary(blocks: Tensor, packing: Packing) -> Codes:
    """TQ1_0 has five base-3 digits in each byte, as a fraction of 256, and four in the last four bytes."""
    scales = _halves(blocks[..., -2:]).repeat_interleave(BLOCK // packing.run, 1)
    if blocks.shape[-1] > BLOCK // 4:
        return Codes(_fields(blocks[..., :-2], 2, 32), scales)
    parts = zip(blocks[..., :-2].tensor_split([32, 48], -1), (5, 5, 4), strict=True)
    fractions = torch.cat([part * 3**digit for part, digits in parts for digit in range(digits)], -1)
    return Codes((fractions.short() * 3 >> 8).byte(), scales)


def _numbers(data: Tensor, size: int) -> Tensor:
    """Unsigned ones of `size` bytes."""
    return torch.sum(data.unflatten(-1, (-1, size)).long() << 8 * torch.arange(size, device=data.device), -1)


def _bit_fields(numbers: Tensor, bits: int, count: int) -> Tensor:
    return torch.flatten(numbers[..., None] >> bits * torch.arange(count, device=numbers.device) & (1 << bits) - 1, -2)


def _with_parity(sevens: Tensor) -> Tensor:
    """Eight signs from each seven. The last makes their number even."""
    signs = _bit_fields(sevens, 1, 7).unflatten(-1, (-1, 7))
    return torch.cat([signs, signs.sum(-1, keepdim=True) & 1], -1).flatten(-2).byte()


def _from_codebook(signs: Tensor | None, factor: Tensor, scales: Tensor, indices: Tensor) -> Codes:
    return Codes(signs, _halves(factor), (2 * scales + 1).char(), indices.int())


def _smallest_codebook(blocks: Tensor, packing: Packing) -> Codes:
    """IQ2_XXS and IQ3_XXS have a word for every 32 weights, with their signs and their scale."""
    factor, rest = blocks.tensor_split([2], -1)
    if packing.codebook == "IQ2_XXS":
        indices, extras = (each.flatten(-2) for each in rest.unflatten(-1, (-1, 2, 4)).unbind(-2))
    else:
        indices, extras = rest.tensor_split([64], -1)
    words = _numbers(extras, 4)
    return _from_codebook(_with_parity(_bit_fields(words, 7, 4)), factor, words >> 28, indices)


def _iq2_xs(blocks: Tensor, packing: Packing) -> Codes:
    factor, groups, scales = blocks.tensor_split([2, 66], -1)
    both = _numbers(groups, 2)
    return _from_codebook(_with_parity(both >> 9), factor, _fields(scales, 4, 1), both & 511)


def _largest_codebook(blocks: Tensor, packing: Packing) -> Codes:
    if packing.codebook == "IQ2_S":
        factor, low, signs, high, scales = blocks.tensor_split([2, 34, 66, 74], -1)
    else:
        factor, low, high, signs, scales = blocks.tensor_split([2, 66, 74, 106], -1)
    indices = low | _fields(high, 8 * high.shape[-1] // low.shape[-1], 1).int() << 8
    return _from_codebook(_fields(signs, 1, 1), factor, _fields(scales, 4, 1), indices)


def _iq1_s(blocks: Tensor, packing: Packing) -> Codes:
    factor, low, rest = blocks.tensor_split([2, 34], -1)
    extras = _numbers(rest, 2)
    indices = low | _bit_fields(extras, 3, 4) << 8 | (extras >> 15 << 11).repeat_interleave(4, -1)
    return _from_codebook(None, factor, extras >> 12 & 7, indices)


def _iq1_m(blocks: Tensor, packing: Packing) -> Codes:
    """Each of the last four halves has four scales of three bits, and a nibble of the factor."""
    low, high, rest = blocks.tensor_split([32, 48], -1)
    factor = rest[..., 1::4] >> 4 | rest[..., 3::4] & 0xF0
    return _from_codebook(None, factor, _bit_fields(_numbers(rest, 2), 3, 4), low | _fields(high, 4, 1).int() << 8)


_DECODERS: dict[str, Callable[[Tensor, Packing], Codes]] = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"), _small_blocks),
    **dict.fromkeys(("Q4_K", "Q5_K"), _k_blocks),
    "Q8_0": _q8_0,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    **dict.fromkeys(("TQ1_0", "TQ2_0"), _ternary),
    **dict.fromkeys(("IQ2_XXS", "IQ3_XXS"), _smallest_codebook),
    **dict.fromkeys(("IQ2_S", "IQ3_S"), _largest_codebook),
    "IQ2_XS": _iq2_xs,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
}


def rounded(packing: Packing, weights: Tensor) -> Codes:
    """From floats, [rows, inputs], by the same steps as csrc/formats/int8.h and quantize.h."""
    groups = functional.pad(weights.float(), (0, -weights.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    if not packing.mins:
        # Rounded up to a bfloat16, so that nothing clips.
        bits = (groups.abs().amax(-1, keepdim=True) / 127).view(torch.int32)
        scales = (bits + 0xFFFF & -0x10000).view(torch.float32)
        return Codes(((groups * _reciprocal(scales)).round() + packing.offset).byte(), scales.bfloat16())
    largest = 2**packing.bits - 1
    grid = _best_grid(groups, largest)
    scales, sub_scales = grid.half(), None
    if packing.has_factors:
        signs = grid.new_tensor([1, -1])
        sizes = (grid * signs).unflatten(1, (-1, BLOCK // GROUP))  # [rows, blocks, groups, 2]
        factors = (sizes.amax(2, keepdim=True) / 63).half().float()
        steps = (sizes * _reciprocal(factors)).clamp(0, 63).round()
        grid = (factors * steps * signs).flatten(1, 2)
        scales = (factors[:, :, 0] * signs).half()
        sub_scales = steps.mT.flatten(-2).char()
    scale, low = (grid if packing.has_factors else scales.float()).split(1, -1)
    return Codes(((groups - low) * _reciprocal(scale)).clamp(0, largest).round().byte(), scales, sub_scales)


def _reciprocal(x: Tensor) -> Tensor:
    return x.reciprocal().where(x > 1e-30, 0)


def _best_grid(groups: Tensor, largest: int) -> Tensor:
    """Each group's scale and min, which is never positive: [rows, groups, 2].

    It tries ranges a little narrower and wider than the weights'. Each gives a set of codes, to which a grid is fitted
    by least squares. Errors in large weights count for more.
    """
    squares = groups.square().mean(-1, keepdim=True)
    importance = 1 + groups.abs() * _reciprocal(squares.sqrt())

    def weighted(values: Tensor | int) -> Tensor:
        return (importance * values).sum(-1, keepdim=True)

    total = weighted(1)
    sum_weights = weighted(groups)
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    step = (groups.amax(-1, keepdim=True).clamp(min=0) - low) / largest
    best = torch.cat([step, low], -1)
    most_explained = torch.zeros_like(step)  # of the weighted squares, so the error is what remains of them
    for below, above in product((-0.3, 0.1, 0.5), repeat=2):  # margins in steps, inwards
        inverse = _reciprocal(step * (1 - (below + above) / largest))
        codes = ((groups - (low + below * step)) * inverse).clamp(0, largest).round()
        sum_codes, sum_squares, sum_products = weighted(codes), weighted(codes * codes), weighted(codes * groups)
        determinant = total * sum_squares - sum_codes * sum_codes
        least = ((sum_squares * sum_weights - sum_codes * sum_products) * _reciprocal(determinant)).clamp(max=0)
        scale = (sum_products - least * sum_codes) * _reciprocal(sum_squares)
        explained = scale * sum_products + least * sum_weights
        best = torch.cat([scale, least], -1).where(explained > most_explained, best)
        most_explained = most_explained.fmax(explained)
    return best.where(squares.isfinite(), torch.nan)  # a weight that is not finite must not be hidden
