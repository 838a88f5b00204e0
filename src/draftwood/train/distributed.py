"""The processes of one run: several under torchrun, else one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from draftwood.backends.torch.backend import usable_device

T = TypeVar("T")
_TIMEOUT = timedelta(hours=12)  # one process may finish its answers long before another


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process writes the run's folder."""
        return self.rank == 0

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for work in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite them with the main process's."""
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor.detach(), 0)

    def from_main(self, value: T) -> T:
        """The main process's value. The others' are ignored."""
        return self.all_gather(value)[0]

    def all_gather(self, value: T) -> list[T]:
        """Every process's value, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values


@contextmanager
def join_world(device_name: str) -> Iterator[World]:
    device = usable_device(device_name)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    try:
        yield World(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
