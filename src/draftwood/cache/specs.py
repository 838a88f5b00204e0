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

    @property
    def numbers_per_token(self) -> int:
        return 2 * self.heads * self.head_dim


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


def common_spec(specs: Sequence[CacheSpec]) -> KVSpec | None:
    """The one spec that every layer has, or None if they differ or are not attention layers."""
    return specs[0] if isinstance(specs[0], KVSpec) and len(set(specs)) == 1 else None
