"""A loader and ops that run the engine's own draft networks with gradients, over the tensors being trained."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from draftwood.backends.base import AttentionSpec, RopeSpec
from draftwood.backends.torch.linear import DenseLinear
from draftwood.backends.torch.ops import Rotations, RowOps, attention
from draftwood.core.arrays import Floats
from draftwood.models.loader import Loader


class TensorLoader(Loader):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def matrix(self, module: str) -> DenseLinear:
        return DenseLinear.of(self._tensors[f"{module}.weight"])

    def matrices(self, *modules: str) -> list[DenseLinear]:
        return list(map(self.matrix, modules))

    def split(self, tensor: str, parts: int) -> list[DenseLinear]:
        return [DenseLinear.of(part) for part in self._tensors[tensor].chunk(parts)]

    def vector(self, *modules: str) -> Tensor:
        return torch.cat([self._tensors[f"{module}.weight"] for module in modules])

    def numbers(self, tensor: str) -> Floats:
        return self._tensors[tensor].detach().float().cpu().numpy()

    def constant(self, numbers: ArrayLike) -> Tensor:
        return torch.as_tensor(numbers, dtype=torch.float32, device=next(iter(self._tensors.values())).device).flatten()


class SequenceOps(RowOps):
    """Forward passes over one sequence. Each appends its keys and values to those of the passes before it."""

    def __init__(self, head_dim: int) -> None:
        self._head_dim = head_dim
        self._stored: defaultdict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def at(
        self,
        positions: Tensor,
        tokens: Tensor | None = None,
        visible: Tensor | None = None,
        logits_indices: Tensor | None = None,
    ) -> "SequenceOps":
        """Set the rows of the next pass. `visible` is [rows, every row so far and these]."""
        self._rotations, self._tokens = Rotations(positions), tokens
        self._visible, self._logits_indices = visible, logits_indices
        return self

    def rope(self, x: Tensor, spec: RopeSpec) -> Tensor:
        return self._rotations(x, spec)

    def embed(self, table: DenseLinear) -> Tensor:
        return table.weight[self._tokens].float()

    def select(self, x: Tensor) -> Tensor:
        return x if self._logits_indices is None else x[self._logits_indices]

    def store(self, keys: Tensor, values: Tensor, layer: int) -> None:
        self._stored[layer].append((keys, values))

    def attend(self, queries: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        assert self._visible is not None
        keys, values = (
            torch.cat(parts).unflatten(1, (-1, self._head_dim)) for parts in zip(*self._stored[layer], strict=True)
        )
        return attention(queries, keys, values, self._visible, spec)

    def convolve(self, *_: Any, **__: Any) -> Tensor:
        raise NotImplementedError("no draft network has recurrent layers")

    delta_rule = state_space = sparse_attend = convolve
