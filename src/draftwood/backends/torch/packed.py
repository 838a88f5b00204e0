"""A matrix that stays quantized on the device, in the layout that the Triton kernels read.

Each row is cut into blocks of 256 weights. A block's codes lie in 16-bit words: the words' lowest fields hold the first
codes in order, their next fields the following ones, and so on. One shift and mask of a 32-bit register thus gives two
neighbouring codes, each where a 16-bit float has its mantissa.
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

_WORD_BITS = 16


def _scales_in_block(packing: Packing) -> int:
    """With the mins."""
    return (1 + packing.mins) * BLOCK // (packing.sub_block or GROUP)


def bytes_per_weight(packing: Packing) -> float:
    scales = _scales_in_block(packing)
    return packing.bits / 8 + (scales + 4 if packing.sub_block else 2 * scales) / BLOCK


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedLinear(LinearMethod):
    """Its own `apply` and `rows` dequantize in PyTorch. They are the kernels' reference and their slow fallback.

    Each tensor is [blocks, outputs, entries].
    """

    packing: Packing
    dtype: torch.dtype
    low: Tensor  # words with each code's low four bits
    high: Tensor | None  # words with the codes' other bits
    scales: Tensor  # and then the mins: 16-bit floats, or with sub-blocks int8
    factors: Tensor | None  # with sub-blocks, the two 16-bit floats that multiply the scales and the mins

    @classmethod
    def empty(cls, outputs: int, inputs: int, format: WeightFormat, device: torch.device, dtype: torch.dtype) -> Self:
        packing = PACKINGS[format.name]

        def by_block(entries: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(-(-inputs // BLOCK), outputs, entries, dtype=dtype, device=device)

        return cls(
            outputs=outputs,
            inputs=inputs,
            packing=packing,
            dtype=dtype,
            low=by_block(BLOCK * 4 // _WORD_BITS, torch.int16),
            high=by_block(BLOCK * (packing.bits - 4) // _WORD_BITS, torch.int16) if packing.bits > 4 else None,
            scales=by_block(_scales_in_block(packing), torch.int8 if packing.sub_block else packing.scale_dtype),
            factors=by_block(2, packing.scale_dtype) if packing.sub_block else None,
        )

    def sliced(self, start: int, stop: int) -> Self:
        high, factors = (None if each is None else each[:, start:stop] for each in (self.high, self.factors))
        low = self.low[:, start:stop]
        return replace(
            self, outputs=low.shape[1], low=low, high=high, scales=self.scales[:, start:stop], factors=factors
        )

    def fill(self, weight: StoredTensor) -> None:
        device = self.low.device
        if isinstance(weight, BlockTensor):
            codes, scales, sub_scales = decoded(weight.encoding, torch.from_numpy(weight.rows()).to(device))
        else:
            codes, scales, sub_scales = rounded(self.packing, to_torch(weight).to(device))
        codes = self._by_block(codes, BLOCK)
        self.low.copy_(_words(codes & 15, 4))
        if self.high is not None:
            self.high.copy_(_words(codes >> 4, self.packing.bits - 4))
        if self.factors is None or sub_scales is None:
            self.scales.copy_(torch.cat([self._by_block(each, BLOCK // GROUP) for each in scales.unbind(2)], 2))
        else:
            self.factors.copy_(functional.pad(scales, (0, 2 - scales.shape[2])).transpose(0, 1))
            self.scales.copy_(sub_scales.transpose(0, 1))

    def _by_block(self, entries: Tensor, size: int) -> Tensor:
        """As [blocks, rows, size], with zeros to fill a row's last block."""
        flat = entries.flatten(1)
        padded = functional.pad(flat, (0, len(self.low) * size - flat.shape[1]))
        return padded.reshape(len(flat), -1, size).transpose(0, 1)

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
        codes = _codes(self.low[:, outputs], 4)
        if self.high is not None:
            codes |= _codes(self.high[:, outputs], packing.bits - 4) << 4
        values = _looked_up(packing.table, codes) if packing.table else codes - packing.offset
        fields = 1 + packing.mins
        scales = self.scales[:, outputs].float().unflatten(2, (fields, -1))
        if self.factors is not None:
            scales *= self.factors[:, outputs, :fields, None]
        weights = scales[:, :, 0, :, None] * values.unflatten(2, (scales.shape[3], -1))
        if packing.mins:
            weights += scales[:, :, 1, :, None]
        return torch.flatten(weights.transpose(0, 1), 1)[:, : self.inputs]


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, _WORD_BITS, bits, dtype=torch.int16, device=device)[:, None]


def _words(codes: Tensor, bits: int) -> Tensor:
    fields = codes.unflatten(-1, (_WORD_BITS // bits, -1)).short() << _shifts(bits, codes.device)
    return torch.sum(fields, -2, dtype=torch.int16)


def _codes(words: Tensor, bits: int) -> Tensor:
    return torch.flatten(words[..., None, :] >> _shifts(bits, words.device) & (1 << bits) - 1, -2)


def _looked_up(table: tuple[int, ...], codes: Tensor) -> Tensor:
    """With no tensor of the table, which a captured graph could not upload."""
    low, high = struct.unpack("<2q", struct.pack("16b", *table))
    return (torch.where(codes < 8, low, high) >> 8 * (codes & 7)).to(torch.int8)
