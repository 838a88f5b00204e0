"""A network's operations on fixed shapes, in as few kernels as PyTorch allows."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from draftwood.backends.cuda.attention import Attention
from draftwood.backends.cuda.layout import BatchTensors
from draftwood.backends.torch.ops import Linear, RowOps


@dataclass(frozen=True, kw_only=True)
class LinearSlice(Linear):
    """Some rows of a fused weight, such as Q of QKV. Adjacent slices are multiplied in one matmul."""

    fused: Linear
    offset: int  # of its first row in `fused`


class FusedOps(RowOps):
    def norm(self, x: Tensor, weight: Tensor, eps: float, group: int = 0) -> Tensor:
        if (group and group != len(weight)) or weight.dtype != x.dtype:
            return super().norm(x, weight, eps, group)
        return functional.rms_norm(x.unflatten(-1, (-1, len(weight))), weight.shape, weight, eps).flatten(-2)

    def linear(self, x: Tensor, matrices: Sequence[Linear]) -> list[Tensor]:
        parts = [each for each in matrices if isinstance(each, LinearSlice)]
        sizes = [len(each.weight) for each in matrices]
        if len(parts) < len(matrices) or not all(
            each.fused is parts[0].fused and each.offset == parts[0].offset + sum(sizes[:index])
            for index, each in enumerate(parts)
        ):
            return super().linear(x, matrices)
        fused, rows = parts[0].fused, slice(parts[0].offset, parts[0].offset + sum(sizes))
        product = functional.linear(x, fused.weight[rows], None if fused.bias is None else fused.bias[rows])
        return list(product.split(sizes, -1))


class CudaOps(FusedOps):
    def __init__(self, rows: BatchTensors, attention: Attention) -> None:
        self._rows, self.rope, self.store, self.attend = rows, attention.rope, attention.store, attention.attend

    def embed(self, table: Linear) -> Tensor:
        return functional.embedding(self._rows.tokens, table.weight)

    def select(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._rows.logits_indices)
