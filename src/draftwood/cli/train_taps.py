import time
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress
from typer import Context, Option

from draftwood.cli import options
from draftwood.cli.terminal import say
from draftwood.core.errors import DraftwoodError
from draftwood.core.files import require_writable
from draftwood.core.params import checked_number
from draftwood.text.prompt_files import read_prompts

_PROMPTS = Path(__file__).parents[1] / "train" / "prompts.txt"
_TRACING_SHARE = 0.85  # of the minutes; fitting gets the rest


def taps(
    context: Context,
    model: options.Model,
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
    raw: options.Raw = False,
    thinking: options.Thinking = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    kv_dtype: options.KvDtype = "auto",
    tensor_parallel_size: options.TensorParallelSize = 1,
    lora: options.Lora = None,
) -> None:
    """Fit the scorer that --method taps needs, for one model and drafter."""
    seconds = 60 * checked_number("--minutes", minutes, float, 0.001, 10**6)
    checked_number("--label-temperature", label_temperature, float, 0, 100)
    if out and out == Path(drafter) and not out.is_dir():  # the new folder would hide the hub's drafter from then on
        raise DraftwoodError(f"{drafter} is not a folder here. Give --out another name, or leave it out.")
    prompts, loading = read_prompts(data or _PROMPTS), options.load_options(context).checked()

    from draftwood.loading.loaded import LoadedModel
    from draftwood.loading.source import ModelSource
    from draftwood.methods.taps import Taps
    from draftwood.methods.taps.store import default_scorer_file, require_replaceable, save_scorer, scorer_file
    from draftwood.train.mix import encode_prompts, mix_prompts
    from draftwood.train.traces import collect_traces

    if out:
        require_replaceable(scorer_file(out))
    source = ModelSource(model, lora=lora)
    items = encode_prompts(mix_prompts(prompts, seed), source, raw, options.template_options(thinking))
    loaded = LoadedModel(source, [Taps()], loading)
    target, backend = loaded.target, loaded.target.backend
    path = scorer_file(out) if out else default_scorer_file(target, loaded.drafter)
    path.parent.mkdir(parents=True, exist_ok=True)
    require_writable(path)
    nodes, started = nodes or (16 if backend.device_name == "cpu" else 512), time.monotonic()
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("Tracing", total=seconds)

        def tick() -> None:
            bar.update(task, completed=time.monotonic() - started, refresh=True)

        encoded, deadline = [item.tokens for item in items], started + _TRACING_SHARE * seconds
        traces = collect_traces(loaded, encoded, nodes, max_tokens, label_temperature, deadline, tick)
        bar.update(task, description="Fitting")
        from draftwood.train.taps import fit_scorer  # imports PyTorch

        fit = fit_scorer(
            traces, lambda ids: backend.to_host(backend.lookup(target.embedding, ids)), seed, started + seconds, tick
        )
    about = {"model": target.name, "drafter": loaded.drafter.name, "rounds": len(traces)}
    about |= {"temperature": label_temperature, "held_out_loss": fit.loss, "drafter_loss": fit.drafter_loss}
    save_scorer(path, fit.tensors, about)
    say(f"{len(traces)} rounds. Held-out loss {fit.loss:.3f}; the drafter alone gets {fit.drafter_loss:.3f}.")
    print(path)
