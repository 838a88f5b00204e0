from pathlib import Path
from typing import Annotated

from typer import Context, Option

from draftwood.bench.prompt_sets import load_prompts
from draftwood.cli import options
from draftwood.cli.bench.job import BenchJob
from draftwood.cli.charts import require_chart
from draftwood.cli.serve import require_extra
from draftwood.core.errors import DraftwoodError
from draftwood.core.files import require_writable
from draftwood.core.params import SamplingParams

_EQUAL_BUDGETS = [4, 16, 64]


def bench(
    context: Context,
    model: options.Model,
    prompts: Annotated[
        Path | None,
        Option(
            help="A JSON Lines, JSON, CSV or text file, or a built-in set: standard, short or long. Default: 8 prompts."
        ),
    ] = None,
    method: Annotated[list[str] | None, Option(help="Compared with plain. May be repeated. Default: auto.")] = None,
    drafter: options.Drafter = "auto",
    batch: Annotated[list[int] | None, Option(min=1, max=256, help="Requests at once. May be repeated.")] = None,
    keep_full: Annotated[
        bool, Option("--keep-full", help="Replace each finished request at once, as on a busy server.")
    ] = False,
    papers: Annotated[
        bool,
        Option("--papers", help="Also run every published method at its defaults, at equal budgets and at its best."),
    ] = False,
    budget: Annotated[
        list[int] | None,
        Option(min=1, max=1024, help="An equal budget for --papers. May be repeated. Default: 4, 16 and 64."),
    ] = None,
    against: Annotated[
        list[str] | None, Option(metavar="URL", help="Race this OpenAI-compatible server instead. May be repeated.")
    ] = None,
    against_model: Annotated[str | None, Option(help="What that server calls the model, if it has several.")] = None,
    against_key: Annotated[str | None, Option(envvar="DRAFTWOOD_AGAINST_KEY", help="That server's API key.")] = None,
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
        Path | None, Option(help="Simulate: methods decide by this cost table, a file or h200, and times come from it.")
    ] = None,
) -> None:
    """Compare methods with plain decoding, or race another server, on the same prompts."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)
    if max_tokens == 1:
        raise DraftwoodError("The first token is not timed, so --max-tokens must be at least 2.")
    _refuse_idle_options(context)
    loading = options.load_options(context).checked()
    require_chart(plot)
    require_writable(out, inputs=[prompts, costs])
    methods, batches = list(dict.fromkeys(method or ["auto"])), list(dict.fromkeys(batch or [1]))
    # --papers tunes on the default prompts, so it must be timed on others.
    prompts = prompts or (Path("standard") if papers else None)
    chosen, template = load_prompts(prompts)[:limit], options.template_options(thinking)
    job = BenchJob(model, lora, loading, chosen, prompts, params, raw, template, methods, batches, as_json, out, plot)
    if against:
        require_extra("serve")
        from draftwood.cli.bench.servers import race_servers

        return race_servers(job, against, against_key, against_model)
    if keep_full and len(chosen) < 2 * max(batches):
        raise DraftwoodError(
            f"To keep a batch of {max(batches)} full takes at least {2 * max(batches)} prompts, and there are "
            f"{len(chosen)}. Give more, such as --prompts standard."
        )
    from draftwood.cli.bench.methods import compare_methods

    return compare_methods(job, keep_full, list(dict.fromkeys(budget or _EQUAL_BUDGETS)) if papers else None)


def _refuse_idle_options(context: Context) -> None:
    given = {f"--{name.replace('_', '-')}" for name, value in context.params.items() if value}
    if "--against" in given and (clashing := sorted(given & {"--costs", "--keep-full", "--papers"})):
        raise DraftwoodError(f"{clashing[0]} is for comparing methods, and --against races servers. Leave one out.")
    for option, needed in (("--budget", "--papers"), ("--against-model", "--against")):
        if option in given and needed not in given:
            raise DraftwoodError(f"{option} does nothing without {needed}. Add that, or leave it out.")
