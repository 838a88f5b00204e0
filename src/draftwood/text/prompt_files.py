"""Prompt files: JSON Lines, JSON, CSV or plain text."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwood.core.errors import DraftwoodError, brief

MAX_BYTES = 256 * 2**20
_KEYS = ("turns", "prompt", "messages")
_Rows = Iterator[tuple[str, Any]]  # where in the file, and the record


@dataclass(frozen=True)
class FilePrompt:
    messages: list[dict[str, Any]]
    category: str
    where: str  # for error messages


def read_prompts(path: Path) -> list[FilePrompt]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise DraftwoodError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Split it.")
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise DraftwoodError(f"Cannot read the prompt file {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise DraftwoodError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from error
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        rows = _csv_rows(text, path)
    elif suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and text.lstrip().startswith(("{", "["))):
        rows = _json_rows(text, path)
    else:
        rows = ((f"line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    prompts = [_prompt(record, f"{path}, {where}") for where, record in rows]
    if not prompts:
        raise DraftwoodError(f"{path} holds no prompts. Add some, one per line.")
    return prompts


def _json_rows(text: str, path: Path) -> _Rows:
    """Any run of JSON values: one per line, one array, or indented objects one after another."""
    decoder, position, line = json.JSONDecoder(), 0, 1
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
        else:
            yield from ((f"item {number} of the list on line {line}", item) for number, item in enumerate(value, 1))
        line += text.count("\n", start, position)


def _csv_rows(text: str, path: Path) -> _Rows:
    csv.field_size_limit(MAX_BYTES)
    lines = text.split("\n")
    for skipped, line in enumerate(lines[:20]):  # spreadsheets put titles and blank rows above the header
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [name.strip().lower() for name in cells]
            if "prompt" in header:
                yield from _csv_records("\n".join(lines[skipped + 1 :]), header, delimiter, skipped + 1, path)
                return
    raise DraftwoodError(f"{path}, line 1: no column is named 'prompt'. Add a header row that has one.")


def _csv_records(body: str, header: list[str], delimiter: str, lines_above: int, path: Path) -> _Rows:
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"line {lines_above + 1}"
    try:
        for cells in reader:
            values = [cell.strip() for cell in cells]
            if any(values[len(header) :]):
                raise csv.Error(f"{len(values)} cells under {len(header)} headings")
            if any(values) and [value.lower() for value in values] != header:
                yield where, dict(zip(header, values, strict=False))
            where = f"line {lines_above + reader.line_num + 1}"
    except csv.Error as error:
        raise DraftwoodError(
            f"{path}, {where}: {error}. Put text that holds {delimiter!r} in double quotes."
        ) from error


def _prompt(record: Any, where: str) -> FilePrompt:
    record = {"prompt": record} if isinstance(record, str) else record
    key = next((key for key in _KEYS if record.get(key)), None) if isinstance(record, dict) else None
    if key is None:
        raise DraftwoodError(f"{where}: no prompt here. Give text in one of the fields {', '.join(_KEYS)}.")
    value = record[key]
    if isinstance(value, list) and isinstance(value[0], dict):
        messages = list(value)
        for message in messages:
            if not (
                isinstance(message, dict) and all(isinstance(message.get(part), str) for part in ("role", "content"))
            ):
                raise DraftwoodError(f"{where}: each message needs a role and content, both text.")
        while messages and messages[-1]["role"] == "assistant":  # a stored answer is not part of the prompt
            messages.pop()
    else:
        text = value[0] if isinstance(value, list) and key == "turns" else value
        if not isinstance(text, str):
            raise DraftwoodError(f"{where}: {key} must hold text, not {type(text).__name__}.")
        messages = [{"role": "user", "content": text}]
    if not any(message["content"].strip() for message in messages):
        raise DraftwoodError(f"{where}: the prompt is empty. Give it text, or remove it.")
    category = record.get("category")
    return FilePrompt(messages, "uncategorised" if category in (None, "") else str(category), where)
