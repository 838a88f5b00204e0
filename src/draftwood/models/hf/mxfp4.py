"""gpt-oss's MXFP4 experts, rewritten as GGUF's Q5_0, which has native kernels.

An MXFP4 block is 32 four-bit floats and a power of two. Twice each float is a whole number from -12 to 12, so a Q5_0
block with half the scale holds the same weights. Only a scale below float16's least, 2**-24, is rounded to zero.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from draftwood.weights.formats import BLOCK_FORMATS, StoredTensor
from draftwood.weights.source import WeightSource

FORMAT = BLOCK_FORMATS["Q5_0"]
BLOCKS, SCALES = "_blocks", "_scales"  # the suffixes of a weight's two tensors
_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12])
_CODES = (16 + np.concatenate([_DOUBLED, -_DOUBLED])).astype(np.uint8)  # Q5_0's, by MXFP4's
_CODE_PAIRS = np.stack([np.tile(_CODES, 16), _CODES.repeat(16)], 1).view(np.uint16).ravel()  # by byte, low nibble first


def is_mxfp4(config: Mapping[str, Any]) -> bool:
    settings = config.get("quantization_config")
    return config["model_type"] == "gpt_oss" and isinstance(settings, dict) and settings.get("quant_method") == "mxfp4"


def weight_shapes(weights: WeightSource) -> dict[str, tuple[int, ...]]:
    """[experts, inputs, outputs] as the model has them, from blocks of [experts, outputs, inputs / 32, 16 bytes]."""
    return {
        name.removesuffix(BLOCKS): (shape[0], 32 * shape[2], shape[1])
        for name, shape in weights.shapes.items()
        if name.endswith(BLOCKS)
        and shape[3:] == (16,)
        and weights.shapes.get(name.removesuffix(BLOCKS) + SCALES) == shape[:3]
    }


def read_experts(weights: WeightSource, name: str) -> Iterator[StoredTensor]:
    """Each expert's [outputs, inputs]."""
    for blocks, exponents in zip(*(weights.read(name + each).numpy() for each in (BLOCKS, SCALES)), strict=True):
        codes = _CODE_PAIRS.take(blocks).view(np.uint8)
        with np.errstate(over="ignore"):
            scales = np.exp2(np.arange(256.0) - 128).astype(np.float16).take(exponents)
        fifth_bits = np.packbits(codes >= 16, bitorder="little").reshape(*exponents.shape, 4)
        nibbles = codes[..., :16] & 15 | codes[..., 16:] << 4
        data = np.concatenate([scales[..., None].view(np.uint8), fifth_bits, nibbles], -1)
        yield StoredTensor(data.ravel(), FORMAT.name, (len(blocks), 32 * blocks.shape[1]))
