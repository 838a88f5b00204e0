"""A run's folder: the checkpoint while it trains, and then the drafter in its published layout.

Every write is atomic, so that saved work survives a kill or a full disk.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors.torch import save
from torch import Tensor

from draftwood.backends.torch.linear import to_torch
from draftwood.core.errors import DraftwoodError
from draftwood.core.files import EMPTY_CHECKSUM, PARTIAL, is_damaged, write_atomically, write_checked
from draftwood.weights.hub import read_json
from draftwood.weights.safetensors import file_metadata, open_tensors

STATE_FILE = "state.safetensors"
RECORD_FILE = "training.json"
LOG_FILE = "loss.csv"
CARD_FILE = "README.md"
WEIGHTS_FILE = "model.safetensors"
CURVE_FILE = "loss.png"
FORMAT_VERSION = 1  # of the record file
_LOCK_FILE = ".lock"
_REPORT_FIELDS = {"identity": dict, "budget": dict, "held_out": list}
_REMEDY = "Delete its folder to train from the start; the answers are kept."


@dataclass
class RunRecord:
    """A run's settings and progress. The field names are keys in the checkpoint."""

    identity: dict[str, Any]  # the model, settings and data; a command must match them all to resume the run
    answers: list[int]  # indices into the mixed prompts, of those that are trained on or held out
    answering_seconds: float  # spent by this run, so cached answers do not count
    step: int = 0
    seconds: float = 0.0  # of training
    log: list[list[Any]] = field(default_factory=list)  # step, seconds, loss, and the held-out loss or None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, refuse one that holds something else, and keep other runs out."""
        path = self.path
        if path.exists() and not path.is_dir():
            raise DraftwoodError(f"{path} is a file. Give --out a folder.")
        path.mkdir(parents=True, exist_ok=True)
        ours = (path / STATE_FILE).exists() or (path / RECORD_FILE).exists()
        for name in () if ours else ("config.json", WEIGHTS_FILE, CARD_FILE, LOG_FILE, CURVE_FILE):
            if (path / name).exists():
                raise DraftwoodError(f"{path} already holds a {name}. Give --out a new folder.")
        try:
            held = FileLock(path / _LOCK_FILE, timeout=0).acquire()
        except Timeout as error:
            raise DraftwoodError(f"Another run is training in {path}. Wait for it, or give another --out.") from error
        with held:
            try:
                for stale in path.glob(f".*{PARTIAL}"):
                    shutil.rmtree(stale)
                yield
            finally:
                (path / _LOCK_FILE).unlink(missing_ok=True)

    def finished(self) -> dict[str, Any] | None:
        """The report of a run that has ended."""
        if not (path := self.path / RECORD_FILE).exists():
            return None
        report = read_json(path)
        if report.get("version") != FORMAT_VERSION or not all(
            isinstance(report.get(key), kind) for key, kind in _REPORT_FIELDS.items()
        ):
            raise DraftwoodError(f"{path} is not a record of version {FORMAT_VERSION}. Give --out a new folder.")
        (self.path / STATE_FILE).unlink(missing_ok=True)
        return report

    def record(self) -> RunRecord | None:
        if not (path := self.path / STATE_FILE).exists():
            return None
        with open_tensors(path, _REMEDY) as (_, about):
            if is_damaged(path.read_bytes()):
                raise ValueError("it is damaged")
            return RunRecord(**about)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        with open_tensors(self.path / STATE_FILE, _REMEDY) as (file, _):
            for name, tensor in state.items():
                if (stored := to_torch(file.read(name))).shape != tensor.shape:
                    raise ValueError(f"{name} has the wrong shape")
                tensor.copy_(stored)

    def save_state(self, record: RunRecord, state: Mapping[str, Tensor]) -> None:
        save_tensors(self.path / STATE_FILE, state, asdict(record))
        rows = [["step", "seconds", "loss", "held_out_loss"], *record.log]
        self.write(
            LOG_FILE, "".join(",".join("" if cell is None else str(cell) for cell in row) + "\n" for row in rows)
        )

    def save_drafter(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        stored = {
            name: tensor.detach().to("cpu", torch.bfloat16 if tensor.is_floating_point() else tensor.dtype)
            for name, tensor in tensors.items()
        }
        write_file(self.path / WEIGHTS_FILE, save(stored, {"format": "pt"}))
        self.write("config.json", json.dumps(config, indent=2, sort_keys=True) + "\n")

    def finish(self, report: Mapping[str, Any], card: str) -> None:
        self.write(CARD_FILE, card)
        self.save_report(report)
        (self.path / STATE_FILE).unlink()

    def save_report(self, report: Mapping[str, Any]) -> None:
        self.write(RECORD_FILE, json.dumps({"version": FORMAT_VERSION, **report}, indent=2) + "\n")

    def write(self, name: str, text: str) -> None:
        write_file(self.path / name, text.encode(errors="backslashreplace"))


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DraftwoodError(
            f"Cannot write {path}: {error.strerror}. What was saved is intact: fix the cause, and repeat the command."
        ) from error


def write_file(path: Path, content: bytes) -> None:
    with naming_write_errors(path):
        write_atomically(path, content)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any], key: object = None) -> None:
    """With a checksum over the file and `key`."""
    flat = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with naming_write_errors(path):
        write_checked(path, save(flat, file_metadata(about) | EMPTY_CHECKSUM), key)
