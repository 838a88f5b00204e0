"""Starting the workers, and the channel of JSON messages between rank 0 and each of them.

Rank 0 spawns the workers, unless torchrun has already done so.
"""

import json
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftwood.core.errors import DraftwoodError

Message = dict[str, Any]
_LENGTH = struct.Struct("<Q")
# A machine that vanishes closes nothing. With these, its peers give up on it after about a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 60_000}


def encode(message: Message) -> bytes:
    data = json.dumps(message, default=int).encode()  # token ids may be NumPy's
    return _LENGTH.pack(len(data)) + data


class Channel:
    """Raises OSError once either side has closed it."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        connection.setblocking(True)
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _KEEPALIVE.keys() & vars(socket).keys():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, encoded: bytes) -> None:
        with self._sending:
            self._socket.sendall(encoded)

    def receive(self) -> Message:
        [length] = _LENGTH.unpack(read_exactly(self._socket, _LENGTH.size))
        message: Message = json.loads(read_exactly(self._socket, length))
        return message

    def shutdown(self) -> None:
        """Wakes whoever waits on it, on both sides."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


def read_exactly(connection: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (part := connection.recv(count - len(data))):
            raise ConnectionError("the connection was closed")
        data += part
    return bytes(data)


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int  # among the ranks of its machine
    local_size: int

    @property
    def one_machine(self) -> bool:
        return self.local_size == self.size


@dataclass(frozen=True)
class Peer:
    """A worker, as rank 0 sees it."""

    rank: int
    channel: Channel
    process: "subprocess.Popen[bytes] | None" = None  # set if rank 0 has started it


def torchrun_placement(size: int) -> Placement | None:
    """None unless torchrun has started this process among others."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() or os.environ["WORLD_SIZE"] == "1":
        return None
    if (world_size := int(os.environ["WORLD_SIZE"])) != size:
        raise DraftwoodError(
            f"tensor_parallel_size is {size}, and torchrun has started {world_size} processes. Make them equal."
        )
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Placement(int(os.environ["RANK"]), size, local_rank, local_size)


def spawn(main: Callable[[int, int, int], None], rank: int, size: int) -> Peer:
    """Run `main(its socket's descriptor, rank, size)` in a new interpreter, which never imports the user's script."""
    if sys.platform == "win32":
        raise DraftwoodError("On Windows, Draftwood cannot start workers. Leave out tensor_parallel_size.")
    ours, theirs = socket.socketpair()
    with theirs:
        call = f"from {main.__module__} import {main.__name__} as main; main({theirs.fileno()}, {rank}, {size})"
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", call],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(os.fspath(path) for path in sys.path if path)},
            stdin=subprocess.DEVNULL,
            stdout=2,  # stdout is for results
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for rank 0
        )
    return Peer(rank, Channel(ours), process)
