"""Draftwood's own versioned safetensors files, which hold scorers, training answers and training states."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from draftwood.core.errors import DraftwoodError, brief
from draftwood.weights.safetensors import SafetensorsFile

FORMAT_VERSION = "1"


def file_metadata(about: Mapping[str, Any]) -> dict[str, str]:
    return {"version": FORMAT_VERSION, "about": json.dumps(about)}


@contextmanager
def open_tensors(path: Path, remedy: str, called: str = "") -> Iterator[tuple[SafetensorsFile, dict[str, Any]]]:
    """The open file and its `about`. A tensor that the caller finds missing or misshapen is reported as damage too."""
    try:
        file = SafetensorsFile(path)
        if file.metadata.get("version") != FORMAT_VERSION:
            raise ValueError(f"its version is {file.metadata.get('version')} and this Draftwood reads {FORMAT_VERSION}")
        yield file, json.loads(file.metadata.get("about", "{}"))
    except DraftwoodError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise DraftwoodError(f"Cannot use {called or path}: {brief(error)}. {remedy}") from error
