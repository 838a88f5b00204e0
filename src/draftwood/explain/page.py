"""The rounds as one HTML page, with no scripts and nothing to fetch. The template escapes every value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from draftwood.explain.rounds import NodeRecord, RoundRecord

_CHARACTER, _PADDING, _GAP, _LINE = 7.3, 46, 22, 26  # pixels
_LONGEST_LABEL = 18
_PLOT_WIDTH, _PLOT_HEIGHT = 220, 100


@dataclass(frozen=True)
class _Box:
    node: NodeRecord
    label: str
    x: float
    y: float
    width: float
    parent: "_Box | None"


def _label(text: str) -> str:
    shown = "".join("·" if each == " " else each if each.isprintable() else repr(each)[1:-1] for each in text)
    return shown if len(shown) <= _LONGEST_LABEL else shown[: _LONGEST_LABEL - 1] + "…"


def _layout(root: NodeRecord) -> dict[str, object]:
    """A column per depth. A node shares its line with its first child."""
    nodes = list(root.walk())
    widths = [0.0] * (1 + max(node.depth for node in nodes))
    for node in nodes:
        widths[node.depth] = max(widths[node.depth], _PADDING + _CHARACTER * len(_label(node.text)))
    boxes: list[_Box] = []
    above: dict[int, _Box] = {}
    line = 0
    for node in nodes:
        x = 1 + sum(widths[: node.depth]) + _GAP * node.depth
        boxes.append(_Box(node, _label(node.text), x, 1 + line * _LINE, widths[node.depth], above.get(node.depth - 1)))
        above[node.depth] = boxes[-1]
        line += not node.children
    return {"boxes": boxes, "width": sum(widths) + _GAP * len(widths), "height": line * _LINE}


def _plot(record: RoundRecord) -> dict[str, object]:
    top = max(record.cost_curve)
    points = [
        (round(_PLOT_WIDTH * index / (len(record.cost_curve) - 1), 1), round(_PLOT_HEIGHT * (1 - seconds / top), 1))
        for index, seconds in enumerate(record.cost_curve)
    ]
    return {
        "points": points,
        "chosen": points[record.rows - 1],
        "top": top,
        "width": _PLOT_WIDTH,
        "height": _PLOT_HEIGHT,
    }


def render_page(records: Sequence[RoundRecord], prompt: str, facts: Mapping[str, str]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.render(records=records, prompt=prompt, facts=facts, layout=_layout, plot=_plot, label=_label)
