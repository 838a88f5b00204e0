"""`draftwood bench` on methods, which run in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from draftwood.bench import load_prompts
from draftwood.bench.papers import Contender, plan_comparison
from draftwood.bench.trials import BASELINE, Benchmark, BenchPrompt, Summary, summarize
from draftwood.cli.bench.job import BenchJob, interval_text
from draftwood.cli.charts import Bar, draw_speedups
from draftwood.cli.terminal import print_table, printable, progress
from draftwood.core.errors import DraftwoodError
from draftwood.core.intervals import LEAST_SAMPLES
from draftwood.costs.table import PublishedCosts, read_costs
from draftwood.loading.loaded import LoadedModel
from draftwood.methods import parse_method
from draftwood.text.prompt_files import FilePrompt

_TUNING_TOKENS = 64
_GPU = "h200"  # the cost table by which --papers also prices a CPU's rounds
_DEAR_PASS = 2  # times a plain pass

_Groups = Mapping[tuple[int, str], list[Summary]]  # by batch size and setting


def compare_methods(job: BenchJob, keep_full: bool, budgets: Sequence[int] | None) -> None:
    """Unless `budgets` is None, the papers' methods are compared too."""
    papers = budgets is not None
    names = list(dict.fromkeys([BASELINE, *job.methods]))
    simulated = job.loading.costs is not None
    methods = [parse_method(name) for name in [*names, *(["auto"] if papers else [])]]
    source = job.shared.open_model()

    def encoded(prompts: Sequence[FilePrompt]) -> list[BenchPrompt]:
        return [
            BenchPrompt(source.file_prompt(each, job.shared.raw, job.shared.template_options), each.category)
            for each in prompts
        ]

    prompts = encoded(job.prompts)
    entries = list[Contender]()
    loaded = LoadedModel(source, methods, job.loading)
    gpu_costs = None
    if papers and not simulated and loaded.target.backend.device_name == "cpu":
        table = read_costs(_GPU)
        gpu_costs = table.for_drafter(loaded.drafter.block_depth) if isinstance(table, PublishedCosts) else table
    benchmark = Benchmark(loaded, prompts, job.params, simulated, keep_full, gpu_costs)
    trials = []
    for batch in job.batches:
        benchmark.require_room(batch)
    if budgets is not None:
        loaded.costs()  # its progress bar cannot be inside another
        params = replace(job.params, max_tokens=min(job.params.max_tokens or _TUNING_TOKENS, _TUNING_TOKENS))
        with progress("Step 1 of 2, finding each method's best budget") as advance:
            tuning = encoded(load_prompts(None)[: max(len(prompts), LEAST_SAMPLES)])
            entries = plan_comparison(loaded, job.batches, budgets, tuning, params, keep_full, advance)
    # Each batch size gets fresh methods, so that none profits from what it learned on the same prompts.
    engines = {
        batch: {
            name: loaded.engine(parse_method(name), batch)
            for name in dict.fromkeys([*names, *(entry.method for entry in entries if entry.batch == batch)])
        }
        for batch in job.batches
    }
    with progress("Step 2 of 2, timing the methods" if papers else "Benchmarking") as advance:
        for batch, by_method in engines.items():
            trials += benchmark.run(by_method, batch, lambda share: advance(share / len(engines)))
    if not (summaries := summarize(trials)):
        raise DraftwoodError("Every answer ended at its first token, so there was nothing to time. Use other prompts.")

    machine = loaded.target.backend.describe()
    if simulated:
        described = ", ".join(str(loaded.costs().about.get(key, "?")) for key in ("model", "machine"))
        machine = f"simulated by {job.loading.costs} ({described})"
    results = {"drafter": loaded.drafter.name, "machine": machine, "simulated": simulated, "keep_full": keep_full}
    lists: dict[str, Sequence[Any]] = {"summary": summaries, "trials": trials, "papers": entries}
    title = f"{job.shared.model} with {loaded.drafter.name}; {machine}"
    groups = _grouped(summaries, entries, names)
    job.report(
        results | {name: list(map(asdict, items)) for name, items in lists.items()},
        partial(draw_speedups, _panels(groups), title, "speedup over plain"),
        partial(_print, summaries, groups if entries else None, title, simulated),
    )
    if wrong := next((trial for trial in trials if trial.differing), None):
        raise DraftwoodError(
            f"{wrong.method} differs from plain decoding on {job.prompts[wrong.differing[0]].where}. Outside the "
            "native CPU back end, rounding can flip a near-tie; --dtype float32 makes that rare."
        )


