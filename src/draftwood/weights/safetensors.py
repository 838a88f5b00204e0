"""Safetensors files, mapped into memory one tensor at a time.

Draftwood's own, which hold scorers, training answers and training states, have a version and an `about` as metadata.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from draftwood.core.errors import DraftwoodError, brief
from draftwood.weights.formats import StoredTensor
from draftwood.weights.mapped_file import MappedFile, TensorInfo

FORMAT_VERSION = "1"
_ENCODINGS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64", "BOOL": "bool"}
_ENCODINGS |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


class SafetensorsFile(MappedFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # The library refuses gaps, overlaps and wrong sizes, but gives NumPy no bfloat16 and nobody the offsets.
        with safe_open(path, "np") as checked, path.open("rb") as file:
            self.metadata: dict[str, str] = checked.metadata() or {}
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
            for name in checked.keys():  # noqa: SIM118
                entry = header[name]
                start, end = entry["data_offsets"]
                encoding = _ENCODINGS.get(entry["dtype"], entry["dtype"])
                self.tensors[name] = TensorInfo(encoding, tuple(entry["shape"]), data_start + start, end - start)
        self.shapes = {name: info.shape for name, info in self.tensors.items()}

    def read(self, name: str) -> StoredTensor:
        return StoredTensor(self.data(name), self.tensors[name].encoding, self.shapes[name])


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
