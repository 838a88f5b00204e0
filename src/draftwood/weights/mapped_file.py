"""What GGUF and safetensors files share: tensors that are mapped one at a time, and damage that their bytes show.

Neither format has a checksum. But an interrupted download leaves zeros in a file of the right size, and a wrong type
makes absurd numbers. Both can be seen in a few bytes of each tensor.
"""

import math
import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftwood.core.errors import DraftwoodError
from draftwood.weights.formats import FLOAT_FORMATS, StoredTensor

_PROBE = 16  # bytes; fewer zeros than these can be chance
_BLOCK_PROBE = 64  # the same for quantized blocks, where the code 0 is common
_SLACK = 4  # bytes; a row may end in fewer zeros than these by chance
_SPARSE = bytes(8)  # data that holds this has runs of zeros by nature
_SAMPLE = 4096  # bytes
_BLOCK_TYPE = re.compile(r"[IT]?Q\d|MXFP4|NVFP4")
# Biases, output projections, LoRA's B and the norms of some safetensors checkpoints are all zeros in real models.
_NEVER_ZERO = re.compile(
    r"(embed_tokens|lm_head|\.[qkv]+_proj|gate_proj|up_proj|\.w[13]|lora_A|operator_norm|per_layer_\w+)\.weight$"
    r"|^(token_embd|output|\w+_norm|blk\.\d+\.(attn_[qkv]+|ffn_(gate|up)(_exps)?|\w+_norm))\.weight$"
    r"|layer_scalar$|layer_output_scale"
)
_PADDED_TABLE = re.compile(r"embed|embd|lm_head|^output\.")  # its last rows may belong to no token
_SAME_SIZE = {"float16": "bfloat16", "bfloat16": "float16"}
# GGUF's types that take as many bytes as another: the bytes in a block, and where its float16 scales are.
_SCALES = {
    "Q4_0": (18, [0]),
    "IQ4_NL": (18, [0]),
    "Q4_K": (144, [0, 2]),
    "Q5_0": (22, [0]),
    "Q5_K": (176, [0, 2]),
    "Q3_K": (110, [108]),
    "IQ3_S": (110, [0]),
}
_HUGE_SCALE = 0x64  # the high byte of a float16 from 1,024 up, without its sign


# PyTorch wants writable arrays, but Linux refuses such a mapping if it exceeds the memory, as an n-gram table may.
_MAX_WRITABLE = 2**33


