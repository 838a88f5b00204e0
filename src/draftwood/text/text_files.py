"""Reading a user's file as text."""

import json
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from draftwood.core.errors import DraftwoodError

MAX_BYTES = 256 * 2**20


def opened(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise DraftwoodError(f"Cannot read the file {path}: {error.strerror}. Check the path.") from error


def read_bytes(path: Path) -> bytes:
    with opened(path) as file:
        return read_stream(file, path)


def read_stream(file: BinaryIO, name: object) -> bytes:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise too_large(name)
    return data


def too_large(name: object) -> DraftwoodError:
    return DraftwoodError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB. Split it.")


def decode_text(data: bytes, name: object) -> str:
    try:
        text = data.decode(json.detect_encoding(data[:3]))  # from more than a byte-order mark, it would guess
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise not_utf8(f"{name}, line {line}") from error
    if "\0" in text:
        raise not_text(name)
    return text


def not_utf8(where: object) -> DraftwoodError:
    return DraftwoodError(f"{where}: not UTF-8. Save the file as UTF-8.")


def not_text(where: object) -> DraftwoodError:
    return DraftwoodError(
        f"{where} has NUL characters, so it is not text, or is UTF-16 with no byte-order mark. Save it as UTF-8."
    )
