"""Draws the README's chart from the stored races. `make benchmarks` runs it."""

from matplotlib.figure import Figure
from tables import ROOT, load, ours_and_fastest_peer

RACES = ("race-smollm2-q4", "race-smollm3-q4")


def main():
    figure = Figure(figsize=(7.5, 2.7), layout="constrained", dpi=130)
    panels = figure.subplots(len(RACES), sharex=True)
    for result, panel in zip(map(load, RACES), panels, strict=True):
        speeds = [each["decode_tokens_per_second"] for each in ours_and_fastest_peer(result["report"])]
        bars = panel.barh(["Draftwood", "llama.cpp"], speeds, color=["#2e9463", "#a8adb3"])
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set_title(result["label"], loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panel.set(xlabel=f"tokens a second, decoding the same GGUF file ({result['machine']})")
    figure.savefig(ROOT / "docs" / "images" / "speed.png")


if __name__ == "__main__":
    main()
