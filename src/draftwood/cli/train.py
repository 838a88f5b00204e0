"""`draftwood train`: a command for each kind of drafter, and one for the scorer of `taps`."""

import logging
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from rich.progress import Progress, TextColumn
from typer import Context, Option, Typer

from draftwood.cli import options
from draftwood.cli.charts import draw_losses
from draftwood.cli.options import Shared, with_shared
from draftwood.cli.terminal import print_table, printable, say
from draftwood.core.errors import DraftwoodError, brief
from draftwood.core.files import cache_folder, expanded, require_writable
from draftwood.core.params import checked_number
from draftwood.text.prompt_files import read_prompts
from draftwood.train.built_in_prompts import BUILT_IN_NAME, built_in_prompts
from draftwood.train.settings import Budget, TrainingConfig

if TYPE_CHECKING:
    from draftwood.train.evaluation import Comparison

_NOT_IN_CARD = ("model", "credit", "cache", "save_seconds")
_TAPS_PROMPTS = Path(__file__).parents[1] / "train" / "prompts.txt"
_BUILT_IN_LIMIT = 100  # prompts, unless --minutes limits them. That is enough for a verdict
_TRACING_SHARE = 0.85  # of the minutes; fitting gets the rest


def _size(what: str, most: int, least: int = 1) -> Any:
    return Option(min=least, max=most, help=f"{what} Default: by the model's size.")


@with_shared("raw", "thinking", "device", "lora", "revision", "chat_template")
def train_drafter(
    shared: Shared,
    out: Annotated[Path, Option(help="The drafter's folder.")],
    data: Annotated[Path | None, Option(help="Prompts, as for bench. Default: a built-in set.")] = None,
    minutes: Annotated[float | None, Option(help="Time for answering and training together.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Default: six passes over the answers.")] = None,
    limit: Annotated[int | None, Option(min=2, help="Use only this many of the prompts.")] = None,
    max_tokens: Annotated[int, Option(min=2, help="The most tokens in each answer.")] = TrainingConfig.max_tokens,
    temperature: Annotated[float, Option(help="For sampling the answers. 0 is greedy.")] = TrainingConfig.temperature,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="For the order of prompts and the weights.")] = 0,
    layers: Annotated[int | None, _size("Decoder layers, for domino and dflash.", 64)] = None,
    mlp_size: Annotated[int | None, _size("Width of each layer's MLP.", 2**17)] = None,
    block_size: Annotated[int | None, _size("Tokens per block; for eagle3, the steps unrolled.", 256, least=2)] = None,
    gru_size: Annotated[int | None, _size("Width of domino's GRU.", 2**13)] = None,
    correction_size: Annotated[int | None, _size("Width of domino's correction head.", 2**12)] = None,
    draft_vocab_size: Annotated[int | None, _size("Size of eagle3's reduced vocabulary.", 2**24)] = None,
    batch: Annotated[
        int, Option(min=1, max=2**16, help="Answers per step, over all processes.")
    ] = TrainingConfig.batch,
    anchors: Annotated[
        int, Option(min=1, max=1024, help="Positions per answer to draft from.")
    ] = TrainingConfig.anchors,
    learning_rate: Annotated[
        float, Option(help="Relative to each tensor's typical magnitude.")
    ] = TrainingConfig.learning_rate,
    credit: Annotated[str | None, Option(help="Where the prompts come from, for the model card.")] = None,
    cache: Annotated[Path | None, Option(help="Where answers are kept. Default: Draftwood's cache.")] = None,
    save_seconds: Annotated[float, Option(help="Time between checkpoints.")] = 120.0,
) -> None:
    if minutes is not None:
        checked_number("--minutes", minutes, float, 0.001, 10**6)
    checked_number("--temperature", temperature, float, 0, 100)
    checked_number("--learning-rate", learning_rate, float, 1e-6, 1)
    checked_number("--save-seconds", save_seconds, float, 0, 10**6)
    given = options.fields_from(shared.context.params, TrainingConfig)
    settings = TrainingConfig(kind=str(shared.context.info_name), **given)
    shared.load_options().checked()
    prompts = read_prompts(data) if data else built_in_prompts()
    if not (data or minutes or limit):
        limit = _BUILT_IN_LIMIT
    out = expanded(out)
    source = shared.open_model()  # a bad model is refused before PyTorch is imported

    from draftwood.train.distributed import join_world
    from draftwood.train.evaluation import held_out_table
    from draftwood.train.prompts import encode_prompts, mix_prompts
    from draftwood.train.run import TrainingJob, TrainingRun

    job = TrainingJob(
        source,
        encode_prompts(mix_prompts(prompts, seed)[:limit], source, shared.raw, shared.template_options),
        settings,
        Budget(minutes, steps),
        out,
        expanded(cache) if cache else cache_folder() / "answers",
        save_seconds,
        data.name if data else BUILT_IN_NAME,
        credit,
        ["draftwood", "train", settings.kind, shared.model, *_given_options(shared.context)],
    )
    with join_world(shared.device) as world:
        if not world.is_main:
            logging.getLogger("draftwood").setLevel(logging.WARNING)
        with _progress_bar("Loading", hidden=not world.is_main) as show:
            run = TrainingRun(job, world, show)
            report = run.complete(_draw_curve)
    if report:  # only in the main process
        print_table("Tokens per round on held-out prompts", *held_out_table(report["held_out"]))
        report_verdict(lambda: run.compare(report), out)


