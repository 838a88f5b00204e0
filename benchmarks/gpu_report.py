"""What `make gpu-check` finds: printed as it goes, and written to one JSON file for a bug report."""

import json
import platform
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from draftwood.backends.cuda.runner import build_id
from draftwood.cli.terminal import print_table

VERSION = 1
_PROFILED_KERNELS = 12


@dataclass
class Target:
    figure: str
    side: str  # "at most" or "at least"
    goal: float | None  # None if this card has none
    measured: float | None = None

    @property
    def verdict(self) -> str:
        if self.measured is None or self.goal is None:
            return "not measured" if self.measured is None else "no target for this card"
        met = self.measured <= self.goal if self.side == "at most" else self.measured >= self.goal
        return "met" if met else "MISSED"


@dataclass
class Report:
    device: torch.device
    targets: dict[str, Target]
    checks: dict[str, bool] = field(default_factory=dict)
    tables: dict[str, list[list[str]]] = field(default_factory=dict)  # each starts with its headings
    notes: list[str] = field(default_factory=list)  # warnings, tracebacks and stages that were left out
    started: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def require(self, what: str, passed: bool) -> None:
        print(f"{'ok    ' if passed else 'FAILED'} {what}", flush=True)
        self.checks[what] = passed

    def note(self, text: str) -> None:
        print(text, flush=True)
        self.notes.append(text)

    def add_row(self, title: str, **cells: str) -> None:
        self.tables.setdefault(title, [[name.replace("_", " ") for name in cells]]).append(list(cells.values()))

    def add_profile(self, title: str, work: Callable[[], object], repeats: int = 1) -> None:
        """Kernels overlap, so each counts from the end of the one before it. A wait for the host counts apart."""
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            work()
            torch.cuda.synchronize()
        spans = sorted(
            (
                each.time_range.end,
                each.time_range.start,
                re.sub(r"^void |at::native::|[<(].*", "", each.name) or "other",
            )
            for each in profiler.events()
            if each.device_type == DeviceType.CUDA
        )
        times, counts = Counter[str](), Counter[str]()
        last = spans[0][1]
        for end, start, name in spans:
            times["(idle)"] += max(0, start - last)
            times[name] += end - max(start, last)
            counts[name] += 1
            last = end
        for name, total in times.most_common(_PROFILED_KERNELS):
            cells = {"launches": f"{counts[name] / repeats:.0f}", "microseconds": f"{total / repeats:.0f}"}
            self.add_row(f"Profile of {title}", kernel=name, **cells, share=f"{total / times.total():.0%}")

    def finish(self, path: Path, rehearsal: bool) -> None:
        for title, (headings, *rows) in self.tables.items():
            print_table(title, headings, rows)
        rows = [
            [
                each.figure,
                "" if each.measured is None else f"{each.measured:.2f}",
                "" if each.goal is None else f"{each.side} {each.goal}",
                each.verdict,
            ]
            for each in self.targets.values()
        ]
        title = "Targets, which mean nothing in a rehearsal" if rehearsal else "Targets"
        print_table(title, ["figure", "measured", "target", ""], rows)
        targets = [asdict(each) | {"verdict": each.verdict} for each in self.targets.values()]
        report = {"version": VERSION, "rehearsal": rehearsal, "seconds": round(self.seconds), **self._machine()}
        report |= {"checks": self.checks, "targets": targets, "tables": self.tables, "notes": self.notes}
        path.write_text(json.dumps(report, indent=1) + "\n")
        print(f"It took {self.seconds:.0f} s. Attach {path} to a bug report.")

    def _machine(self) -> dict[str, object]:
        machine = {"system": platform.platform(), "python": platform.python_version(), "build": build_id()}
        if self.device.type != "cuda":
            return machine
        card = torch.cuda.get_device_properties(self.device)
        sizes = {"capability": f"{card.major}.{card.minor}", "memory": card.total_memory}
        return machine | {"card": card.name, "cuda": torch.version.cuda, **sizes}
