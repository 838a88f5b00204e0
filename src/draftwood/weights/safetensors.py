"""Safetensors files, mapped into memory one tensor at a time."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open

from draftwood.weights.formats import StoredTensor

_ENCODINGS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64", "BOOL": "bool"}
_ENCODINGS |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        # The library checks the header against the file, but gives NumPy no bfloat16 and nobody the offsets.
        with safe_open(path, "np") as checked, path.open("rb") as file:
            self.metadata: dict[str, str] = checked.metadata() or {}
            self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._path, self._data_start = path, file.tell()
            self.shapes = {name: tuple(self._header[name]["shape"]) for name in checked.keys()}  # noqa: SIM118

    def read(self, name: str) -> StoredTensor:
        """Each tensor has a mapping of its own. One for the whole file would count against our memory until the end."""
        entry = self._header[name]
        start, end = entry["data_offsets"]
        data = np.zeros(0, np.uint8)
        if end > start:
            data = np.asarray(np.memmap(self._path, np.uint8, "c", self._data_start + start, end - start))
        return StoredTensor(data, _ENCODINGS.get(entry["dtype"], entry["dtype"]), self.shapes[name])