class TensorInfo(NamedTuple):
    encoding: str
    shape: tuple[int, ...]  # as NumPy orders it, which is the reverse of GGUF's order
    offset: int
    size: int  # in bytes

    @property
    def end(self) -> int:
        return self.offset + self.size


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, TensorInfo] = {}
        self._opened = self._version()

    def data(self, name: str) -> NDArray[np.uint8]:
        """Each tensor has a mapping of its own. One for the whole file would count against our memory until the end."""
        if self._version() != self._opened:
            raise DraftwoodError(f"{self.path} has changed since it was opened. Load it again.")
        info = self.tensors[name]
        if not info.size:
            return np.zeros(0, np.uint8)
        return np.asarray(
            np.memmap(self.path, np.uint8, "c" if info.size <= _MAX_WRITABLE else "r", info.offset, info.size)
        )

    def require_plausible_weights(self) -> None:
        """Raises ValueError. Only for a network's weights, since other tensors may hold anything."""
        with self.path.open("rb", buffering=0) as file:
            self._require_no_holes(file)
            self._require_right_types(file)

    def _version(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _require_no_holes(self, file: BinaryIO) -> None:
        """A hole is a run of zeros that reaches the file's end or the next tensor, and that no padding explains."""
        last_first = sorted(self.tensors.items(), key=lambda item: -item[1].offset)
        in_tail = True  # whether all later tensors are zeros
        zeros_after = 0
        for index, (name, info) in enumerate(last_first):
            zeros = _trailing_zeros(file, info)
            if _is_notable(name, info, zeros, zeros_after):
                is_hole = (in_tail or zeros_after >= _PROBE) and _stops_inside_a_row(file, info, zeros)
                if in_tail and _NEVER_ZERO.search(name):
                    alike = (other for _, other in last_first[index + 1 :] if other.shape == info.shape)
                    is_padded = _PADDED_TABLE.search(name) or any(_trailing_zeros(file, it) >= _PROBE for it in alike)
                    is_hole |= zeros == info.size or not (is_padded or _is_sparse(file, info, zeros))
                if is_hole:
                    raise ValueError(f"the tensor {name} ends in {zeros:,} zero bytes, as after an unfinished download")
            in_tail &= zeros == info.size
            start = _read(file, info.offset, _PROBE)
            zeros_after = len(start) - len(start.lstrip(b"\0"))

    def _require_right_types(self, file: BinaryIO) -> None:
        """A wrong type shows in the tensor's size, unless the right one is as large."""
        mixes_floats = _SAME_SIZE.keys() <= {info.encoding for info in self.tensors.values()}
        for name, info in self.tensors.items():
            if info.encoding in _SCALES:
                looks_wrong = _has_huge_scales
            elif mixes_floats and info.encoding in _SAME_SIZE and len(info.shape) > 1:
                looks_wrong = _is_the_other_float
            else:
                continue
            if looks_wrong(np.frombuffer(_read(file, info.offset, min(info.size, _SAMPLE)), np.uint8), info.encoding):
                raise ValueError(f"the tensor {name} does not hold weights of its type, {info.encoding}")


def _read(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def _trailing_zeros(file: BinaryIO, info: TensorInfo) -> int:
    end, step = info.end, _PROBE
    while end > info.offset:
        start = max(info.offset, end - step)
        if kept := len(_read(file, start, end - start).rstrip(b"\0")):
            return info.end - start - kept
        end, step = start, min(16 * step, 2**20)
    return info.size


def _is_notable(name: str, info: TensorInfo, zeros: int, zeros_after: int) -> bool:
    """Whether the zeros at its end are too many for chance. Integers, such as masks, and biases may have any."""
    if _BLOCK_TYPE.match(info.encoding):
        return zeros >= _BLOCK_PROBE
    is_long = zeros >= _SLACK and zeros + zeros_after >= _PROBE
    return info.encoding in FLOAT_FORMATS and not name.endswith("bias") and (is_long or zeros == info.size > 0)


def _row_bytes(info: TensorInfo) -> int:
    return info.size // math.prod(info.shape[:-1])


def _is_sparse(file: BinaryIO, info: TensorInfo, zeros: int) -> bool:
    """Whether more zeros come shortly before the last ones, as in a pruned matrix or one with padded columns."""
    count = min(info.size - zeros, _row_bytes(info) + _SAMPLE)
    return _SPARSE in _read(file, info.end - zeros - count, count)


def _stops_inside_a_row(file: BinaryIO, info: TensorInfo, zeros: int) -> bool:
    return zeros % _row_bytes(info) >= _SLACK and not _is_sparse(file, info, zeros)


def _has_huge_scales(sample: NDArray[np.uint8], encoding: str) -> bool:
    size, places = _SCALES[encoding]
    high_bytes = (sample[place + 1 :: size] & 0x7F for place in places)
    return any((each >= _HUGE_SCALE).any() for each in high_bytes)


def _is_the_other_float(sample: NDArray[np.uint8], encoding: str) -> bool:
    """Read as float16, a bfloat16 matrix is all near 1. Read as bfloat16, a float16 one is all near 0."""

    def is_typical(encoding: str) -> bool:
        return bool(1e-7 < np.median(np.abs(StoredTensor(sample, encoding, (len(sample) // 2,)).numpy())) < 0.5)

    is_varied = len(set(sample.view(np.uint16).tolist())) > 32  # unlike ternary weights
    return is_varied and not is_typical(encoding) and is_typical(_SAME_SIZE[encoding])
