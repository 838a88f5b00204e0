"""Who owns which page of a key/value cache.

A sequence numbers its own *cells* from 0. Its page list maps each cell to a *slot* of the cache. A committed
token's cell is its position; a guess's cell is only a place to wait.
"""

import heapq
from collections.abc import Iterable, Sequence

PAGE_SIZE = 32
MAX_BATCH = 32


def pages_for(cells: int) -> int:
    return -(-cells // PAGE_SIZE)


def slots_of(pages: Sequence[int], cells: Iterable[int]) -> list[int]:
    return [pages[cell // PAGE_SIZE] * PAGE_SIZE + cell % PAGE_SIZE for cell in cells]


class PagePool:
    """Hands out the lowest free page first, so that memory is committed only as far as it was ever needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._returned: list[int] = []  # a heap
        self._untouched = 0  # this page and all later ones were never handed out

    @property
    def used(self) -> int:
        return self._untouched - len(self._returned)

    def room(self, pages: Sequence[int]) -> int:
        """The most cells that a sequence holding `pages` could have now."""
        return (len(pages) + self.capacity - self.used) * PAGE_SIZE

    def resize(self, pages: list[int], cells: int) -> None:
        """Grow or shrink `pages`, in place, to hold `cells`."""
        if cells > self.room(pages):
            raise MemoryError("the key/value cache is full")
        needed = pages_for(cells)
        while len(pages) > needed:
            heapq.heappush(self._returned, pages.pop())
        while len(pages) < needed:
            if self._returned:
                pages.append(heapq.heappop(self._returned))
            else:
                pages.append(self._untouched)
                self._untouched += 1
