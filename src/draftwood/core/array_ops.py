"""The array functions that NumPy and PyTorch spell differently.

Code that a plan runs is written once, over these and over the methods that both kinds of array share, such as `sum`,
`cumsum`, `argmax` and `clip`. By convention the object is called `xp`. On a device such code is captured in a CUDA
graph, so no branch or shape in it may depend on an array's values, and it may not index with a 0-dimensional array.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from draftwood.core.arrays import Array
from draftwood.core.sampling import gumbel_noise


class ArrayOps:
    """The NumPy implementation. `DeviceArrayOps` is PyTorch's."""

    where: Callable[..., Array] = staticmethod(np.where)
    exp: Callable[..., Array] = staticmethod(np.exp)
    minimum: Callable[..., Array] = staticmethod(np.minimum)
    maximum: Callable[..., Array] = staticmethod(np.maximum)
    concat: Callable[..., Array] = staticmethod(np.concatenate)
    searchsorted: Callable[..., Array] = staticmethod(np.searchsorted)
    broadcast_to: Callable[..., Array] = staticmethod(np.broadcast_to)

    def arange(self, count: int) -> Array:
        return np.arange(count)

    def constant(self, numbers: np.ndarray) -> Array:
        """Keep the result for later rounds: a captured graph cannot copy it to the device."""
        return numbers

    def log(self, x: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(x)

    def max(self, x: Array) -> Array:
        """Along the last axis, which is kept."""
        return np.maximum.reduce(x, -1, keepdims=True)

    def take(self, x: Array, columns: Array) -> Array:
        """These columns of each row."""
        return x[np.arange(len(x))[:, None], columns]

    def sorted(self, x: Array) -> Array:
        """Highest first, along the last axis."""
        return np.sort(x)[..., ::-1]

    def order(self, x: Array) -> Array:
        """The indices that sort it, highest first. The earlier one wins a tie."""
        return (-x).argsort(kind="stable")

    def sum_by(self, indices: Array, values: Array, count: int) -> Array:
        """For each index below `count`, the sum of its values, as floats."""
        return np.bincount(indices, values, count)

    def gumbel_noise(self, keys: Array, tokens: Array) -> Array:
        """`keys` are those of `ResolvedParams.key_at`, as signed integers."""
        return gumbel_noise(keys.view(np.uint64), tokens)

    def compile(self, backend: Any, build: Callable[[Any], Callable[..., Sequence[Any]]], width: int) -> Any:
        """A function from rows to rows. `build` takes a back end to hold the weights, and returns a network."""
        backend = backend.for_host_work()
        program = backend.compile(build(backend), [width])
        return lambda rows: backend.to_host(program(backend.from_host(rows))[0])


HOST = ArrayOps()
