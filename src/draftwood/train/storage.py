"""Versioned tensor files, for work that must outlive a kill or a full disk."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from draftwood.core.errors import DraftwoodError, brief
from draftwood.core.files import write_atomically

FORMAT_VERSION = "1"


def write_file(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise DraftwoodError(
            f"Cannot write {path}: {error.strerror}. What was saved is intact: put that right, and repeat the command."
        ) from error


def save_tensors(path: Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> None:
    flat = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_file(path, save(flat, {"version": FORMAT_VERSION, "about": json.dumps(about)}))


@contextmanager
def open_tensors(path: Path, remedy: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The open file and its `about`. Whatever the caller finds missing or misshapen counts as damage too."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("version") != FORMAT_VERSION:
                raise ValueError(f"its version is {metadata.get('version')} and this Draftwood reads {FORMAT_VERSION}")
            yield file, json.loads(metadata["about"])
    except DraftwoodError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise DraftwoodError(f"Cannot use {path}: {brief(error)}. {remedy}") from error
