"""What the commands that answer share: loading the model, and showing an answer."""

from contextlib import closing
from typing import TYPE_CHECKING

from draftwood.cli.options import Shared
from draftwood.cli.terminal import say, write_answer
from draftwood.core.errors import warn
from draftwood.core.params import SamplingParams
from draftwood.core.startup import starting
from draftwood.loading.options import LoadOptions

if TYPE_CHECKING:
    from draftwood.engine.driver import Driver
    from draftwood.loading.loaded import LoadedModel
    from draftwood.methods.base import Method
    from draftwood.processing.output import Generation, Output


@starting()
def load_for_prompt(
    shared: Shared, loading: LoadOptions, params: SamplingParams, messages: list[dict[str, str]]
) -> tuple["LoadedModel", "Method", list[int]]:
    """The model, the method and the prompt's tokens. A bad method or prompt is refused before the weights load."""
    from draftwood.loading.loaded import LoadedModel
    from draftwood.methods import parse_method

    method = parse_method(shared.method)
    source = shared.open_model()
    has_filters = params.top_k or params.top_p or params.min_p
    if has_filters and params.temperature is None and not source.defaults.temperature:
        warn("This model is greedy unless you give --temperature, so --top-k, --top-p and --min-p do nothing.")
    tokens = source.prompt(messages, shared.raw, shared.template_options)
    return LoadedModel(source, [method], loading), method, tokens


def stream_answer(driver: "Driver", generation: "Generation") -> "Output":
    from draftwood.processing.run import stream_text

    with closing(stream_text(driver, generation)) as pieces:
        write_answer(pieces)
    return generation.output()


def say_speed(output: "Output") -> None:
    stats = output.stats
    parts = [f"{stats.tokens} token{'s' * (stats.tokens != 1)}", f"the first after {stats.prefill_seconds:.2f} s"]
    if stats.reused_tokens:
        parts.append(f"{stats.reused_tokens} of {stats.prompt_tokens} prompt tokens reused")
    if stats.rounds:
        parts += [f"{stats.tokens_per_second:.1f} tokens per second", f"{stats.tokens_per_round:.2f} tokens per round"]
    say(", ".join(parts))
