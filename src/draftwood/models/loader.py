"""Giving a network its tensors by name."""

import math
from typing import Protocol

import numpy as np

from draftwood.backends.base import Backend, Matrix, Vector, WeightAndBias
from draftwood.core.errors import DraftwoodError
from draftwood.weights.formats import StoredTensor, WeightFormat
from draftwood.weights.source import Shapes, WeightSource


class Loader(Protocol):
    def matrix(self, module: str) -> Matrix: ...

    def matrices(self, *modules: str) -> list[Matrix]:
        """Those that multiply the same input."""

    def split(self, tensor: str, parts: int) -> list[Matrix]:
        """Matrices that are stored one above the other."""

    def vector(self, *modules: str) -> Vector:
        """Several are joined end to end."""


class BackendLoader:
    """Moves a checkpoint's tensors onto a back end. It alone decides which of them are quantized."""

    def __init__(self, weights: WeightSource, backend: Backend, quantized: WeightFormat | None) -> None:
        self._weights, self._backend, self._quantized = weights, backend, quantized

    def matrix(self, module: str) -> Matrix:
        return self._backend.matrix(*self._weight_and_bias(module), self._quantized)

    def matrices(self, *modules: str) -> list[Matrix]:
        return self._backend.matrices(map(self._weight_and_bias, modules), self._quantized)

    def split(self, tensor: str, parts: int) -> list[Matrix]:
        weights = self._weights.read_weight(tensor).split(parts)
        return self._backend.matrices(((weight, None) for weight in weights), self._quantized)

    def vector(self, *modules: str) -> Vector:
        parts = [self._weights.read_weight(f"{module}.weight").numpy() for module in modules]
        return self._backend.vector(StoredTensor.of(np.concatenate(parts)))

    def _weight_and_bias(self, module: str) -> WeightAndBias:
        bias = self._weights.read_weight(f"{module}.bias") if f"{module}.bias" in self._weights.shapes else None
        return self._weights.read_weight(f"{module}.weight"), bias


def require_memory(name: str, shapes: Shapes, format: WeightFormat, backend: Backend) -> None:
    needed = sum(math.prod(shape) for shape in shapes.values()) * format.bytes_per_weight
    if needed > (free := backend.free_bytes()):
        raise DraftwoodError(
            f"{name} needs {needed / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB is free. "
            "Free some, or use a smaller model."
        )
