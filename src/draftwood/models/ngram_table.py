"""Qwen4's n-gram table, which gives the residual streams an embedding of each token's last few tokens.

The table takes tens of gigabytes, so it stays in its files, and the host looks up a few rows of it for each token.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from draftwood.backends.base import Ops, Value
from draftwood.cache.specs import StateSpec
from draftwood.core.arrays import Floats
from draftwood.core.errors import DraftwoodError
from draftwood.models.loader import Loader, TensorShapes, norm_weight, under
from draftwood.weights.source import WeightSource

GGUF_TABLE = "model.ngram_embedding"  # GGUF has one table, outside its layers
CONSTANTS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
_PLACES = 256 ** np.arange(3)  # a token's id goes through the network as bytes, which 16-bit floats hold exactly
_MAPPED_SHARDS = 64  # at a time, since each mapping keeps its file open


@dataclass(frozen=True)
class NgramConfig:
    vocab_size: int
    end_token: int  # it stands for the tokens before a text's start, and hides those before itself
    order: int  # the longest n-gram
    heads: int  # for each length of n-gram
    width: int  # of all heads' rows together
    kernel_size: int
    shards: int
    constants: Mapping[str, Sequence[int]] | None  # of the hash, if they are not stored as tensors

    @property
    def taps(self) -> int:
        """Of its convolution, which is dilated by `order`."""
        return (self.kernel_size - 1) * self.order + 1

    def state(self, wide: int) -> StateSpec:
        return StateSpec.convolution(len(_PLACES) * self.order, self.order) + StateSpec.convolution(wide, self.taps)

    def shapes(self, hidden: int, wide: int) -> TensorShapes:
        shapes: TensorShapes = {f"norm_{name}.weight": (wide,) for name in ("key", "query", "conv")}
        shapes |= {"key_proj.weight": (wide, self.width), "value_proj.weight": (hidden, self.width)}
        return under("ple", shapes | {"conv1d.weight": (wide, 1, self.kernel_size)})

    def host_tensors(self, prefix: str) -> list[str]:
        """The shards, and then the constants. None goes to the back end."""
        stem = f"{prefix}.ple.ple_embedding"
        shards = [f"{stem}.ngram_embedding.shard_{index}.weight" for index in range(self.shards)]
        return shards + [f"{stem}.{name}" for name in CONSTANTS if not self.constants]

    def rearrange(self, weights: WeightSource, prefix: str) -> None:
        """A table that is stored whole becomes the first shard, and the others are empty."""
        names = self.host_tensors(prefix)
        for whole in (f"{GGUF_TABLE}.weight", names[0].replace(".shard_0", "")):
            if shape := weights.shapes.get(whole):
                weights.split(whole, {names[0]: shape} | dict.fromkeys(names[1 : self.shards], (0, *shape[1:])))
        if missing := [name for name in names if name not in weights.shapes]:
            raise DraftwoodError(f"{weights.name} lacks the tensor {missing[0]}. Download it again.")


class _Lookup:
    def __init__(self, config: NgramConfig, load: Loader, prefix: str) -> None:
        self._config = config
        names = config.host_tensors(prefix)
        stored: list[ArrayLike] = [load.mapped(name).numpy() for name in names[config.shards :]]
        constants = [config.constants[name] for name in CONSTANTS] if config.constants else stored
        self._multipliers, self._sizes, self._offsets = (np.array(each, np.int64) for each in constants)
        self._shard = lru_cache(_MAPPED_SHARDS)(lambda index: load.mapped(names[index]))
        count = (config.order - 1) * config.heads
        shards = [(each.shape, each.is_weight) for each in map(self._shard, range(config.shards))]
        self._starts = np.cumsum([0, *(shape[0] for shape, _ in shards)])
        if (
            any(shape[1:] != (config.width // count,) or not is_weight for shape, is_weight in shards)
            or [np.shape(each) for each in constants] != [(config.order,), (count,), (count,)]
            or min(self._sizes.min() - 1, self._offsets.min()) < 0
            or (self._offsets + self._sizes).max() > self._starts[-1]
        ):
            raise DraftwoodError(f"The n-gram table in {prefix} does not fit its config. Download the model again.")

    def __call__(self, history: Floats) -> Floats:
        """From each row's last tokens, the newest first, to its heads' rows of the table."""
        config = self._config
        digits = np.nan_to_num(history).reshape(len(history), config.order, -1)  # a padding row may hold anything
        tokens = digits.clip(0, 255).astype(np.int64) @ _PLACES ^ config.end_token
        earlier = tokens[:, 1:]
        earlier[np.logical_or.accumulate(earlier == config.end_token, 1)] = config.end_token
        hashes = np.bitwise_xor.accumulate(tokens * self._multipliers, 1)[:, 1:].repeat(config.heads, 1)
        ids = (hashes % self._sizes + self._offsets).ravel()
        shards = np.searchsorted(self._starts, ids, "right") - 1
        rows = np.empty((len(ids), config.width // len(self._sizes)), np.float32)
        for shard in np.unique(shards).tolist():
            rows[shards == shard] = self._shard(shard).take(ids[shards == shard] - self._starts[shard]).numpy()
        return rows.reshape(len(history), -1)


class NgramLayer:
    def __init__(
        self, config: NgramConfig, load: Loader, prefix: str, streams: int, hidden: int, eps: float, norm_offset: float
    ) -> None:
        self._config, self._streams, self._hidden, self._eps = config, streams, hidden, eps
        self._lookup = _Lookup(config, load, prefix)
        # A convolution with one tap for each lag finds a tree node's ancestors. Its empty state reads as the end token.
        self._bytes = load.constant_matrix((np.arange(config.vocab_size) ^ config.end_token)[:, None] // _PLACES % 256)
        self._lags = load.constant(np.eye(config.order)[::-1].repeat(len(_PLACES), 0))
        self._no_lag_bias = load.constant(np.zeros(len(_PLACES) * config.order))

        self._projections = load.linear(f"{prefix}.ple.key_proj", f"{prefix}.ple.value_proj")
        self._norms = [norm_weight(load, f"{prefix}.ple.norm_{name}", norm_offset) for name in ("key", "query", "conv")]
        self._stream_sums = load.constant_matrix(np.eye(streams).repeat(hidden, 1))
        self._scale = load.constant(1 / math.sqrt(hidden))
        kernel = np.zeros((streams * hidden, config.taps))
        kernel[:, :: config.order] = load.numbers(f"{prefix}.ple.conv1d.weight")[:, 0]
        self._kernel, self._no_bias = load.constant(kernel), load.constant(np.zeros(len(kernel)))

    def __call__(self, ops: Ops, streams: Value) -> Value:
        key_norm, query_norm, conv_norm = self._norms

        def normed(x: Value, weight: Value) -> Value:
            return ops.norm(x, weight, self._eps, self._hidden)

        copies = ops.concat([ops.embed(self._bytes)] * self._config.order)
        history = ops.convolve(copies, self._lags, self._no_lag_bias)
        keys, value = self._projections(ops, ops.on_host(history, self._lookup, self._config.width))
        products = ops.elementwise("multiply", normed(keys, key_norm), normed(streams, query_norm))
        scores = ops.elementwise("signed_sqrt", ops.scale(ops.linear(products, [self._stream_sums])[0], self._scale))
        gated = ops.concat([ops.gate_rows(value, gate) for gate in ops.split(scores, [1] * self._streams)])
        mixed = ops.elementwise("silu", ops.convolve(normed(gated, conv_norm), self._kernel, self._no_bias))
        return ops.elementwise("add", streams, ops.elementwise("add", gated, mixed))
