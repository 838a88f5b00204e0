"""`draftwood chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from draftwood.cli import options
from draftwood.cli.answer import load_for_prompt, say_speed, stream_answer
from draftwood.cli.options import Shared, with_shared
from draftwood.cli.terminal import say
from draftwood.core.errors import DraftwoodError

_HELP = "Ctrl-C stops an answer or clears the line; /clear forgets the conversation; /exit, /bye or Ctrl-D ends it."


@with_shared(*options.ANSWERING, "kv_tokens", "prefixes")
def chat(shared: Shared) -> None:
    """Talk with a model. Ctrl-C stops an answer; /clear forgets the conversation; /exit or Ctrl-D ends it."""
    params = shared.sampling_params()
    loading = shared.load_options().checked()

    from draftwood.engine.driver import Driver
    from draftwood.processing.input import InputProcessor

    history = shared.new_conversation()
    greeting = [*history, {"role": "user", "content": "Hello"}]  # so a model with no chat template fails early
    loaded, method, _ = load_for_prompt(shared, loading, params, greeting)
    driver = Driver(loaded.engine(method))
    if shared.prefixes:
        driver.engine.reuse_prefixes(shared.prefixes)
    say(_HELP)
    for line in _lines():
        if line in ("/exit", "/bye"):
            break
        if line in ("/help", "/?"):
            say(_HELP)
            continue
        if line == "/clear":
            history = shared.new_conversation()
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            tokens = loaded.source.prompt(messages, False, shared.template_options)
            generation = InputProcessor(loaded).generation(tokens, params)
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
