"""How a checkpoint stores a tensor (its encoding), and how a back end keeps a matrix in memory (its format)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class WeightFormat:
    """The native back end has kernels of the same name in csrc/formats."""

    name: str
    bytes_per_weight: float


FLOAT_FORMATS = {name: WeightFormat(name, size) for name, size in (("bfloat16", 2), ("float16", 2), ("float32", 4))}
INT8 = WeightFormat("int8", 1 + 2 / 32)  # a 16-bit scale for every 32 weights
QUANTIZED_FORMATS = {INT8.name: INT8}  # the values of `quantize`

_CONVERTED_TOGETHER = 2**22  # numbers; bounds the memory of a conversion


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Row-major bytes, often mapped straight from the file."""

    data: NDArray[np.uint8]  # flat
    encoding: str  # the name of a PyTorch dtype, such as "bfloat16"
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> "StoredTensor":
        return cls(np.ascontiguousarray(array).reshape(-1).view(np.uint8), array.dtype.name, array.shape)

    def numpy(self) -> np.ndarray:
        """NumPy has no bfloat16, so that is widened to float32."""
        if self.encoding == "bfloat16":
            return (self.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        return self.data.view(self.encoding).reshape(self.shape)

    def split(self, parts: int) -> list["StoredTensor"]:
        """Into equal runs of rows."""
        shape = (self.shape[0] // parts, *self.shape[1:])
        return [StoredTensor(data, self.encoding, shape) for data in np.split(self.data, parts)]

    def converted(self, encoding: str) -> "StoredTensor":
        """In another float encoding. Ties round to even, as in PyTorch."""
        if encoding == self.encoding:
            return self
        step = _CONVERTED_TOGETHER * int(FLOAT_FORMATS[self.encoding].bytes_per_weight)
        runs = (self.data[start : start + step] for start in range(0, len(self.data), step))
        parts = [_encode(StoredTensor(run, self.encoding, (-1,)).numpy(), encoding) for run in runs]
        return StoredTensor(np.concatenate(parts).view(np.uint8), encoding, self.shape)

    def equals(self, other: "StoredTensor") -> bool:
        if self.encoding == other.encoding:
            return self.shape == other.shape and np.array_equal(self.data, other.data)
        return np.array_equal(self.numpy(), other.numpy())


def _encode(numbers: np.ndarray, encoding: str) -> np.ndarray:
    if encoding != "bfloat16":
        with np.errstate(over="ignore", invalid="ignore"):
            return numbers.astype(encoding)
    bits = numbers.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(numbers), 0x7FC0, rounded).astype(np.uint16)
