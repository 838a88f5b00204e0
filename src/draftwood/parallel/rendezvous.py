"""How the ranks find each other: through a store of rank 0's on loopback, or through torchrun's."""

import json
import os
import secrets
import socket
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeAlias

from torch import distributed

from draftwood.core.errors import DraftwoodError, brief
from draftwood.parallel.channel import Channel, read_exactly
from draftwood.parallel.launch import Peer, Placement

c10d: Any = distributed  # what it exports depends on the build
Store: TypeAlias = Any
LOOPBACK = "127.0.0.1"
_TIMEOUT = timedelta(minutes=10)
_GREETING_SECONDS = 10
_SECRET_LENGTH = 32
_INVITATION = "invitation"


def host_store() -> tuple[Store, int]:
    """Start a store on loopback, and return it with its port. By default a TCPStore listens on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = c10d.TCPStore(LOOPBACK, port, None, True, _TIMEOUT, master_listen_fd=listener.detach())
    return store, port


def join_store(port: int) -> Store:
    return c10d.TCPStore(LOOPBACK, port, None, False, _TIMEOUT)


@cache
def torchrun_store() -> Store:
    store, *_ = next(c10d.rendezvous("env://", timeout=_TIMEOUT))
    return c10d.PrefixStore(f"draftwood/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def accept_workers(placement: Placement) -> list[Peer]:
    """Under torchrun, on rank 0. It listens only until each worker has greeted it with a secret from the store."""
    if torchrun_store.cache_info().currsize:
        raise DraftwoodError("Under torchrun, the workers serve one model and then exit. Run each in a job of its own.")
    secrets_by_rank = {rank: secrets.token_hex(_SECRET_LENGTH // 2) for rank in range(1, placement.size)}
    awaited, peers = {secret.encode(): rank for rank, secret in secrets_by_rank.items()}, []
    with _listen(placement.one_machine) as listener, ExitStack() as on_error:
        listener.settimeout(_TIMEOUT.total_seconds())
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
    host = LOOPBACK if placement.one_machine else os.environ["MASTER_ADDR"]
    try:
        port, secrets_by_rank = json.loads(torchrun_store().get(_INVITATION))
        connection = socket.create_connection((host, port), _TIMEOUT.total_seconds())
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
    return socket.create_server((LOOPBACK if loopback else "", 0))


def _greeting(connection: socket.socket) -> bytes:
    connection.settimeout(_GREETING_SECONDS)
    with suppress(OSError):
        return read_exactly(connection, _SECRET_LENGTH)
    return b""
