"""Many small arrays as one tensor, so that one copy takes them to or from the device."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from draftwood.core.arrays import Ints

Layout = tuple[tuple[str, tuple[int, ...], bool], ...]  # each array's name, its shape, and whether it holds floats


def pack(arrays: Mapping[str, np.ndarray]) -> tuple[Ints, Layout]:
    """On the host. Floats are float64, by their bits."""
    layout = tuple((name, each.shape, each.dtype.kind == "f") for name, each in arrays.items())
    packed, end = np.empty(sum(each.size for each in arrays.values()), np.int64), 0
    for each in arrays.values():
        (packed.view(np.float64) if each.dtype.kind == "f" else packed)[end : (end := end + each.size)] = each.ravel()
    return packed, layout


def unpack(packed: Tensor, layout: Layout) -> dict[str, Tensor]:
    parts = packed.split([math.prod(shape) for _, shape, _ in layout])
    return {
        name: (part.view(torch.float64) if floats else part).view(shape)
        for part, (name, shape, floats) in zip(parts, layout, strict=True)
    }


def pack_results(tensors: Mapping[str, Tensor]) -> tuple[Tensor, Layout]:
    """On the device, as float32, which is exact for integers below 2 ** 24. The first tensor stays first."""
    groups: dict[torch.dtype, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(tensor.dtype, {})[name] = tensor
    packed = _join([_join([each.flatten() for each in group.values()]).float() for group in groups.values()])
    ordered = (pair for group in groups.values() for pair in group.items())
    return packed, tuple((name, tuple(each.shape), each.is_floating_point()) for name, each in ordered)


def unpack_results(packed: np.ndarray, layout: Layout) -> dict[str, np.ndarray]:
    results, end = {}, 0
    for name, shape, floats in layout:
        part = packed[end : (end := end + math.prod(shape))].reshape(shape)
        results[name] = part if floats else part.astype(np.int64)
    return results


def padded(array: np.ndarray, rows: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def _join(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
