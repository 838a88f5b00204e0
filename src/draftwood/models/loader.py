"""Giving a network its tensors by name."""

import math
import re
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from draftwood.backends.base import Backend, Matrix, MatrixParts, Vector
from draftwood.core.arrays import Floats
from draftwood.core.errors import DraftwoodError
from draftwood.weights.formats import INT4, INT5, StoredTensor, WeightFormat
from draftwood.weights.source import Shapes, WeightSource

# Rounding these costs the most accuracy for its bytes, so `int4` gives them five bits.
_SENSITIVE = re.compile(r"embed_tokens|lm_head|v_proj")
# Routers and gates are tiny, and rounding them would change which experts a token gets and what a state keeps.
_NEVER_QUANTIZED = re.compile(r"(mlp\.gate|router\.proj|shared_expert_gate|in_proj_[ab])(\.weight)?$")

TensorShapes: TypeAlias = dict[str, tuple[int, ...]]


class Loader(Protocol):
    def matrix(self, module: str) -> Matrix: ...

    def matrices(self, *modules: str) -> list[Matrix]:
        """Matrices that multiply the same input, which a back end may fuse."""

    def split(self, tensor: str, parts: int) -> list[Matrix]:
        """One tensor, cut by rows into `parts` equal matrices."""

    def vector(self, *modules: str) -> Vector:
        """The weights of these modules, concatenated."""

    def numbers(self, tensor: str) -> Floats:
        """A tensor as a NumPy array, from which to compute a `constant`."""

    def constant(self, numbers: ArrayLike) -> Vector: ...


class BackendLoader:
    """Moves a checkpoint's tensors onto a back end. It alone decides which of them are quantized."""

    def __init__(self, weights: WeightSource, backend: Backend, quantized: WeightFormat | None) -> None:
        self._weights, self._backend, self._quantized = weights, backend, quantized

    def matrix(self, module: str) -> Matrix:
        return self.base_matrix(module)

    def base_matrix(self, module: str) -> Matrix:
        """Without any adapter."""
        return self._backend.matrix(*self._parts(module))

    def matrices(self, *modules: str) -> list[Matrix]:
        return self._backend.matrices(map(self._parts, modules))

    def split(self, tensor: str, parts: int) -> list[Matrix]:
        weights = self._read(tensor).split(parts)
        return self._backend.matrices((weight, None, self._quantized) for weight in weights)

    def vector(self, *modules: str) -> Vector:
        parts = [self._read(f"{module}.weight").numpy() for module in modules]
        return self._backend.vector(StoredTensor.of(np.concatenate(parts)))

    def numbers(self, tensor: str) -> Floats:
        return self._read(tensor).numpy().astype(np.float32)

    def constant(self, numbers: ArrayLike) -> Vector:
        return self._backend.constant(np.asarray(numbers))

    def _parts(self, module: str) -> MatrixParts:
        bias = self._read(f"{module}.bias") if f"{module}.bias" in self._weights.shapes else None
        return self._read(f"{module}.weight"), bias, format_for(module, self._quantized)

    def _read(self, tensor: str) -> StoredTensor:
        return self._weights.read_weight(tensor)


def norm_weight(load: Loader, module: str, offset: float) -> Vector:
    """Some families store a norm's weight as its difference from 1."""
    return load.constant(load.numbers(f"{module}.weight") + offset) if offset else load.vector(module)


def under(prefix: str, shapes: Shapes) -> TensorShapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def divided(count: int, ranks: int, what: str) -> int:
    """One rank's part under tensor parallelism."""
    if count % ranks:
        raise DraftwoodError(f"{ranks} does not divide {what} ({count})")
    return count // ranks


def format_for(module: str, quantized: WeightFormat | None) -> WeightFormat | None:
    if _NEVER_QUANTIZED.search(module):
        return None
    return INT5 if quantized == INT4 and _SENSITIVE.search(module) else quantized


def require_memory(name: str, shapes: Shapes, format: WeightFormat, backend: Backend) -> None:
    needed = sum(math.prod(shape) for shape in shapes.values()) * format.bytes_per_weight
    if needed > (free := backend.free_bytes()):
        raise DraftwoodError(
            f"{name} needs {needed / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB is free. "
            "Free some, or use a smaller model."
        )
