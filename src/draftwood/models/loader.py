"""Giving a network its tensors by name: on a back end, quantized if asked, and with a LoRA adapter if there is one."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from draftwood.backends.base import Backend, Matrix, MatrixParts, Ops, Value, Vector
from draftwood.core.arrays import Floats
from draftwood.core.errors import DoesNotFit, DraftwoodError, Unsupported
from draftwood.weights.formats import INT4, INT5, StoredTensor, WeightFormat
from draftwood.weights.lora import LoraAdapter, LoraFactors
from draftwood.weights.source import Shapes, WeightSource

# Rounding these costs the most accuracy for its bytes, so `int4` gives them five bits.
_SENSITIVE = re.compile(r"embed_tokens|lm_head|v_proj")
# Routers and gates are tiny, and rounding them would change which experts a token gets and what a state keeps.
_NEVER_QUANTIZED = re.compile(r"(mlp\.gate|router\.proj|shared_expert_gate|in_proj_[ab]|inject_weight)(\.weight)?$")

TensorShapes: TypeAlias = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Linear:
    """A linear layer of one or several matrices, which multiply the same input. LoRA and sharding subclass it."""

    matrices: Sequence[Matrix]

    def __call__(self, ops: Ops, x: Value) -> list[Value]:
        return ops.linear(x, self.matrices)

    def embed(self, ops: Ops) -> Value:
        return ops.embed(self.matrices[0])


@dataclass(frozen=True)
class LoraLinear(Linear):
    """The adapter is never merged into the weights: rounding the sums to 16 bits or fewer would lose much of it.

    Its small matrices are multiplied beside the base's, so the base may be in any format.
    """

    base: Linear
    down: Linear  # a matrix for each of the base's that is adapted
    up: Mapping[int, Matrix]  # by that matrix's index in the base

    def __call__(self, ops: Ops, x: Value) -> list[Value]:
        return self._add(ops, self.base(ops, x), self.down(ops, x))

    def embed(self, ops: Ops) -> Value:
        return self._add(ops, [self.base.embed(ops)], [self.down.embed(ops)])[0]

    def _add(self, ops: Ops, outputs: list[Value], narrow: list[Value]) -> list[Value]:
        for (index, up), each in zip(self.up.items(), narrow, strict=True):
            outputs[index] = ops.elementwise("add", outputs[index], *ops.linear(each, [up]))
        return outputs


class Loader(Protocol):
    def linear(self, *modules: str) -> Linear:
        return Linear(self.matrices(*modules))

    def sum_over_ranks(self) -> Callable[[Value], Value]:
        """The function that completes a result of which, under tensor parallelism, each rank computes a part."""
        return lambda whole: whole

    def matrix(self, module: str) -> Matrix:
        """With no adapter."""

    def matrices(self, *modules: str) -> list[Matrix]:
        """Matrices with inputs of one width, which a back end may fuse."""

    def split(self, tensor: str, parts: int) -> list[Matrix]:
        """One matrix or a stack of them, cut by rows into `parts` equal matrices."""

    def vector(self, *modules: str) -> Vector:
        """The weights of these modules, concatenated."""

    def numbers(self, tensor: str) -> Floats:
        """A tensor as a NumPy array, from which to compute a `constant`."""

    def constant(self, numbers: ArrayLike) -> Vector: ...

    def constant_matrix(self, numbers: np.ndarray) -> Matrix:
        """Its numbers must be exact in 16 bits."""
        raise Unsupported("this network takes no constant matrix")

    def mapped(self, tensor: str) -> StoredTensor:
        """A tensor as it lies in its file, for one that is never loaded whole."""
        raise Unsupported("this network has no file to map")


class BackendLoader(Loader):
    """Moves a checkpoint's tensors onto a back end. It alone decides which of them are quantized."""

    def __init__(
        self,
        weights: WeightSource,
        backend: Backend,
        quantized: WeightFormat | None,
        adapter: LoraAdapter | None = None,
    ) -> None:
        self._weights, self._backend, self._quantized, self._adapter = weights, backend, quantized, adapter

    def linear(self, *modules: str) -> Linear:
        return self.adapted(modules, self.matrices(*modules))

    def adapted(
        self, modules: Sequence[str], matrices: Sequence[Matrix], stored_as: str = "", embedding: bool = False
    ) -> Linear:
        """With the adapter's products. `stored_as` names the module that holds the weight, if it is tied."""
        down, up = [], {}
        for index, module in enumerate(modules):
            if factors := self._factors(module, self._weights.shapes[f"{stored_as or module}.weight"], embedding):
                down.append(self._backend.matrix(factors.down))
                up[index] = self._backend.matrix(factors.up, factors.bias)
        base = self._layer(modules[0], matrices)
        return LoraLinear(matrices, base, self._layer(modules[0], down), up) if up else base

    def matrix(self, module: str) -> Matrix:
        return self._backend.matrix(*self._parts(module))

    def matrices(self, *modules: str) -> list[Matrix]:
        return self._backend.matrices(map(self._parts, modules))

    def split(self, tensor: str, parts: int) -> list[Matrix]:
        whole = self._read(tensor)
        weights = replace(whole, shape=(math.prod(whole.shape[:-1]), whole.shape[-1])).split(parts)
        return self._backend.matrices((weight, None, self._quantized) for weight in weights)

    def vector(self, *modules: str) -> Vector:
        parts = [self._read(f"{module}.weight").numpy() for module in modules]
        return self._backend.vector(StoredTensor.of(np.concatenate(parts)))

    def numbers(self, tensor: str) -> Floats:
        return self._read(tensor).numpy().astype(np.float32)

    def constant(self, numbers: ArrayLike) -> Vector:
        return self._backend.constant(np.asarray(numbers))

    def constant_matrix(self, numbers: np.ndarray) -> Matrix:
        return self._backend.matrix(StoredTensor.of(numbers.astype(np.float32)))

    def mapped(self, tensor: str) -> StoredTensor:
        return self._weights.read(tensor)

    def _parts(self, module: str) -> MatrixParts:
        bias = self._read(f"{module}.bias") if f"{module}.bias" in self._weights.shapes else None
        return self._read(f"{module}.weight"), bias, format_for(module, self._quantized)

    def _read(self, tensor: str) -> StoredTensor:
        return self._weights.read_weight(tensor)

    def _factors(self, module: str, shape: tuple[int, ...], embedding: bool) -> LoraFactors | None:
        return self._adapter.factors(module, shape, embedding) if self._adapter else None

    def _layer(self, module: str, matrices: Sequence[Matrix]) -> Linear:
        """For matrices that take the module's input."""
        return Linear(matrices)


