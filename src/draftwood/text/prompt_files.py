"""From the records of a prompt file to conversations."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwood.core.errors import DraftwoodError
from draftwood.text.records import Row, read_rows
from draftwood.text.text_files import MAX_BYTES, opened, too_large

_KEYS = ("turns", "prompt", "messages", "conversations", "instruction")  # the last two are ShareGPT's and Alpaca's
ID_KEYS = ("id", "question_id", "custom_id")  # a batch job repeats them beside the answer
_OTHER_KEYS = ("category", "system", "history", "input", "context", *ID_KEYS)
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")


@dataclass(frozen=True)
class FilePrompt:
    messages: list[dict[str, Any]]
    category: str
    where: str  # for error messages


def read_prompts(path: Path) -> list[FilePrompt]:
    """All at once, so there is a limit on their size."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise too_large(path)
    prompts = []
    size = 0
    for row in file_rows(path):
        prompts.append(prompt := row_prompt(row))
        size += sum(len(message["content"]) for message in prompt.messages)
        if size > MAX_BYTES:  # of a pipe, or of a compressed file
            raise too_large(f"The text in {path}")
    return prompts


def file_rows(path: Path, name: Path | None = None) -> Iterator[Row]:
    """`name` is that of the original, if the file is a copy."""
    with opened(path) as file:
        rows = read_rows(file, name or path, _KEYS + _OTHER_KEYS)
        if (first := next(rows, None)) is None:
            raise DraftwoodError(f"{name or path} holds no prompts. Add some, one per line.")
        yield first
        yield from rows


def row_prompt(row: Row) -> FilePrompt:
    where, record = row
    if isinstance(record, DraftwoodError):
        raise record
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
