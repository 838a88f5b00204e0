"""Options that several commands share."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from draftwood.core.batch import PAGE_SIZE
from draftwood.core.errors import warn
from draftwood.core.params import SamplingParams
from draftwood.loading.options import MAX_RANKS, LoadOptions

Model = Annotated[str, Argument(help="A hub id, a folder, a GGUF file, or org/repo:Q4_K_M.", metavar="MODEL")]
Prompt = Annotated[str, Argument(help="The prompt, or - to read it from stdin.", metavar="PROMPT")]
Drafter = Annotated[str, Option(help="auto, lookup, self, mtp, another model, or your own as FILE.py::CLASS.")]
Method = Annotated[
    str,
    Option(
        help="auto, plain, chain, eagle, cast, ddtree, caddtree, taps, dominotree, dartree or FILE.py::CLASS, "
        "with optional settings as in ddtree:budget=8."
    ),
]
Device = Annotated[str, Option(help="auto, or any PyTorch device.")]
Dtype = Annotated[str, Option(help="auto, bfloat16, float16 or float32.")]
Quantize = Annotated[str | None, Option(help="int8 or int4 rounds the model's weights, which changes its output.")]
KvDtype = Annotated[str, Option(help="float16 halves the KV cache. auto chooses it for GGUF and int4, else float32.")]
KvTokens = Annotated[
    int | None, Option(min=PAGE_SIZE, max=2**30, help="Size of the KV cache in tokens. Default: from the free memory.")
]
Prefixes = Annotated[int, Option(min=0, help="Finished sequences kept for prefix caching. 0 turns it off.")]
TensorParallelSize = Annotated[
    int, Option(min=1, max=MAX_RANKS, help="Split the model over this many GPUs, or CPU processes.")
]
Lora = Annotated[str | None, Option(help="The folder or hub id of a LoRA adapter for the model.")]
Costs = Annotated[Path | None, Option(help="A cost table to use instead of measuring this machine.")]

MaxTokens = Annotated[int | None, Option(help="Stop after this many tokens.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. Sampling defaults come from the model.")]
TopK = Annotated[int | None, Option(help="Sample among this many best tokens.")]
TopP = Annotated[float | None, Option(help="Sample among the best tokens that hold this much probability.")]
MinP = Annotated[float | None, Option(help="Leave out tokens below this share of the best one's probability.")]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1 discourages tokens that were seen before.")]
Seed = Annotated[
    int | None, Option(help="The same seed gives the same text, with any drafter and method, up to rounding on a GPU.")
]
Stop = Annotated[list[str] | None, Option(help="Stop before this text. May be repeated.")]

Raw = Annotated[bool, Option("--raw", help="Apply no chat template.")]
System = Annotated[str | None, Option(help="A system message.")]
Thinking = Annotated[
    bool | None, Option("--thinking/--no-thinking", help="For models with a thinking mode, like Qwen3.")
]
Json = Annotated[bool, Option("--json", help="Print JSON for machines.")]
Plot = Annotated[Path | None, Option(help="Draw a chart in this .png, .svg or .pdf file.")]


def sampling_params(context: Context) -> SamplingParams:
    return SamplingParams(**_named_after_fields(context, SamplingParams))


def load_options(context: Context) -> LoadOptions:
    """Under torchrun, a worker of a tensor-parallel model does not return, so only rank 0 runs the command."""
    options = LoadOptions(**_named_after_fields(context, LoadOptions))
    if options.tensor_parallel_size > 1:
        from draftwood.loading.tensor_parallel import run_if_worker

        run_if_worker(options.tensor_parallel_size)
    return options


def _named_after_fields(context: Context, settings: type) -> dict[str, Any]:
    """The command's arguments that share a name with a field of this dataclass. That is why many look unused."""
    names = {each.name for each in fields(settings)}
    return {name: value for name, value in context.params.items() if name in names}


def warn_of_unused_filters(params: SamplingParams, defaults: SamplingParams) -> None:
    if params.temperature is None and not defaults.temperature and (params.top_k or params.top_p or params.min_p):
        warn("This model is greedy unless you give --temperature, so --top-k, --top-p and --min-p do nothing.")


def template_options(thinking: bool | None) -> dict[str, Any]:
    return {} if thinking is None else {"enable_thinking": thinking}


def opening_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