def norm_weight(load: Loader, module: str, offset: float, scale: float = 1.0) -> Vector:
    """Some families store a norm's weight as its difference from 1. `scale` multiplies the norm's output."""
    if not offset and scale == 1:
        return load.vector(module)
    return load.constant((load.numbers(f"{module}.weight") + offset) * scale)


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


def mean_format(counts: Counter[WeightFormat]) -> WeightFormat:
    """From the number of weights in each format: the commonest one's name, and their mean size."""
    size = sum(format.bytes_per_weight * count for format, count in counts.items())
    return WeightFormat(counts.most_common(1)[0][0].name, size / counts.total())


def require_memory(name: str, shapes: Shapes, format: WeightFormat, backend: Backend) -> None:
    needed = sum(math.prod(shape) for shape in shapes.values()) * format.bytes_per_weight + backend.headroom
    if needed > (free := backend.free_bytes()):
        place = "" if backend.device_name == "cpu" else f" on {backend.device_name}"
        missing = math.ceil((needed - free) / 1e8) / 10
        raise DoesNotFit(
            f"{name} needs {needed / 1e9:.1f} GB of memory{place} and {free / 1e9:.1f} GB is free, so {missing} GB is "
            "missing. Free some, or use a smaller or more quantized model.",
            backend.device_name,
        )
