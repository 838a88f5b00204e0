"""Rank 0's view of the cache. It only allocates pages; each rank holds the tensors for its own heads.

A change to those tensors becomes a command, which waits in a queue and travels with the next pass.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

from draftwood.cache.kv_cache import KVCache
from draftwood.cache.recurrent import StatePlan, StatePool
from draftwood.cache.specs import CacheSpec
from draftwood.core.batch import SequenceSlice
from draftwood.parallel.rank import Command

_keys = count()


def _new_key(owner: object, queue: deque[Command]) -> int:
    """A key for a tensor or cache on every rank, which the ranks free once `owner` is garbage-collected."""
    key = next(_keys)
    weakref.finalize(owner, queue.append, ("free", key)).atexit = False
    return key


class _ShardedArray:
    """A handle to a recurrent state or its records. It supports only what `RecurrentState` does: copy and zero."""

    def __init__(self, queue: deque[Command], shape: tuple[int, ...]) -> None:
        self.key, self._queue, self._shape = _new_key(self, queue), queue, shape
        queue.append(("new_array", self.key, shape))

    def __len__(self) -> int:
        return self._shape[0]

    def __setitem__(self, rows: slice, value: "_ShardedArray | int") -> None:
        if isinstance(value, _ShardedArray) and rows == slice(len(value)):
            self._queue.append(("copy_rows", value.key, self.key))
        elif value == 0 and rows == slice(None):
            self._queue.append(("new_array", self.key, self._shape))
        else:
            raise NotImplementedError


class ShardedCache(KVCache):
    def __init__(self, queue: deque[Command], specs: Sequence[CacheSpec], pages: int, free_bytes: int) -> None:
        """`specs` and `free_bytes` are one rank's."""
        super().__init__(pages, StatePool.of(specs, partial(_ShardedArray, queue), lambda: free_bytes))
        self.key, self._queue = _new_key(self, queue), queue

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._queue.append(("copy", self.key, list(sources), list(targets)))


def slice_fields(seq: SequenceSlice, plan: StatePlan | None) -> dict[str, Any]:
    """A sequence slice and its recurrent-state plan as JSON values, which `Rank._local_slice` reads back."""
    state = plan and (plan.steps, [each.key for each in plan.states], plan.scratch_states, plan.records.key)
    return vars(seq) | {"pages": [*seq.pages], "tokens": [*seq.tokens], "parents": [*seq.parents], "state": state}
