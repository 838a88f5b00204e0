"""One rank's shard of a decoder, split as in Megatron-LM.

The first matrices of attention or an MLP are column-parallel (split by outputs) and the last is row-parallel (split by
inputs), so each such block ends in one all_reduce. Embeddings and the LM head are split by vocabulary. Everything else
is replicated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from torch import Tensor

from draftwood.backends.base import Backend, Experts, Matrix, Ops, Value
from draftwood.backends.torch.ops import Linear
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import Decoder
from draftwood.models.layers import LayerConfig
from draftwood.models.loader import TensorShapes
from draftwood.models.lora import LoraLoader
from draftwood.models.tensors import decoder_shapes
from draftwood.weights.formats import StoredTensor, WeightFormat
from draftwood.weights.gguf import BlockTensor
from draftwood.weights.hub import Checkpoint
from draftwood.weights.lora import LoraFactors
from draftwood.weights.source import EMBEDDING, HEAD

_ALIGNMENT = 8  # of a table's rows, for a GPU's matrix products


class Reducer(Protocol):
    def all_reduce(self, part: Tensor) -> Tensor: ...


class Cut(NamedTuple):
    """A rank's part of a tensor: the slices `runs` along `axis`, concatenated and zero-padded to `length`."""

    axis: int
    runs: list[slice]
    length: int

    def of(self, tensor: StoredTensor) -> StoredTensor:
        if self.axis and isinstance(tensor, BlockTensor):  # a block may span two ranks
            tensor = tensor.converted("float32")
        entries = tensor.data.reshape(tensor.shape[0] if self.axis else 1, tensor.shape[self.axis], -1)
        kept, end = np.zeros((len(entries), self.length, entries.shape[2]), np.uint8), 0
        for part in (entries[:, run] for run in self.runs):
            kept[:, end : (end := end + part.shape[1])] = part
        return replace(tensor, data=kept.ravel(), shape=self.shape(tensor.shape))

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return (*whole[: self.axis], self.length, *whole[self.axis + 1 :])


@dataclass(frozen=True)
class RowParallel(Linear):
    """Split by inputs, so its products are partial sums."""


class DecoderShard(Decoder):
    """It takes ids mapped by `local_tokens`. Its first `tokens_per_rank` logits are its part of the vocabulary."""

    def __init__(
        self, checkpoint: Checkpoint, config: ModelConfig, backend: Backend, rank: int, size: int, group: Reducer
    ) -> None:
        self._rank, self._group, self.held = rank, group, config.shard(size)
        self.tokens_per_rank = count = -(-config.vocab_size // size)
        self._tokens = range(rank * count, (rank + 1) * count)
        # A table has at least one row of zeros, which stands for the tokens of the other ranks.
        table = Cut(0, [slice(self._tokens.start, self._tokens.stop)], count + _ALIGNMENT - count % _ALIGNMENT)
        tables = [EMBEDDING, HEAD, *(config.layer_inputs.tables if config.layer_inputs else ())]
        self._cuts = dict.fromkeys(tables, table)
        for index, (whole, held) in enumerate(zip(config.layers, self.held.layers, strict=True)):
            self._cuts |= _layer_cuts(f"model.layers.{index}", whole, held, rank, size)
        super().__init__(checkpoint, config, backend, None)

    def _held_part(self, config: ModelConfig) -> tuple[ModelConfig, TensorShapes]:
        shapes = decoder_shapes(config)
        return self.held, shapes | {name: cut.shape(shapes[name]) for name, cut in self._cuts.items() if name in shapes}

    def _loader(self, checkpoint: Checkpoint, quantized: WeightFormat | None) -> LoraLoader:
        return _ShardLoader(self, checkpoint, self._cuts, self._rank)

    def local_tokens(self, tokens: Sequence[int]) -> list[int]:
        own = self._tokens
        return [token - own.start if own.start <= token < own.stop else len(own) for token in tokens]

    def network(self, ops: Ops, aux_layers: Sequence[int] = ()) -> list[Value]:
        return super().network(cast(Ops, _ShardOps(ops, self._group)), aux_layers)


def _layer_cuts(prefix: str, whole: LayerConfig, held: LayerConfig, rank: int, size: int) -> Iterator[tuple[str, Cut]]:
    held_shapes, sections, held_sections = held.shapes(prefix), whole.sections(), held.sections()
    for name, shape in whole.shapes(prefix).items():
        if shape != (part := held_shapes[name]):
            [axis] = (axis for axis in range(len(shape)) if shape[axis] != part[axis])
            module = name.removeprefix(f"{prefix}.").removesuffix(".weight").removesuffix(".bias")
            lengths, kept = sections.get(module, [shape[axis]]), held_sections.get(module, [part[axis]])
            runs = []
            for first, length, count in zip(accumulate(lengths, initial=0), lengths, kept, strict=False):
                start = first + rank * (length // count) // size * count  # neighbouring ranks may share a KV head
                runs.append(slice(start, start + count))
            yield name, Cut(axis, runs, part[axis])


class _ShardLoader(LoraLoader):
    def __init__(self, shard: Decoder, checkpoint: Checkpoint, cuts: dict[str, Cut], rank: int) -> None:
        super().__init__(shard.weights, shard.backend, None, checkpoint.adapter)
        self._cuts, self._rank = cuts, rank

    def _read(self, tensor: str) -> StoredTensor:
        whole = super()._read(tensor)
        return self._cuts[tensor].of(whole) if tensor in self._cuts else whole

    def base_matrix(self, module: str) -> Matrix:
        matrix, cut = super().base_matrix(module), self._cuts.get(f"{module}.weight")
        # The sum over the ranks must hold the bias once.
        return RowParallel(matrix.weight, None if self._rank else matrix.bias) if cut and cut.axis else matrix

    def _factor_matrices(self, module: str, factors: LoraFactors, embedding: bool) -> tuple[Matrix, Matrix]:
        """The LoRA factor that shares the split axis is split like the base matrix, and the other is replicated."""
        if (cut := self._cuts.get(f"{module}.weight")) and (cut.axis or embedding):
            factors = factors._replace(down=cut.of(factors.down))
        elif cut:
            factors = factors._replace(up=cut.of(factors.up), bias=factors.bias and cut.of(factors.bias))
        down, up = super()._factor_matrices(module, factors, embedding)
        return RowParallel(down.weight) if cut and cut.axis else down, up


class _ShardOps:
    """`Ops` that all_reduce the ranks' partial sums."""

    def __init__(self, ops: Ops, group: Reducer) -> None:
        self._ops, self._all_reduce = ops, group.all_reduce

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: Matrix) -> Value:
        return self._all_reduce(self._ops.embed(table))

    def linear(self, x: Value, matrices: Sequence[Matrix]) -> list[Value]:
        products = zip(self._ops.linear(x, matrices), matrices, strict=True)
        return [self._all_reduce(each) if isinstance(matrix, RowParallel) else each for each, matrix in products]

    def experts(self, x: Value, router_logits: Value, experts: Experts) -> Value:
        return self._all_reduce(self._ops.experts(x, router_logits, experts))
