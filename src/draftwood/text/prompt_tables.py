"""The rows of a prompt file in CSV, TSV or Parquet."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.text.text_files import MAX_BYTES, too_large

Rows = Iterator[tuple[str, Any]]  # where in the file, and the record
_Cells = Iterator[tuple[int, list[str]]]  # the number of lines up to the end of a row, and its cells
_QUOTED = re.compile(r' *"((?:[^"]++|"")*+)" *(?=[\t\n]|\Z)')
_TYPED = re.compile(r"[^\t\n]*")


def delimited_rows(text: str, path: Path) -> Rows:
    csv.field_size_limit(MAX_BYTES)
    lines = text.split("\n")
    headers = list(_possible_headers(lines[:20], "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"))
    if not headers:
        raise DraftwoodError(f"{path}, line 1: no column is named 'prompt'. Add a header row that has one.")
    # "Instruction" alone in its row may be a title.
    skipped, delimiter, header = min(headers, key=lambda each: set(each[2]) <= {"instruction", ""})
    body = "\n".join(lines[skipped + 1 :])
    if lines[0].startswith("```"):  # pasted from Markdown
        body = body.rstrip().removesuffix("```")
    quotes_all = all(_QUOTED.fullmatch(cell) for cell in lines[skipped].split("\t") if cell)
    rows = _tsv_cells(body, len(header), quotes_all) if delimiter == "\t" else _csv_cells(body, delimiter)
    return _records(rows, header, delimiter, skipped + 2, path)


def _possible_headers(lines: list[str], delimiters: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each with the number of lines above it, where spreadsheets put titles and blank rows, and its delimiter."""
    for (skipped, line), delimiter in product(enumerate(lines), delimiters):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if {"prompt", "instruction"} & set(header := [name.strip().lower() for name in cells]):
            yield skipped, delimiter, header


def _records(rows: _Cells, header: list[str], delimiter: str, first_line: int, path: Path) -> Rows:
    line = first_line
    try:
        for lines_read, cells in rows:
            values = [cell.strip() for cell in cells]
            if any(values[len(header) :]):
                raise csv.Error(f"{len(values)} cells under {len(header)} headings")
            if any(values) and [value.lower() for value in values] != header:
                yield f"line {line}", dict(zip(header, values, strict=False))
            line = first_line + lines_read
    except csv.Error as error:
        raise DraftwoodError(
            f"{path}, line {line}: {error}. Put text that holds {delimiter!r} in double quotes."
        ) from error


def _csv_cells(body: str, delimiter: str) -> _Cells:
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    return ((reader.line_num, cells) for cells in reader)


def _tsv_cells(body: str, columns: int, quotes_all: bool) -> _Cells:
    """TSV has no quoting, but spreadsheets add CSV's. A cell is unquoted only if one of those could have written it."""
    position, lines_read, cells = 0, 0, list[str]()
    while position <= len(body):
        found = _QUOTED.match(body, position)
        if found and (quotes_all or _needed_quotes(found, len(cells), columns)):
            cells.append(found[1].replace('""', '"'))
        elif found := _TYPED.match(body, position):
            cells.append(found[0])
        assert found
        position, lines_read = found.end() + 1, lines_read + found[0].count("\n")
        if not body.startswith("\t", found.end()):
            lines_read += 1
            yield lines_read, cells
            cells = []


def _needed_quotes(cell: re.Match[str], column: int, columns: int) -> bool:
    first, *others = cell[1].split("\n")
    if not others:
        return bool(re.search(r'[",\t]', first))
    if columns == 1 and '"' in cell[1]:  # doubled quotes are a spreadsheet's
        return True
    if columns == 1:
        warn(
            f"The TSV row that starts with {first[:30]!r} opens a quote that a later row closes. They are read as "
            "separate rows; for a prompt of several lines, use CSV or JSON Lines."
        )
    if cell.string.startswith("\t", cell.end()) != (column + 1 < columns):  # a spreadsheet writes every column
        return False
    return column + first.count("\t") + 1 != columns or others[-1].count("\t") != column  # else they are whole rows


def parquet_rows(data: bytes, path: Path, columns: Sequence[str]) -> Rows:
    try:
        from pyarrow import ArrowException, parquet  # type: ignore[import-untyped]
    except ImportError as error:
        raise DraftwoodError(f"Reading {path} needs pyarrow. Run `pip install pyarrow`.") from error
    try:
        file, size, number = parquet.ParquetFile(io.BytesIO(data)), 0, 0
        for batch in file.iter_batches(64, columns=[name for name in file.schema_arrow.names if name in columns]):
            if (size := size + batch.nbytes) > MAX_BYTES:
                raise too_large(f"The text in {path}")
            for record in batch.to_pylist():
                yield f"row {(number := number + 1)}", record
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        raise DraftwoodError(f"{path} is not a whole Parquet file: {brief(error)}. Write it again.") from error
