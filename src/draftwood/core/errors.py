"""What we raise, and what we warn with."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class DraftwoodError(ValueError):
    """A problem that the user can fix. The message is one line, with the cause and the remedy."""


class PromptTooLong(DraftwoodError):
    """The server reports this with its own error code, so that a client knows to shorten the conversation."""


class Unsupported(DraftwoodError):
    """Our own decoder cannot run this model, though transformers may."""


class DraftwoodWarning(UserWarning):
    """The work goes on, but more slowly than it could, or with a limit that is worth knowing."""


def warn(message: str) -> None:
    warnings.warn(message, DraftwoodWarning, stacklevel=2)


def brief(error: BaseException) -> str:
    """The first line of another library's error, for quoting inside one of ours."""
    lines = str(error).strip().splitlines()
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
