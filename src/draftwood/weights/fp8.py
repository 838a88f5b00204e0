"""Safetensors checkpoints whose matrices are 8-bit floats with scales. They load as bfloat16."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from draftwood.core.errors import DraftwoodError
from draftwood.weights.formats import FLOAT_FORMATS, StoredTensor
from draftwood.weights.source import WeightSource

_SCALES = re.compile(r"(.+)_scale(_inv)?")  # both multiply the weight
_ACTIVATION_SCALES = re.compile(r".+\.(k|v|kv|q|prob|input|activation)_scale")  # we round neither those nor the cache


def _values(exponent_bits: int) -> np.ndarray:
    """By byte."""
    mantissa_bits = 7 - exponent_bits
    exponents, mantissas = np.divmod(np.arange(128), 2**mantissa_bits)
    significands = (exponents > 0) + mantissas / 2**mantissa_bits
    magnitudes = significands * 2.0 ** (np.maximum(exponents, 1) - 2 ** (exponent_bits - 1) + 1)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


_VALUES = {"F8_E4M3": _values(4), "F8_E5M2": _values(5)}


def is_fp8(settings: object) -> bool:
    """`settings` are a config's `quantization_config`."""
    if not isinstance(settings, dict):
        return False
    if settings.get("quant_method") == "compressed-tensors":
        return settings.get("format") == "float-quantized" and not settings.get("transform_config")
    return settings.get("quant_method") == "fp8"


def apply_scales(weights: WeightSource, settings: Mapping[str, Any]) -> None:
    weights.rename(lambda name: None if _ACTIVATION_SCALES.fullmatch(name) else name)
    for scales in list(weights.shapes):
        if (found := _SCALES.fullmatch(scales)) and (name := found[1]) in weights.shapes:
            convert = partial(_dequantized, f"{name} of {weights.name}", settings.get("weight_block_size"))
            weights.derive([name, scales], {name: (weights.shapes[name], convert)})


def _dequantized(name: str, block: Sequence[int] | None, weight: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """A scale is that of the whole matrix, of a row, or of a block. The last blocks may be partial."""
    if weight.encoding not in _VALUES or scales.encoding not in (*FLOAT_FORMATS, "F8_E8M0") or len(weight.shape) < 2:
        raise DraftwoodError(
            f"The tensor {name} is {weight.encoding} with scales in {scales.encoding}, which is unsupported. "
            "Use the model's 16-bit original, or a GGUF file."
        )
    numbers = _VALUES[weight.encoding][weight.data].reshape(weight.shape)
    factors = np.exp2(scales.data - 127.0) if scales.encoding == "F8_E8M0" else scales.numpy()
    factors = factors.reshape(scales.shape + (1,) * (numbers.ndim - len(scales.shape))).astype(np.float32)
    for axis in (-2, -1):
        size, count = numbers.shape[axis], factors.shape[axis]
        if count > 1:
            step = block[axis] if block and count < size else size // count
            if -(-size // max(step, 1)) != count:
                raise DraftwoodError(f"The scales of the tensor {name} do not fit its shape. Download it again.")
            factors = factors.take(np.arange(size) // step, axis)
    return StoredTensor.of(numbers * factors).converted("bfloat16")
