"""What passes cost on one machine. Nothing here assumes that a curve is smooth or convex."""

import json
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.arrays import Floats
from draftwood.core.files import write_atomically

FORMAT_VERSION = 1
_FAR = 2**20  # `np.interp` cannot extrapolate, so a curve gets one more point, this many rows past its last


@dataclass(frozen=True)
class Curve:
    """Seconds for one kind of pass."""

    rows: list[int]
    contexts: list[int]
    seconds: list[list[float]]  # [context][rows], for one request
    per_request: float = 0.0  # each further request in the pass adds this,
    per_request_token: float = 0.0  # and this for each token of its context

    def __post_init__(self) -> None:
        for axis in (np.asarray(self.rows), np.asarray(self.contexts)):
            if axis.ndim != 1 or axis.dtype.kind != "i" or (np.diff(axis) <= 0).any():
                raise ValueError("rows and contexts must be ascending lists of whole numbers")
        grid = np.asarray(self.seconds)
        if grid.shape != (len(self.contexts), len(self.rows)):
            raise ValueError("seconds needs one list per context, with one time per row count")
        times = np.append(grid, [self.per_request, self.per_request_token])
        if times.dtype.kind not in "fi" or not (np.isfinite(times) & (times >= 0)).all():
            raise ValueError("times must be finite numbers, none negative")

    @classmethod
    def constant(cls, seconds: float) -> "Curve":
        return cls([1], [0], [[seconds]])

    def __call__(self, rows: ArrayLike, batch: int = 1, context: float = 0) -> Floats:
        """Seconds for `rows` rows in all, spread over `batch` requests with `context` tokens each."""
        return self.at(batch, context)(rows)

    def without_peaks(self) -> Floats:
        """`seconds`, with each time capped at that of the fastest pass with more rows."""
        return np.minimum.accumulate(np.array(self.seconds, float)[:, ::-1], axis=1)[:, ::-1]

    def __mul__(self, factor: float) -> "Curve":
        seconds = [[factor * each for each in times] for times in self.seconds]
        return Curve(self.rows, self.contexts, seconds, factor * self.per_request, factor * self.per_request_token)

    def at(self, batch: int, context: float) -> Callable[[ArrayLike], Floats]:
        """Seconds as a function of rows.

        Along both axes, the curve is constant before the first point, linear between points, and extrapolated with
        its last slope.
        """
        upper = min(bisect_left(self.contexts, context), len(self.contexts) - 1)
        times = self.seconds[upper]
        if upper > 0:
            beyond = (context - self.contexts[upper]) / (self.contexts[upper] - self.contexts[upper - 1])
            least_rise = 0.0 if beyond > 0 else -math.inf
            times = [
                high + beyond * max(high - low, least_rise)
                for low, high in zip(self.seconds[upper - 1], times, strict=True)
            ]
        slope = max(0.0, (times[-1] - times[-2]) / (self.rows[-1] - self.rows[-2])) if len(times) > 1 else 0.0
        others = (batch - 1) * (self.per_request + self.per_request_token * context)
        known_rows = np.array([*self.rows, self.rows[-1] + _FAR], np.float64)
        known_times = np.array([*times, times[-1] + slope * _FAR]) + others
        return lambda rows: np.interp(np.asarray(rows), known_rows, known_times)


@dataclass(frozen=True)
class Costs:
    verify: Curve  # a target pass
    begin: Curve  # a drafter's first step of a round; one row per request
    expand: Curve  # each further level; one row per node expanded
    about: dict[str, Any] = field(default_factory=dict)  # what was measured, and when

    def __post_init__(self) -> None:
        if np.min(self.verify.seconds) <= 0:
            raise ValueError("a target pass must take some time")
        if not isinstance(self.about, dict):
            raise ValueError("about must be an object")

    @property
    def fixed_shapes(self) -> bool:
        """Whether a round's levels and rows are paid for in full, even if its trees turn out not to need them."""
        return bool(self.about.get("fixed_shapes"))

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1)

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_json().encode())
