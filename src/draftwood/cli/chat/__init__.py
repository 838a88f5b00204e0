"""`draftwood chat`."""

import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from draftwood.cli import options
from draftwood.cli.answer import load_for_prompt
from draftwood.cli.options import Shared, with_shared
from draftwood.cli.terminal import say
from draftwood.core.errors import DraftwoodError
from draftwood.core.startup import starting


@with_shared(*options.ANSWERING, "kv_tokens", "prefixes")
def chat(
    shared: Shared,
    history: Annotated[bool, Option(help="Keep what you type in the cache folder, for the Up key and Ctrl-R.")] = True,
) -> None:
    """Talk with a model. /help lists the commands and keys."""
    params = shared.sampling_params()
    loading = shared.load_options().checked()

    at_keyboard = sys.stdin.isatty()
    with starting():
        from draftwood.cli.chat.conversation import Conversation
        from draftwood.cli.chat.session import ChatSession
        from draftwood.engine.driver import Driver

        conversation = Conversation(shared.new_conversation(), params, shared.thinking)
        greeting = [*conversation.messages, {"role": "user", "content": "Hello"}]  # so a missing template shows early
        loaded, method, _ = load_for_prompt(shared, loading, params, greeting)
        entries = _entries(at_keyboard and sys.stdout.isatty(), history)
    driver = Driver(loaded.engine(method))
    if shared.prefixes:
        driver.engine.reuse_prefixes(shared.prefixes)
    session = ChatSession(loaded, driver, conversation)
    if at_keyboard:
        say("Enter sends, and Alt-Enter adds a line. Ctrl-C stops an answer, and Ctrl-D ends the chat. See /help.")
    for entry in entries:
        try:
            session.take(entry)
        except (DraftwoodError, OSError, KeyboardInterrupt) as error:
            if not at_keyboard:  # a script's later lines rely on this one
                raise
            say("Stopped." if isinstance(error, KeyboardInterrupt) else f"error: {error}")
        if session.ended:
            break
    session.close()


def _entries(edited: bool, keep_history: bool) -> Iterator[str]:
    if not edited:
        return _lines()
    from draftwood.cli.chat.editor import typed_messages

    return typed_messages(keep_history)


def _lines() -> Iterator[str]:
    while True:
        try:
            yield from filter(str.strip, iter(sys.stdin.readline, ""))
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            say("")
        except UnicodeDecodeError as error:
            raise DraftwoodError("The input is not valid UTF-8. Give UTF-8 text.") from error