def _grouped(summaries: Sequence[Summary], entries: Sequence[Contender], names: Sequence[str]) -> _Groups:
    """Over all prompts. The methods that were given by name have no setting."""
    overall = {(each.batch, each.method): each for each in summaries if each.category is None}
    groups = dict[tuple[int, str], list[Summary]]()
    for batch in dict.fromkeys(batch for batch, _ in overall):
        listed = [(each.setting, each.method) for each in entries if each.batch == batch]
        for setting, method in [*listed, *(("", name) for name in names)]:
            if summary := overall.get((batch, method)):
                groups.setdefault((batch, setting), []).append(summary)
    return groups


def _panels(groups: _Groups) -> dict[str, list[Bar]]:
    return {
        f"{setting}, batch {batch}".removeprefix(", "): [
            Bar(
                each.method.partition(":")[0] if setting else each.method,
                each.speedup,
                each.interval,
                f"{each.tokens_per_round:.1f} tokens a round",
            )
            for each in group
        ]
        for (batch, setting), group in groups.items()
    }


def _print(summaries: Sequence[Summary], groups: _Groups | None, title: str, simulated: bool) -> None:
    print(printable(title))
    labelled = [("all" if each.category is None else each.category, each) for each in summaries]
    if groups:
        labelled = [(setting, each) for (_, setting), group in groups.items() for each in group]
    rows = [
        [
            label,
            each.method,
            str(each.batch),
            f"{each.tokens_per_second:.1f}",
            f"{each.speedup:.2f}x",
            interval_text(each.interval) if each.method != BASELINE else "",
            f"{each.tokens_per_round:.2f}",
            "replayed" if simulated else "same" if each.identical else "DIFFERS",
            *([f"{each.repriced_speedup:.2f}x"] if each.repriced_speedup else []),
        ]
        for label, each in labelled
    ]
    headings = ["setting" if groups else "category", "method", "batch", "tokens/s", "speedup", "95%", "tokens/round"]
    repriced = any(each.repriced_speedup for each in summaries)
    headings += ["output", "H200, simulated"] if repriced else ["output"]
    print_table("Simulated decoding" if simulated else "Decoding", headings, rows, text_columns=(0, 1))
    if repriced:
        print(
            "The last column is simulated: the same rounds, priced by an H200's cost table. auto, cast and caddtree "
            "sized their trees for this machine. With --costs h200 they size them for that table."
        )
    overall = [each for each in summaries if each.category is None]
    rows = [
        [
            each.method,
            str(each.batch),
            f"{each.rows_per_round:.1f}",
            *(f"{1e3 * seconds:.2f}" for seconds in each.stage_seconds.values()),
        ]
        for each in overall
    ]
    print_table("Milliseconds per round", ["method", "batch", "rows/request", *summaries[0].stage_seconds], rows)
    if not all(each.interval for each in overall):
        print(f"An interval needs at least {LEAST_SAMPLES} batches of prompts, and one more with --keep-full.")
    if advice := _why_slower(overall, tuned=bool(groups)):
        print(printable(advice))


def _why_slower(overall: Sequence[Summary], tuned: bool) -> str:
    plain = {each.batch: each.stage_seconds["verify"] for each in overall if each.method == BASELINE}
    worst = min(overall, key=lambda each: each.speedup)
    if worst.speedup >= 1 or (passes := worst.stage_seconds["verify"] / plain[worst.batch]) < _DEAR_PASS:
        return ""
    return (
        f"{worst.method} is slower than plain because its {worst.rows_per_round:.0f} rows a request cost as much as "
        f"{passes:.1f} plain passes here. The papers' defaults suit one request on a GPU, where rows are almost free."
    ) + (not tuned) * " --papers finds each method's best budget."
