"""The records of a prompt file, one at a time: JSON Lines, JSON, CSV, TSV, Parquet or plain text.

A record that cannot be read is yielded as its error, so that a batch job can go on. An error is raised only if it
hides where the later records start.
"""

import csv
import io
import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, count, islice, product
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from draftwood.core.errors import DraftwoodError, brief
from draftwood.text.text_files import MAX_BYTES, not_text, not_utf8, too_large

_Cells = Iterator[tuple[int, list[str] | csv.Error]]  # the number of lines in a row, and its cells
_PADDING = re.compile(r'(?<!")((?:"")*") +(?=[\t\n])')  # after a cell's closing quote
_UNREADABLE = re.compile("[\\0\udc80-\udcff]")  # the second kind stands for bytes that are not UTF-8
_SPACE = re.compile(r"[ \t\n]*")
_AFTER_RECORD = re.compile(r',?(?=[ \t]*([\n{\[]|\Z)|[ \t]+")')  # the line ends, or the next record starts
_INSIDE = (" ", "\t", "\n", "}", "]", '"')  # how an indented object's later lines start
_CHUNK = 2**16


class Row(NamedTuple):
    where: str  # the file and the place in it
    record: Any  # or a `DraftwoodError`


def read_rows(file: io.BufferedReader, name: Path, columns: Collection[str]) -> Iterator[Row]:
    """Only `columns` are read from Parquet."""
    start, suffix = file.peek(), name.suffix.lower()
    if suffix == ".parquet" or (start.startswith(b"PAR1") and b"\0" in start):
        yield from _parquet_rows(file if file.seekable() else io.BytesIO(file.read(MAX_BYTES)), name, columns)
        return
    encoding = json.detect_encoding(start[:3])  # from more than a byte-order mark, it would guess
    opening = start.decode(encoding, "replace")
    if "\0" in opening:
        raise not_text(name)
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and opening.lstrip().startswith(("{", "[")))
    try:
        with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
            if suffix in (".csv", ".tsv"):
                yield from _delimited_rows(_lines(text, name), name)
            elif is_json:
                yield from _JsonReader(text, name).rows()
            else:
                lines = enumerate(map(str.strip, _lines(text, name)), 1)
                yield from (_row(name, number, line, line) for number, line in lines if line)
    except UnicodeError as error:
        raise DraftwoodError(f"{name} is not whole UTF-16 text. Save it as UTF-8.") from error


def _lines(text: TextIO, name: Path) -> Iterator[str]:
    while line := text.readline(MAX_BYTES):
        if len(line) == MAX_BYTES:
            raise too_large(f"A line of {name}")
        yield line


def _row(name: Path, line: int, source: str, record: Any) -> Row:
    """`source` is the text from this line on that the record was made of."""
    if found := _UNREADABLE.search(source):
        at = f"{name}, line {line + source.count(chr(10), 0, found.start())}"
        record = not_text(at) if found[0] == "\0" else not_utf8(at)
    return Row(f"{name}, line {line}", record)


def _are_messages(items: list[Any], speaker: str, text: str) -> bool:
    """One that lacks its text is still a message, and makes its conversation a bad row."""
    return all(isinstance(item, dict) and speaker in item for item in items) and any(text in item for item in items)