@contextmanager
def _progress_bar(first_stage: str, hidden: bool = False) -> Iterator[Callable[[str, float, str], None]]:
    """Yields a function that shows a stage, its progress from 0 to 1, and a remark."""
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[remark]}"))
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True, disable=hidden) as bar:
        task = bar.add_task(first_stage, total=1, remark="")

        def show(stage: str, done: float, remark: str) -> None:
            if stage != bar.tasks[0].description:
                bar.reset(task, description=stage, remark=remark)
            bar.update(task, completed=min(done, 1), remark=remark, refresh=True)

        yield show


def _given_options(context: Context) -> list[str]:
    """Those that differ from their defaults, as words of the command that the model card shows."""
    words: list[str] = []
    for option in context.command.params:
        value = context.params[str(option.name)]
        if option.name in _NOT_IN_CARD or value is None or value == option.default:
            continue
        if isinstance(value, bool):
            words += (option.opts if value else option.secondary_opts)[:1]
        elif isinstance(value, float):
            words += [option.opts[0], str(value).removesuffix(".0")]
        else:
            words += [option.opts[0], Path(value).name if option.name == "data" else str(value)]
    return words


def _draw_curve(log: list[list[Any]], path: Path) -> None:
    if find_spec("matplotlib") is None:
        say("To get a picture of the loss as well as its log, run `pip install matplotlib` before training.")
    else:
        draw_losses(log, path)


def report_verdict(compare: Callable[[], "Comparison | str"], out: Path) -> None:
    """Says whether the new drafter beats the automatic one, and so which to use.

    `compare` returns the comparison, or the reason why this run allows none. Its failure is not the command's.
    """
    say(f"The drafter is saved in {out}.")
    option = f"--drafter {shlex.quote(str(out))}"
    bench = f"To choose, run `draftwood bench` on your prompts with and without {option}"
    retry = f"The drafter is intact. Repeat the command to compare again, or try it with {option}"
    try:
        comparison = compare()
    except KeyboardInterrupt:
        say(f"The comparison with the automatic drafter was interrupted. {retry}")
        raise
    except Exception as error:
        cause = "out of memory" if type(error).__name__.endswith("MemoryError") else brief(error)  # PyTorch's too
        say(f"The comparison with the automatic drafter failed: {cause}. {retry}")
        return
    if isinstance(comparison, str):
        print(f"Unclear whether it beats the automatic drafter: {comparison}.", flush=True)
        say(bench)
        return
    print(printable(comparison.finding()), flush=True)
    if missing := " and ".join(comparison.unavailable):
        say(f"Not compared with {missing}, which the automatic choice prefers but could not load.")
        say("Repeat the command to compare again once that is fixed.")
    advice = {
        "faster": f"Until then, use it with {option}" if missing else f"Use it with {option}",
        "slower": "Keep the automatic drafter: leave out --drafter. More prompts and minutes make a better drafter.",
        "unclear": f"Nothing shows that it is worth using. {bench}",
    }
    say(advice[comparison.verdict])


