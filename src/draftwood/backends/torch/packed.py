"""A matrix that stays quantized on the device, in the layout that the Triton kernels read.

Each row is cut into blocks of 256 weights. A block's codes lie in 16-bit words: the words' lowest fields hold the first
codes in order, their next fields the following ones, and so on. One shift and mask of a 32-bit register thus gives two
neighbouring codes, each where a 16-bit float has its mantissa. Codes of 3, 5, 6 or 8 bits take two such planes.
"""

import struct
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends.torch.codes import BLOCK, GROUP, PACKINGS, Packing, decoded, rounded
from draftwood.backends.torch.linear import CHUNK_WEIGHTS, LinearMethod, to_torch
from draftwood.weights.codebooks import codebook
from draftwood.weights.formats import StoredTensor, WeightFormat
from draftwood.weights.gguf import BlockTensor

_WORD_BITS = 16


def plane_bits(packing: Packing) -> tuple[int, int]:
    """How many of a code's bits lie in `low`, and how many in `high`."""
    low = max(bits for bits in (0, 1, 2, 4) if bits <= packing.bits)
    return low, packing.bits - low


def index_layout(packing: Packing) -> tuple[int, int]:
    """The weights that an index stands for, and its bits beyond the first eight."""
    entries, weights = codebook(packing.codebook).shape
    return weights, entries.bit_length() - 9


@cache
def _codebook_words(packing: Packing, device: torch.device) -> Tensor:
    """Four weights' values in each, plus the offset. They are kept for good, since captured graphs point to them."""
    return torch.tensor((codebook(packing.codebook) + packing.offset).ravel().view(np.int32), device=device)


