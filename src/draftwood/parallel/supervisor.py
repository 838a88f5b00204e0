"""Rank 0's supervision of its workers. The ranks run in lockstep, so the first failure of any one ends them all."""

import math
import os
import signal
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from queue import SimpleQueue
from typing import Any

from draftwood.core.errors import DraftwoodError, brief
from draftwood.parallel.launch import Message, Peer, encode

PASS_SECONDS = 600  # after which a rank counts as frozen
CAUSE_SECONDS = 5  # how long a rank whose collective has failed waits to learn which rank is at fault
_WATCH_SECONDS = 1


class CollectiveError(RuntimeError):
    """Usually only the effect of another rank's failure."""


def describe_error(error: BaseException) -> str:
    if isinstance(error, DraftwoodError):
        return str(error).rstrip(".")
    return f"{type(error).__name__}: {brief(error)}" if str(error) else type(error).__name__


class Workers:
    def __init__(self, peers: Sequence[Peer]) -> None:
        self.on_end: Callable[[], None] = lambda: None  # called once after any shutdown, on the watcher thread
        self.on_stop: Callable[[], None] = lambda: None  # called only after a clean shutdown
        self._peers = peers
        self._deadline = math.inf
        self._failures: list[str] = []  # the first is the cause of the others
        self._replies = SimpleQueue[tuple[int, Any] | None]()
        self._watcher = threading.Thread(target=self._watch, name="draftwood workers", daemon=True)
        self._watcher.start()
        _running.add(self)

    @property
    def failure(self) -> str | None:
        return self._failures[0] if self._failures else None

    @property
    def spawned(self) -> bool:
        """Whether rank 0 has started them, and not torchrun."""
        return any(peer.process for peer in self._peers)

    @contextmanager
    def lockstep(self, timed: bool = False) -> Iterator[None]:
        """Wrap rank 0's part of an operation that all ranks run. Raises if any rank fails before the block ends."""
        self._require_running()
        self._deadline = time.monotonic() + PASS_SECONDS if timed else math.inf
        try:
            yield
        except BaseException as error:
            if isinstance(error, CollectiveError):
                self._watcher.join(CAUSE_SECONDS)
            earlier = self.failure
            self.end(_stopped(f"rank 0 failed: {describe_error(error)}"))
            if isinstance(error, Exception) and (earlier or isinstance(error, CollectiveError)):
                raise DraftwoodError(self.failure) from error
            raise
        finally:
            self._deadline = math.inf
        self._require_running()  # an aborted collective leaves garbage, and raises nothing

    def broadcast(self, message: Message) -> None:
        encoded = encode(message)
        try:
            for peer in self._peers:
                peer.channel.send(encoded)
        except OSError as error:
            raise CollectiveError(brief(error)) from error

    def replies(self, own: Callable[[], Any]) -> list[Any]:
        """All replies, by rank. `own` computes rank 0's on another thread, so a dead rank cannot hang the caller."""
        errors: list[BaseException] = []

        def reply() -> None:
            try:
                self._replies.put((0, own()))
            except BaseException as error:
                errors.append(error)
                self._replies.put(None)

        threading.Thread(target=reply, name="draftwood rank 0", daemon=True).start()
        replies: dict[int, Any] = {}
        while len(replies) <= len(self._peers):
            if (received := self._replies.get()) is None:
                raise errors[0] if errors else DraftwoodError(self.failure)
            replies[received[0]] = received[1]
        return [replies[rank] for rank in sorted(replies)]

    def stop(self) -> None:
        """A clean shutdown, after which torchrun's workers exit with success."""
        if orderly := not self.failure:
            self._failures.append("This model has been closed. Load it again.")
            with suppress(CollectiveError):
                self.broadcast({"stop": True})
        self.end("")
        if orderly:
            self.on_stop()

    def end(self, failure: str) -> None:
        """Record the failure, and kill or disconnect the workers. Safe from any thread, and from a finalizer."""
        self._failures.append(failure)
        for peer in self._peers:
            if peer.process:
                peer.process.kill()
        for peer in self._peers:
            peer.channel.shutdown()
        if threading.current_thread() is not self._watcher:
            self._watcher.join(CAUSE_SECONDS)

    def _require_running(self) -> None:
        if self.failure:
            raise DraftwoodError(self.failure)

    def _watch(self) -> None:
        self.end(_stopped(self._first_fault()))
        self._replies.put(None)
        self.on_end()
        for peer in self._peers:
            peer.channel.close()
            if peer.process:
                peer.process.wait()

    def _first_fault(self) -> str:
        peers: dict[Any, Peer] = {peer.channel: peer for peer in self._peers}
        while time.monotonic() < self._deadline:
            for channel in wait(list(peers), _WATCH_SECONDS):
                peer = peers[channel]
                try:
                    message = peer.channel.receive()
                except OSError:
                    return f"rank {peer.rank} {_how_it_ended(peer)}"
                if "error" in message:
                    return f"rank {peer.rank} failed: {message['error']}"
                self._replies.put((peer.rank, message["reply"]))
        return f"a pass took over {PASS_SECONDS} seconds, as if a rank were frozen"

    def _disown(self) -> None:
        """In a forked child. Its copies of the sockets would hide the parent's death from the workers."""
        self._failures.insert(0, "A model with tensor parallelism does not work in a forked child. Load it there.")
        for peer in self._peers:
            peer.channel.close()
        self._peers = []


def _stopped(cause: str) -> str:
    return f"All ranks have stopped, because {cause}."


def _how_it_ended(peer: Peer) -> str:
    with suppress(subprocess.TimeoutExpired):
        if peer.process and (status := peer.process.wait(_WATCH_SECONDS)) < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        if peer.process:
            return f"exited with status {peer.process.returncode}"
    return "has died or cannot be reached"


_running = weakref.WeakSet[Workers]()


def _disown_workers() -> None:
    for workers in _running:
        workers._disown()


with suppress(AttributeError):  # Windows has no fork
    os.register_at_fork(after_in_child=_disown_workers)
