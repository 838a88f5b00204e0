"""The options that several commands share, and the settings that follow from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from draftwood.backends.machine import MAX_THREADS
from draftwood.core.batch import PAGE_SIZE
from draftwood.core.params import SamplingParams
from draftwood.loading.options import MAX_RANKS, LoadOptions

if TYPE_CHECKING:
    from draftwood.loading.source import ModelSource

MODEL_HELP = "A hub id or URL, a folder, a GGUF file, org/repo:Q4_K_M, ollama:NAME or lmstudio:PUBLISHER/NAME."
# These have names so that a command can list one among its own options, or give it another default.
Prompt = Annotated[str, Argument(help="The prompt, or - to read it from stdin.", metavar="PROMPT")]
Drafter = Annotated[str, Option(help="auto, lookup, self, mtp, another model, or your own as FILE.py::CLASS.")]
Method = Annotated[
    str,
    Option(
        help="auto, plain, chain, eagle, cast, ddtree, caddtree, taps, dominotree, dartree or FILE.py::CLASS, "
        "with optional settings as in ddtree:budget=8."
    ),
]
MaxTokens = Annotated[int | None, Option(help="Stop after this many tokens.")]
Raw = Annotated[bool, Option("--raw", help="Apply no chat template.")]
Thinking = Annotated[
    bool | None, Option("--thinking/--no-thinking", help="For models with a thinking mode, like Qwen3.")
]
Json = Annotated[bool, Option("--json", help="Print JSON for machines.")]
Plot = Annotated[Path | None, Option(help="Draw a chart in this .png, .svg or .pdf file.")]
KvTokens = Annotated[
    int | None, Option(min=PAGE_SIZE, max=2**30, help="Size of the KV cache in tokens. Default: from the free memory.")
]
Prefixes = Annotated[int, Option(min=0, help="Finished sequences kept for prefix caching. 0 turns it off.")]
Schema = Annotated[str | None, Option(help="A JSON schema, or a file with one, which the answer then follows.")]
MaxBatch = Annotated[int, Option(min=1, max=256, help="The most sequences that decode at once.")]
Costs = Annotated[Path | None, Option(help="A cost table to use instead of measuring this machine.")]

# Sets of options for `with_shared`.
LOADING = (
    "device",
    "dtype",
    "quantize",
    "kv_dtype",
    "tensor_parallel_size",
    "lora",
    "revision",
    "chat_template",
    "max_model_len",
    "threads",
)
_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop")
ANSWERING = ("drafter", "method", *_SAMPLING, "system", "thinking", *LOADING, "costs")

_Command = Callable[..., None]


@dataclass(frozen=True)
class Shared:
    """The shared options, in the order that --help lists them. One that a command lacks keeps its default.

    A command's own option of the same name sets the field too. That is why some of those look unused.
    """

    context: Context
    model: Annotated[str, Argument(help=MODEL_HELP, metavar="MODEL")]
    drafter: Drafter = "auto"
    method: Method = "auto"
    max_tokens: MaxTokens = None
    temperature: Annotated[float | None, Option(help="0 is greedy. Sampling defaults come from the model.")] = None
    top_k: Annotated[int | None, Option(help="Sample among this many best tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample among the best tokens that hold this much probability.")] = None
    min_p: Annotated[float | None, Option(help="Leave out tokens below this share of the best one's probability.")] = (
        None
    )
    repetition_penalty: Annotated[float | None, Option(help="Above 1 discourages tokens that were seen before.")] = None
    seed: Annotated[
        int | None,
        Option(help="The same seed gives the same text, with any drafter and method, up to rounding on a GPU."),
    ] = None
    stop: Annotated[list[str] | None, Option(help="Stop before this text. May be repeated.")] = None
    raw: Raw = False
    system: Annotated[str | None, Option(help="A system message.")] = None
    thinking: Thinking = None
    as_json: Json = False
    device: Annotated[str, Option(help="auto, or any PyTorch device.")] = "auto"
    dtype: Annotated[str, Option(help="auto, bfloat16, float16 or float32.")] = "auto"
    quantize: Annotated[
        str | None, Option(help="int8 or int4 rounds the model's weights, which changes its output.")
    ] = None
    kv_dtype: Annotated[
        str, Option(help="float16 halves the KV cache. auto chooses it for GGUF and int4, else float32.")
    ] = "auto"
    kv_tokens: KvTokens = None
    prefixes: Prefixes = 1
    tensor_parallel_size: Annotated[
        int, Option(min=1, max=MAX_RANKS, help="Split the model over this many GPUs, or CPU processes.")
    ] = 1
    lora: Annotated[str | None, Option(help="A LoRA adapter for the model: a folder, a hub id or a GGUF file.")] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit of the model on the hub.")] = None
    chat_template: Annotated[
        str | None,
        Option("--chat-template", "--chat-template-file", help="Jinja text or a file, in place of the model's own."),
    ] = None
    max_model_len: Annotated[
        int | None,
        Option(
            "--max-model-len",
            "--ctx-size",
            "-c",
            min=0,
            help="The context: the most tokens of a prompt and its answer together. Default, or 0: the model's.",
        ),
    ] = None
    threads: Annotated[
        int | None, Option("--threads", "-t", min=1, max=MAX_THREADS, help="CPU threads. Default: the physical cores.")
    ] = None
    costs: Costs = None

    def sampling_params(self) -> SamplingParams:
        return SamplingParams(**fields_from(vars(self), SamplingParams))

    def load_options(self) -> LoadOptions:
        """Under torchrun, a worker of a tensor-parallel model does not return, so only rank 0 runs the command."""
        if self.tensor_parallel_size > 1:
            from draftwood.loading.tensor_parallel import run_if_worker

            run_if_worker(self.tensor_parallel_size)
        return LoadOptions(**fields_from(vars(self) | {"max_model_len": self.max_model_len or None}, LoadOptions))

    def open_model(self) -> "ModelSource":
        from draftwood.loading.source import ModelSource

        return ModelSource(self.model, None, self.lora, self.revision, self.chat_template)

    @property
    def template_options(self) -> dict[str, Any]:
        return {} if self.thinking is None else {"enable_thinking": self.thinking}

    def new_conversation(self) -> list[dict[str, str]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]


def with_shared(*names: str) -> Callable[[_Command], _Command]:
    """Gives a command the MODEL argument, and these shared options after its own. They come in its first parameter.

    A command may declare `model` or one of `names` itself, to change its default or its help.
    """

    def decorate(command: _Command) -> _Command:
        context, model, *shared = signature(Shared).parameters.values()
        own = dict(list(signature(command).parameters.items())[1:])
        first = [
            context,
            own.get("model", model),
            *(each for each in own.values() if each.name not in (*names, "model")),
        ]
        last = [own.get(each.name, each) for each in shared if each.name in names]

        @wraps(command)
        def run(context: Context, **arguments: Any) -> None:
            given: dict[str, Any] = {"model": ""} | fields_from(context.params, Shared)
            command(Shared(context, **given), **{name: arguments[name] for name in own})

        # Typer finds a command's options in its signature.
        vars(run)["__signature__"] = Signature([each.replace(kind=Parameter.KEYWORD_ONLY) for each in first + last])
        return run

    return decorate


def fields_from(values: Mapping[str, Any], settings: type) -> dict[str, Any]:
    """The values that are given, and that share a name with a field of this dataclass."""
    absent = (None, ())  # the second is an option that may be repeated
    return {each.name: values[each.name] for each in fields(settings) if values.get(each.name) not in absent}
