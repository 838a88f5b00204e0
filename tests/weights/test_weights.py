"""Tensors as raw bytes, against PyTorch's reading and rounding of the same."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save

from draftwood.backends.torch.linear import to_torch
from draftwood.weights.formats import FLOAT_FORMATS
from draftwood.weights.pickles import from_torch
from draftwood.weights.safetensors import SafetensorsFile


@pytest.mark.parametrize("target", FLOAT_FORMATS)
@pytest.mark.parametrize("source", FLOAT_FORMATS)
def test_conversions_round_as_pytorch_does(source, target):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if source == "float32":  # at, below and above every tie
        bits = patterns[:, None] << 16 | torch.tensor(
            [0, 0xFFF, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32
        )
    else:
        bits = patterns.to(torch.int16).view(-1, 2)
    numbers = bits.view(getattr(torch, source))
    ours, theirs = to_torch(from_torch(numbers).converted(target)), numbers.to(getattr(torch, target))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("padding", [0, 1])
def test_a_file_is_read_whatever_its_alignment(padding, tmp_path):
    tensors = {
        "a": torch.randn(3, 5).bfloat16(),
        "b": torch.arange(3),
        "empty": torch.zeros(0, 2),
        "c": torch.tensor(True),
    }
    content = save(tensors, {"note": "kept"})
    size = int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8 : 8 + size])).encode().ljust(1024 + padding)
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + content[8 + size :])
    file = SafetensorsFile(tmp_path / "file")
    assert file.metadata == {"note": "kept"}
    for name, tensor in tensors.items():
        assert to_torch(file.read(name)).equal(tensor)
        assert np.array_equal(file.read(name).numpy(), tensor.float())
