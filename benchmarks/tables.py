"""Writes the docs' tables and the README's chart from benchmarks/results. `make benchmarks` runs it.

A page marks each table with `<!-- VIEW: NAME... -->` and `<!-- end -->`. The view is a function below, and the names
are those of figures.toml.
"""

import json
import re
from pathlib import Path

from draftwood.core.intervals import ratio_interval

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "methods.md"]
MARKED = re.compile(r"(<!-- (\w+): ([^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)
CHARTED = ("smollm2-q4", "smollm3-q4")
# Each paper's method, its baselines (the fastest counts), its published speed over that, and the claim in words.
CLAIMS = {
    "CAST": ("cast", ["eagle"], 1.21, "1.21x to 1.33x EAGLE-3's tree, at batch 8"),
    "CaDDTree": (
        "caddtree",
        ["ddtree", "ddtree:budget=64", "ddtree:budget=128"],
        1.0,
        "Equals DDTree at its best budget",
    ),
    "TAPS": ("taps", ["chain:corrected=false"], 1.36, "1.36x DFlash's chain"),
    "DominoTree": ("dominotree", ["chain"], 1.09, "1.09x Domino's chain"),
    "DARTree": ("dartree", ["chain"], 1.35, "1.35x Domino's chain"),
}


def load(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def table(headings, rows):
    return [f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows)]


def ratio(value, interval):
    return f"**{value:.2f}x**" + (" ({:.2f} to {:.2f})".format(*interval) if interval else "")


def ours_and_fastest_peer(report):
    """By decoding speed, or by the total speed of requests that run at once."""
    ours, *peers = report["standings"]
    speed = "decode_tokens_per_second" if report["batch"] == 1 else "end_to_end_tokens_per_second"
    return ours, max(peers, key=lambda peer: peer[speed])


def races(*results):
    rows = []
    for result in results:
        ours, peer = ours_and_fastest_peer(result["report"])

        def both(figure, ours=ours, peer=peer):
            return f"{ours[figure]:.1f} and {peer[figure]:.1f}"

        decoding = [both("decode_tokens_per_second"), ratio(**peer["decode_ratio"])]
        overall = [both("end_to_end_tokens_per_second"), ratio(**peer["end_to_end_ratio"])]
        rows.append([result["label"], *decoding, both("first_token_seconds"), *overall])
    return table(["", "Decoding, tokens/s", "Ratio", "First token, s", "End to end, tokens/s", "Ratio"], rows)


def headline(*results):
    peers = [ours_and_fastest_peer(result["report"])[1] for result in results]
    rows = [
        [result["label"], *(f"{peer[name]['value']:.2f}x" for name in ("decode_ratio", "end_to_end_ratio"))]
        for result, peer in zip(results, peers, strict=True)
    ]
    return table(["Speed over llama.cpp's", "Decoding", "With the prompt"], rows)


def speedup(summary):
    return f"{summary['speedup']:.2f}x ({summary['tokens_per_round']:.1f})"


def of_auto(result):
    return [each for each in result["report"]["summary"] if each["method"] == "auto"]


def categories(*results):
    headings = [(each["category"] or "all").capitalize() for each in of_auto(results[0])]
    return table(["", *headings], [[result["label"], *map(speedup, of_auto(result))] for result in results])


def batches(result):
    summaries = of_auto(result)
    cells = [ratio(each["speedup"], each["interval"]) for each in summaries]
    return table(["Requests at once", *(str(each["batch"]) for each in summaries)], [[result["label"], *cells]])


def papers(result):
    report = result["report"]
    summaries = {each["method"]: each for each in report["summary"] if each["category"] is None}

    def cells(method):
        return [speedup(summaries[method]), f"{summaries[method]['repriced_speedup']:.2f}x"]

    best = {each["paper"]: each["method"] for each in report["papers"] if each["setting"] == "best for this machine"}
    rows = [
        [f"`{paper}`", *cells(paper), *cells(tuned), f"`{tuned.partition(':')[2]}`"] for paper, tuned in best.items()
    ]
    headings = ["Method", "Published defaults", "On an H200, simulated", "Best for this CPU", "On an H200, simulated"]
    return table([*headings, "Its settings"], [*rows, ["`auto`", "", "", *cells("auto"), "None"]])


def claims(*results):
    trials = {}
    for trial in (trial for result in results for trial in result["report"]["trials"]):
        trials.setdefault(trial["method"], []).append((trial["tokens"], sum(trial["seconds"].values())))
    rows = []
    for paper, (method, baselines, claimed, words) in CLAIMS.items():
        pairs = ([(*a, *b) for a, b in zip(trials[method], trials[each], strict=True)] for each in baselines)
        value, interval = min(map(ratio_interval, pairs), key=lambda each: each[0])
        low, high = interval or (value, value)
        verdict = "Yes" if value >= claimed else "Within the interval" if high >= claimed else "No"
        rows.append(
            [paper, words, ratio(value, interval), "A smaller gain" if verdict == "No" and low > 1 else verdict]
        )
    return table(["Paper", "Its claim", "Ours, simulated", "Did it hold?"], rows)


def printed(result):
    headings, *rows = (line.strip("| ").split(" | ") for line in result["lines"])
    return table(headings, rows)


def setup(result):
    variables = [f'{name}="{value}"' for name, value in result["variables"].items()]
    where = f"Every figure is from revision {result['revision']} and this processor: **{result['machine']}**."
    return [f"{where} The commands use these variables:", "", "```sh", *variables, "```"]


def commands(results):
    lines = [
        line for result in results for line in (*(f"{peer} &" for peer in result.get("peers", ())), result["command"])
    ]
    return ["", "```sh", *lines, "```"]


VIEWS = {view.__name__: view for view in (races, headline, categories, batches, papers, claims, printed, setup)}


def regenerated(page):
    def section(match):
        view, results = VIEWS[match[2]], list(map(load, match[3].split()))
        return match[1] + "\n".join(
            [*view(*results), *([] if view in (headline, setup) else commands(results)), match[4]]
        )

    return MARKED.sub(section, page)


def draw_chart():
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 2.7), layout="constrained", dpi=130)
    for result, panel in zip(map(load, CHARTED), figure.subplots(len(CHARTED), sharex=True), strict=True):
        speeds = [each["decode_tokens_per_second"] for each in ours_and_fastest_peer(result["report"])]
        bars = panel.barh(["Draftwood", "llama.cpp"], speeds, color=["#2e9463", "#a8adb3"])
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set_title(result["label"], loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panel.set(xlabel=f"tokens a second, decoding the same GGUF file: {result['machine']}")
    figure.savefig(ROOT / "docs" / "images" / "speed.png")


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text()))
    draw_chart()
