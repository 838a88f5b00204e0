import logging
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import Progress, TextColumn
from typer import Context, Option

from draftwood.cli import options
from draftwood.cli.charts import draw_losses
from draftwood.cli.terminal import print_table, say
from draftwood.core.files import cache_folder, expanded
from draftwood.core.params import checked_number
from draftwood.text.prompt_files import read_prompts
from draftwood.train.settings import Budget, TrainingConfig

_CURVE_FILE = "loss.png"
_NOT_IN_CARD = ("model", "credit", "cache", "save_seconds")


def _size(what: str, most: int, least: int = 1) -> Any:
    return Option(min=least, max=most, help=f"{what} Default: by the model's size.")


def train_drafter(
    context: Context,
    model: options.Model,
    data: Annotated[Path, Option(help="Prompts, as for bench. Small categories get more than their share.")],
    out: Annotated[Path, Option(help="The drafter's folder.")],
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
    raw: options.Raw = False,
    thinking: options.Thinking = None,
    device: options.Device = "auto",
    lora: options.Lora = None,
) -> None:
    if minutes is not None:
        checked_number("--minutes", minutes, float, 0.001, 10**6)
    checked_number("--temperature", temperature, float, 0, 100)
    checked_number("--learning-rate", learning_rate, float, 1e-6, 1)
    checked_number("--save-seconds", save_seconds, float, 0, 10**6)
    given = {each.name: context.params.get(each.name) for each in fields(TrainingConfig)} | {"kind": context.info_name}
    settings = TrainingConfig(**{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
    options.load_options(context).checked()
    prompts, out = read_prompts(data), expanded(out)

    from draftwood.loading.source import ModelSource

    source = ModelSource(model, lora=lora)  # a bad model is refused before PyTorch is imported

    from draftwood.cli.train_verdict import report_verdict
    from draftwood.train.held_out import held_out_table
    from draftwood.train.mix import encode_prompts, mix_prompts
    from draftwood.train.run import TrainingJob, TrainingRun
    from draftwood.train.world import join_world

    job = TrainingJob(
        source,
        encode_prompts(mix_prompts(prompts, seed)[:limit], source, raw, options.template_options(thinking)),
        settings,
        Budget(minutes, steps),
        out,
        expanded(cache) if cache else cache_folder() / "answers",
        save_seconds,
        data.name,
        credit,
        ["draftwood", "train", settings.kind, model, *_given_options(context)],
    )
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[remark]}"))
    with join_world(device) as world:
        if not world.is_main:
            logging.getLogger("draftwood").setLevel(logging.WARNING)
        console = Console(stderr=True)
        with Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not world.is_main) as bar:
            task = bar.add_task("Loading", total=1, remark="")

            def show(stage: str, done: float, remark: str) -> None:
                if stage != bar.tasks[0].description:
                    bar.reset(task, description=stage, remark=remark)
                bar.update(task, completed=min(done, 1), remark=remark, refresh=True)

            run = TrainingRun(job, world, show)
            report = run.complete(lambda log: _draw_curve(log, out))
    if report:  # only in the main process
        print_table("Tokens per round on held-out prompts", *held_out_table(report["held_out"]))
        report_verdict(lambda: run.compare(report), out)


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


def _draw_curve(log: list[list[Any]], out: Path) -> None:
    if find_spec("matplotlib") is None:
        say("To get a picture of the loss as well as its log, run `pip install matplotlib` before training.")
    else:
        draw_losses(log, out / _CURVE_FILE)
