"""The prompt of `generate` and `explain`: an argument, files, and stdin."""

import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress

from draftwood.core.errors import DraftwoodError, warn
from draftwood.core.files import expanded
from draftwood.text.text_files import decode_text, read_bytes, read_stream

_STDIN = "-"


def prompt_text(argument: str, files: Sequence[str] = ()) -> str:
    """The files come first, with a blank line after each."""
    if [argument, *files].count(_STDIN) > 1:
        raise DraftwoodError("Stdin can be read only once. Give - in one place.")
    parts = [_read(name).rstrip("\r\n") for name in files] + [_read(_STDIN) if argument == _STDIN else argument]
    if not any(parts):
        raise DraftwoodError("The prompt is empty. Give some text.")
    for name, part in zip(files, parts, strict=False):
        if not part:
            warn(f"--file {name} is empty.")
    return "\n\n".join(filter(None, parts))


def warn_of_unread_stdin(remedy: str) -> None:
    """It consumes nothing, since in a shell's loop that input belongs to the next command."""
    with suppress(OSError, ValueError, AttributeError, ImportError):
        import fcntl
        import termios

        mode = os.fstat(descriptor := sys.stdin.fileno()).st_mode
        is_piped = stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode)
        if is_piped and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))):
            warn(f"There is text on stdin, and it is not part of the prompt. To include it, give {remedy}.")


def _read(name: str) -> str:
    if name == _STDIN:
        if sys.stdin is None:
            raise DraftwoodError("Stdin is closed, so - cannot be read.")
        return decode_text(read_stream(sys.stdin.buffer, "stdin"), "stdin")
    return decode_text(read_bytes(expanded(name)), name)
