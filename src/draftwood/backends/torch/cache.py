"""A KV cache of tensors that grow as pages are first used."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from draftwood.cache.kv_cache import KVCache
from draftwood.cache.recurrent import StatePool
from draftwood.cache.specs import CacheSpec, kv_specs
from draftwood.core.batch import PAGE_SIZE


def grown(table: Tensor, slot: int, most: int) -> Tensor:
    """The table, doubled in length if it has no row `slot`, though to no more than `most` rows."""
    if slot < len(table):
        return table
    return torch.cat([table, table.new_zeros(min(max(slot + 1, 2 * len(table)), most) - len(table), *table.shape[1:])])


def state_pool(specs: Sequence[CacheSpec], free_bytes: Callable[[], int], device: torch.device) -> StatePool | None:
    return StatePool.of(specs, free_bytes, partial(torch.zeros, dtype=torch.float32, device=device))


class TorchCache(KVCache):
    def __init__(
        self, specs: Sequence[CacheSpec], pages: int, device: torch.device, dtype: torch.dtype, states: StatePool | None
    ) -> None:
        super().__init__(pages, states)
        self.device = device
        self.specs = kv_specs(specs)
        self.layers = {  # each has a row for a slot: all heads' keys, then their values
            layer: torch.zeros(0, spec.numbers_per_token, device=device, dtype=dtype)
            for layer, spec in self.specs.items()
        }

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        self.layers[layer].index_copy_(0, slots, torch.cat([keys, values], 1))

    def read(self, layer: int, slots: Tensor) -> list[Tensor]:
        """The keys and the values, each [*slots.shape, heads, head_dim]."""
        spec = self.specs[layer]
        parts = self.layers[layer][slots].split([spec.heads * dim for dim in spec.dims], -1)
        return [part.unflatten(-1, (spec.heads, -1)) for part in parts]

    def grow_to(self, slot: int) -> None:
        for index, layer in self.layers.items():
            self.layers[index] = grown(layer, slot, self.pool.capacity * PAGE_SIZE)

    @torch.inference_mode()
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.grow_to(max(targets))
        read, written = (torch.tensor(slots, device=self.device) for slots in (sources, targets))
        for layer in self.layers.values():
            layer[written] = layer[read]
