"""Cost tables on disk: measured on first use, and again when stale or damaged."""

import hashlib
import json
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from draftwood.core.errors import brief, warn
from draftwood.core.files import cache_folder, store_record, stored_record
from draftwood.costs.table import FORMAT_VERSION, Costs, parse_costs
from draftwood.drafters.base import Drafter
from draftwood.models.language_model import LanguageModel

MAX_AGE_SECONDS = 30 * 24 * 3600
_NOISY_AGE_SECONDS = 3600
_NOISY_PEAK = 1.2  # a pass that takes this many times as long as a larger one was probably disturbed

log = logging.getLogger("draftwood")


def cost_path(target: LanguageModel, drafter: Drafter) -> Path:
    """The name hashes only what decides speed, so that fine-tunes of one model share a table."""
    key = json.dumps([target.backend.describe(), target.identity(), drafter.identity()])
    return cache_folder() / "costs" / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"


def machine_costs(
    target: LanguageModel, drafter: Drafter, measure: Callable[[Callable[[float], None]], Costs], refresh: bool = False
) -> Costs:
    """`measure` is called only if no stored table will do. It reports its progress, from 0 to 1, to its argument."""
    path, build = cost_path(target, drafter), target.backend.build_id()
    key, was_noisy = [FORMAT_VERSION, path.name, build], False
    if not refresh and (stored := stored_record(path, key)):
        age = time.time() - stored["about"]["measured_at"]
        was_noisy = stored["about"]["noisy"]
        if 0 <= age < (_NOISY_AGE_SECONDS if was_noisy else MAX_AGE_SECONDS):
            return parse_costs(stored)

    columns = ("Measuring this machine, once", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    # Drawn only between passes: a refresh thread would disturb the timings.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task("", total=1)
        measured = measure(lambda done: bar.update(task, completed=done, refresh=True))
    about = {"model": target.name, "drafter": drafter.name, "machine": target.backend.describe(), "build": build}
    # Peaks that show in two measurements in a row are taken to be real.
    if noisy := not was_noisy and bool((measured.verify.seconds > _NOISY_PEAK * measured.verify.without_peaks()).any()):
        log.info("The timings are uneven, as on a busy machine. They will be taken again in an hour or later.")
    costs = replace(measured, about=measured.about | about | {"measured_at": int(time.time()), "noisy": noisy})
    try:
        store_record(path, json.loads(costs.to_json()), key)
    except OSError as error:
        warn(
            f"Cannot store the cost table ({brief(error)}), so the next run measures again. "
            "Set DRAFTWOOD_CACHE to a writable folder."
        )
    return costs
