import sys
from collections.abc import Iterator
from contextlib import suppress

from typer import Context

from draftwood.cli import options
from draftwood.cli.answer import say_speed, stream_answer
from draftwood.cli.terminal import say
from draftwood.core.errors import DraftwoodError

_HELP = "Ctrl-C stops an answer or clears the line; /clear forgets the conversation; /exit, /bye or Ctrl-D ends it."


def chat(
    context: Context,
    model: options.Model,
    drafter: options.Drafter = "auto",
    method: options.Method = "auto",
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    system: options.System = None,
    thinking: options.Thinking = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    kv_dtype: options.KvDtype = "auto",
    kv_tokens: options.KvTokens = None,
    prefixes: options.Prefixes = 1,
    tensor_parallel_size: options.TensorParallelSize = 1,
    lora: options.Lora = None,
    costs: options.Costs = None,
) -> None:
    """Talk with a model. Ctrl-C stops an answer; /clear forgets the conversation; /exit or Ctrl-D ends it."""
    params, loading = options.sampling_params(context), options.load_options(context).checked()

    from draftwood.engine.driver import Driver
    from draftwood.loading.loaded import LoadedModel
    from draftwood.loading.source import ModelSource
    from draftwood.methods import parse_method

    chosen, source = parse_method(method), ModelSource(model, lora=lora)
    options.warn_of_unused_filters(params, source.defaults)
    history, template = options.opening_messages(system), options.template_options(thinking)
    source.prompt([*history, {"role": "user", "content": "Hello"}], False, template)  # fails early without a template
    loaded = LoadedModel(source, [chosen], loading)
    driver = Driver(loaded.engine(chosen))
    if prefixes:
        driver.engine.reuse_prefixes(prefixes)
    say(_HELP)
    for line in _lines():
        if line in ("/exit", "/bye"):
            break
        if line in ("/help", "/?"):
            say(_HELP)
            continue
        if line == "/clear":
            history = options.opening_messages(system)
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            generation = loaded.generation(source.prompt(messages, False, template), params)
        except DraftwoodError as error:
            if not sys.stdin.isatty():
                raise
            say(f"error: {error} The conversation is kept; /clear forgets it.")
            continue
        try:
            say_speed(stream_answer(driver, generation))
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        history = [*messages, {"role": "assistant", "content": generation.detokenizer.text}]


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 - gives `input` editing and history
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            say("")
            continue
        except UnicodeDecodeError as error:
            raise DraftwoodError("The input is not valid UTF-8. Give UTF-8 text.") from error
        if line:
            yield line
