import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.progress import Progress
from typer import Context, Option

from draftwood.bench import DEFAULT_PROMPTS
from draftwood.cli import options
from draftwood.cli.charts import draw_speedups, require_chart
from draftwood.cli.terminal import print_table, printable
from draftwood.core.errors import DraftwoodError
from draftwood.core.files import require_writable
from draftwood.core.params import SamplingParams
from draftwood.text.prompt_files import read_prompts

if TYPE_CHECKING:
    from draftwood.bench.summary import Summary


def bench(
    context: Context,
    model: options.Model,
    prompts: Annotated[
        Path | None, Option(help="JSON Lines, JSON, CSV or text. Default: a small built-in set.")
    ] = None,
    method: Annotated[list[str] | None, Option(help="Compared with plain. May be repeated. Default: auto.")] = None,
    drafter: options.Drafter = "auto",
    batch: Annotated[list[int] | None, Option(min=1, max=256, help="Requests at once. May be repeated.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only this many of the prompts.")] = None,
    max_tokens: options.MaxTokens = 128,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int, Option(help="For temperatures above 0.")] = 0,
    raw: options.Raw = False,
    thinking: options.Thinking = None,
    as_json: options.Json = False,
    out: Annotated[Path | None, Option(help="Also write the JSON to this file.")] = None,
    plot: options.Plot = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    kv_dtype: options.KvDtype = "auto",
    tensor_parallel_size: options.TensorParallelSize = 1,
    lora: options.Lora = None,
    costs: Annotated[
        Path | None, Option(help="Simulate: methods decide by this cost table, and times come from it.")
    ] = None,
) -> None:
    """Compare methods on the same prompts, and check their output against plain decoding."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)
    if max_tokens == 1:
        raise DraftwoodError("The first token is not timed, so --max-tokens must be at least 2.")
    loading = options.load_options(context).checked()
    require_chart(plot)
    require_writable(out, inputs=[prompts, costs])
    chosen = read_prompts(prompts or DEFAULT_PROMPTS)[:limit]

    from draftwood.bench.trials import BASELINE, Benchmark, BenchPrompt
    from draftwood.loading.loaded import LoadedModel
    from draftwood.loading.source import ModelSource
    from draftwood.methods import parse_method

    names, batches = list(dict.fromkeys([BASELINE, *(method or ["auto"])])), list(dict.fromkeys(batch or [1]))
    methods, source = [parse_method(name) for name in names], ModelSource(model, lora=lora)
    encoded = [
        BenchPrompt(source.file_prompt(prompt, raw, options.template_options(thinking)), prompt.category)
        for prompt in chosen
    ]
    loaded = LoadedModel(source, methods, loading)
    # Each batch size gets fresh methods, so that none profits from what it learned on the same prompts.
    engines = [{name: loaded.engine(parse_method(name), size) for name in names} for size in batches]
    benchmark, trials = Benchmark(loaded, encoded, params, simulated=costs is not None), []
    for size in batches:
        benchmark.require_room(size)
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("Benchmarking", total=len(encoded) * len(batches))
        for size, by_method in zip(batches, engines, strict=True):
            trials += benchmark.run(by_method, size, lambda done: bar.update(task, advance=done, refresh=True))
    from draftwood.bench.summary import FORMAT_VERSION, summarize  # SciPy is slow to import

    summaries = summarize(trials)
    if not summaries:
        raise DraftwoodError("Every answer ended at its first token, so there was nothing to time. Use other prompts.")

    described = ", ".join(str(loaded.costs().about.get(key, "?")) for key in ("model", "machine")) if costs else ""
    machine = f"simulated by {costs} ({described})" if costs else loaded.target.backend.describe()
    settings = {"model": model, "drafter": loaded.drafter.name, "machine": machine, "simulated": costs is not None}
    settings |= {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": seed,
        "dtype": dtype,
        "quantize": quantize,
        "kv_dtype": kv_dtype,
    }
    results = {"summary": list(map(asdict, summaries)), "trials": list(map(asdict, trials))}
    report = json.dumps({"version": FORMAT_VERSION, **settings, **results})
    title = f"{model} with {loaded.drafter.name}; {machine}"
    if out:  # before printing, which a closed pipe would end
        out.write_text(report)
    if plot:
        draw_speedups(summaries, title, plot)
    if as_json:
        print(report)
    else:
        _print(summaries, title, simulated=costs is not None)
    if wrong := next((trial for trial in trials if trial.differing), None):
        raise DraftwoodError(
            f"{wrong.method} differs from plain decoding on {chosen[wrong.differing[0]].where}. Outside the native "
            "CPU back end, rounding can flip a near-tie; --dtype float32 makes that rare."
        )


def _print(summaries: Sequence["Summary"], title: str, simulated: bool) -> None:
    print(printable(title))
    rows = [
        [
            "all" if each.category is None else each.category,
            each.method,
            str(each.batch),
            f"{each.tokens_per_second:.1f}",
            f"{each.speedup:.2f}x",
            "{:.2f}-{:.2f}".format(*each.interval) if each.interval and each.method != "plain" else "",
            f"{each.tokens_per_round:.2f}",
            "replayed" if simulated else "same" if each.identical else "DIFFERS",
        ]
        for each in summaries
    ]
    headings = ["category", "method", "batch", "tokens/s", "speedup", "95%", "tokens/round", "output"]
    print_table("Simulated decoding" if simulated else "Decoding", headings, rows, text_columns=(0, 1))
    rows = [
        [
            each.method,
            str(each.batch),
            f"{each.rows_per_round:.1f}",
            *(f"{1e3 * seconds:.2f}" for seconds in each.stage_seconds.values()),
        ]
        for each in summaries
        if each.category is None
    ]
    print_table("Milliseconds per round", ["method", "batch", "rows/request", *summaries[0].stage_seconds], rows)
