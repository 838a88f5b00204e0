"""Draws the README's chart from the first table of docs/benchmarks.md: python benchmarks/headline_chart.py"""

from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main():
    lines = dropwhile(lambda line: not line.startswith("|"), (DOCS / "benchmarks.md").read_text().splitlines())
    table = [[cell.strip(" *`") for cell in line.split("|")[1:]] for line in takewhile(bool, lines)][2:]
    figure = Figure(figsize=(7.5, 0.9 + 0.36 * len(table)), layout="constrained", dpi=130)
    panel = figure.subplots()
    colours = ["#2e9463" if engine.startswith("Draftwood") else "#a8adb3" for _, engine, *_ in table]
    bars = panel.barh([f"{row[1]}, {row[0]}" for row in table], [float(row[2]) for row in table], color=colours)
    panel.bar_label(bars, fmt="%.1f", padding=3)
    panel.invert_yaxis()
    panel.set(xlabel="tokens a second, decoding SmolLM2-1.7B-Instruct on two AVX2 cores")
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png")


if __name__ == "__main__":
    main()
