"""Reading cost tables: our own format, and that of tables published for a GPU."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from draftwood.core.errors import DraftwoodError, brief, unknown
from draftwood.core.params import checked_number
from draftwood.costs.table import FORMAT_VERSION, Costs, Curve

_LEVEL_SHARE = 1 / 5  # an autoregressive step (one layer) as a share of a block drafter's pass (DFlash's five)
_BUILT_IN = {"h200": Path(__file__).with_name("h200.json")}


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
        if stored["version"] != FORMAT_VERSION:
            raise ValueError(f"its version is {stored['version']!r} and this Draftwood reads {FORMAT_VERSION}")
        verify, begin, expand = (Curve(**stored[name]) for name in ("verify", "begin", "expand"))
        return Costs(verify, begin, expand, stored.get("about", {}))
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else brief(error)
        raise DraftwoodError(
            f"Cannot use the cost table {path}: {cause}. Make one with `draftwood profile MODEL --json`, "
            f"or name a built-in one: {', '.join(_BUILT_IN)}."
        ) from error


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
