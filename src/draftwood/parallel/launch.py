"""Starting the workers: rank 0 spawns them, unless torchrun has already done so."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from draftwood.core.errors import DraftwoodError
from draftwood.parallel.channel import Channel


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
