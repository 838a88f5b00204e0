"""A model's KV cache, and one sequence's part of it. No other code allocates or frees pages."""

import heapq
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

from draftwood.cache.recurrent import RecurrentState, StatePool
from draftwood.core.batch import PAGE_SIZE, SequenceSlice, pages_for, slots_of


class PagePool:
    """Reference-counted pages. The lowest free one goes first, so memory is touched only as far as was ever needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.references: list[int] = []  # a count for each page that was ever allocated
        self._returned: list[int] = []  # a heap

    @property
    def used(self) -> int:
        return len(self.references) - len(self._returned)

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def allocate(self) -> int:
        if not self.free:
            raise MemoryError("the KV cache is full")
        if not self._returned:
            self.references.append(1)
            return len(self.references) - 1
        page = heapq.heappop(self._returned)
        self.references[page] = 1
        return page

    def share(self, page: int) -> int:
        self.references[page] += 1
        return page

    def release(self, page: int) -> None:
        self.references[page] -= 1
        if not self.references[page]:
            heapq.heappush(self._returned, page)


class KVCache(ABC):
    """When pages run short, it evicts the sequences that were marked evictable, least recently used first."""

    def __init__(self, pages: int, states: StatePool | None = None) -> None:
        """`states` is for a model with recurrent layers."""
        self.pool, self.states = PagePool(pages), states
        self._evictable: dict[SequenceCache, None] = {}  # an ordered set
        self._evictable_references = Counter[int]()  # by page

    @abstractmethod
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy slots. No target may be the source of a later pair."""

    def new_sequence(self) -> "SequenceCache":
        return SequenceCache(self)

    @property
    def evictable_pages(self) -> int:
        """How many pages the evictable sequences hold. A running sequence may share some of them."""
        return len(self._evictable_references)

    def obtainable(self, pages: int) -> int:
        """How many of `pages` new pages could be allocated, with evictions if need be. It evicts nothing."""
        if pages <= self.pool.free:
            return pages
        references = self.pool.references
        freed = sum(references[page] == count for page, count in self._evictable_references.items())
        return min(pages, self.pool.free + freed)

    def allocate(self) -> int:
        while not self.pool.free and self._evictable:
            oldest = next(iter(self._evictable))
            oldest.release()
            oldest.evicted = True
        return self.pool.allocate()

    def set_evictable(self, sequence: "SequenceCache", evictable: bool) -> bool:
        """Returns whether it was evictable before. Its pages must not change while it is."""
        if before := sequence in self._evictable:
            del self._evictable[sequence]
            for page in sequence.pages:
                self._evictable_references[page] -= 1
                if not self._evictable_references[page]:
                    del self._evictable_references[page]
        if evictable:
            self._evictable[sequence] = None
            self._evictable_references.update(sequence.pages)
        return before


class SequenceCache:
    """`length` committed tokens, and room that is reserved after them for the next pass."""

    def __init__(self, cache: KVCache) -> None:
        self._cache: KVCache = weakref.proxy(cache)  # a reference cycle would keep gigabytes until the next collection
        self.pages: list[int] = []
        self.length = 0
        self.evicted = False
        self.recurrent = RecurrentState(cache.states) if cache.states else None
        self.state: Any = self.recurrent  # whatever the model keeps per sequence rather than per token

    @property
    def cache(self) -> KVCache:
        return self._cache

    def room(self, tokens: int) -> int:
        """The largest total length, up to `tokens`, for which `reserve` would succeed."""
        return min(tokens, (len(self.pages) + self._cache.obtainable(pages_for(tokens) - len(self.pages))) * PAGE_SIZE)

    def reserve(self, tokens: int) -> bool:
        """Hold pages for a total length of `tokens`, and free any beyond. If they do not fit, nothing changes."""
        if self.room(tokens) < tokens:
            return False
        needed = pages_for(max(tokens, self.length))
        while len(self.pages) > needed:
            self._cache.pool.release(self.pages.pop())
        while len(self.pages) < needed:
            self.pages.append(self._cache.allocate())
        return True

    def slice(
        self, tokens: Sequence[int], num_logits: int = 0, parents: Sequence[int] = (), causal: bool = True
    ) -> SequenceSlice:
        """The next pass's input. If `parents` is longer than `tokens`, earlier passes wrote the tree's first nodes."""
        start = self.length + max(0, len(parents) - len(tokens))
        return SequenceSlice(self.pages, start, tokens, num_logits, parents, causal, self.state)

    def commit(self, path: Sequence[int], compacted: bool = False) -> None:
        """Keep these of the rows that were written after the committed tokens, and move them to their positions."""
        moves = [(self.length + row, self.length + place) for place, row in enumerate(path) if row != place]
        if moves and not compacted:
            self._cache.copy(*(slots_of(self.pages, indices) for indices in zip(*moves, strict=True)))
        if self.recurrent:
            self.recurrent.commit(self.length, path)
        self.length += len(path)

    def skip_to(self, length: int) -> None:
        """For timing a pass: count this many tokens as committed, whatever their reserved pages hold."""
        self.length = length
        if self.recurrent:
            self.recurrent.skip_to(length)

    def resumable(self, length: int) -> int:
        """How many of the first `length` tokens `fork` can keep."""
        length = min(length, self.length)
        return self.recurrent.resumable(length) if self.recurrent else length

    def truncate(self, length: int) -> None:
        """Keep at most `length` committed tokens, and free the pages after them.

        A shared page is kept whole or not at all, since the next pass would overwrite the rest of it. Recurrent
        layers that have absorbed more tokens go back to a saved state.
        """
        while length < self.length:
            shared = self._cache.pool.references[self.pages[length // PAGE_SIZE]] > 1
            length = self.length = length - shared * (length % PAGE_SIZE)
            if self.recurrent and self.recurrent.length > length:
                self.recurrent.resume(self.recurrent, length)
                length = self.recurrent.length
        self.reserve(self.length)

    def fork(self, length: int) -> "SequenceCache":
        """A new sequence with this one's first `resumable(length)` tokens.

        Full pages are shared. A last, partial page is copied, or left out if there is no room for it.
        """
        forked, length = self._cache.new_sequence(), self.resumable(length)
        forked.pages = [self._cache.pool.share(page) for page in self.pages[: length // PAGE_SIZE]]
        forked.length = len(forked.pages) * PAGE_SIZE
        evictable = self._cache.set_evictable(self, False)  # it must outlast the copy
        try:
            if (rest := range(forked.length, length)) and forked.reserve(length):
                self._cache.copy(slots_of(self.pages, rest), slots_of(forked.pages, rest))
                forked.length = length
        finally:
            self._cache.set_evictable(self, evictable)
        if forked.recurrent and self.recurrent:
            forked.recurrent.resume(self.recurrent, forked.length)
            forked.truncate(forked.recurrent.length)
        return forked

    def mark_evictable(self) -> None:
        """Its request has ended. It may still be forked, until the cache needs its pages and sets `evicted`."""
        self.truncate(self.length)
        self._cache.set_evictable(self, True)
        if self.recurrent:
            self.recurrent.retire()

    def release(self) -> None:
        self._cache.set_evictable(self, False)
        self.state = self.recurrent = None
        self.truncate(0)
