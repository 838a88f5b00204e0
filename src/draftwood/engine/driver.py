"""Feeding one engine from many threads, for the library and the server alike.

Requests join and leave only between steps. The engine steps while a caller waits for a request or a listener follows
one, and each step serves everyone's requests. So a stream that nobody reads costs no time.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.engine.engine import Engine
from draftwood.engine.executors.host import StepOutput
from draftwood.engine.request import Request
from draftwood.engine.thread import EngineThread, Result, TaskFuture

# Called on the engine's thread, after every step that a request took part in, and when it is cancelled.
Listener = Callable[[Request], None]


class _AsyncTaskFuture:
    def __init__(self) -> None:
        self._future = asyncio.get_running_loop().create_future()

    def set(self, compute: Callable[[], Any]) -> None:
        def resolve() -> None:
            if not self._future.cancelled():
                self._future.set_result(compute)

        with suppress(RuntimeError):  # the loop has closed
            self._future.get_loop().call_soon_threadsafe(resolve)

    async def get(self) -> Any:
        return (await self._future)()


@dataclass(eq=False)
class _Waiter:
    requests: Sequence[Request]  # all of the caller's
    condition: Callable[[], object]
    future: TaskFuture[Any] | _AsyncTaskFuture


class Driver:
    def __init__(self, engine: Engine, on_step: Callable[[StepOutput], None] | None = None) -> None:
        self.engine = engine
        self._on_step = on_step
        self.thread = EngineThread(after_fork=self._cancel_waiters)
        # Only that thread touches these.
        self._listeners: dict[Request, Listener] = {}
        self._waiters: list[_Waiter] = []
        self._paused: set[Request] = set()
        self._step_posted = self._closed = False

    def submit(self, requests: Sequence[Request], listener: Listener | None = None) -> None:
        """The requests form one group, which the scheduler gives one share of the batch."""
        self.thread.post(partial(self._add, requests, listener))

    def cancel(self, requests: Sequence[Request], wait: bool = False) -> None:
        run = self.thread.call if wait and self.thread.can_be_awaited else self.thread.post
        run(partial(self._remove, requests))

    def pause(self, requests: Sequence[Request]) -> None:
        """They leave the batch until `resume`. Their KV caches go to the prefix cache, if there is one."""
        self.thread.post(partial(self._pause, requests))

    def resume(self, requests: Sequence[Request]) -> None:
        self.thread.post(partial(self._resume, requests))

    def wait(self, requests: Sequence[Request], condition: Callable[[], Result | None]) -> Result:
        """Step until `condition`, which runs on the engine's thread, gives something other than None. Return that."""
        future = TaskFuture[Result]()
        self.thread.post(partial(self._add_waiter, _Waiter(requests, condition, future)))
        return future.get()

    async def wait_async(self, requests: Sequence[Request], condition: Callable[[], Result | None]) -> Result:
        future = _AsyncTaskFuture()
        self.thread.post(partial(self._add_waiter, _Waiter(requests, condition, future)))
        result: Result = await future.get()
        return result

    def close(self) -> None:
        """Let go of the engine. Whoever waits, now or later, gets an error."""
        run = self.thread.call if self.thread.can_be_awaited else self.thread.post
        run(self._close)

    def _close(self) -> None:
        if not self._closed:
            self.engine.close()
            self._closed = True
            self._listeners.clear()
            del self.engine
            self._proceed()

    def _add(self, requests: Sequence[Request], listener: Listener | None) -> None:
        if self._closed:
            return
        group = object()
        for request in requests:
            request.group = group
            self.engine.add(request)
            if listener:
                self._listeners[request] = listener
        self._proceed()

    def _add_waiter(self, waiter: _Waiter) -> None:
        self._waiters.append(waiter)
        self._proceed()

    def _remove(self, requests: Sequence[Request]) -> None:
        self._waiters = [waiter for waiter in self._waiters if waiter.requests is not requests]
        self._paused.difference_update(requests)
        for request in () if self._closed else requests:
            self.engine.cancel(request)
        self._notify(requests)

    def _cancel_waiters(self) -> None:
        """After a fork, the threads that were waiting are gone."""
        for waiter in self._waiters:
            self._remove(waiter.requests)

    def _pause(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if not request.finish_reason:
                self.engine.scheduler.remove(request)
                self._paused.add(request)

    def _resume(self, requests: Sequence[Request]) -> None:
        for request in filter(self._paused.__contains__, requests):
            self._paused.remove(request)
            self.engine.add(request)
        self._proceed()

    def _proceed(self) -> None:
        """Answer the waiters whose conditions hold, and post a step if anyone still wants one."""
        while self._closed and self._waiters:
            self._waiters.pop().future.set(partial(_raise, closed_error()))
        self._waiters = [waiter for waiter in self._waiters if not _answer(waiter)]
        if self._needs_step and not self._step_posted:
            self._step_posted = True
            self.thread.post(self._step)

    @property
    def _needs_step(self) -> bool:
        return bool(self._waiters or self._listeners) and self.engine.busy

    def _step(self) -> None:
        self._step_posted = False
        try:
            step = self.engine.step(overlap=True) if self._needs_step else None
        except BaseException as error:
            self._recover(error)
        else:
            if step and self._on_step:
                self._on_step(step)
            self._notify(step.scheduled.requests if step else ())
        self._proceed()

    def _recover(self, error: BaseException) -> None:
        """A failure among one waiter's requests is raised there. After any other, each request tries again alone."""
        failed = set(self.engine.interrupted)
        owners = [waiter for waiter in self._waiters if failed <= set(waiter.requests)]
        if isinstance(error, Exception) and not owners:
            try:
                if self._waiters and len(failed) > 1:
                    warn(f"A round of several callers' requests failed ({brief(error)}). Each tries again alone.")
                return self._notify(self.engine.isolate(error))
            except Exception as other:  # such as the warning, if a filter turns it into an error
                error = other
        if not self._waiters:
            raise error
        waiter = (owners or self._waiters)[0]
        self._waiters.remove(waiter)
        return waiter.future.set(partial(_raise, error))

    def _notify(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if listener := self._listeners.get(request):
                listener(request)
                if request.finish_reason:  # the listener itself may have failed it
                    self.engine.cancel(request)
                    del self._listeners[request]


def closed_error() -> DraftwoodError:
    return DraftwoodError("This LLM has been closed. Make a new one.")


def _answer(waiter: _Waiter) -> bool:
    try:
        if (result := waiter.condition()) is not None:
            waiter.future.set(lambda: result)
        return result is not None
    except Exception as error:
        waiter.future.set(partial(_raise, error))
        return True


def _raise(error: BaseException) -> NoReturn:
    raise error
