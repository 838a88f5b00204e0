"""The GGUF container: metadata, and tensors that are mapped into memory one at a time.

The `gguf` package gives the types' sizes and dequantizes. Its reader is not used, since that takes seconds over a large
vocabulary and believes whatever sizes a header claims.
"""

import math
import mmap
import reprlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from draftwood.core.errors import DraftwoodError, brief
from draftwood.weights.formats import StoredTensor
from draftwood.weights.mapped_file import MappedFile, TensorInfo

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # type -> `struct` code
_STRING, _ARRAY = 8, 9
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Types that the `gguf` package does not list: newer ones, and those that llama.cpp has dropped.
_OTHER_TYPES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 42: "Q2_0", 43: "F8_E4M3"}
_LAST_PLAUSIBLE_TYPE = 511  # forks of llama.cpp number their own from 128 on
_MAX_ENTRIES = 2**17  # keys, and tensors
_MAX_ITEMS = 2**22  # in all of a header's arrays together
_MAX_STRING = 2**26
_LENGTH = struct.Struct("<Q")


def _unknown_type(tensor: str, kind: str) -> DraftwoodError:
    return DraftwoodError(
        f"The tensor {tensor} has GGUF's type {kind}, which Draftwood does not know. Use a file in another type, "
        "such as Q4_K_M."
    )


@dataclass(frozen=True, eq=False)
class BlockTensor(StoredTensor):
    """In one of GGUF's quantized types, whose name is its encoding."""

    @property
    def is_weight(self) -> bool:
        return True

    @property
    def block_size(self) -> int:
        """In weights."""
        import gguf

        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.encoding]][0]

    def numpy(self) -> np.ndarray:
        import gguf

        try:
            with np.errstate(all="ignore"):
                return gguf.dequantize(self.rows(), gguf.GGMLQuantizationType[self.encoding]).reshape(self.shape)
        except NotImplementedError:
            raise DraftwoodError(f"GGUF's type {self.encoding} is unsupported. Use a file in Q4_K_M or Q8_0.") from None


class _HeaderReader:
    """Raises ValueError or struct.error for whatever does not fit."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self.offset = len(MAGIC)
        self._items_left = _MAX_ITEMS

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
        [kind] = self.numbers("I")
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        [kind] = self.numbers("I")
        count = self.count("items in an array", self._items_left)
        self._items_left -= count
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind != _STRING and kind not in _SCALARS:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        return self.strings(count) if kind == _STRING else list(self.numbers(_SCALARS[kind], count))

    def tensor(self, name: str) -> TensorInfo:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        shape = self.numbers("Q", self.count(f"dimensions for {name}", 4, "I"))[::-1]
        [number], [offset] = self.numbers("I"), self.numbers("Q")
        if number not in GGML_QUANT_SIZES:
            if number > _LAST_PLAUSIBLE_TYPE:
                raise ValueError(f"the tensor {name} has the type {number}, which GGUF does not have")
            raise _unknown_type(name, _OTHER_TYPES.get(number, f"number {number}"))
        kind = GGMLQuantizationType(number).name
        block, block_bytes = GGML_QUANT_SIZES[number]
        if not shape or 0 in shape or shape[-1] % block:
            raise ValueError(f"the tensor {name} cannot have the shape {list(shape)} in {kind}")
        return TensorInfo(_FLOATS.get(kind, kind), shape, offset, math.prod(shape) // block * block_bytes)


class GgufFile(MappedFile):
    def __init__(self, path: Path) -> None:
        self.metadata: dict[str, Any] = {}
        try:
            super().__init__(path)
            with path.open("rb") as file:
                if file.read(len(MAGIC)) != MAGIC:
                    raise ValueError("it does not start as a GGUF file does")
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    self._place_tensors(self._read_header(_HeaderReader(data)), data)
            self.require_plausible_weights()
        except DraftwoodError:
            raise
        except OSError as error:
            raise DraftwoodError(f"Cannot read {path}: {brief(error)}.") from error
        except (ValueError, struct.error) as error:
            cause = "it ends inside its header" if isinstance(error, struct.error) else brief(error)
            raise DraftwoodError(f"{path} is truncated or damaged: {cause}. Download it again.") from error

    def _read_header(self, header: _HeaderReader) -> int:
        """Returns where it ends."""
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
        return header.offset

    def _place_tensors(self, header_end: int, data: mmap.mmap) -> None:
        """Writers leave nothing but zeros up to the alignment, so anything more means a wrong type, shape or offset."""
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise ValueError(f"its alignment is {alignment!r}, which is no power of two")
        start = end = header_end + -header_end % alignment
        previous = "the header"
        for name, info in sorted(self.tensors.items(), key=lambda item: item[1].offset):
            self.tensors[name] = placed = info._replace(offset=start + info.offset)
            if placed.offset < end or info.offset % alignment:
                raise ValueError(f"the tensor {name} is misaligned or overlaps {previous}")
            if placed.end > len(data):
                raise ValueError(f"it has {len(data):,} bytes, and the tensor {name} ends at {placed.end:,}")
            _require_padding(data, end, placed.offset, alignment, previous)
            end, previous = placed.end, f"the tensor {name}"
        _require_padding(data, end, len(data), alignment, previous)

    def read(self, name: str) -> StoredTensor:
        encoding, shape, *_ = self.tensors[name]
        return (StoredTensor if encoding in _FLOATS.values() else BlockTensor)(self.data(name), encoding, shape)


def _require_padding(data: mmap.mmap, start: int, end: int, alignment: int, previous: str) -> None:
    if end - start > -start % alignment or data[start:end].strip(b"\0"):
        raise ValueError(f"{end - start:,} bytes after {previous} belong to no tensor")


def unsupported_key(key: str, value: object) -> DraftwoodError:
    return DraftwoodError(
        f"it sets {key} to {reprlib.repr(value)}, which Draftwood does not follow. Use another file of the model, or "
        "if the key does not matter, drop it with `gguf-new-metadata --remove-metadata`"
    )
