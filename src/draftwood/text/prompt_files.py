"""Prompt files: JSON Lines, JSON, CSV, TSV, Parquet or plain text."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from typing import Any

from draftwood.core.errors import DraftwoodError, brief
from draftwood.text.text_files import MAX_BYTES, decode_text, read_bytes, too_large

_KEYS = ("turns", "prompt", "messages", "conversations", "instruction")  # the last two are ShareGPT's and Alpaca's
_OTHER_KEYS = ("category", "system", "history", "input", "context")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")
_Rows = Iterator[tuple[str, Any]]  # where in the file, and the record
_Cells = Iterator[tuple[int, list[str]]]  # the number of lines up to the end of a row, and its cells
_PADDING = re.compile(r'(?<!")((?:"")*") +(?=[\t\n])')  # after a cell's closing quote


@dataclass(frozen=True)
class FilePrompt:
    messages: list[dict[str, Any]]
    category: str
    where: str  # for error messages


def read_prompts(path: Path) -> list[FilePrompt]:
    prompts = [_prompt(record, f"{path}, {where}") for where, record in _rows(path)]
    if not prompts:
        raise DraftwoodError(f"{path} holds no prompts. Add some, one per line.")
    return prompts


def _rows(path: Path) -> _Rows:
    data = read_bytes(path)
    suffix = path.suffix.lower()
    if suffix == ".parquet" or data[:4] == data[-4:] == b"PAR1":
        return _parquet_rows(data, path)
    text = decode_text(data, path).replace("\r\n", "\n").replace("\r", "\n")
    if suffix in (".csv", ".tsv"):
        return _delimited_rows(text, path)
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and text.lstrip().startswith(("{", "["))):
        return _json_rows(text, path)
    return ((f"line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json_rows(text: str, path: Path) -> _Rows:
    """Any run of JSON values: one per line, one array, or indented objects one after another."""
    decoder = json.JSONDecoder()
    position, line = 0, 1
    while (start := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # A line that is cut short fails only where the next one starts.
            at = text.count("\n", 0, len(text[: getattr(error, "pos", start) + 1][:-1].rstrip())) + 1
            cause = getattr(error, "msg", brief(error))
            raise DraftwoodError(f"{path}, line {max(line, at)}: not valid JSON ({cause}). Correct it.") from error
        if not isinstance(value, list):
            yield f"line {line}", value
        elif value and all(isinstance(item, dict) and "role" in item and "content" in item for item in value):
            yield f"line {line}", {"messages": value}
        elif value and all(isinstance(item, dict) and "from" in item and "value" in item for item in value):
            yield f"line {line}", {"conversations": value}
        else:
            yield from ((f"item {number} of the list on line {line}", item) for number, item in enumerate(value, 1))
        line += text.count("\n", start, position)


def _prompt(record: Any, where: str) -> FilePrompt:
    record = {"prompt": record} if isinstance(record, str) else record
    if (key := _prompt_key(record) if isinstance(record, dict) else None) is None:
        raise DraftwoodError(f"{where}: no prompt here. Give text in one of the fields {', '.join(_KEYS)}.")
    value = record[key]
    if key == "instruction":
        messages = _alpaca_messages(record, where)
    elif isinstance(value, list) and isinstance(value[0], dict):
        messages = [_message(each, key == "conversations", where) for each in value]
        while messages and messages[-1]["role"] == "assistant":  # a stored answer is not part of the prompt
            messages.pop()
    else:
        text = value[0] if key == "turns" and isinstance(value, list) else value
        messages = [{"role": "user", "content": _text(text, key, where)}]
    spoken = (message for message in messages if key != "conversations" or message["role"] != "system")
    if not any(message["content"].strip() for message in spoken):
        raise DraftwoodError(f"{where}: the prompt is empty. Give it text, or remove it.")
    # Outside ShareGPT's and Alpaca's forms, a `system` that is not text is some other data.
    system = record.get("system")
    is_message = isinstance(system, str) or key in ("conversations", "instruction")
    if system and is_message and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system, "system", where)})
    category = record.get("category")
    return FilePrompt(messages, "uncategorised" if category in (None, "") else str(category), where)


def _prompt_key(record: dict[str, Any]) -> str | None:
    given = [
        key for key in _KEYS if record.get(key) or (key == "instruction" and key in record and record.get("input"))
    ]
    return min(given, key=lambda key: isinstance(record[key], int), default=None)  # `turns` may be a count


def _text(value: Any, key: str, where: str) -> str:
    if not isinstance(value, str):
        raise DraftwoodError(f"{where}: {key} must hold text, not {type(value).__name__}.")
    return value


def _message(given: Any, sharegpt: bool, where: str) -> dict[str, Any]:
    # Parquet fills the fields that a message lacks with nulls.
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if isinstance(speaker := message.get("from"), str) and "role" not in message:
        message, sharegpt = {"role": speaker, "content": message.get("value")}, True
    if not all(isinstance(message.get(part), str) for part in ("role", "content")):
        raise DraftwoodError(f"{where}: each message needs a role and content (or from and value), both text.")
    if sharegpt:
        message["role"] = _SHAREGPT_ROLES.get(role := message["role"].lower(), role)
    return message


def _alpaca_messages(record: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """`history` holds earlier pairs of a question and its answer. Dolly has `context` in place of `input`."""
    history = record.get("history") or []
    if isinstance(history, str):  # a cell of a table
        with suppress(ValueError, RecursionError):
            history = json.loads(history)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DraftwoodError(f"{where}: history must be a list of pairs, each a question and its answer.")
    parts = [
        str(record[key]) if type(record[key]) in (int, float) else _text(record[key], key, where)
        for key in ("instruction", "input", "context")
        if record.get(key) not in (None, "")
    ]
    texts = [*(_text(text, "history", where) for pair in history for text in pair), "\n\n".join(parts)]
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def _delimited_rows(text: str, path: Path) -> _Rows:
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
    quotes_all = all(cell.lstrip().startswith('"') for cell in lines[skipped].split("\t") if cell)
    rows = _tsv_cells(body, len(header), quotes_all) if delimiter == "\t" else _csv_cells(body, delimiter)
    line = first_line = skipped + 2
    try:
        for lines_read, cells in rows:
            values = [cell.strip() for cell in cells]
            if any(values[len(header) :]):
                raise csv.Error(f"{len(values)} cells under {len(header)} headings")
            if any(values) and [value.lower() for value in values] != header:
                yield f"line {line}", dict(zip(header, values, strict=False))
            line = first_line + lines_read
    except DraftwoodError as error:
        raise DraftwoodError(f"{path}, line {line}: {error}") from error
    except csv.Error as error:
        raise DraftwoodError(
            f"{path}, line {line}: {error}. Put text that holds {delimiter!r} in double quotes."
        ) from error


def _possible_headers(lines: list[str], delimiters: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each with the number of lines above it, where spreadsheets put titles and blank rows, and its delimiter."""
    for (skipped, line), delimiter in product(enumerate(lines), delimiters):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if {"prompt", "instruction"} & set(header := [name.strip().lower() for name in cells]):
            yield skipped, delimiter, header