@with_shared("raw", "thinking", *options.LOADING)
def taps(
    shared: Shared,
    drafter: options.Drafter = "auto",
    data: Annotated[Path | None, Option(help="Prompts, as for bench. Default: a small built-in set.")] = None,
    out: Annotated[
        Path | None, Option(help="A folder or a .safetensors file. Default: where --method taps looks first.")
    ] = None,
    minutes: Annotated[float, Option(help="Time for tracing and fitting together.")] = 5.0,
    nodes: Annotated[
        int | None, Option(min=1, max=768, help="Draft tokens verified per round. Default: 16 on a CPU, else 512.")
    ] = None,
    max_tokens: Annotated[int, Option(min=3, help="The most tokens in each answer.")] = 128,
    label_temperature: Annotated[
        float, Option(help="Applied to the target's probabilities, which are the labels.")
    ] = 1.0,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="For the order of prompts and the fit.")] = 0,
) -> None:
    """Fit the scorer that --method taps needs, for one model and drafter."""
    seconds = 60 * checked_number("--minutes", minutes, float, 0.001, 10**6)
    checked_number("--label-temperature", label_temperature, float, 0, 100)
    if out and out == Path(drafter) and not out.is_dir():  # the new folder would hide the hub's drafter from then on
        raise DraftwoodError(f"{drafter} is not a folder here. Give --out another name, or leave it out.")
    prompts = read_prompts(data or _TAPS_PROMPTS)
    loading = shared.load_options().checked()

    from draftwood.loading.loaded import LoadedModel
    from draftwood.methods.taps import Taps
    from draftwood.methods.taps.store import (
        default_scorer_file,
        require_replaceable,
        save_scorer,
        scorer_file,
        weight_digests,
    )
    from draftwood.train.prompts import encode_prompts, mix_prompts
    from draftwood.train.traces import collect_traces

    if out:
        require_replaceable(scorer_file(out))
    source = shared.open_model()
    items = encode_prompts(mix_prompts(prompts, seed), source, shared.raw, shared.template_options)
    loaded = LoadedModel(source, [Taps()], loading)
    target, backend = loaded.target, loaded.target.backend
    path = scorer_file(out) if out else default_scorer_file(target, loaded.drafter)
    weights = weight_digests(target, loaded.drafter)
    path.parent.mkdir(parents=True, exist_ok=True)
    require_writable(path)
    nodes = nodes or (16 if backend.device_name == "cpu" else 512)
    started = time.monotonic()
    stage = "Tracing"
    with _progress_bar(stage) as show:

        def tick() -> None:
            show(stage, (time.monotonic() - started) / seconds, "")

        encoded = [item.prompt for item in items]
        deadline = started + _TRACING_SHARE * seconds
        traces = collect_traces(loaded, encoded, nodes, max_tokens, label_temperature, deadline, tick)
        stage = "Fitting"
        tick()
        from draftwood.train.taps import fit_scorer  # imports PyTorch

        fit = fit_scorer(
            traces, lambda ids: backend.to_host(backend.lookup(target.embedding, ids)), seed, started + seconds, tick
        )
    about = {"model": target.name, "drafter": loaded.drafter.name, "weights": weights, "rounds": len(traces)}
    about |= {"temperature": label_temperature, "held_out_loss": fit.loss, "drafter_loss": fit.drafter_loss}
    save_scorer(path, fit.tensors, about)
    say(f"{len(traces)} rounds. Held-out loss {fit.loss:.3f}; the drafter alone gets {fit.drafter_loss:.3f}.")
    print(path)


app = Typer(help="Train a drafter, or the scorer of --method taps.", rich_markup_mode=None)

_DRAFTERS = {
    "domino": "a Domino drafter: one pass drafts a block, and a small head corrects it along each path",
    "dflash": "a DFlash drafter: one pass drafts a block",
    "eagle3": "an EAGLE-3 drafter: one pass for each depth",
}
for kind, what in _DRAFTERS.items():
    app.command(kind, help=f"Train {what}. The same command continues a run that was stopped.")(train_drafter)
app.command()(taps)
