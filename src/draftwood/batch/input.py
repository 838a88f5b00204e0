"""A job's input, which is read twice: first to count and identify its rows, and then to answer them."""

import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from draftwood.core.errors import DraftwoodError
from draftwood.text.prompt_files import file_rows, row_prompt
from draftwood.text.records import Row
from draftwood.text.text_files import opened

STDIN = Path("-")


class BatchInput:
    def __init__(self, path: Path, name: Path) -> None:
        self._path, self.name = path, name
        self._stamp = self._current_stamp()
        self.count = 0
        self.is_openai = False  # whether it is OpenAI's batch JSONL
        digest = hashlib.sha256()  # of the records, so that the file may be moved, or saved with other line ends
        has_prompt = False
        for row in self.rows():
            self.count += 1
            self.is_openai |= isinstance(row.record, dict) and {"custom_id", "body"} <= row.record.keys()
            digest.update(json.dumps(row.record, sort_keys=True, default=lambda _: None).encode() + b"\n")
            with suppress(DraftwoodError):
                has_prompt = has_prompt or bool(row_prompt(row))
        if not (has_prompt or self.is_openai):
            row_prompt(next(self.rows()))  # raises: the whole file has another form than we read
        self.digest = digest.hexdigest()

    def rows(self) -> Iterator[Row]:
        for row in file_rows(self._path, self.name):
            if self._current_stamp() != self._stamp:
                raise DraftwoodError(f"{self.name} changed while the job ran. Restore it, and repeat the command.")
            yield row

    def _current_stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


@contextmanager
def batch_input(path: Path) -> Iterator[BatchInput]:
    """A pipe can be read only once, so it is copied to a temporary file."""
    if path != STDIN and path.is_file():
        yield BatchInput(path, path)
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input")
        with nullcontext(sys.stdin.buffer) if path == STDIN else opened(path) as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield BatchInput(copy, Path("stdin") if path == STDIN else path)
