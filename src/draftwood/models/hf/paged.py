"""A paged KV cache behind the `Cache` interface of transformers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from draftwood.backends.torch.cache import grown
from draftwood.cache.kv_cache import KVCache
from draftwood.core.arrays import Ints
from draftwood.core.batch import PAGE_SIZE


class PagedCache(KVCache):
    """It takes each layer's shapes and device from the first states that the layer stores."""

    def __init__(self, pages: int, dtype: torch.dtype | None = None) -> None:
        super().__init__(pages)
        self.dtype = dtype  # by default, that of the states
        self.tables: dict[tuple[int, int], Tensor] = {}  # by layer, then keys or values: [slots, heads, width]

    def grow_to(self, slot: int) -> None:
        for key, table in self.tables.items():
            self.tables[key] = grown(table, slot, self.pool.capacity * PAGE_SIZE)

    @torch.inference_mode()
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.grow_to(max(targets))
        read, written = torch.tensor(sources), torch.tensor(targets)
        for table in self.tables.values():
            table[written] = table[read]


class PassCache(DynamicCache):
    """One pass's view of a `PagedCache`."""

    def __init__(self, cache: PagedCache, real: Ints, written: Ints, read: Ints) -> None:
        """`real` indexes the non-padding rows, `written` has their slots, and `read` those of [sequences, keys]."""
        super().__init__()
        self._cache, self._last_slot = cache, int(read.max())
        self._indices = [torch.as_tensor(each) for each in (real, written, read)]
        # A lone sequence's slots are often one run, which attention can read in place.
        first, run = int(read[0, 0]), len(read) == 1 and (np.diff(read) == 1).all()
        self._run = slice(first, first + read.size) if run else None
        self.past = 0  # the past length that is reported to the model

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._store_and_gather((layer_idx, 0), key_states), self._store_and_gather((layer_idx, 1), value_states)

    def _store_and_gather(self, key: tuple[int, int], states: Tensor) -> Tensor:
        """Store `states`, [sequences, heads, rows, width], and return all cached ones in the same layout."""
        real, written, read = self._indices = [each.to(states.device) for each in self._indices]
        rows, tables = states.transpose(1, 2).flatten(0, 1).to(self._cache.dtype), self._cache.tables
        table = tables[key] = grown(tables.get(key, rows[:0]), self._last_slot, self._cache.pool.capacity * PAGE_SIZE)
        table[written] = rows[real]
        cached = table[self._run] if self._run else table.index_select(0, read.flatten())
        return cached.view(*read.shape, *table.shape[1:]).to(states.dtype).transpose(1, 2)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.past
