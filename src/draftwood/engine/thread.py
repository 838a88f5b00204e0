"""The thread that an engine runs on.

Python raises KeyboardInterrupt in the main thread, between any two bytecodes. So callers never touch an engine and take
no lock. They post tasks to a SimpleQueue, whose operations are atomic, and wait on another.
"""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

Result = TypeVar("Result")
Task = Callable[[], None]
_WAKE_SECONDS = 0.05


class TaskFuture(Generic[Result]):
    """A future that an interrupt cannot leave locked."""

    def __init__(self) -> None:
        self._outcomes = SimpleQueue[Future[Result]]()

    def set(self, compute: Callable[[], Result]) -> None:
        outcome = Future[Result]()
        try:
            outcome.set_result(compute())
        except BaseException as error:
            outcome.set_exception(error)
        self._outcomes.put(outcome)

    def get(self) -> Result:
        """It wakes now and then. A signal that comes just before a wait, or to another thread, does not end it."""
        while True:
            try:
                outcome = self._outcomes.get(timeout=_WAKE_SECONDS)
            except Empty:
                continue
            return outcome.result()


class EngineThread:
    """Runs tasks in order. It ends when it is stopped or collected, or when a posted task raises."""

    def __init__(self, after_fork: Task) -> None:
        """The method `after_fork` is the first task in a child process."""
        self._tasks, self._after_fork = SimpleQueue[Task | None](), weakref.WeakMethod(after_fork)
        weakref.finalize(self, self._tasks.put, None).atexit = False  # an exit handler may still generate
        self._new_thread()
        self._start()
        _threads.add(self)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def can_be_awaited(self) -> bool:
        """The garbage collector may close a stream on this very thread, or after Python has frozen it at exit."""
        return self.alive and threading.current_thread() is not self._thread and not sys.is_finalizing()

    def post(self, task: Task) -> None:
        self._start()
        self._tasks.put(task)

    def call(self, task: Callable[[], Result]) -> Result:
        future = TaskFuture[Result]()
        # The thread drops the task before the caller wakes, so that the caller can free the engine at once.
        held = [task]
        self.post(lambda: future.set(lambda: held.pop()()))
        return future.get()

    def stop(self) -> None:
        self._tasks.put(None)
        self._thread.join()

    def _new_thread(self) -> None:
        self._thread = threading.Thread(target=_run, args=[self._tasks], name="draftwood engine", daemon=True)
        self._unstarted = [self._thread]

    def _start(self) -> None:
        with suppress(IndexError):  # `pop` is atomic, so only one caller starts it
            self._unstarted.pop().start()

    def _restart_in_child(self) -> None:
        """The new thread starts with the first task, since most children never generate."""
        self._new_thread()
        if after_fork := self._after_fork():
            self._tasks.put(after_fork)


def _run(tasks: "SimpleQueue[Task | None]") -> None:
    while task := tasks.get():
        task()
        del task  # an idle thread must not keep its engine alive


# A fork waits until every engine is between two tasks, so that the child's copy is consistent.
_threads = weakref.WeakSet[EngineThread]()
_forking = threading.local()


def _pause_engines() -> None:
    resumes = _forking.resumes = []
    for thread in [each for each in _threads if each.can_be_awaited]:
        paused, resume = SimpleQueue[None](), SimpleQueue[None]()
        resumes.append(resume)
        thread.post(lambda paused=paused, resume=resume: paused.put(None) or resume.get())  # type: ignore[misc]
        paused.get()


def _resume_engines() -> None:
    for resume in _forking.resumes:
        resume.put(None)


def _restart_engines() -> None:
    for thread in _threads:
        thread._restart_in_child()


@atexit.register
def _finish_tasks() -> None:
    """The process would abort if Python shut down during a native pass."""
    for thread in [each for each in _threads if each.can_be_awaited]:
        thread.call(lambda: None)


with suppress(AttributeError):  # Windows has no fork
    os.register_at_fork(before=_pause_engines, after_in_parent=_resume_engines, after_in_child=_restart_engines)
