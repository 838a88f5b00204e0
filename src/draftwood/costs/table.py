"""Cost tables: what passes cost on one machine, in our own file format or that of tables published for a GPU.

Nothing here assumes that a curve is smooth or convex.
"""

import json
import math
import os
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.arrays import Floats
from draftwood.core.errors import DraftwoodError, brief, unknown
from draftwood.core.files import write_atomically
from draftwood.core.params import checked_number

FORMAT_VERSION = 1
_FAR = 2**20  # `np.interp` cannot extrapolate, so a curve gets one more point, this many rows past its last
_LEVEL_SHARE = 1 / 5  # an autoregressive step (one layer) as a share of a block drafter's pass (DFlash's five)
_BUILT_IN = {"h200": Path(__file__).with_name("h200.json")}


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


@dataclass(frozen=True)
class PublishedCosts:
    """Times at batch 1, for the target and for one block drafter. A batch is priced by its total rows."""

    verify: Curve
    draft_seconds: float
    about: dict[str, Any]

    def for_drafter(self, block_depth: int | None) -> Costs:
        """A drafter's pass is assumed to scale with its rows as the target's does. Path corrections count as free."""
        rows, seconds = np.array(self.verify.rows), self.draft_seconds * (1 if block_depth else _LEVEL_SHARE)
        block = block_depth or 1
        ratios = [self.verify(rows * block, 1, context) / self.verify(block, 1, 0) for context in self.verify.contexts]
        step = replace(self.verify, seconds=(seconds * np.array(ratios)).tolist())
        return Costs(self.verify, step, Curve.constant(0) if block_depth else step, self.about)


def read_costs(location: str | os.PathLike[str], model: str = "") -> Costs | PublishedCosts:
    """From a file, or else the built-in table of that name.

    Of several models in a file, `FILE#NAME` picks one. The default is `model` if it is there, else the first.
    """
    if not isinstance(location, str | os.PathLike):
        raise DraftwoodError(f"costs must name a file, not be a {type(location).__name__}. Save the table as JSON.")
    path, name = os.fspath(location), ""
    if "#" in path and not Path(path).exists():
        path, _, name = path.rpartition("#")
    file = _BUILT_IN[path] if path in _BUILT_IN and not Path(path).is_file() else Path(path)
    try:
        stored = json.loads(file.read_bytes())
        if "models" in stored and "version" not in stored:
            return _published(stored, name or next((key for key in stored["models"] if key in model), ""))
        return parse_costs(stored)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else brief(error)
        raise DraftwoodError(
            f"Cannot use the cost table {path}: {cause}. Make one with `draftwood profile MODEL --json`, "
            f"or name a built-in one: {', '.join(_BUILT_IN)}."
        ) from error


def parse_costs(stored: Mapping[str, Any]) -> Costs:
    """From the JSON of our own format."""
    if stored["version"] != FORMAT_VERSION:
        raise ValueError(f"its version is {stored['version']!r} and this Draftwood reads {FORMAT_VERSION}")
    verify, begin, expand = (Curve(**stored[name]) for name in ("verify", "begin", "expand"))
    return Costs(verify, begin, expand, stored.get("about", {}))


def _published(stored: Mapping[str, Any], name: str) -> PublishedCosts:
    name = name or next(iter(stored["models"]), "")
    if name not in stored["models"]:
        raise unknown("model", name, stored["models"])
    if stored.get("unit", "seconds") != "seconds":
        raise ValueError("its unit is not seconds")
    entry = stored["models"][name]
    contexts = sorted(entry["verify_seconds"], key=int)
    verify = Curve(stored["rows"], list(map(int, contexts)), [entry["verify_seconds"][key] for key in contexts])
    about = {"model": name, "machine": str(stored.get("device", "an unnamed device"))}
    Costs(verify, verify, verify)  # only to validate: it raises if a pass takes no time
    return PublishedCosts(verify, checked_number("draft_seconds", entry["draft_seconds"], float, 0, 1e9), about)
