"""Who runs in the next pass. Requests are served in order of arrival; there are no tensors here."""

from collections import deque
from dataclasses import dataclass

from draftwood.core.drafting import Drafter
from draftwood.core.pages import MAX_BATCH, PAGE_SIZE, PagePool
from draftwood.engine.request import Request


@dataclass(frozen=True)
class Plan:
    decoding: list[Request]
    prefilling: list[tuple[Request, int]]  # with the rows that each gets


class Scheduler:
    def __init__(self, pool: PagePool, drafter: Drafter, prefill_rows: int, max_batch: int = MAX_BATCH) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first; each has pages for all of its tokens
        self._pool, self._drafter = pool, drafter
        self._prefill_rows, self._max_batch = prefill_rows, max_batch

    def plan(self, prefill_first: bool = False) -> Plan:
        """With `prefill_first`, nobody decodes until every prompt is read."""
        self._make_room()
        self._admit()
        prefilling, rows = [], self._prefill_rows
        for request in self.running:
            if rows and not request.decoding:
                prefilling.append((request, min(rows, len(request.tokens) - request.cached)))
                rows -= prefilling[-1][1]
        held = prefill_first and prefilling
        return Plan([request for request in self.running if request.decoding and not held], prefilling)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
            self._pool.resize(request.pages, 0)
            self._drafter.close(request.draft_state)
            request.cached, request.draft_state = 0, None
        elif request in self.waiting:
            self.waiting.remove(request)

    def restart_all(self) -> None:
        while self.running:
            self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        """It waits for a new prefill, which gives the same bits."""
        youngest = self.running[-1]
        self.remove(youngest)
        if not youngest.finish_reason:
            self.waiting.appendleft(youngest)

    def _make_room(self) -> None:
        for request in list(self.running):
            while request in self.running and len(request.tokens) > self._pool.room(request.pages):
                self._preempt_youngest()
            if request in self.running:
                self._pool.resize(request.pages, len(request.tokens))

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_batch:
            request = self.waiting[0]
            # Leave every running request a page to grow into, or the newcomer would soon be sent back.
            spare = self._pool.room([]) - PAGE_SIZE * len(self.running)
            if len(request.tokens) > spare:
                return
            request.draft_state = self._drafter.open()
            self.running.append(self.waiting.popleft())
            self._pool.resize(request.pages, len(request.tokens))
