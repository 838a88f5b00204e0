"""Bounding the work that an input can cause, and stopping it when nobody waits for it.

A thread can be neither stopped nor given a memory limit. So work of unknown cost runs in a worker process, which is
killed when it passes its limits. A worker starts on first use, and is kept for the next call.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import wait
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from draftwood.core.errors import DraftwoodError

_QUICK_SECONDS = 0.05  # of CPU time, for a job on a thread that others wait for
_POLL_SECONDS = 0.005
_QUEUE_SECONDS = 0.1  # how long a call waits for a busy worker before it starts another
_IDLE_BYTES = 2**26  # a worker that still holds more after a call is not kept
# The timer's signal ends the process, even if its parent is gone. The large stack is for llguidance's recursion.
_PROGRAM = """
import pickle, runpy, signal, sys, threading
functions = runpy.run_path(sys.argv[1])
def serve():
    while sys.stdin.buffer.peek():
        name, arguments, seconds = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = functions[name](*arguments), None
        except Exception as error:
            reply = None, str(error)[:1000] or type(error).__name__
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(reply, sys.stdout.buffer)
        del arguments, reply
        sys.stdout.flush()
signal.signal(signal.SIGPROF, signal.SIG_DFL)
threading.stack_size(2**28)
threading.Thread(target=serve).start()
"""


class OverLimit(DraftwoodError):
    """An input needs more time or memory than it may have."""


class Cancelled(BaseException):
    """Nobody waits for the job's result any more."""


class NotQuick(BaseException):
    """A quick job has turned out to be heavy. The server runs it again on its thread for heavy jobs."""


@dataclass
class Job:
    """The server's work for one request. The library's work is one job that is never quick and never cancelled."""

    quick: bool = False
    cancelled: bool = False


current_job = ContextVar("job", default=Job())  # noqa: B039


def checkpoint(heavy: bool = False) -> None:
    """Call it between pieces of long work, and with `heavy` before work that takes more than a moment."""
    job = current_job.get()
    if job.cancelled:
        raise Cancelled
    if heavy and job.quick:
        raise NotQuick


class _Worker:
    def __init__(self, file: str) -> None:
        self._file = file
        self._process: psutil.Popen | None = None

    def call(self, name: str, arguments: tuple[Any, ...], seconds: float, memory: int) -> tuple[Any, str | None]:
        """The result and the error's message. Raises TimeoutError or MemoryError at a limit, or OSError."""
        process = self._started()
        try:
            pickle.dump((name, arguments, seconds), process.stdin)
            process.stdin.flush()
            while not wait([process.stdout], _POLL_SECONDS):
                checkpoint()
                if process.memory_info().rss > memory:
                    raise MemoryError
            reply: tuple[Any, str | None] = pickle.load(process.stdout)
            if reply[1] == MemoryError.__name__:
                raise MemoryError
            if process.memory_info().rss > _IDLE_BYTES:
                self.stop()
            return reply
        except BaseException as error:
            self.stop()
            if not isinstance(error, EOFError | BrokenPipeError | pickle.UnpicklingError | psutil.NoSuchProcess):
                raise
            if process.returncode == -signal.SIGPROF:
                raise TimeoutError from None
            raise ChildProcessError(process.returncode) from None

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError, psutil.NoSuchProcess), process:
                process.kill()

    def _started(self) -> Any:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = psutil.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, self._file],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(os.fspath(path) for path in sys.path if path)},
                start_new_session=True,  # Ctrl-C is for the caller
            )
        return self._process


_idle: dict[str, SimpleQueue[_Worker]] = {}  # by file
_HAS_WORKERS = os.name == "posix"  # Windows has no CPU timer, and cannot wait on a pipe
if _HAS_WORKERS:
    os.register_at_fork(after_in_child=_idle.clear)


def run_limited(what: str, function: Callable[..., Any], *arguments: Any, seconds: float, memory: int) -> Any:
    """`function(*arguments)` in a worker, within `seconds` of CPU time and `memory` bytes. Its errors are ValueErrors.

    `what` names the work in an `OverLimit`. The function's file must not import Draftwood, which would take long.
    """
    checkpoint()
    if not _HAS_WORKERS:
        return function(*arguments)
    file = function.__code__.co_filename
    allowed = _QUICK_SECONDS if current_job.get().quick else seconds
    if (idle := _idle.get(file)) is None:
        idle = _idle[file] = SimpleQueue()
        idle.put(_Worker(file))
    try:
        worker = idle.get(timeout=_QUEUE_SECONDS)
    except Empty:
        worker = _Worker(file)
    try:
        result, error = worker.call(function.__name__, arguments, allowed, memory)
    except TimeoutError:
        checkpoint(heavy=True)
        raise OverLimit(f"{what} takes longer than its limit of {seconds:.1f} s of CPU time. Simplify it.") from None
    except MemoryError:
        raise OverLimit(f"{what} takes more memory than its limit of {memory >> 20} MiB. Simplify it.") from None
    except OSError as failure:
        raise OverLimit(f"{what} failed in its worker process ({failure!r}). Simplify it, or free memory.") from None
    finally:
        if idle.empty():
            idle.put(worker)
        else:
            worker.stop()
    if error:
        raise ValueError(error)
    return result


def stop_idle_workers() -> None:
    for idle in list(_idle.values()):
        with suppress(Empty):
            worker = idle.get_nowait()
            worker.stop()
            idle.put(worker)
