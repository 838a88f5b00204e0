"""The versioned tensor files that hold scorers, answers and training states."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from draftwood.core.errors import DraftwoodError, brief

FORMAT_VERSION = "1"


def pack_tensors(tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> bytes:
    flat = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return save(flat, {"version": FORMAT_VERSION, "about": json.dumps(about)})


@contextmanager
def open_tensors(path: Path, remedy: str, called: str = "") -> Iterator[tuple[Any, dict[str, Any]]]:
    """The open file and its `about`. Whatever the caller finds missing or misshapen counts as damage too."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("version") != FORMAT_VERSION:
                raise ValueError(f"its version is {metadata.get('version')} and this Draftwood reads {FORMAT_VERSION}")
            yield file, json.loads(metadata.get("about", "{}"))
    except DraftwoodError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise DraftwoodError(f"Cannot use {called or path}: {brief(error)}. {remedy}") from error
