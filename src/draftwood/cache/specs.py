"""What each layer of a model keeps in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class KVSpec:
    """What an attention layer caches: a key and a value for every token."""

    heads: int
    head_dim: int
    dtype: str | None = None  # one of the back end's `kv_dtypes`; by default the first
    value_dim: int | None = None  # if values are not as wide as keys
    latent: bool = False  # whether a key ends with its value, and only the channels before that are rotated

    @property
    def dims(self) -> tuple[int, int]:
        """Of one head's key and value."""
        return self.head_dim, self.value_dim or self.head_dim

    @property
    def numbers_per_token(self) -> int:
        return self.heads * sum(self.dims)


@dataclass(frozen=True)
class StateSpec:
    """What a recurrent layer caches: a state per sequence, and a record per token that it has yet to absorb.

    The sizes count float32 numbers, and include the padding of csrc/ops/recurrent.h.
    """

    state_size: int
    record_size: int

    @classmethod
    def convolution(cls, channels: int, taps: int) -> "StateSpec":
        return cls((taps - 1) * padded(channels), padded(channels))

    @classmethod
    def delta_rule(cls, heads: int, key_dim: int, value_dim: int) -> "StateSpec":
        return cls(heads * key_dim * padded(value_dim), heads * (padded(value_dim) + padded(key_dim + 1)))

    def __add__(self, other: "StateSpec") -> "StateSpec":
        return StateSpec(self.state_size + other.state_size, self.record_size + other.record_size)


CacheSpec: TypeAlias = KVSpec | StateSpec | None  # None for a layer that reads another layer's keys and values


def padded(width: int) -> int:
    """Rounded up to whole panels of the native kernels."""
    return -(-width // 32) * 32


def kv_specs(specs: Sequence[CacheSpec]) -> dict[int, KVSpec]:
    """The attention layers' specs, by layer number."""
    return {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, KVSpec)}


def state_spec(specs: Sequence[CacheSpec]) -> StateSpec | None:
    """The sum over all recurrent layers, or None if there are none."""
    recurrent = [spec for spec in specs if isinstance(spec, StateSpec)]
    return sum(recurrent[1:], recurrent[0]) if recurrent else None


def cache_groups(specs: Sequence[CacheSpec]) -> dict[KVSpec, list[int]]:
    """The numbers of the attention layers that have each spec. A back end may keep a group in one tensor."""
    layers = kv_specs(specs)
    return {spec: [layer for layer in layers if layers[layer] == spec] for spec in layers.values()}
