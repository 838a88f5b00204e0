"""Copies to and from the device. Many small arrays are packed into one tensor, so that one copy takes them all."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

Layout = tuple[tuple[str, tuple[int, ...], bool], ...]  # each array's name, its shape, and whether it holds floats


def pinned(array: np.ndarray, device: torch.device) -> Tensor:
    """Still on the host, in memory from which it can be copied to the device asynchronously."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def pack(arrays: Mapping[str, np.ndarray], device: torch.device) -> tuple[Tensor, Layout]:
    """One `pinned` tensor of int64. Floats are float64, by their bits."""
    layout = tuple((name, each.shape, each.dtype.kind == "f") for name, each in arrays.items())
    parts = [
        each.ravel().astype(np.float64).view(np.int64) if each.dtype.kind == "f" else each.ravel()
        for each in arrays.values()
    ]
    return pinned(np.concatenate(parts, dtype=np.int64), device), layout


def unpack(packed: Tensor, layout: Layout) -> dict[str, Tensor]:
    parts = packed.split([math.prod(shape) for _, shape, _ in layout])
    return {
        name: (part.view(torch.float64) if floats else part).view(shape)
        for part, (name, shape, floats) in zip(parts, layout, strict=True)
    }


def pack_results(results: Any) -> tuple[Tensor, Callable[[np.ndarray, int], Any]]:
    """On the device: the tensors in nested lists and named tuples, as float32, which is exact below 2 ** 24.

    The first tensor stays first. The function gives the same structure on the host, with that many rows of each array.
    """
    groups: dict[torch.dtype, list[Tensor]] = {}  # each takes one copy

    def add(tensor: Tensor) -> _Place:
        group = groups.setdefault(tensor.dtype, [])
        group.append(tensor.flatten())
        return _Place(tensor.dtype, sum(map(len, group[:-1])), tensor.shape)

    places = _mapped(results, add)
    parts = [_join(group).float() for group in groups.values()]
    starts = dict(zip(groups, accumulate(map(len, parts), initial=0), strict=False))

    def unpack(packed: np.ndarray, rows: int) -> Any:
        def take(place: _Place) -> np.ndarray:
            part = packed[starts[place.dtype] + place.offset :][: place.shape.numel()].reshape(place.shape)[:rows]
            return part if place.dtype.is_floating_point else part.astype(np.int64)

        return _mapped(places, take)

    return _join(parts), unpack


def read_later(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Start a copy to the host. The result waits for it, and for no work that is queued after it."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def read() -> np.ndarray:
        if copied is not None:
            copied.synchronize()
        return np.asarray(copy.numpy())

    return read


@dataclass(frozen=True)
class _Place:
    dtype: torch.dtype
    offset: int  # among the tensors of that type
    shape: torch.Size


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([_mapped(each, function) for each in value])
    return None if value is None else function(value)


def _join(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
