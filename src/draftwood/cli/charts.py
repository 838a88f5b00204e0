"""Charts in files, through the optional matplotlib."""

import textwrap
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from draftwood.cli.terminal import printable
from draftwood.core.errors import DraftwoodError, unknown
from draftwood.core.files import require_writable
from draftwood.costs.table import Costs

_FORMATS = (".png", ".svg", ".pdf")


class Bar(NamedTuple):
    label: str
    value: float
    interval: tuple[float, float] | None
    remark: str = ""


def require_chart(path: Path | None) -> None:
    if path is None:
        return
    if find_spec("matplotlib") is None:
        raise DraftwoodError("--plot needs matplotlib. Run `pip install matplotlib`.")
    if path.suffix.lower() not in _FORMATS:
        raise unknown("chart format", path.suffix, _FORMATS)
    require_writable(path, signature=b"matplotlib.org")  # in the metadata of each format


def _figure(title: str, height: float, panel_heights: Sequence[int] = (1,)) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, height), layout="constrained", dpi=130)
    figure.suptitle(textwrap.fill(printable(title), 95), parse_math=False, fontsize=10)
    panels = figure.subplots(len(panel_heights), sharex=True, squeeze=False, height_ratios=panel_heights)[:, 0]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def draw_costs(costs: Costs, path: Path) -> None:
    figure, [panel] = _figure(f"{costs.about.get('model')} on {costs.about.get('machine')}", height=4.5)
    for name, curve in (("target", costs.verify), ("drafter level", costs.expand)):
        for context, seconds in zip(curve.contexts, curve.seconds, strict=True):
            panel.plot(curve.rows, [1e3 * each for each in seconds], marker=".", label=f"{name}, context {context}")
    panel.set(xlabel="rows in the pass", ylabel="milliseconds", ylim=0)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.legend(frameon=False)
    figure.savefig(path)


def draw_speedups(panels: Mapping[str, Sequence[Bar]], title: str, measure: str, path: Path) -> None:
    """The panels stand one above the other, on one scale."""
    sizes = [max(1, len(bars)) for bars in panels.values()]
    figure, axes = _figure(title, 1 + 0.5 * len(sizes) + 0.24 * sum(sizes), sizes)
    for (name, bars), size, panel in zip(panels.items(), sizes, axes, strict=True):
        spans = [each.interval or (each.value, each.value) for each in bars]
        errors = [[abs(span[side] - each.value) for each, span in zip(bars, spans, strict=True)] for side in (0, 1)]
        drawn = panel.barh(range(len(bars)), [each.value for each in bars], xerr=errors, color="#5b9a7d")
        panel.bar_label(drawn, [f"{each.value:.2f}x  {each.remark}" for each in bars], padding=3, fontsize=9)
        panel.set_yticks(range(len(bars)), [printable(each.label) for each in bars], parse_math=False)
        panel.axvline(1, color="grey", linewidth=0.8)
        panel.set_title(name, loc="left", fontsize=10)
        panel.set(ylim=(size - 0.4, -0.6))
        panel.margins(x=0.4)
    axes[-1].set(xlabel=f"{measure}, with 95% intervals where the sample supports them")
    figure.savefig(path)


def draw_losses(log: Sequence[Sequence[Any]], path: Path) -> None:
    """Rows hold a step, its seconds, its loss, and a held-out loss or None."""
    figure, [panel] = _figure("Cross-entropy against the model's distribution", height=3.5)
    held_out = [row for row in log if row[3] is not None]
    panel.plot([row[0] for row in log], [row[2] for row in log], linewidth=0.6, label="training")
    panel.plot([row[0] for row in held_out], [row[3] for row in held_out], marker=".", label="held out")
    panel.set(xlabel="step", ylabel="nats", ylim=(0, 1.6 * max((row[3] for row in held_out), default=log[0][2])))
    panel.legend(frameon=False)
    figure.savefig(path)
