"""What each layer of a model keeps in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class KVSpec:
    """An attention layer's: a key and a value for every token."""

    heads: int
    head_dim: int
    dtype: str | None = None  # one of the back end's `kv_dtypes`; by default the first

    @property
    def numbers_per_token(self) -> int:
        return 2 * self.heads * self.head_dim


def common_spec(specs: Sequence[KVSpec]) -> KVSpec:
    """For a back end that stores all layers in one block."""
    if len(set(specs)) > 1:
        raise NotImplementedError("this back end needs the same KV shape in every layer")
    return specs[0]
