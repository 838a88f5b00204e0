"""A job's output file, and the state file beside it.

The output alone says which rows are done, so the two cannot disagree after a kill. The state says what the answers
were made from, and is written before the first of them.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from draftwood.core.errors import DraftwoodError
from draftwood.core.files import write_atomically

FORMAT_VERSION = 1
OPENAI_ID = "batch_req_"  # followed by the row's index
_DIGESTS = {"input": "other prompts", "model": "another model or adapter", "chat_template": "another chat template"}


def state_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.state")


class Results:
    def __init__(self, out: Path, file: BinaryIO, count: int, identity: Mapping[str, Any]) -> None:
        self._out, self._file = out, file
        self._finished = bytearray(count)
        self.done = self.failed = 0  # rows
        self.started = datetime.now()  # a chat template that writes the date gets the same one in every run
        identity = json.loads(json.dumps(identity))
        if out.stat().st_size:
            self._require_same(identity)
            self._resume()
        else:
            state = {"version": FORMAT_VERSION, "started": self.started.isoformat(), "identity": identity}
            write_atomically(state_path(out), json.dumps(state, indent=2).encode())

    def __contains__(self, index: int) -> bool:
        return bool(self._finished[index])

    def add(self, line: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        self._count(line)

    def _count(self, line: Mapping[str, Any]) -> None:
        index = line["index"] if "index" in line else int(line["id"].removeprefix(OPENAI_ID))
        if index < 0 or index in self:
            raise ValueError
        self._finished[index] = True
        self.done += 1
        self.failed += bool(line.get("error"))

    def _require_same(self, identity: Mapping[str, Any]) -> None:
        path, remedy = state_path(self._out), "Give another --out, or delete that file to start again."
        try:
            state = json.loads(path.read_bytes())
            if (version := state["version"]) == FORMAT_VERSION:
                stored, self.started = dict(state["identity"]), datetime.fromisoformat(state["started"])
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            cause = "is missing" if isinstance(error, FileNotFoundError) else "is damaged"
            raise DraftwoodError(
                f"{self._out} is not empty, and {path.name}, which says what made it, {cause}. {remedy}"
            ) from error
        if version != FORMAT_VERSION:
            raise DraftwoodError(f"{path} has the version {version!r}, which needs a newer Draftwood. Upgrade it.")
        for name in {**identity, **stored}:
            if stored.get(name) != identity.get(name):
                was = _DIGESTS.get(name) or f"{name} {_shown(stored.get(name))} and not {_shown(identity.get(name))}"
                raise DraftwoodError(f"{self._out} has answers from a run with {was}. Repeat its command. {remedy}")

    def _resume(self) -> None:
        """A last line that a kill cut short is removed."""
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            try:
                if text.strip():
                    self._count(json.loads(text))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                if text.endswith(b"\n"):
                    raise DraftwoodError(
                        f"{self._out}, line {number}: not an answer of this job, or a second one for its row. "
                        "Delete that line, and repeat the command."
                    ) from error
                self._file.truncate(self._out.stat().st_size - len(text))
                return
            if not text.endswith(b"\n"):
                self._file.write(b"\n")
                return


def _shown(setting: object) -> str:
    return "unset" if setting is None else json.dumps(setting)[:80]


@contextmanager
def open_results(out: Path, count: int, identity: Mapping[str, Any]) -> Iterator[Results]:
    """`identity` is all that the answers depend on. Other runs are kept out meanwhile."""
    if out.exists() and not out.is_file():
        raise DraftwoodError(f"{out} is not a regular file, so a job could not continue from it. Give --out one.")
    lock = out.resolve().with_name(f".{out.resolve().name}.lock")
    try:
        held = FileLock(lock, timeout=0).acquire()
    except Timeout as error:
        raise DraftwoodError(f"Another job is writing {out}. Wait for it, or give another --out.") from error
    try:
        with held, out.open("a+b") as file:
            yield Results(out, file, count, identity)
    finally:
        lock.unlink(missing_ok=True)
