"""The collectives: NCCL between GPUs, and gloo between CPU processes.

The group is not `torch.distributed`'s default one, so a program can have its own, and several models at once.
"""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from draftwood.backends.torch.backend import made_current
from draftwood.core.errors import brief
from draftwood.parallel.launch import Placement
from draftwood.parallel.rendezvous import LOOPBACK, Store, c10d
from draftwood.parallel.workers import PASS_SECONDS, CollectiveError

_TIMEOUT = timedelta(seconds=PASS_SECONDS + 30)  # rank 0's own limit comes first


class Group:
    def __init__(self, store: Store, placement: Placement, device: torch.device) -> None:
        self._store, self._placement, self._device = store, placement, device
        self._backend: Any = None
        _groups.add(self)

    def connect(self) -> None:
        """Returns once every rank has called it."""
        placement, on_gpu = self._placement, self._device.type == "cuda"
        # PyTorch would end the whole process when a peer is lost. Rank 0 aborts the group instead, and raises.
        settings = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
        settings |= {"NCCL_SOCKET_IFNAME": "=lo"} if placement.one_machine else {}
        with _environment(settings if on_gpu else {}), made_current(self._device), _as_collective():
            self._backend = self._nccl() if on_gpu else self._gloo()
            # NCCL opens its connections on first use. Their memory must be taken before the KV cache is sized.
            self.gather(self.all_reduce(torch.zeros(1, 1, device=self._device)))

    def _nccl(self) -> Any:
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        return c10d.ProcessGroupNCCL(self._store, self._placement.rank, self._placement.size, options)

    def _gloo(self) -> Any:
        gloo, placement = c10d.ProcessGroupGloo, self._placement
        if not placement.one_machine:  # this form follows GLOO_SOCKET_IFNAME, or else the host's name
            return gloo(self._store, placement.rank, placement.size, _TIMEOUT)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], _TIMEOUT
        return gloo(self._store, placement.rank, placement.size, options)

    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum over the ranks. It may overwrite `part`."""
        total = part.contiguous()
        self._run(total, lambda: self._backend.allreduce([total]))
        return total

    def gather(self, part: Tensor) -> list[Tensor]:
        """Every rank's part on rank 0, and nothing on the others."""
        part, (rank, size) = part.contiguous(), (self._placement.rank, self._placement.size)
        parts = [] if rank else [torch.empty_like(part) for _ in range(size)]
        self._run(part, lambda: self._backend.gather([parts] if parts else [], [part], c10d.GatherOptions()))
        return parts

    def abort(self) -> None:
        """NCCL's kernels would wait for a dead peer for ever. Gloo notices by itself. Any thread may call this."""
        if self._device.type == "cuda" and (backend := self._backend):
            with suppress(RuntimeError), made_current(self._device):
                backend.abort()

    def close(self) -> None:
        """Call after a clean shutdown. Dropping the group joins its threads.

        They take the GIL to free a collective's tensors, which would abort the process during interpreter exit.
        """
        self.abort()
        self._backend = None

    def _run(self, part: Tensor, start: Callable[[], Any]) -> None:
        if part.numel():
            with _as_collective():
                start().wait()


@contextmanager
def _as_collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CollectiveError(brief(error)) from error


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


_groups = weakref.WeakSet[Group]()


def _leak_groups() -> None:
    """In a forked child, never free a group: its destructor would wait for threads that the child does not have."""
    for group in _groups:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


with suppress(AttributeError):  # Windows has no fork
    os.register_at_fork(after_in_child=_leak_groups)
