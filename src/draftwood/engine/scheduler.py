"""Who runs in the next pass. Requests are served in order of arrival; there are no tensors here."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from draftwood.core.drafting import Drafter
from draftwood.core.pages import MAX_BATCH, PAGE_SIZE, PagePool, pages_for
from draftwood.engine.prefixes import Prefixes
from draftwood.engine.request import Request

_SHARED_PREFILL = 8  # while others decode, a prompt is read in chunks this many times smaller


@dataclass(frozen=True)
class Plan:
    decoding: list[Request]
    prefilling: list[tuple[Request, int]]  # with the rows that each gets

    @property
    def requests(self) -> list[Request]:
        return [*self.decoding, *(request for request, _ in self.prefilling)]


class Scheduler:
    def __init__(self, pool: PagePool, drafter: Drafter, prefill_rows: int, max_batch: int = MAX_BATCH) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first; each has pages for all of its tokens
        self.prefixes: Prefixes | None = None
        self.preemptions, self._max_batch = 0, max_batch
        self._suspects: dict[Request, int] = {}  # each runs alone until it has this many tokens
        self._refused: Request | None = None  # it cannot fit until another leaves, and trying means a fork
        self._pool, self._drafter, self._prefill_rows = pool, drafter, prefill_rows

    def plan(self, prefill_first: bool = False) -> Plan:
        """With `prefill_first`, nobody decodes until every prompt is read."""
        self._make_room()
        self._admit()
        self._suspects = {
            each: end for each, end in self._suspects.items() if len(each.tokens) < end and not each.finish_reason
        }
        chosen = [request for request in self.running if request in self._suspects][:1] or self.running
        reading = [request for request in chosen if not request.decoding]
        decoding = [] if prefill_first and reading else [request for request in chosen if request.decoding]
        prefilling, rows = [], self._prefill_rows // (_SHARED_PREFILL if decoding else 1)
        # Short prompts go first, but the oldest always gets half, so that neither kind starves the other.
        wanted = {request: len(request.tokens) - request.cached for request in reading}
        given = {request: min(wanted[request], rows // 2) for request in reading[:1]}
        rows -= sum(given.values())
        for request in sorted(reading, key=wanted.__getitem__):
            extra = min(rows, wanted[request] - given.get(request, 0))
            rows -= extra
            if count := given.get(request, 0) + extra:
                prefilling.append((request, count))
        return Plan(decoding, prefilling)

    def remove(self, request: Request, sound: bool = True) -> None:
        """Its cache is kept for reuse if `sound`."""
        if request in self.running:
            self.running.remove(request)
            self._refused = None
            if self.prefixes and sound and request.cached:
                self.prefixes.keep(request)
            else:
                self._release(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def isolate(self, requests: Iterable[Request]) -> None:
        """Have each of these read its text and take one round alone, so that a failure points at one."""
        self._suspects |= {request: len(request.tokens) + 2 for request in requests}

    def restart_all(self) -> None:
        while self.running:
            self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        """It waits for a new prefill, which gives the same bits."""
        youngest = self.running[-1]
        self.remove(youngest, sound=False)
        if not youngest.finish_reason:
            self.waiting.appendleft(youngest)
            self.preemptions += 1

    def _fits(self, request: Request, spare: int = 0) -> bool:
        cells = len(request.tokens) + spare
        if self.prefixes and spare:  # give up no prefix for a newcomer that would not fit even then
            held = {page for each in (request, *self.running) for page in each.pages}
            if len(held) + pages_for(cells) - len(request.pages) > self._pool.capacity:
                return False
        return self._pool.room(request.pages, cells) == cells

    def _make_room(self) -> None:
        for request in list(self.running):
            while request in self.running and not self._fits(request):
                self._preempt_youngest()
            if request in self.running:
                self._pool.resize(request.pages, len(request.tokens))

    def _admit(self) -> None:
        held_back = 0  # each has its place in the batch saved
        while held_back < len(self.waiting) and len(self.running) + held_back < self._max_batch:
            request = self.waiting[held_back]
            if request is self._refused and self.running:
                return
            if self.prefixes and self.prefixes.coming(request, self.running):
                held_back += 1
                continue
            if not (self.prefixes and self.prefixes.resume(request, self.running)):
                request.draft_state = self._drafter.open()
            # Leave every running request a page to grow into, or the newcomer would soon be sent back.
            if not self._fits(request, spare=PAGE_SIZE * len(self.running)):
                self._release(request)
                self._refused = request
                return
            self.waiting.remove(request)
            self.running.append(request)
            self._pool.resize(request.pages, len(request.tokens))
            if not request.stats.tokens:
                request.stats.reused_tokens = request.cached

    def _release(self, request: Request) -> None:
        self._pool.resize(request.pages, 0)
        self._drafter.close(request.draft_state)
        request.cached, request.draft_state = 0, None
