"""`draftwood bench`: its options and their checks."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from draftwood.bench import load_prompts
from draftwood.cli import options
from draftwood.cli.bench.job import BenchJob
from draftwood.cli.charts import require_chart
from draftwood.cli.options import Shared, with_shared
from draftwood.cli.serve import require_extra
from draftwood.core.errors import DraftwoodError
from draftwood.core.files import require_writable

_EQUAL_BUDGETS = [4, 16, 64]
# --papers with no model. This one has a small sibling to draft for it, and in 16 bits several rows cost as much as one.
PAPERS_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_PAPERS_PROMPTS, _PAPERS_TOKENS = 5, 48


@with_shared(*options.LOADING, "costs")
def bench(
    shared: Shared,
    model: Annotated[
        str | None, Argument(help=f"{options.MODEL_HELP} With --papers, it may be left out.", metavar="MODEL")
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(
            help="A JSON Lines, JSON, CSV or text file, or a built-in set: standard, short or long. Default: 8 prompts."
        ),
    ] = None,
    methods: Annotated[
        list[str] | None, Option("--method", help="Compared with plain. May be repeated. Default: auto.")
    ] = None,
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
    against_model: Annotated[
        list[str] | None, Option(help="What that server calls the model, if it has several. May be given once per URL.")
    ] = None,
    against_key: Annotated[
        list[str] | None,
        Option(help="That server's API key. Give it once per URL, '' for none. Default: DRAFTWOOD_AGAINST_KEY."),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only this many of the prompts.")] = None,
    max_tokens: Annotated[int | None, Option(help="Stop each answer after this many tokens. Default: 128.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int, Option(help="For temperatures above 0.")] = 0,
    raw: options.Raw = False,
    thinking: options.Thinking = None,
    as_json: options.Json = False,
    out: Annotated[Path | None, Option(help="Also write the JSON to this file.")] = None,
    plot: options.Plot = None,
    costs: Annotated[
        Path | None, Option(help="Simulate: methods decide by this cost table, a file or h200, and times come from it.")
    ] = None,
) -> None:
    """Compare methods with plain decoding, or race another server, on the same prompts."""
    budgets = budget or _EQUAL_BUDGETS
    if model is None:
        if not papers:
            raise DraftwoodError("Give a MODEL. Only --papers has one of its own.")
        shared = replace(shared, model=PAPERS_MODEL, max_tokens=_PAPERS_TOKENS if max_tokens is None else max_tokens)
        budgets = budget or []
        if prompts is None:
            prompts, limit = Path("short"), limit or _PAPERS_PROMPTS
    elif max_tokens is None:
        shared = replace(shared, max_tokens=128)
    params = shared.sampling_params()
    if max_tokens == 1:
        raise DraftwoodError("The first token is not timed, so --max-tokens must be at least 2.")
    _refuse_idle_options(shared.context)
    loading = shared.load_options().checked()
    require_chart(plot)
    require_writable(out, inputs=[prompts, costs], signature=b'"template_options": ')  # a key of every result
    methods = list(dict.fromkeys(methods or ["auto"]))
    batches = list(dict.fromkeys(batch or [1]))
    # --papers tunes on the default prompts, so it must be timed on others.
    prompts = prompts or (Path("standard") if papers else None)
    chosen = load_prompts(prompts)[:limit]
    job = BenchJob(shared, loading, params, chosen, prompts, methods, batches, out, plot)
    if against:
        require_extra("serve")
        from draftwood.cli.bench.servers import race_servers

        keys = against_key or [os.environ.get("DRAFTWOOD_AGAINST_KEY", "")]
        return race_servers(job, against, keys, against_model or [])
    if keep_full and len(chosen) < 2 * max(batches):
        raise DraftwoodError(
            f"To keep a batch of {max(batches)} full takes at least {2 * max(batches)} prompts, and there are "
            f"{len(chosen)}. Give more, such as --prompts standard."
        )
    from draftwood.cli.bench.methods import compare_methods

    return compare_methods(job, keep_full, list(dict.fromkeys(budgets)) if papers else None)


def _refuse_idle_options(context: Context) -> None:
    given = {f"--{name.replace('_', '-')}" for name, value in context.params.items() if value}
    if "--against" in given and (clashing := sorted(given & {"--costs", "--keep-full", "--papers"})):
        raise DraftwoodError(f"{clashing[0]} is for comparing methods, and --against races servers. Leave one out.")
    for option, needed in (("--budget", "--papers"), ("--against-model", "--against")):
        if option in given and needed not in given:
            raise DraftwoodError(f"{option} does nothing without {needed}. Add that, or leave it out.")
