"""What we raise, and what we warn with."""

import difflib
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0e-\x1f\x7f-\x9f]")


class DraftwoodError(ValueError):
    """A problem that the user can fix. The message is one line, with the cause and the remedy."""


class PromptTooLong(DraftwoodError):
    """The server reports this with its own error code, so that a client knows to shorten the conversation."""

    def __init__(self, message: str, tokens: int = 0) -> None:
        """`tokens` is the prompt's length. For a very long text it is a low estimate."""
        super().__init__(message)
        self.tokens = tokens


class DoesNotFit(DraftwoodError):
    """A device has too little free memory for a model."""

    def __init__(self, message: str, device: str = "cpu") -> None:
        super().__init__(message)
        self.device = device


class Unsupported(DraftwoodError):
    """Our own decoder cannot run this model, though transformers may."""


class DraftwoodWarning(UserWarning):
    """The work goes on, but more slowly than it could, or with a limit that is worth knowing."""


def warn(message: str) -> None:
    warnings.warn(message, DraftwoodWarning, stacklevel=2)


def brief(error: BaseException) -> str:
    """The first line of another library's error as plain text, for quoting inside one of ours."""
    lines = _TERMINAL_CODES.sub("", str(error)).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Adds to an error which of several prompts it concerns."""
    try:
        yield
    except DraftwoodError as error:
        if count > 1:
            error.args = (f"At index {index}: {error}",)
        raise


def unknown(kind: str, name: object, choices: Iterable[str]) -> DraftwoodError:
    options = list(choices)
    close = difflib.get_close_matches(str(name), options, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    remedy = f"Choose from: {', '.join(options)}." if options else "There are none; leave it out."
    return DraftwoodError(f"Unknown {kind} {name!r}.{hint} {remedy}")