def _csv_cells(body: str, delimiter: str) -> _Cells:
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    return ((reader.line_num, cells) for cells in reader)


def _tsv_cells(body: str, columns: int, quotes_all: bool) -> _Cells:
    """TSV has no quoting, but spreadsheets add CSV's. A row is unquoted only if one of those could have written it."""
    lines = io.StringIO(_PADDING.sub(r"\1", body + "\n")).readlines()
    at = 0
    while at < len(lines):
        rest = (lines[index] for index in range(at, len(lines)))
        reader = csv.reader(rest, delimiter="\t", skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            cells = []
        row = lines[at : at + reader.line_num]
        if cells and (quotes_all or _needed_quotes(cells, row, columns)):
            at += len(row)
            yield at, cells
            continue
        for line in row[:-1] or row:  # the last of several lines may open a quote of its own
            at += 1
            yield at, line.split("\t")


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


def _parquet_rows(data: bytes, path: Path) -> _Rows:
    try:
        from pyarrow import ArrowException, parquet  # type: ignore[import-untyped]
    except ImportError as error:
        raise DraftwoodError(f"Reading {path} needs pyarrow. Run `pip install pyarrow`.") from error
    try:
        file = parquet.ParquetFile(io.BytesIO(data))
        columns = [name for name in file.schema_arrow.names if name in _KEYS + _OTHER_KEYS]
        numbers = count(1)
        size = 0
        for batch in file.iter_batches(64, columns=columns):
            size += batch.nbytes
            if size > MAX_BYTES:
                raise too_large(f"The text in {path}")
            yield from ((f"row {next(numbers)}", record) for record in batch.to_pylist())
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        raise DraftwoodError(f"{path} is not a whole Parquet file: {brief(error)}. Write it again.") from error
