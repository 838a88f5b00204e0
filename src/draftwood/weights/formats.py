"""How a checkpoint stores a tensor (its encoding), and how a back end keeps a matrix in memory (its format)."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class WeightFormat:
    """The native back end has kernels of the same name in csrc/formats."""

    name: str
    bytes_per_weight: float


FLOAT_FORMATS = {name: WeightFormat(name, size) for name, size in (("bfloat16", 2), ("float16", 2), ("float32", 4))}
INT8 = WeightFormat("int8", 1 + 2 / 32)  # a 16-bit scale for every 32 weights
# GGUF's types, with the bytes that the native back end takes for 32 or for 256 weights.
_BLOCKS = {"Q4_0": 18, "Q4_1": 20, "Q5_0": 22, "Q5_1": 24, "Q8_0": 34, "IQ4_NL": 18, "MXFP4": 18, "NVFP4": 18}
_SUPER_BLOCKS = {"Q2_K": 84, "Q3_K": 114, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "TQ1_0": 66, "TQ2_0": 66}
_SUPER_BLOCKS |= {"IQ1_S": 54, "IQ1_M": 58, "IQ2_XXS": 70, "IQ2_XS": 78, "IQ2_S": 106}
_SUPER_BLOCKS |= {"IQ3_XXS": 126, "IQ3_S": 134, "IQ4_XS": 136}
BLOCK_FORMATS = {name: WeightFormat(name, size / 32) for name, size in _BLOCKS.items()}
BLOCK_FORMATS |= {name: WeightFormat(name, size / 256) for name, size in _SUPER_BLOCKS.items()}
# Each of these stands for two of GGUF's types: see `block_format`.
INT4, INT5 = WeightFormat("int4", 144 / 256), WeightFormat("int5", 176 / 256)
QUANTIZED_FORMATS = {each.name: each for each in (INT8, INT4)}  # the values of `quantize`

_CONVERSION_CHUNK = 2**22  # elements; bounds the memory of a conversion


def block_format(format: WeightFormat, inputs: int) -> WeightFormat:
    """The kernels for a matrix of this width. The K types are smaller, but their rows are whole blocks of 256."""
    if format not in (INT4, INT5):
        return format
    return BLOCK_FORMATS[f"Q{format.name[-1]}_{'1' if inputs % 256 else 'K'}"]


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Row-major bytes, often mapped straight from the file."""

    data: NDArray[np.uint8]  # flat
    encoding: str  # the name of a PyTorch dtype, such as "bfloat16"
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> "StoredTensor":
        return cls(np.ascontiguousarray(array).reshape(-1).view(np.uint8), array.dtype.name, array.shape)

    @property
    def is_weight(self) -> bool:
        """Whether a back end can take it."""
        return self.encoding in FLOAT_FORMATS

    def rows(self) -> NDArray[np.uint8]:
        return self.data.reshape(self.shape[0] if len(self.shape) > 1 else 1, -1)

    def numpy(self) -> np.ndarray:
        """NumPy has no bfloat16, so that is widened to float32."""
        if self.encoding == "bfloat16":
            return (self.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        return self.data.view(self.encoding).reshape(self.shape)

    def split(self, parts: int) -> list["StoredTensor"]:
        """Into equal parts along the first axis."""
        shape = (self.shape[0] // parts, *self.shape[1:])
        return [replace(self, data=data, shape=shape) for data in np.split(self.data, parts)]

    def take(self, rows: np.ndarray) -> "StoredTensor":
        return replace(
            self, data=self.data.reshape(self.shape[0], -1)[rows].ravel(), shape=(len(rows), *self.shape[1:])
        )

    def transposed(self) -> "StoredTensor":
        """With the last two axes swapped. Quantized blocks lie along a row, so they are widened first."""
        whole = self if self.encoding in FLOAT_FORMATS else self.converted("float16")
        swapped = whole.data.reshape(*self.shape, -1).swapaxes(-2, -3)
        return StoredTensor(swapped.flatten(), whole.encoding, swapped.shape[:-1])

    def converted(self, encoding: str) -> "StoredTensor":
        """In a float encoding. Ties round to even, as in PyTorch."""
        if encoding == self.encoding:
            return self
        rows, width = self.rows(), math.prod(self.shape[1:] or self.shape)
        runs = np.array_split(rows, min(len(rows), 1 + len(rows) * width // _CONVERSION_CHUNK))
        parts = [_encode(replace(self, data=run.ravel(), shape=(len(run), width)).numpy(), encoding) for run in runs]
        return StoredTensor(np.concatenate(parts).ravel().view(np.uint8), encoding, self.shape)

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
