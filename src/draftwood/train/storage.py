"""Atomic writes, so that saved work survives a kill or a full disk."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from draftwood.core.errors import DraftwoodError
from draftwood.core.files import write_atomically
from draftwood.weights.tensor_files import file_metadata


def write_file(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise DraftwoodError(
            f"Cannot write {path}: {error.strerror}. What was saved is intact: fix the cause, and repeat the command."
        ) from error


def save_tensors(path: Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> None:
    flat = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_file(path, save(flat, file_metadata(about)))
