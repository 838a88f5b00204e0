"""Running the draft networks with gradients: their own definitions, over tensors that are being trained."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from draftwood.backends.base import CacheShape
from draftwood.backends.pytorch import Linear, RowOps, attention, rotate


class TensorLoader:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def matrix(self, module: str) -> Linear:
        return Linear(self._tensors[f"{module}.weight"])

    def matrices(self, *modules: str) -> list[Linear]:
        return list(map(self.matrix, modules))

    def split(self, tensor: str, parts: int) -> list[Linear]:
        return [Linear(part) for part in self._tensors[tensor].chunk(parts)]

    def vector(self, *modules: str) -> Tensor:
        return torch.cat([self._tensors[f"{module}.weight"] for module in modules])


class SequenceOps(RowOps):
    """Passes over one sequence. Each stores its keys after those of the passes before it."""

    def __init__(self, shape: CacheShape, device: torch.device) -> None:
        self._shape, self._frequencies = shape, torch.tensor(shape.frequencies, device=device)
        self._stored: defaultdict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def at(
        self,
        positions: Tensor,
        tokens: Tensor | None = None,
        visible: Tensor | None = None,
        wanted: Tensor | None = None,
    ) -> "SequenceOps":
        """Set the rows of the next pass. `visible` is [rows, every row so far and these]."""
        self._positions, self._tokens, self._visible, self._wanted = positions, tokens, visible, wanted
        return self

    def _rotated_heads(self, x: Tensor) -> Tensor:
        return rotate(x, self._positions, self._frequencies, self._shape.rope_scale)

    def embed(self, table: Linear) -> Tensor:
        return table.weight[self._tokens].float()

    def select(self, x: Tensor) -> Tensor:
        return x if self._wanted is None else x[self._wanted]

    def store(self, keys: Tensor, values: Tensor, layer: int) -> None:
        keys = self._rotated_heads(keys)
        self._stored[layer].append((keys, values.view(keys.shape)))

    def attend(self, queries: Tensor, layer: int, window: int) -> Tensor:
        assert self._visible is not None
        keys, values = (torch.cat(parts) for parts in zip(*self._stored[layer], strict=True))
        return attention(self._rotated_heads(queries), keys, values, self._visible)