class _JsonReader:
    """Any run of JSON values: one per line, one array, or indented objects one after another."""

    def __init__(self, file: TextIO, name: Path) -> None:
        self._file, self._name = file, name
        self._decode = json.JSONDecoder().raw_decode
        self._text = ""  # a window on the file
        self._at = 0  # in that
        self._line = 1  # of `_at`

    def rows(self) -> Iterator[Row]:
        has_lines = self._name.suffix.lower() in (".jsonl", ".ndjson")
        if self._next_character() == "[" and not (has_lines or self._opens_a_conversation()):
            yield from self._items()
        while self._next_character():
            line = self._line
            row = self._row()
            if not (isinstance(value := row.record, list) and value):
                yield row
            elif _are_messages(value, "role", "content"):
                yield Row(row.where, {"messages": value})
            elif _are_messages(value, "from", "value"):
                yield Row(row.where, {"conversations": value})
            else:
                yield from (Row(self._item(number, line), item) for number, item in enumerate(value, 1))

    def _item(self, number: int, line: int) -> str:
        return f"{self._name}, item {number} of the list on line {line}"

    def _opens_a_conversation(self) -> bool:
        self._read_more()
        try:
            first, _ = self._value(_end_of_space(self._text, self._at + 1) - self._at)
        except DraftwoodError:
            return False
        return _are_messages([first], "role", "content") or _are_messages([first], "from", "value")

    def _items(self) -> Iterator[Row]:
        """Of a list that may be the whole file."""
        line = self._line
        self._take(1)
        for number in count(1):
            if self._next_character() == "]":
                break
            yield Row(self._item(number, line), self._taken(*self._value()).record)
            if (after := self._next_character()) not in (",", "]"):
                raise self._invalid(self._line, "Expecting ',' delimiter" if after else "The list does not end")
            self._take(after == ",")
        self._take(1)

    def _row(self) -> Row:
        try:
            value, length = self._value()
            if len(self._text) - self._at - length < _CHUNK // 2:
                self._read_more()
            if not (ending := _AFTER_RECORD.match(self._text, self._at + length)):
                raise self._invalid(self._line + self._text.count("\n", self._at, self._at + length), "Extra data")
            return self._taken(value, ending.end() - self._at)
        except DraftwoodError as error:
            where = f"{self._name}, line {self._line}"
            is_open = self._take(len(self._rest_of_line())).rstrip().endswith(("{", "[", ","))
            # An indented object ends where the next one starts.
            while is_open and (line := self._rest_of_line()).startswith(_INSIDE) and not _is_record(line):
                self._take(len(line))
            return Row(where, error)

    def _taken(self, value: Any, length: int) -> Row:
        return _row(self._name, self._line, self._take(length), value)

    def _value(self, skip: int = 0) -> tuple[Any, int]:
        """The next one, and the length of its text."""
        while True:
            try:
                value, end = self._decode(self._text, self._at + skip)
                if end < len(self._text) or not self._read_more():
                    return value, end - self._at
            except json.JSONDecodeError as error:
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    # A line that is cut short fails only in a later one.
                    lines = self._text[self._at : error.pos].partition("\n{")[0].rstrip().count("\n")
                    raise self._invalid(self._line + lines, error.msg) from error
            except (ValueError, RecursionError) as error:
                raise self._invalid(self._line, brief(error)) from error

    def _invalid(self, line: int, cause: str) -> DraftwoodError:
        return DraftwoodError(f"{self._name}, line {line}: not valid JSON ({cause}). Correct it.")

    def _next_character(self) -> str:
        """After any whitespace. Empty at the file's end."""
        while True:
            self._take(_end_of_space(self._text, self._at) - self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _rest_of_line(self) -> str:
        while (end := self._text.find("\n", self._at)) < 0 and self._read_more():
            pass
        return self._text[self._at : end + 1 or None]

    def _take(self, length: int) -> str:
        taken = self._text[self._at : self._at + length]
        self._at += length
        self._line += taken.count("\n")
        return taken

    def _read_more(self) -> bool:
        if (held := len(self._text) - self._at) > MAX_BYTES:
            raise too_large(f"The record on line {self._line} of {self._name}")
        if more := self._file.read(max(_CHUNK, held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _end_of_space(text: str, start: int) -> int:
    found = _SPACE.match(text, start)
    assert found
    return found.end()


def _is_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict) or line.startswith('"')
    except (ValueError, RecursionError):
        return False


def _delimited_rows(lines: Iterator[str], name: Path) -> Iterator[Row]:
    csv.field_size_limit(MAX_BYTES)
    head = list(islice(lines, 20))
    headers = list(_possible_headers(head, "\t,;|" if name.suffix.lower() == ".tsv" else ",;\t|"))
    if not headers:
        raise DraftwoodError(f"{name}, line 1: no column is named 'prompt'. Add a header row that has one.")
    # "Instruction" alone in its row may be a title.
    skipped, delimiter, header = min(headers, key=lambda each: set(each[2]) <= {"instruction", ""})
    body: Iterator[str] = chain(head[skipped + 1 :], lines)
    if head[0].startswith("```"):  # pasted from Markdown
        body = _without_last_fence(body)
    quotes_all = all(cell.lstrip().startswith('"') for cell in head[skipped].rstrip("\n").split("\t") if cell)
    rows = _tsv_cells(body, len(header), quotes_all) if delimiter == "\t" else _csv_cells(body, delimiter)
    line = skipped + 2

    def unquoted(cause: object) -> DraftwoodError:
        return DraftwoodError(f"{name}, line {line}: {cause}. Put text that holds {delimiter!r} in double quotes.")

    try:
        for length, cells in rows:
            if isinstance(cells, csv.Error):
                yield _row(name, line, "", unquoted(cells))
            elif any((values := [cell.strip() for cell in cells])[len(header) :]):
                yield _row(name, line, "", unquoted(f"{len(values)} cells under {len(header)} headings"))
            elif any(values) and [value.lower() for value in values] != header:
                yield _row(name, line, "".join(cells), dict(zip(header, values, strict=False)))
            line += length
    except DraftwoodError as error:
        raise DraftwoodError(f"{name}, line {line}: {error}") from error
    except csv.Error as error:
        raise unquoted(error) from error


def _without_last_fence(lines: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    for line in lines:
        if line.strip():
            yield from held
            held.clear()
        held.append(line)
    yield "".join(held).rstrip().removesuffix("```")


def _possible_headers(lines: list[str], delimiters: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each with the number of lines above it, where spreadsheets put titles and blank rows, and its delimiter."""
    for (skipped, line), delimiter in product(enumerate(lines), delimiters):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if {"prompt", "instruction"} & set(header := [name.strip().lower() for name in cells]):
            yield skipped, delimiter, header


def _csv_cells(lines: Iterator[str], delimiter: str) -> _Cells:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        before = reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if reader.line_num > before + 1:  # its quote may have swallowed other rows
                raise
            yield 1, error
            continue
        if cells is None:
            return
        yield reader.line_num - before, cells


def _tsv_cells(lines: Iterator[str], columns: int, quotes_all: bool) -> _Cells:
    """TSV has no quoting, but spreadsheets add CSV's. A row is unquoted only if one of those could have written it."""
    ahead = deque[str]()  # lines that were read, and are in no row yet

    def rest() -> Iterator[str]:
        yield from list(ahead)
        for line in lines:
            ahead.append(_PADDING.sub(r"\1", line.removesuffix("\n") + "\n"))
            yield ahead[-1]

    while next(rest(), None):
        reader = csv.reader(rest(), delimiter="\t", skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            cells = []
        row = [ahead.popleft() for _ in range(reader.line_num)]
        if cells and (quotes_all or _needed_quotes(cells, row, columns)):
            yield len(row), cells
            continue
        if len(row) > 1:  # the last of several lines may open a quote of its own
            ahead.appendleft(row.pop())
        yield from ((1, line.split("\t")) for line in row)


def _needed_quotes(cells: list[str], lines: list[str], columns: int) -> bool:
    """`cells` are what `lines` hold if their quotes are a spreadsheet's."""
    if len(lines) == 1:
        typed = {cell.strip() for cell in lines[0].split("\t")}
        return any(re.search(r'[",\t]', cell) for cell in cells if cell.strip() not in typed)
    if any('"' in cell for cell in cells if "\n" in cell):  # doubled quotes are a spreadsheet's
        return True
    if columns == 1:
        raise DraftwoodError(
            "it opens a quote that a later row closes, so these lines may be one prompt or several. Save the file "
            "as CSV or JSON Lines, or as plain text with one prompt per line."
        )
    is_short = len(cells) < columns and "\n" in cells[-1]  # a spreadsheet writes every column
    widths = [line.count("\t") + 1 for line in lines]
    are_whole_rows = widths[0] == widths[-1] == max(widths) == columns
    return not (is_short or are_whole_rows)


def _parquet_rows(file: io.BufferedIOBase, name: Path, wanted: Collection[str]) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet  # type: ignore[import-untyped]
    except ImportError as error:
        raise DraftwoodError(f"Reading {name} needs pyarrow. Run `pip install pyarrow`.") from error
    try:
        table = parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
        numbers = count(1)
        for batch in table.iter_batches(64, columns=[each for each in table.schema_arrow.names if each in wanted]):
            if batch.nbytes > MAX_BYTES:
                raise too_large(f"The text in {name}")
            yield from (Row(f"{name}, row {next(numbers)}", record) for record in batch.to_pylist())
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        raise DraftwoodError(f"{name} is not a whole Parquet file: {brief(error)}. Write it again.") from error
