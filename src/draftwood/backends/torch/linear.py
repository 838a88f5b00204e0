"""How PyTorch keeps and multiplies a matrix. As in vLLM, each kind of weight format has a `LinearMethod`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from draftwood.weights.formats import StoredTensor, WeightFormat
from draftwood.weights.gguf import BlockTensor

StoredLinear = tuple[StoredTensor, StoredTensor | None]  # a weight, [outputs, inputs], and its bias
CHUNK_WEIGHTS = 2**22  # converted at a time, so that no matrix is ever whole in a wider format than its own


def to_torch(tensor: StoredTensor) -> Tensor:
    """It shares the tensor's memory, unless that is misaligned or quantized."""
    tensor = tensor.converted("float32") if isinstance(tensor, BlockTensor) else tensor
    dtype: torch.dtype = getattr(torch, tensor.encoding)
    if not tensor.data.size:
        return torch.zeros(tensor.shape, dtype=dtype)
    data = tensor.data.copy() if tensor.data.ctypes.data % dtype.itemsize else tensor.data
    return torch.from_numpy(data).view(dtype).view(tensor.shape)


def _chunks(weight: StoredTensor) -> Iterator[StoredTensor]:
    """Runs of its rows."""
    outputs, inputs = weight.shape
    step = max(1, CHUNK_WEIGHTS // inputs)
    for start in range(0, outputs, step):
        rows = weight.rows()[start : start + step]
        yield replace(weight, data=rows.ravel(), shape=(len(rows), inputs))


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearMethod(ABC):
    """An instance holds one matrix."""

    outputs: int
    inputs: int
    bias: Tensor | None = None
    fused: "LinearMethod | None" = None  # the matrix that this is a part of, such as QKV for Q
    offset: int = 0  # of its first row in `fused`

    @classmethod
    def load(
        cls, parts: Sequence[StoredLinear], format: WeightFormat, device: torch.device, dtype: torch.dtype
    ) -> list["LinearMethod"]:
        """Matrices with the same input, fused into one. All or none have a bias. `dtype` is the activations'."""
        offsets = list(accumulate((weight.shape[0] for weight, _ in parts), initial=0))
        whole = cls.empty(offsets[-1], parts[0][0].shape[1], format, device, dtype)
        start = 0
        for chunk in (chunk for weight, _ in parts for chunk in _chunks(weight)):
            whole.sliced(start, start + chunk.shape[0]).fill(chunk)
            start += chunk.shape[0]
        if biases := [to_torch(bias).to(device, dtype) for _, bias in parts if bias]:
            whole = replace(whole, bias=torch.cat(biases))
        return [whole.part(start, stop) for start, stop in pairwise(offsets)]

    def part(self, start: int, stop: int) -> "LinearMethod":
        """These of its outputs, in the same memory."""
        bias = None if self.bias is None else self.bias[start:stop]
        return replace(self.sliced(start, stop), bias=bias, fused=self, offset=start)

    @classmethod
    @abstractmethod
    def empty(cls, outputs: int, inputs: int, format: WeightFormat, device: torch.device, dtype: torch.dtype) -> Self:
        """With its memory allocated, and no bias."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Of the weight."""

    @abstractmethod
    def sliced(self, start: int, stop: int) -> Self:
        """These rows of the weight, in the same memory."""

    @abstractmethod
    def fill(self, weight: StoredTensor) -> None:
        """Copy in a weight of its shape."""

    @abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """The product, with the bias."""

    @abstractmethod
    def rows(self, ids: Tensor) -> Tensor:
        """These rows of the weight, as in an embedding."""


def joined(matrices: Sequence[LinearMethod]) -> list[LinearMethod]:
    """The same outputs in fewer matrices: neighbouring parts of a fused matrix become one."""
    runs = [matrices[0]]
    for each in matrices[1:]:
        last = runs[-1]
        if each.fused and each.fused is last.fused and each.offset == last.offset + last.outputs:
            runs[-1] = each.fused.part(last.offset, each.offset + each.outputs)
        else:
            runs.append(each)
    return runs


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseLinear(LinearMethod):
    """In the activations' type. Quantized weights are widened to it."""

    weight: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None = None) -> Self:
        return cls(outputs=weight.shape[0], inputs=weight.shape[1], weight=weight, bias=bias)

    @classmethod
    def empty(cls, outputs: int, inputs: int, format: WeightFormat, device: torch.device, dtype: torch.dtype) -> Self:
        return cls.of(torch.empty(outputs, inputs, device=device, dtype=dtype))

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def sliced(self, start: int, stop: int) -> Self:
        return self.of(self.weight[start:stop])

    def fill(self, weight: StoredTensor) -> None:
        self.weight.copy_(to_torch(weight))

    def apply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.weight)
