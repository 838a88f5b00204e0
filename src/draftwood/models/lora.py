"""Running a network with a LoRA adapter.

The adapter is never merged into the weights: rounding the sums to 16 bits or fewer would lose much of it. Its small
matrices are multiplied beside the base's, so the base may be in any format.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftwood.backends.base import Backend, Matrix, Ops, Value
from draftwood.models.loader import BackendLoader
from draftwood.weights.formats import WeightFormat
from draftwood.weights.lora import LoraAdapter, LoraFactors
from draftwood.weights.source import WeightSource


@dataclass(frozen=True)
class LoraMatrix:
    base: Matrix
    down: Matrix
    up: Matrix


class LoraLoader(BackendLoader):
    def __init__(
        self, weights: WeightSource, backend: Backend, quantized: WeightFormat | None, adapter: LoraAdapter | None
    ) -> None:
        super().__init__(weights, backend, quantized)
        self._adapter = adapter

    def matrix(self, module: str) -> Matrix:
        return self.adapted(module, super().matrix(module))

    def matrices(self, *modules: str) -> list[Matrix]:
        return list(map(self.adapted, modules, super().matrices(*modules)))

    def adapted(self, module: str, base: Matrix, stored_as: str = "", embedding: bool = False) -> Matrix:
        shape = self._weights.shapes[f"{stored_as or module}.weight"]
        if not (self._adapter and (factors := self._adapter.factors(module, shape, embedding))):
            return base
        return LoraMatrix(base, *self._factor_matrices(module, factors, embedding))

    def _factor_matrices(self, module: str, factors: LoraFactors, embedding: bool) -> tuple[Matrix, Matrix]:
        return self._backend.matrix(factors.down), self._backend.matrix(factors.up, factors.bias)


class LoraOps:
    """`Ops` that also take a `LoraMatrix`."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: Matrix) -> Value:
        if not isinstance(table, LoraMatrix):
            return self._ops.embed(table)
        return self._add(self._ops.embed(table.base), self._ops.embed(table.down), table)

    def linear(self, x: Value, matrices: Sequence[Matrix]) -> list[Value]:
        outputs = self._ops.linear(x, [each.base if isinstance(each, LoraMatrix) else each for each in matrices])
        if adapted := {index: each for index, each in enumerate(matrices) if isinstance(each, LoraMatrix)}:
            for index, narrow in zip(
                adapted, self._ops.linear(x, [each.down for each in adapted.values()]), strict=True
            ):
                outputs[index] = self._add(outputs[index], narrow, adapted[index])
        return outputs

    def _add(self, output: Value, narrow: Value, matrix: LoraMatrix) -> Value:
        return self._ops.elementwise("add", output, *self._ops.linear(narrow, [matrix.up]))
