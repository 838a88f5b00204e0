"""The process group: how the ranks find each other, and their collectives (NCCL between GPUs, gloo between CPUs).

The ranks meet at a store of rank 0's on loopback, or at torchrun's. The group is not `torch.distributed`'s default
one, so a program can have its own, and several models at once.
"""

import ctypes
import json
import os
import secrets
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor, distributed

from draftwood.backends.torch.backend import made_current
from draftwood.core.errors import DraftwoodError, brief
from draftwood.parallel.launch import Channel, Peer, Placement, read_exactly
from draftwood.parallel.supervisor import PASS_SECONDS, CollectiveError

c10d: Any = distributed  # what it exports depends on the build
Store: TypeAlias = Any
_LOOPBACK = "127.0.0.1"
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
_COLLECTIVE_TIMEOUT = timedelta(seconds=PASS_SECONDS + 30)  # rank 0's own limit comes first
_GREETING_SECONDS = 10
_SECRET_LENGTH = 32
_INVITATION = "invitation"


def host_store() -> tuple[Store, int]:
    """Start a store on loopback, and return it with its port. By default a TCPStore listens on every interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = c10d.TCPStore(_LOOPBACK, port, None, True, _RENDEZVOUS_TIMEOUT, master_listen_fd=listener.detach())
    return store, port


def join_store(port: int) -> Store:
    return c10d.TCPStore(_LOOPBACK, port, None, False, _RENDEZVOUS_TIMEOUT)


@cache
def torchrun_store() -> Store:
    store, *_ = next(c10d.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
    return c10d.PrefixStore(f"draftwood/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def accept_workers(placement: Placement) -> list[Peer]:
    """Under torchrun, on rank 0. It listens only until each worker has greeted it with a secret from the store."""
    if torchrun_store.cache_info().currsize:
        raise DraftwoodError("Under torchrun, the workers serve one model and then exit. Run each in a job of its own.")
    secrets_by_rank = {rank: secrets.token_hex(_SECRET_LENGTH // 2) for rank in range(1, placement.size)}
    awaited = {secret.encode(): rank for rank, secret in secrets_by_rank.items()}
    peers = []
    with _listen(placement.one_machine) as listener, ExitStack() as on_error:
        listener.settimeout(_RENDEZVOUS_TIMEOUT.total_seconds())
        try:
            torchrun_store().set(_INVITATION, json.dumps([listener.getsockname()[1], secrets_by_rank]))
            while awaited:
                connection, _ = listener.accept()
                on_error.callback(connection.close)
                if rank := awaited.pop(_greeting(connection), None):
                    peers.append(Peer(rank, Channel(connection)))
                else:
                    connection.close()
        except (OSError, RuntimeError) as error:
            raise DraftwoodError(
                f"Rank {min(awaited.values())} did not reach rank 0: {brief(error)}. Run the same program on every "
                "rank, and let the machines reach each other on all ports."
            ) from error
        on_error.pop_all()
    return sorted(peers, key=lambda peer: peer.rank)


def connect_to_rank_0(placement: Placement) -> Channel:
    """Under torchrun, on a worker."""
    host = _LOOPBACK if placement.one_machine else os.environ["MASTER_ADDR"]
    try:
        port, secrets_by_rank = json.loads(torchrun_store().get(_INVITATION))
        connection = socket.create_connection((host, port), _RENDEZVOUS_TIMEOUT.total_seconds())
        connection.sendall(secrets_by_rank[str(placement.rank)].encode())
    except (OSError, RuntimeError) as error:
        raise DraftwoodError(
            f"Rank {placement.rank} cannot reach rank 0 at {host}: {brief(error)}. See whether rank 0 has failed, and "
            "let the machines reach each other on all ports."
        ) from error
    return Channel(connection)


def _listen(loopback: bool) -> socket.socket:
    if not loopback and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server((_LOOPBACK if loopback else "", 0))


def _greeting(connection: socket.socket) -> bytes:
    connection.settimeout(_GREETING_SECONDS)
    with suppress(OSError):
        return read_exactly(connection, _SECRET_LENGTH)
    return b""


class Group:
    def __init__(self, store: Store, placement: Placement, device: torch.device) -> None:
        self._store, self._placement, self._device = store, placement, device
        self._backend: Any = None
        self._joined = False
        _groups.add(self)

    def connect(self) -> None:
        """Returns once every rank has called it."""
        on_gpu = self._device.type == "cuda"
        # PyTorch would end the whole process when a peer is lost. Rank 0 aborts the group instead, and raises.
        settings = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
        settings |= {"NCCL_SOCKET_IFNAME": "=lo"} if self._placement.one_machine else {}
        with _environment(settings if on_gpu else {}), made_current(self._device), _as_collective():
            self._backend = self._nccl() if on_gpu else self._gloo()
            self._joined = True
            # NCCL opens its connections on first use. Their memory must be taken before the KV cache is sized.
            self.gather(self.all_reduce(torch.zeros(1, 1, device=self._device)))

    def _nccl(self) -> Any:
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = _COLLECTIVE_TIMEOUT
        return c10d.ProcessGroupNCCL(self._store, self._placement.rank, self._placement.size, options)

    def _gloo(self) -> Any:
        gloo = c10d.ProcessGroupGloo
        placement = self._placement
        if not placement.one_machine:  # this form follows GLOO_SOCKET_IFNAME, or else the host's name
            return gloo(self._store, placement.rank, placement.size, _COLLECTIVE_TIMEOUT)
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=_LOOPBACK)]
        options._timeout = _COLLECTIVE_TIMEOUT
        return gloo(self._store, placement.rank, placement.size, options)

    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum over the ranks. It may overwrite `part`. Before `connect`, a rank checks its kernels alone."""
        total = part.contiguous()
        if self._joined:
            self._run(total, lambda: self._backend.allreduce([total]))
        return total

    def gather(self, part: Tensor) -> list[Tensor]:
        """Every rank's part on rank 0, and nothing on the others."""
        part = part.contiguous()
        parts = [] if self._placement.rank else [torch.empty_like(part) for _ in range(self._placement.size)]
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
