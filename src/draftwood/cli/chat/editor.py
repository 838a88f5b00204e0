"""Typing a message: editing, pasting, history and the completion of commands."""

import select
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys

from draftwood.cli.chat.conversation import SETTINGS
from draftwood.cli.chat.session import COMMAND, COMMANDS
from draftwood.core.errors import warn
from draftwood.core.files import cache_folder


def typed_messages(keep_history: bool) -> Iterator[str]:
    """Until Ctrl-D."""
    editor = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        history=_stored_history() if keep_history else InMemoryHistory(),
        completer=_CommandCompleter(),
        complete_while_typing=_typing_a_command,
        key_bindings=_keys(),
        reserve_space_for_menu=4,
        enable_suspend=True,
    )
    while True:
        try:
            if (text := editor.prompt()).strip():
                yield text
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


class _LenientHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not end the chat
            super().store_string(string)


def _stored_history() -> History:
    path = cache_folder() / "chat_history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError as error:
        warn(f"What you type is not kept for the next chat, since {path} cannot be written: {error.strerror}.")
        return InMemoryHistory()
    return _LenientHistory(path)


@Condition
def _typing_a_command() -> bool:
    return bool(COMMAND.fullmatch(get_app().current_buffer.text))


def _is_pasting(event: KeyPressEvent) -> bool:
    """Some terminals do not mark a paste. It then shows in that the next keys have already arrived."""
    if any(press.key != Keys.CPRResponse for press in event.app.key_processor.input_queue):
        return True
    if sys.platform == "win32" or event.app.renderer.waiting_for_cpr:
        return False
    return bool(select.select([sys.stdin], [], [], 0.01)[0])


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        if not _typing_a_command() and _is_pasting(event):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab", filter=~is_searching & ~_typing_a_command)
    def add_tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    @keys.add("tab", filter=~is_searching & _typing_a_command)
    def complete(event: KeyPressEvent) -> None:
        """The default does nothing while completions are being looked up, as they are after every key."""
        buffer = event.current_buffer
        found = list(buffer.completer.get_completions(buffer.document, CompleteEvent(completion_requested=True)))
        if buffer.complete_state:
            buffer.complete_next()
        elif len(found) == 1:
            buffer.apply_completion(found[0])
        else:
            buffer.start_completion(select_first=True)

    @keys.add("c-c", filter=~is_searching)
    def set_aside(event: KeyPressEvent) -> None:
        event.current_buffer.append_to_history()
        event.app.exit(exception=KeyboardInterrupt, style="class:aborting")

    return keys


class _CommandCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if not space:
            matching = ((each, command.help) for each, command in COMMANDS.items() if each.startswith(name))
            return (Completion(each, -len(name), display_meta=help) for each, help in matching)
        if name in COMMANDS and COMMANDS[name].takes == "PATH":
            return PathCompleter(expanduser=True).get_completions(Document(argument), complete_event)
        if name == "/set" and " " not in argument:
            return WordCompleter(list(SETTINGS)).get_completions(Document(argument), complete_event)
        return ()
