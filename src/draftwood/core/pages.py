"""Who owns which page of a key/value cache.

A sequence numbers its own *cells* from 0. Its page list maps each cell to a *slot* of the cache. A committed
token's cell is its position; a guess's cell is only a place to wait. Sequences may share pages that are full.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence

PAGE_SIZE = 32
MAX_BATCH = 32


def pages_for(cells: int) -> int:
    return -(-cells // PAGE_SIZE)


def slots_of(pages: Sequence[int], cells: Iterable[int]) -> list[int]:
    return [pages[cell // PAGE_SIZE] * PAGE_SIZE + cell % PAGE_SIZE for cell in cells]


class PagePool:
    """Hands out the lowest free page first, so that memory is committed only as far as it was ever needed."""

    def __init__(self, capacity: int, copy_slots: Callable[[Sequence[int], Sequence[int]], None]) -> None:
        self.capacity, self._copy_slots = capacity, copy_slots
        self.reclaim: Callable[[], bool] = lambda: False  # frees something that is only kept in case, if any is
        self._returned: list[int] = []  # a heap
        self._holders: list[int] = []  # a count for each page that was ever handed out

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._returned)

    def held(self, page: int) -> bool:
        return page < len(self._holders) and self._holders[page] > 0

    def room(self, pages: Sequence[int], wanted: int) -> int:
        """How many of `wanted` cells a sequence that holds `pages` can have, once all that can be is reclaimed."""
        while (most := (len(pages) + self.capacity - self.used) * PAGE_SIZE) < wanted and self.reclaim():
            pass
        return min(wanted, most)

    def resize(self, pages: list[int], cells: int) -> None:
        """Grow or shrink `pages`, in place, to hold `cells`."""
        if cells > self.room(pages, cells):
            raise MemoryError("the key/value cache is full")
        needed = pages_for(cells)
        while len(pages) > needed:
            page = pages.pop()
            self._holders[page] -= 1
            if not self._holders[page]:
                heapq.heappush(self._returned, page)
        while len(pages) < needed:
            if not self._returned:
                self._returned.append(len(self._holders))
                self._holders.append(0)
            pages.append(heapq.heappop(self._returned))
            self._holders[pages[-1]] = 1

    def try_resize(self, pages: list[int], cells: int) -> bool:
        if fits := self.room(pages, cells) == cells:
            self.resize(pages, cells)
        return fits

    def fork(self, pages: Sequence[int], cells: int) -> list[int]:
        """Pages with the same first `cells`. A last, partial one is copied, or left out if there is no room."""
        forked = list(pages[: cells // PAGE_SIZE])
        for page in forked:
            self._holders[page] += 1
        rest = range(len(forked) * PAGE_SIZE, cells)
        if rest and self.try_resize(forked, cells):
            self._copy_slots(slots_of(pages, rest), slots_of(forked, rest))
        return forked
