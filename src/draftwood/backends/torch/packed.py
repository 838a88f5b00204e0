"""A matrix that stays quantized on the device, in the layout that the Triton kernels read.

Each row is cut into blocks of 256 weights, or 8 groups of 32. Word i of a block holds weight i of each group, so one
shift of a block's 32 words gives a whole group in order, and the words are read 16 bytes at a time.
"""

import struct
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends.torch.codes import BLOCK, GROUP, PACKINGS, Packing, decoded, rounded
from draftwood.backends.torch.linear import CHUNK_WEIGHTS, LinearMethod, to_torch
from draftwood.weights.formats import StoredTensor, WeightFormat
from draftwood.weights.gguf import BlockTensor

GROUPS = BLOCK // GROUP
_HIGH_DTYPES = {5: torch.uint8, 6: torch.int16, 8: torch.int32}  # by a code's bits


def header_words(packing: Packing) -> int:
    """The 32-bit words of scales that a block of one row has."""
    if packing.sub_block:
        return 1 + (1 + packing.mins) * BLOCK // packing.sub_block // 4
    return (1 + packing.mins) * GROUPS // 2


def bytes_per_weight(packing: Packing) -> float:
    return packing.bits / 8 + 4 * header_words(packing) / BLOCK


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedLinear(LinearMethod):
    """Its own `apply` and `rows` dequantize in PyTorch. They are the kernels' reference and their slow fallback."""

    packing: Packing
    dtype: torch.dtype
    low: Tensor  # [blocks, outputs, 32] of int32: each code's low four bits
    high: Tensor | None  # likewise, with the codes' other bits
    # [blocks, words, outputs] of int32: the 16-bit scales and mins in turn, padded to whole words, then the sub-scales.
    headers: Tensor

    @classmethod
    def empty(cls, outputs: int, inputs: int, format: WeightFormat, device: torch.device, dtype: torch.dtype) -> Self:
        packing = PACKINGS[format.name]
        low = torch.empty(-(-inputs // BLOCK), outputs, GROUP, dtype=torch.int32, device=device)
        high = torch.empty_like(low, dtype=_HIGH_DTYPES[packing.bits]) if packing.bits > 4 else None
        headers = low.new_empty(len(low), header_words(packing), outputs)
        return cls(outputs=outputs, inputs=inputs, packing=packing, dtype=dtype, low=low, high=high, headers=headers)

    def sliced(self, start: int, stop: int) -> Self:
        low = self.low[:, start:stop]
        high = None if self.high is None else self.high[:, start:stop]
        return replace(self, outputs=low.shape[1], low=low, high=high, headers=self.headers[:, :, start:stop])

    def fill(self, weight: StoredTensor) -> None:
        device = self.low.device
        if isinstance(weight, BlockTensor):
            codes, scales, sub_scales = decoded(weight.encoding, torch.from_numpy(weight.rows()).to(device))
        else:
            codes, scales, sub_scales = rounded(self.packing, to_torch(weight).to(device))
        groups = self._by_block(codes, BLOCK).unflatten(2, (GROUPS, GROUP))
        self.low.copy_(_interleaved(groups & 15, 4).transpose(0, 1))
        if self.high is not None:
            self.high.copy_(_interleaved(groups >> 4, self.packing.bits - 4).transpose(0, 1))
        if sub_scales is None:
            headers = self._by_block(scales, GROUPS * scales.shape[2]).view(torch.int32)
        else:
            factors = functional.pad(scales, (0, 2 - scales.shape[2]))
            headers = torch.cat([each.contiguous().view(torch.int32) for each in (factors, sub_scales)], 2)
        self.headers.copy_(headers.permute(1, 2, 0))

    def _by_block(self, entries: Tensor, size: int) -> Tensor:
        """As [rows, blocks, size], with zeros to fill a row's last block."""
        flat = entries.flatten(1)
        return functional.pad(flat, (0, len(self.low) * size - flat.shape[1])).contiguous().view(len(flat), -1, size)

    def apply(self, x: Tensor) -> Tensor:
        step = max(1, 4 * CHUNK_WEIGHTS // self.inputs)
        parts = []
        for start in range(0, self.outputs, step):
            outputs = slice(start, start + step)
            bias = None if self.bias is None else self.bias[outputs]
            parts.append(functional.linear(x, self.dequantized(outputs).to(x.dtype), bias))
        return torch.cat(parts, -1)

    def rows(self, ids: Tensor) -> Tensor:
        return self.dequantized(ids.flatten()).to(self.dtype).view(*ids.shape, self.inputs)

    def dequantized(self, outputs: Tensor | slice) -> Tensor:
        """These rows, in float32."""
        packing = self.packing
        groups = torch.arange(GROUPS, dtype=torch.int32, device=self.low.device)[:, None]
        codes = self.low[:, outputs, None] >> 4 * groups & 15
        if self.high is not None:
            bits = packing.bits - 4
            codes |= (self.high[:, outputs, None].int() >> bits * groups & (1 << bits) - 1) << 4
        values = _looked_up(packing.table, codes) if packing.table else codes - packing.offset
        headers = self.headers[:, :, outputs].mT.contiguous()  # [blocks, rows, words]
        fields = 1 + packing.mins
        if packing.sub_block:
            factors = headers[..., :1].view(packing.scale_dtype)[..., :fields, None].float()
            scales = factors * headers[..., 1:].view(torch.int8).unflatten(-1, (fields, -1))
        else:
            scales = headers.view(packing.scale_dtype).unflatten(-1, (GROUPS, fields)).mT.float()
        weights = scales[:, :, 0, :, None] * values.flatten(2).unflatten(2, (scales.shape[3], -1))
        if packing.mins:
            weights += scales[:, :, 1, :, None]
        return torch.flatten(weights.transpose(0, 1), 1)[:, : self.inputs]


def _interleaved(groups: Tensor, bits: int) -> Tensor:
    """From [..., 8 groups, 32] to 32 words, with group j in the j-th field of `bits`."""
    words = groups[..., 0, :].int()
    for group in range(1, GROUPS):
        words |= groups[..., group, :].int() << bits * group
    return words


def _looked_up(table: tuple[int, ...], codes: Tensor) -> Tensor:
    """With no tensor of the table, which a captured graph could not upload."""
    low, high = struct.unpack("<2q", struct.pack("16b", *table))
    return (torch.where(codes < 8, low, high) >> 8 * (codes & 7)).to(torch.int8)
