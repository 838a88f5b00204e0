"""`ArrayOps` on a device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.cuda.sampling import gumbel_noise
from draftwood.backends.torch.backend import TorchBackend
from draftwood.backends.torch.ops import RowOps
from draftwood.core.array_ops import ArrayOps


class DeviceArrayOps(ArrayOps):
    where = staticmethod(torch.where)
    exp = staticmethod(torch.exp)
    minimum = staticmethod(torch.minimum)
    maximum = staticmethod(torch.maximum)
    concat = staticmethod(torch.cat)
    searchsorted = staticmethod(torch.searchsorted)
    broadcast_to = staticmethod(torch.broadcast_to)

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)

    def constant(self, numbers: np.ndarray) -> Tensor:
        return torch.tensor(numbers, device=self._device)

    def log(self, x: Tensor) -> Tensor:
        return x.log()

    def max(self, x: Tensor) -> Tensor:
        return x.amax(-1, keepdim=True)

    def take(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.gather(1, columns)

    def sorted(self, x: Tensor) -> Tensor:
        return x.sort(descending=True).values

    def order(self, x: Tensor) -> Tensor:
        return x.argsort(dim=-1, descending=True, stable=True)

    def sum_by(self, indices: Tensor, values: Tensor, count: int) -> Tensor:
        return values.new_zeros(count, dtype=torch.float32).scatter_add_(0, indices, values.float())

    def gumbel_noise(self, keys: Tensor, tokens: Tensor) -> Tensor:
        return gumbel_noise(keys, tokens)

    def compile(self, backend: Any, build: Callable[[Any], Callable[..., Sequence[Any]]], width: int) -> Any:
        network = build(TorchBackend(self._device, torch.float32))
        return lambda rows: network(RowOps(), rows.float())[0]
