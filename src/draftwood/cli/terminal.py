"""Writing to the terminal. Results go to stdout, and everything else to stderr."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
_BAR_SECONDS, _LINE_SECONDS = 0.5, 30  # between two reports of progress, on a terminal and in a log
_ESTIMATE_SECONDS = 3  # of work, before the time left is estimated


def printable(text: str) -> str:
    """Control characters escaped, so that untrusted text cannot control the terminal or break a line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def without_controls(text: str) -> str:
    return _CONTROLS.sub("", text)


class PrintableFormatter(logging.Formatter):
    """Log lines quote names from a model's files, such as an adapter's base."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, record.message.split("\n")))


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def write_answer(pieces: Iterable[str]) -> None:
    try:
        for piece in pieces:
            if sys.stdout.isatty():
                piece = without_controls(piece)
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


@contextmanager
def progress(description: str, total: float = 1, done: float = 0) -> Iterator[Callable[[float], None]]:
    """Yields what advances it. It is a bar with the time left or, if stderr is no terminal, a line now and then.

    It is drawn only when it advances, since a refresh thread would disturb a benchmark's timings.
    """
    console = Console(stderr=True)
    columns = TextColumn(description), BarColumn(), TextColumn("{task.description}")
    shown = time.monotonic()
    first: tuple[float, float] | None = None  # the time of the first advance, and what was done by then

    def advance(amount: float) -> None:
        nonlocal done, shown, first
        done += amount
        now = time.monotonic()
        first = first or (now, done)  # what comes before, such as a long prefill, says nothing of the pace
        if now - shown < (_BAR_SECONDS if console.is_terminal else _LINE_SECONDS):
            return
        shown = now
        report = f"{done:.0%}" if total == 1 else f"{done:,.0f} of {total:,}"
        if done > first[1] and now - first[0] >= _ESTIMATE_SECONDS:
            left = max(0, total - done) * (now - first[0]) / (done - first[1])
            report += f", about {timedelta(seconds=round(left))} left"
        bar.update(task, completed=done, description=report, refresh=True)
        if not console.is_terminal:
            say(f"{description}: {report}")

    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total, completed=int(done))
        yield advance


def print_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: Sequence[int] = (0,)
) -> None:
    table = Table(title=Text(printable(title)), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(
            Text(printable(heading)), justify="left" if index in text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)
