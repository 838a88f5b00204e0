"""Feeding one engine from many threads, for the library and the server alike.

Requests join and leave only between steps. In the library, whichever caller is waiting takes the next step, and that
step serves everyone's requests. The server gives the stepping a thread of its own.
"""

import queue
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from draftwood.core.errors import brief, warn
from draftwood.engine.engine import Engine, StepOutput
from draftwood.engine.request import Request

# Called after every step that a request took part in, and when it is cancelled. It runs under the driver's lock.
Listener = Callable[[Request], None]


class Driver:
    def __init__(self, engine: Engine, on_step: Callable[[StepOutput], None] | None = None) -> None:
        self.engine, self._on_step = engine, on_step
        self._lock = threading.Lock()
        # Held while waiting for `_lock`, so that the thread that has `_lock` cannot take it again first.
        self._turnstile = threading.Lock()
        # Posting to a SimpleQueue never blocks, so the garbage collector may close a stream even inside a step.
        self._inbox = queue.SimpleQueue[Callable[[], None]]()
        self._listeners: dict[Request, Listener] = {}
        self._stopped = False

    def submit(self, requests: Sequence[Request], listener: Listener | None = None) -> None:
        self._inbox.put(partial(self._add, requests, listener))

    def cancel(self, requests: Sequence[Request]) -> None:
        self._inbox.put(partial(self._remove, requests))

    @contextmanager
    def submitted(self, requests: Sequence[Request]) -> Iterator[None]:
        """For a caller that steps: whatever has not finished at the end of the block is cancelled."""
        self.submit(requests)
        try:
            yield
        finally:
            self.cancel([request for request in requests if not request.finish_reason])
            if self._lock.acquire(blocking=False):  # otherwise the next turn applies the cancellation
                try:
                    self._read_inbox()
                finally:
                    self._lock.release()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Sole use of the engine and its requests."""
        with ExitStack() as held:
            with self._turnstile:
                held.enter_context(self._lock)
            self._read_inbox()
            yield

    def advance(self, request: Request, own: Collection[Request]) -> bool:
        """Take a step unless `request` has finished, and say whether it has now. `own` are all of the caller's."""
        with self.turn():
            if not request.finish_reason and (error := self._step(own)) and len(self.engine.interrupted) > 1:
                warn(f"A round of several callers' requests failed ({brief(error)}). Each tries again alone.")
            return request.finish_reason is not None

    def run_until_stopped(self) -> None:
        while not self._stopped:
            if not self.engine.busy:
                task = self._inbox.get()
                with self._lock:
                    task()
            with self.turn():
                if self.engine.busy and not self._stopped:
                    self._step()

    def stop(self) -> None:
        self._inbox.put(partial(setattr, self, "_stopped", True))

    def _step(self, own: Collection[Request] = ()) -> Exception | None:
        """A failure among `own` requests alone is raised. Any other is returned, and its requests are isolated."""
        try:
            step = self.engine.step()
        except Exception as error:
            if own and set(self.engine.interrupted) <= set(own):
                raise
            self._notify(self.engine.isolate(error))
            return error
        if self._on_step:
            self._on_step(step)
        self._notify(step.scheduled.requests)
        return None

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _add(self, requests: Sequence[Request], listener: Listener | None) -> None:
        for request in requests:
            self.engine.add(request)
            if listener:
                self._listeners[request] = listener

    def _remove(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.engine.cancel(request)
        self._notify(requests)

    def _notify(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if listener := self._listeners.get(request):
                listener(request)
                if request.finish_reason:  # the listener itself may have failed it
                    self.engine.cancel(request)
                    del self._listeners[request]
