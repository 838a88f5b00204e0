"""A KV cache of tensors that grow as pages are first used."""

from collections.abc import Sequence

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


class TorchCache(KVCache):
    def __init__(
        self, specs: Sequence[CacheSpec], pages: int, device: torch.device, dtype: torch.dtype, states: StatePool | None
    ) -> None:
        super().__init__(pages, states)
        self.device = device
        self.layers = {  # each [slots, keys or values, heads, head_dim]
            layer: torch.zeros(0, 2, spec.heads, spec.head_dim, device=device, dtype=dtype)
            for layer, spec in kv_specs(specs).items()
        }

    def grow_to(self, slot: int) -> None:
        for index, layer in self.layers.items():
            self.layers[index] = grown(layer, slot, self.pool.capacity * PAGE_SIZE)

    @torch.inference_mode()
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.grow_to(max(targets))
        read, written = (torch.tensor(slots, device=self.device) for slots in (sources, targets))
        for layer in self.layers.values():
            layer[written] = layer[read]
