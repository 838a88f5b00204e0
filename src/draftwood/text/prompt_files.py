"""Prompt files: JSON Lines, JSON, CSV, TSV, Parquet or plain text."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwood.core.errors import DraftwoodError, brief
from draftwood.text.prompt_tables import Rows, delimited_rows, parquet_rows
from draftwood.text.text_files import decode_text, read_bytes

_KEYS = ("turns", "prompt", "messages", "conversations", "instruction")  # the last two are ShareGPT's and Alpaca's
_OTHER_KEYS = ("category", "system", "history", "input", "context")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")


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


def _rows(path: Path) -> Rows:
    data, suffix = read_bytes(path), path.suffix.lower()
    if suffix == ".parquet" or data[:4] == data[-4:] == b"PAR1":
        return parquet_rows(data, path, _KEYS + _OTHER_KEYS)
    text = decode_text(data, path).replace("\r\n", "\n").replace("\r", "\n")
    if suffix in (".csv", ".tsv"):
        return delimited_rows(text, path)
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and text.lstrip().startswith(("{", "["))):
        return _json_rows(text, path)
    return ((f"line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json_rows(text: str, path: Path) -> Rows:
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
        messages = [
            {
                "role": "user",
                "content": _text(value[0] if key == "turns" and isinstance(value, list) else value, key, where),
            }
        ]
    spoken = (message for message in messages if key != "conversations" or message["role"] != "system")
    if not any(message["content"].strip() for message in spoken):
        raise DraftwoodError(f"{where}: the prompt is empty. Give it text, or remove it.")
    if key in ("conversations", "instruction") and record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(record["system"], "system", where)})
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
