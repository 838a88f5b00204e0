"""Rewrites the tables of docs/benchmarks.md from benchmarks/results. `make benchmarks` runs it.

The page marks each table with `<!-- VIEW: NAME... -->` and `<!-- end -->`. The view is a function below, and the
names are those of results.
"""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE, RESULTS = ROOT / "docs" / "benchmarks.md", ROOT / "benchmarks" / "results"
RELEASE_PORT = ":8090"  # where `against_release.py serve` runs an earlier Draftwood
MARKED = re.compile(r"(<!-- (\w+): ([^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def load(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def table(headings, rows):
    return [f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows)]


def ratio(value, interval):
    return f"**{value:.2f}x**" + (" ({:.2f} to {:.2f})".format(*interval) if interval else "")


def ours_and_fastest_peer(report):
    """By decoding speed, or by the total speed of requests that run at once."""
    ours, *peers = (each for each in report["standings"] if RELEASE_PORT not in each["server"])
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


def release(*results):
    rows = []
    for result in results:
        ours, *peers = result["report"]["standings"]
        [earlier] = (each for each in peers if RELEASE_PORT in each["server"])
        speeds = " and ".join(f"{each['decode_tokens_per_second']:.1f}" for each in (ours, earlier))
        rows.append([result["label"], speeds, ratio(**earlier["decode_ratio"]), ratio(**earlier["end_to_end_ratio"])])
    return table(["", "Decoding, tokens/s", "Ratio", "End to end"], rows)


def overall(result):
    return [each for each in result["report"]["summary"] if each["category"] is None]


def speedup(summary):
    return f"{summary['speedup']:.2f}x ({summary['tokens_per_round']:.1f})"


def categories(*results):
    cells = [
        {
            each["category"] or "**all**": speedup(each)
            for each in result["report"]["summary"]
            if each["method"] == "auto"
        }
        for result in results
    ]
    rows = [[category, *(column[category] for column in cells)] for category in cells[0]]
    return table(["Category", *(result["label"] for result in results)], rows)


def batches(*results):
    cells = [
        {
            each["batch"]: ratio(each["speedup"], each["interval"])
            for each in overall(result)
            if each["method"] == "auto"
        }
        for result in results
    ]
    rows = [[str(batch), *(column.get(batch, "") for column in cells)] for batch in sorted(set().union(*cells))]
    return table(["Requests at once", *(result["label"] for result in results)], rows)


def methods(*results):
    by_method = {each["method"]: each for result in results for each in overall(result)}
    rows = [
        [
            f"`{each['method'].rpartition('::')[2]}`",
            ratio(each["speedup"], each["interval"]),
            f"{each['tokens_per_round']:.2f}",
            f"{each['rows_per_round']:.1f}",
            *(f"{1e3 * each['stage_seconds'][stage]:.1f}" for stage in ("draft", "verify")),
        ]
        for each in by_method.values()
        if each["method"] != "plain"
    ]
    return table(["Method", "Speedup", "Tokens a round", "Rows a request", "Drafting, ms", "Verifying, ms"], rows)


def papers(result):
    summaries, entries = {each["method"]: each for each in overall(result)}, result["report"]["papers"]
    settings = list(dict.fromkeys(entry["setting"] for entry in entries))
    rows = []
    for paper in dict.fromkeys(entry["paper"] for entry in entries):
        chosen = {entry["setting"]: entry["method"] for entry in entries if entry["paper"] == paper}
        cells = [speedup(summaries[chosen[setting]]) if setting in chosen else "" for setting in settings]
        rows.append([f"`{paper}`", *cells, f"`{chosen[settings[-1]].partition(':')[2]}`"])
    rows.append(["`auto`", speedup(summaries["auto"]), *[""] * len(settings)])
    return table(["Method", *(setting.capitalize() for setting in settings), "Which is"], rows)


def output(result):
    """What a script printed, as its lines or as a `table` whose first row has the headings."""
    return table(result["table"][0], result["table"][1:]) if "table" in result else ["```", *result["lines"], "```"]


def commands(results):
    lines = []
    for result in results:
        lines += [f"# {result['label']}: {result['machine']}, at {result['revision']}"]
        lines += [*(f"{peer} &" for peer in result.get("peers", ())), result["command"]]
    return ["<details><summary>Commands</summary>", "", "```", *lines, "```", "", "</details>"]


VIEWS = {view.__name__: view for view in (races, release, categories, batches, methods, papers, output)}


def regenerated(page):
    def section(match):
        results = list(map(load, match[3].split()))
        return match[1] + "\n".join([*VIEWS[match[2]](*results), "", *commands(results), "", match[4]])

    return MARKED.sub(section, page)


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text()))
