"""What passes cost on one machine. Nothing here assumes that a curve is smooth or convex."""

import json
import os
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.arrays import Floats
from draftwood.core.errors import DraftwoodError, brief

FORMAT_VERSION = 1


def _interpolate(x: ArrayLike, known_x: Floats, known_y: Floats) -> Floats:
    """Linear between the known points, level before the first, and on the last slope past the last."""
    slope = max(0.0, (known_y[-1] - known_y[-2]) / (known_x[-1] - known_x[-2])) if len(known_x) > 1 else 0.0
    points = np.asarray(x, np.float64)
    values: Floats = np.interp(points, known_x, known_y) + slope * np.maximum(0, points - known_x[-1])
    return values


@dataclass(frozen=True)
class Curve:
    """Seconds for one kind of pass."""

    rows: list[int]
    contexts: list[int]
    seconds: list[list[float]]  # [context][rows], for one request
    per_request: float = 0.0  # each further request in the pass adds this,
    per_request_token: float = 0.0  # and this for each token of its context

    def __post_init__(self) -> None:
        for axis in (np.asarray(self.rows, float), np.asarray(self.contexts, float)):
            if axis.ndim != 1 or not axis.size or not np.isfinite(axis).all() or (np.diff(axis) <= 0).any():
                raise ValueError("rows and contexts must be ascending lists of numbers")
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
        upper = min(int(np.searchsorted(self.contexts, context)), len(self.contexts) - 1)
        times = np.array(self.seconds[upper], np.float64)
        if upper > 0:
            low, high = self.contexts[upper - 1], self.contexts[upper]
            rise = times - self.seconds[upper - 1]
            times += (context - high) / (high - low) * (np.maximum(rise, 0) if context > high else rise)
        others = (batch - 1) * (self.per_request + self.per_request_token * context)
        return _interpolate(rows, np.array(self.rows, np.float64), times) + others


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

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1)

    def save(self, path: Path) -> None:
        """Atomic, since several processes may share the file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            written = Path(scratch, path.name)
            written.write_text(self.to_json())
            written.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Costs":
        try:
            stored = json.loads(Path(path).read_bytes())
            if stored["version"] != FORMAT_VERSION:
                raise ValueError(f"its version is {stored['version']!r} and this Draftwood reads {FORMAT_VERSION}")
            verify, begin, expand = (Curve(**stored[name]) for name in ("verify", "begin", "expand"))
            return cls(verify, begin, expand, stored.get("about", {}))
        except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else brief(error)
            raise DraftwoodError(
                f"Cannot use the cost table {path}: {cause}. Make one with `draftwood profile MODEL --json`."
            ) from error
