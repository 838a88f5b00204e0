"""JSON messages between rank 0 and one worker."""

import json
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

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
        self._socket, self._sending = connection, threading.Lock()
        connection.setblocking(True)
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in filter(vars(socket).__contains__, _KEEPALIVE):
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
