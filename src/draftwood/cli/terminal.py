"""Writing to the terminal. Results go to stdout, and everything else to stderr."""

import logging
import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def printable(text: str) -> str:
    """Control characters escaped, so that untrusted text cannot control the terminal or break a line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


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
                piece = _CONTROLS.sub("", piece)
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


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
