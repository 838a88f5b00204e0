"""The page allocator."""

import heapq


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
