"""Driving an engine from ordinary blocking calls."""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from draftwood.core.errors import brief, warn
from draftwood.core.tree import Tree
from draftwood.engine.loop import Engine
from draftwood.engine.request import Request
from draftwood.llm.generation import Generation, Output


class Runner:
    """Whichever caller holds the lock takes a step, and that step serves everyone's requests."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._lock = threading.Lock()
        self._queue = threading.Lock()  # held while waiting for `_lock`, so that its holder cannot take it again first
        self._arrivals: deque[Request] = deque()
        self._departures: deque[Request] = deque()

    def run(self, generations: Sequence[Generation]) -> list[Output]:
        requests = [generation.request for generation in generations]
        with self._submitted(requests):
            return [self._finished(generation, requests) for generation in generations]

    def stream(self, generation: Generation) -> Generator[str, None, None]:
        with self._submitted([generation.request]):
            finished = False
            while not finished:
                self._advance(generation.request, [generation.request])
                with self._turn():
                    text, finished = generation.take_text(), generation.request.finish_reason is not None
                if text:
                    yield text

    def draft(self, tokens: Sequence[int], max_depth: int) -> Tree:
        with self._turn():
            return self.engine.draft(tokens, max_depth)

    def _finished(self, generation: Generation, own: Sequence[Request]) -> Output:
        while not self._advance(generation.request, own):
            pass
        return generation.output()

    def _advance(self, request: Request, own: Sequence[Request]) -> bool:
        """`own` are all of this caller's requests."""
        with self._turn():
            try:
                if not request.finish_reason:
                    self.engine.step()
            except Exception as error:
                if set(self.engine.interrupted) <= set(own):
                    raise
                if len(self.engine.isolate(error)) > 1:
                    warn(f"A round of several callers' requests failed ({brief(error)}). Each tries again alone.")
            return request.finish_reason is not None

    @contextmanager
    def _submitted(self, requests: Sequence[Request]) -> Iterator[None]:
        self._arrivals += requests
        try:
            yield
        finally:
            # The garbage collector can close a stream at any moment, even inside a step, so never wait here.
            self._departures += [request for request in requests if not request.finish_reason]
            if self._lock.acquire(blocking=False):
                try:
                    self._settle()
                finally:
                    self._lock.release()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with ExitStack() as held:
            with self._queue:
                held.enter_context(self._lock)
            self._settle()
            yield

    def _settle(self) -> None:
        while self._arrivals:
            self.engine.add(self._arrivals.popleft())
        while self._departures:
            self.engine.cancel(self._departures.popleft())
