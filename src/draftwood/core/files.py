"""The files that Draftwood writes: where they go, atomic writes, and checksums that show a damaged or stale one.

A file holds its checksum in a field of its JSON, or of its safetensors metadata, so every reader of that format still
opens it. The checksum covers the file's other bytes and a *key*, which stands for whatever the file was made from.
It is a CRC: it guards against accidents, and must be cheap at every start.
"""

import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from draftwood.core.errors import DraftwoodError

PARTIAL = ".partial"  # ends the name of a folder in which a file is being written
_SIGNATURE_REACH = 2**16  # bytes
EMPTY_CHECKSUM = {"checksum": "00000000"}  # `write_checked` fills it in
_FIELD = re.compile(rb'"checksum": ?"([0-9a-f]{8})"')
_LARGEST_READ = 64 * 2**20  # above any tokenizer's file


def expanded(path: str | Path) -> Path:
    """With the home folder for a leading ~, which a shell leaves alone in `--out=~/here`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's version raises for an unknown user


def cache_folder() -> Path:
    return expanded(os.environ.get("DRAFTWOOD_CACHE") or platformdirs.user_cache_dir("draftwood"))


def require_writable(path: Path | None, inputs: Iterable[Path | None] = (), signature: bytes = b"") -> None:
    """Checked before long work, so that neither its result nor another file is lost.

    Only an earlier result may be replaced, which is known by the `signature` near its start or end.
    """
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise DraftwoodError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
    if path.exists() and any(each and each.exists() and path.samefile(each) for each in inputs):
        raise DraftwoodError(f"{path} is one of this command's inputs. Name another file to write.")
    if signature and path.is_file() and (size := path.stat().st_size):
        with path.open("rb") as file:
            start = file.read(_SIGNATURE_REACH)
            file.seek(max(0, size - _SIGNATURE_REACH))
            if signature not in start + file.read():
                raise DraftwoodError(f"{path} holds something else, which would be lost. Name another file to write.")


def write_atomically(path: Path, *parts: bytes | memoryview, private: bool = False) -> None:
    """Another process, or a later run after a crash, sees the old file or the new one and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".", suffix=PARTIAL) as scratch:
        written = Path(scratch, path.name)
        written.touch(0o600 if private else 0o666)
        with written.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        written.replace(path)


def write_checked(path: Path, content: bytes, key: object = None, private: bool = True) -> None:
    """`content` has the field `EMPTY_CHECKSUM`. Only its owner can read a `private` file."""
    field, view = _FIELD.search(content), memoryview(content)
    assert field
    write_atomically(path, view[: field.start(1)], _checksum(field, key), view[field.end(1) :], private=private)


def is_intact(content: bytes, key: object = None) -> bool:
    """Whether `write_checked` wrote exactly this, with this key."""
    field = _FIELD.search(content)
    return field is not None and field[1] == _checksum(field, key)


def is_damaged(content: bytes, key: object = None) -> bool:
    """For a kind of file that may also come without a checksum."""
    return _FIELD.search(content) is not None and not is_intact(content, key)


def store_record(path: Path, record: Mapping[str, Any], key: object) -> None:
    write_checked(path, json.dumps({**EMPTY_CHECKSUM, **record}).encode(), key)


def stored_record(path: Path, key: object) -> dict[str, Any] | None:
    """What `store_record` stored with this key. None if the file is missing or holds anything else."""
    with suppress(OSError):
        if is_intact(content := path.read_bytes(), key):
            return dict(json.loads(content))
    return None


def file_key(path: Path) -> list[object]:
    """Stands for a file's content in a key. A large one, such as a data set beside a model, is known by its times."""
    with suppress(OSError):
        if path.is_file() and (status := path.stat()).st_size > _LARGEST_READ:
            return [path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if path.is_file():
            return [path.name, status.st_size, zlib.crc32(path.read_bytes())]
    return []


def _checksum(field: re.Match[bytes], key: object) -> bytes:
    view, checksum = memoryview(field.string), zlib.crc32(json.dumps(key).encode())
    for part in (view[: field.start(1)], view[field.end(1) :]):
        checksum = zlib.crc32(part, checksum)
    return b"%08x" % checksum