def _entries(packing: Packing) -> dict[str, tuple[int, torch.dtype]]:
    """What one block has in each of a matrix's tensors."""
    low, high = plane_bits(packing)
    fields = 1 if packing.scale_dtype == torch.uint8 else 1 + packing.mins
    entries = {
        "low": (BLOCK * low // _WORD_BITS, torch.int16),
        "high": (BLOCK * high // _WORD_BITS, torch.int16),
        "scales": (fields * BLOCK // packing.run, packing.scale_dtype),
        "factors": (2 * packing.has_factors, torch.float16),
    }
    if packing.codebook:
        weights, bits = index_layout(packing)
        entries["indices"] = BLOCK // weights, torch.uint8
        entries["high_indices"] = (
            BLOCK // GROUP * bool(bits),
            torch.uint8 if bits * GROUP <= 8 * weights else torch.int16,
        )
    return {name: each for name, each in entries.items() if each[0]}


def bytes_per_weight(packing: Packing) -> float:
    return sum(count * dtype.itemsize for count, dtype in _entries(packing).values()) / BLOCK


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedLinear(LinearMethod):
    """Its own `apply` and `rows` dequantize in PyTorch. They are the kernels' reference and their slow fallback.

    Each tensor but the codebook is [blocks, outputs, entries].
    """

    packing: Packing
    dtype: torch.dtype
    scales: Tensor  # and then the mins
    factors: Tensor | None = None  # the two 16-bit floats that multiply the scales and the mins
    low: Tensor | None = None  # words with the codes' low bits
    high: Tensor | None = None  # and with their other bits
    indices: Tensor | None = None  # the low byte of each
    high_indices: Tensor | None = None  # their other bits, in one number for every 32 weights
    codebook: Tensor | None = None

    @classmethod
    def empty(cls, outputs: int, inputs: int, format: WeightFormat, device: torch.device, dtype: torch.dtype) -> Self:
        packing = PACKINGS[format.name]
        tensors: dict[str, Any] = {
            name: torch.empty(-(-inputs // BLOCK), outputs, count, dtype=kind, device=device)
            for name, (count, kind) in _entries(packing).items()
        }
        words = _codebook_words(packing, device) if packing.codebook else None
        return cls(outputs=outputs, inputs=inputs, packing=packing, dtype=dtype, codebook=words, **tensors)

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, name).nbytes for name in self._tensor_names)

    @property
    def _tensor_names(self) -> list[str]:
        names = "scales", "factors", "low", "high", "indices", "high_indices"
        return [name for name in names if getattr(self, name) is not None]

    def sliced(self, start: int, stop: int) -> Self:
        tensors = {name: getattr(self, name)[:, start:stop] for name in self._tensor_names}
        return replace(self, outputs=tensors["scales"].shape[1], **tensors)

    def fill(self, weight: StoredTensor) -> None:
        packing, device = self.packing, self.scales.device
        if isinstance(weight, BlockTensor):
            codes, scales, sub_scales, indices = decoded(weight.encoding, torch.from_numpy(weight.rows()).to(device))
        else:
            codes, scales, sub_scales, indices = rounded(packing, to_torch(weight).to(device))
        low_bits, high_bits = plane_bits(packing)
        if self.low is not None and codes is not None:
            codes = self._by_block(codes, BLOCK)
            self.low.copy_(_words(codes & (1 << low_bits) - 1, low_bits))
            if self.high is not None:
                self.high.copy_(_words(codes >> low_bits, high_bits))
        if self.indices is not None and indices is not None:
            self.indices.copy_(indices.transpose(0, 1))
            if self.high_indices is not None:
                by_group = indices.transpose(0, 1).unflatten(2, (BLOCK // GROUP, -1))
                self.high_indices.copy_((by_group >> 8 << self._index_shifts()).sum(3))
        if self.factors is None or sub_scales is None:
            self.scales.copy_(torch.cat([self._by_block(each, BLOCK // packing.run) for each in scales.unbind(2)], 2))
        else:
            self.factors.copy_(functional.pad(scales, (0, 2 - scales.shape[2])).transpose(0, 1))
            self.scales.copy_(sub_scales.transpose(0, 1))

    def _index_shifts(self) -> Tensor:
        weights, bits = index_layout(self.packing)
        return bits * torch.arange(GROUP // weights, device=self.scales.device)

    def _by_block(self, entries: Tensor, size: int) -> Tensor:
        """As [blocks, rows, size], with zeros to fill a row's last block."""
        flat = entries.flatten(1)
        padded = functional.pad(flat, (0, len(self.scales) * size - flat.shape[1]))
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
        values = self._values(outputs)
        fields = 1 + packing.mins
        stored = self.scales[:, outputs]
        stored = torch.cat([stored & 15, stored >> 4], 2) if stored.dtype == torch.uint8 else stored
        scales = packing.unit * stored.float().unflatten(2, (fields, -1))
        if self.factors is not None:
            scales *= self.factors[:, outputs, :fields, None]
        weights = scales[:, :, 0, :, None] * values.unflatten(2, (scales.shape[3], -1))
        if packing.mins:
            weights += scales[:, :, 1, :, None]
        return torch.flatten(weights.transpose(0, 1), 1)[:, : self.inputs]

    def _values(self, outputs: Tensor | slice) -> Tensor:
        packing = self.packing
        low_bits, high_bits = plane_bits(packing)
        codes: Any = 0 if self.low is None else _codes(self.low[:, outputs], low_bits)
        if self.high is not None:
            codes |= _codes(self.high[:, outputs], high_bits) << low_bits
        if self.indices is None or self.codebook is None:
            return _looked_up(packing.table, codes) if packing.table else torch.sub(codes, packing.offset)
        weights, bits = index_layout(packing)
        indices = self.indices[:, outputs].long()
        if self.high_indices is not None:
            indices |= (self.high_indices[:, outputs, :, None] >> self._index_shifts() & (1 << bits) - 1).flatten(
                2
            ) << 8
        magnitudes = self.codebook.view(torch.int8).view(-1, weights)[indices].flatten(2)
        return torch.mul(magnitudes - packing.offset, 1 - 2 * codes)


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
