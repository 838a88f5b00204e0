"""Quantized weights in one form, whatever format they came in: a small integer code for each weight, and its scales.

    weight = scale * (value of the code) + min

GGUF's blocks are decoded into this form with no loss, and `int8` and `int4` are rounded into it. Both happen on the
device, a few rows at a time.
"""

from collections.abc import Callable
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
    # If set, each run of this many weights has a byte that multiplies its block's scale, and another for the min.
    # If not, each group has a 16-bit scale and min of its own.
    sub_block: int = 0
    table: tuple[int, ...] = ()  # if set, a code's value is this table's entry
    scale_dtype: torch.dtype = torch.float16


_IQ4_VALUES = tuple(gguf.quants.IQ4_NL.kvalues)
# By the name of a `WeightFormat`.
PACKINGS = {
    "Q4_0": Packing(4, offset=8),
    "Q4_1": Packing(4, mins=True),
    "Q5_0": Packing(5, offset=16),
    "Q5_1": Packing(5, mins=True),
    "Q8_0": Packing(8, offset=128),
    "IQ4_NL": Packing(4, table=_IQ4_VALUES),
    "Q4_K": Packing(4, mins=True, sub_block=32),
    "Q5_K": Packing(5, mins=True, sub_block=32),
    "Q6_K": Packing(6, offset=32, sub_block=16),
    "IQ4_XS": Packing(4, sub_block=32, table=_IQ4_VALUES),
    "int8": Packing(8, offset=128, scale_dtype=torch.bfloat16),
}


class Codes(NamedTuple):
    """Each is [rows, groups or blocks, entries]."""

    codes: Tensor  # uint8
    scales: Tensor  # 16-bit floats: a scale, and then a min if the format has one
    sub_scales: Tensor | None = None  # int8: the sub-blocks' scales, and then their mins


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


_DECODERS: dict[str, Callable[[Tensor, Packing], Codes]] = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"), _small_blocks),
    **dict.fromkeys(("Q4_K", "Q5_K"), _k_blocks),
    "Q8_0": _q8_0,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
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
    if packing.sub_block:
        signs = grid.new_tensor([1, -1])
        sizes = (grid * signs).unflatten(1, (-1, BLOCK // GROUP))  # [rows, blocks, groups, 2]
        factors = (sizes.amax(2, keepdim=True) / 63).half().float()
        steps = (sizes * _reciprocal(factors)).clamp(0, 63).round()
        grid = (factors * steps * signs).flatten(1, 2)
        scales = (factors[:, :, 0] * signs).half()
        sub_scales = steps.mT.flatten(-2).char()
    scale, low = (grid if packing.sub_block else scales.float()).split(1, -1)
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
