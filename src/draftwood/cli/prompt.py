"""What the commands read: a prompt from an argument, files and stdin, and a schema for the answer."""

import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from draftwood.core.errors import DraftwoodError, warn
from draftwood.core.files import expanded
from draftwood.core.params import checked_structure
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


def read_schema(given: str) -> dict[str, Any]:
    """`structured_outputs` for --schema, which is JSON or a file's name."""
    is_inline = given.lstrip().startswith("{") and not os.path.exists(given)  # noqa: PTH110 - it may be too long
    text = given if is_inline else decode_text(read_bytes(expanded(given)), given)
    try:
        return checked_structure({"json": text})
    except DraftwoodError as error:
        raise DraftwoodError(f"{'--schema' if is_inline else given}: {error}") from error


def check_unread_stdin(remedy: str) -> None:
    """Text that was piped to this command is refused, since the answer would ignore it.

    Input that the parent process reads too, as in a shell's `while read` loop, may be meant for a later command. That
    gets a warning, and none of it is consumed.
    """
    problem = f"There is text on stdin, and it is not part of the prompt. To include it, give {remedy}"
    if not _stdin_has_text():
        return
    if _parent_may_read_stdin():
        warn(f"{problem}.")
    else:
        raise DraftwoodError(f"{problem}; to leave it out, add `< /dev/null`.")


def _stdin_has_text() -> bool:
    with suppress(OSError, ValueError, AttributeError, ImportError):
        import fcntl
        import termios

        mode = os.fstat(descriptor := sys.stdin.fileno()).st_mode
        is_piped = stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode)
        return is_piped and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    return False


def _parent_may_read_stdin() -> bool:
    with suppress(OSError):  # only Linux can tell
        return os.path.samestat(os.fstat(sys.stdin.fileno()), Path(f"/proc/{os.getppid()}/fd/0").stat())
    return True


def _read(name: str) -> str:
    if name == _STDIN:
        if sys.stdin is None:
            raise DraftwoodError("Stdin is closed, so - cannot be read.")
        return decode_text(read_stream(sys.stdin.buffer, "stdin"), "stdin")
    return decode_text(read_bytes(expanded(name)), name)
