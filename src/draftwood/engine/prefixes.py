"""Prefix reuse: a request starts from the cache of one that began with the same tokens, running or finished."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from draftwood.core.arrays import Ints
from draftwood.core.drafting import Drafter
from draftwood.core.pages import PAGE_SIZE, PagePool
from draftwood.engine.request import Request


@dataclass(frozen=True, eq=False)
class Prefix:
    tokens: Ints
    cached: int
    pages: list[int]
    draft_state: Any

    @classmethod
    def of(cls, request: Request) -> "Prefix":
        return cls(np.array(request.tokens), request.cached, request.pages, request.draft_state)

    def agreement(self, tokens: Ints) -> int:
        """How many cells the two could share. The last common token is always read again.

        That gives a repeated prompt its logits, and a drafter may pair a cell with the token after it.
        """
        length = min(len(tokens), len(self.tokens))
        differing = np.flatnonzero(self.tokens[:length] != tokens[:length])
        return max(0, int(differing[0] if len(differing) else length) - 1)

    def reusable(self, tokens: Ints) -> int:
        return min(self.cached, self.agreement(tokens))


class Prefixes:
    """Keeps the last `limit` finished sequences, and gives them up whenever a cache runs short."""

    def __init__(self, pool: PagePool, drafter: Drafter, limit: int) -> None:
        self._pool, self._drafter, self._limit = pool, drafter, limit
        self._kept: list[Prefix] = []  # least recently used first
        self.pages = 0  # held by those, though a running request may share some

    def keep(self, request: Request) -> None:
        """Take over the request's pages and drafter state."""
        self._pool.resize(request.pages, request.cached)
        new = Prefix.of(request)
        request.pages, request.cached, request.draft_state = [], 0, None
        for old in [old for old in self._kept if old.agreement(new.tokens) >= old.cached]:
            self._drop(old)
        self._kept.append(new)
        if len(self._kept) > self._limit:
            self._drop(self._kept[0])
        self._count()

    def reclaim(self) -> bool:
        """Give up the oldest. False if there was none."""
        if not self._kept:
            return False
        self._drop(self._kept[0])
        self._count()
        return True

    def coming(self, request: Request, running: Sequence[Request]) -> bool:
        """Whether to wait, since a prompt that is being read has much more in common with this one."""
        tokens = np.array(request.tokens)
        reading = (Prefix.of(each) for each in running if not each.decoding)
        return any(each.agreement(tokens) - each.cached >= PAGE_SIZE for each in reading)

    def resume(self, request: Request, running: Sequence[Request]) -> bool:
        """Give the request the longest prefix on offer, if there is one and the drafter can follow."""
        tokens = np.array(request.tokens)
        best = max([*self._kept, *map(Prefix.of, running)], key=lambda each: each.reusable(tokens), default=None)
        # A preempted request must read something again, or it would decode before its drafter had seen a feature.
        if best is None or (length := min(best.reusable(tokens), len(tokens) - 1 - bool(request.stats.tokens))) <= 0:
            return False
        # It is out of the list meanwhile, so that the pools cannot reclaim it while it is being read.
        if kept := best in self._kept:
            self._kept.remove(best)
        pages: list[int] = []
        try:
            pages = self._pool.fork(best.pages, length)
            length = min(length, len(pages) * PAGE_SIZE)
            request.pages, request.draft_state = pages, self._drafter.fork(best.draft_state, request.tokens[:length])
        except NotImplementedError:
            return False
        finally:
            if request.pages is not pages:
                self._pool.resize(pages, 0)
            self._kept += [best] * kept
            self._count()
        request.cached = length
        return True

    def _drop(self, prefix: Prefix) -> None:
        self._kept.remove(prefix)
        self._pool.resize(prefix.pages, 0)
        self._drafter.close(prefix.draft_state)

    def _count(self) -> None:
        self.pages = len({page for prefix in self._kept for page in prefix.pages})
