"""One rank's shard of a decoder, split as in Megatron-LM.

The first matrices of attention or an MLP are column-parallel (split by outputs) and the last is row-parallel (split by
inputs), so each such block ends in one all_reduce. Embeddings and the LM head are split by vocabulary. Everything else
is replicated.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from draftwood.backends.base import Backend, Matrix, MatrixParts, Ops, Value
from draftwood.backends.cuda.ops import computed
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import Decoder
from draftwood.models.layers import LayerConfig
from draftwood.models.loader import BackendLoader, Linear, TensorShapes
from draftwood.models.tensors import decoder_shapes
from draftwood.parallel.group import Group
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import StoredTensor, WeightFormat
from draftwood.weights.gguf import BlockTensor
from draftwood.weights.lora import LoraFactors
from draftwood.weights.source import EMBEDDING, HEAD

_ALIGNMENT = 8  # of a table's rows, for a GPU's matrix products


class Cut(NamedTuple):
    """A rank's part of a tensor: the slices `runs` along `axis`, concatenated and zero-padded to `length`."""

    axis: int
    runs: list[slice]
    length: int

    def of(self, tensor: StoredTensor) -> StoredTensor:
        if self.axis and isinstance(tensor, BlockTensor):
            size = tensor.block_size
            if any(run.start % size or run.stop % size for run in self.runs):  # a block spans two ranks
                return self.of(tensor.converted("float32"))
            in_blocks = Cut(1, [slice(run.start // size, run.stop // size) for run in self.runs], self.length // size)
            blocks = StoredTensor(tensor.data, tensor.encoding, (tensor.shape[0], tensor.shape[1] // size))
            return replace(tensor, data=in_blocks.of(blocks).data, shape=self.shape(tensor.shape))
        entries = tensor.data.reshape(tensor.shape[0] if self.axis else 1, tensor.shape[self.axis], -1)
        kept = np.zeros((len(entries), self.length, entries.shape[2]), np.uint8)
        start = 0
        for run in self.runs:
            part = entries[:, run]
            kept[:, start : start + part.shape[1]] = part
            start += part.shape[1]
        return replace(tensor, data=kept.ravel(), shape=self.shape(tensor.shape))

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return (*whole[: self.axis], self.length, *whole[self.axis + 1 :])


@dataclass(frozen=True)
class _ParallelLinear(Linear):
    group: Group
    row_parallel: bool  # split by inputs, so its products are partial sums

    def __call__(self, ops: Ops, x: Value) -> list[Value]:
        products = super().__call__(ops, x)
        return [self.group.all_reduce(computed(each)) for each in products] if self.row_parallel else products

    def embed(self, ops: Ops) -> Value:
        return self.group.all_reduce(super().embed(ops))


class DecoderShard(Decoder):
    """It takes ids mapped by `local_tokens`. Its first `tokens_per_rank` logits are its part of the vocabulary."""

    def __init__(
        self, checkpoint: Checkpoint, config: ModelConfig, backend: Backend, rank: int, size: int, group: Group
    ) -> None:
        self._rank, self._group = rank, group
        self.held = config.shard(size)  # the sizes of this rank's part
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

    def _loader(self, checkpoint: Checkpoint, quantized: WeightFormat | None) -> BackendLoader:
        return _ShardLoader(self, checkpoint, self._cuts, self._rank, self._group)

    def local_tokens(self, tokens: Sequence[int]) -> list[int]:
        own = self._tokens
        return [token - own.start if own.start <= token < own.stop else len(own) for token in tokens]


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


class _ShardLoader(BackendLoader):
    def __init__(self, shard: Decoder, checkpoint: Checkpoint, cuts: dict[str, Cut], rank: int, group: Group) -> None:
        super().__init__(shard.weights, shard.backend, None, checkpoint.adapter)
        self._cuts, self._rank, self._group = cuts, rank, group

    def _read(self, tensor: str) -> StoredTensor:
        whole = super()._read(tensor)
        return self._cuts[tensor].of(whole) if tensor in self._cuts else whole

    def sum_over_ranks(self) -> Callable[[Value], Value]:
        return lambda part: self._group.all_reduce(computed(part))

    def _row_parallel(self, module: str) -> bool:
        return bool((cut := self._cuts.get(f"{module}.weight")) and cut.axis)

    def _parts(self, module: str) -> MatrixParts:
        weight, bias, format = super()._parts(module)
        return weight, None if self._rank and self._row_parallel(module) else bias, format  # the sum holds a bias once

    def _layer(self, module: str, matrices: Sequence[Matrix]) -> Linear:
        return _ParallelLinear(matrices, self._group, self._row_parallel(module))

    def _factors(self, module: str, shape: tuple[int, ...], embedding: bool) -> LoraFactors | None:
        """The LoRA factor that shares the split axis is split like the base matrix, and the other is replicated."""
        factors, cut = super()._factors(module, shape, embedding), self._cuts.get(f"{module}.weight")
        if not (factors and cut):
            return factors
        if cut.axis or embedding:
            return factors._replace(down=cut.of(factors.down))
        return factors._replace(up=cut.of(factors.up), bias=factors.bias and cut.of(factors.bias))
