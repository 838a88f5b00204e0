"""The GGUF container: metadata, and tensors that are mapped into memory one at a time.

The `gguf` package gives the types' sizes and dequantizes. Its reader is not used, since that takes seconds over a large
vocabulary and believes whatever sizes a header claims.
"""

import math
import mmap
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from draftwood.core.errors import DraftwoodError, brief
from draftwood.weights.formats import StoredTensor

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # type -> `struct` code
_STRING, _ARRAY = 8, 9
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MAX_ENTRIES = 2**17  # keys, and tensors
_MAX_ITEMS = 2**22  # in all of a header's arrays together
_MAX_STRING = 2**26
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, eq=False)
class BlockTensor(StoredTensor):
    """In one of GGUF's quantized types, whose name is its encoding."""

    @property
    def is_weight(self) -> bool:
        return True

    def numpy(self) -> np.ndarray:
        import gguf

        try:
            with np.errstate(all="ignore"):
                return gguf.dequantize(self.rows(), gguf.GGMLQuantizationType[self.encoding]).reshape(self.shape)
        except NotImplementedError:
            raise DraftwoodError(f"GGUF's type {self.encoding} is unsupported. Use a file in Q4_K_M or Q8_0.") from None


class TensorInfo(NamedTuple):
    encoding: str
    shape: tuple[int, ...]  # as NumPy orders it, which is the reverse of the file's
    offset: int
    size: int  # in bytes


class _HeaderReader:
    """Raises ValueError or struct.error for whatever does not fit."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.offset, self._items_left = data, len(MAGIC), _MAX_ITEMS

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        self.offset += layout.size
        return layout.unpack_from(self._data, self.offset - layout.size)

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := int(self.numbers(code)[0])) > most:
            raise ValueError(f"its header claims {count:,} {what}")
        return count

    def strings(self, count: int = 1) -> list[str]:
        data, end, found = self._data, self.offset, []
        for _ in range(count):
            if (length := _LENGTH.unpack_from(data, end)[0]) > _MAX_STRING:
                raise ValueError(f"its header claims a string of {length:,} bytes")
            end += 8 + length
            found.append(data[end - length : end].decode(errors="replace"))
        if end > len(data):
            raise struct.error
        self.offset = end
        return found

    def value(self) -> Any:
        [kind], count = self.numbers("I"), 1
        if is_array := kind == _ARRAY:
            [kind], count = self.numbers("I"), self.count("items in an array", self._items_left)
            self._items_left -= count
        if kind != _STRING and kind not in _SCALARS:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        values = self.strings(count) if kind == _STRING else list(self.numbers(_SCALARS[kind], count))
        return values if is_array else values[0]

    def tensor(self, name: str) -> TensorInfo:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        shape = self.numbers("Q", self.count(f"dimensions for {name}", 4, "I"))[::-1]
        [number], [offset] = self.numbers("I"), self.numbers("Q")
        if number not in GGML_QUANT_SIZES:
            raise ValueError(f"the tensor {name} has the unknown type {number}, unless a newer `gguf` package knows it")
        kind, (block, block_bytes) = GGMLQuantizationType(number).name, GGML_QUANT_SIZES[number]
        if not shape or 0 in shape or shape[-1] % block:
            raise ValueError(f"the tensor {name} cannot have the shape {list(shape)} in {kind}")
        return TensorInfo(_FLOATS.get(kind, kind), shape, offset, math.prod(shape) // block * block_bytes)


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, TensorInfo] = {}
        try:
            with path.open("rb") as file:
                if file.read(len(MAGIC)) != MAGIC:
                    raise ValueError("it does not start as a GGUF file does")
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    self._read_header(_HeaderReader(data), len(data))
        except OSError as error:
            raise DraftwoodError(f"Cannot read {path}: {brief(error)}.") from error
        except (ValueError, struct.error) as error:
            cause = "it ends inside its header" if isinstance(error, struct.error) else brief(error)
            raise DraftwoodError(f"{path} is truncated or damaged: {cause}. Download it again.") from error

    def _read_header(self, header: _HeaderReader, file_size: int) -> None:
        if (version := header.numbers("I")[0]) not in _VERSIONS:
            kind = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
            raise DraftwoodError(f"{self.path} is {kind}. Use a little-endian GGUF file of version 2 or 3.")
        tensors, keys = header.count("tensors", _MAX_ENTRIES), header.count("keys", _MAX_ENTRIES)
        entries: dict[str, Any]
        for entries, count in ((self.metadata, keys), (self.tensors, tensors)):
            for _ in range(count):
                if (name := header.strings()[0][:256]) in entries:
                    raise ValueError(f"its header has {name!r} twice")
                entries[name] = header.value() if entries is self.metadata else header.tensor(name)
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise ValueError(f"its alignment is {alignment!r}, which is no power of two")
        start = end = header.offset + -header.offset % alignment
        for name, info in sorted(self.tensors.items(), key=lambda item: item[1].offset):
            if start + info.offset < end or info.offset % alignment:
                raise ValueError(f"the tensor {name} is misaligned or overlaps another")
            if (end := start + info.offset + info.size) > file_size:
                raise ValueError(f"it has {file_size:,} bytes, and the tensor {name} ends at {end:,}")
            self.tensors[name] = info._replace(offset=start + info.offset)

    def read(self, name: str) -> StoredTensor:
        encoding, shape, offset, size = self.tensors[name]
        data = np.asarray(np.memmap(self.path, np.uint8, "c", offset, size))
        return (StoredTensor if encoding in _FLOATS.values() else BlockTensor)(data, encoding, shape)


def unpermuted(tensor: StoredTensor, head_dim: int) -> StoredTensor:
    """For a query or key projection whose RoPE pairs are neighbours. Ours are half a head apart."""
    rows = tensor.data.reshape(-1, head_dim // 2, 2, len(tensor.data) // tensor.shape[0])
    return replace(tensor, data=rows.swapaxes(1, 2).flatten())
