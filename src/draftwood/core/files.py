"""Where Draftwood keeps what it makes, and how it writes it."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from draftwood.core.errors import DraftwoodError

PARTIAL = ".partial"  # ends the name of a folder in which a file is being written


def expanded(path: str | Path) -> Path:
    """With the home folder for a leading ~, which a shell leaves alone in `--out=~/here`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's version raises for an unknown user


def cache_folder() -> Path:
    return expanded(os.environ.get("DRAFTWOOD_CACHE") or platformdirs.user_cache_dir("draftwood"))


def require_writable(path: Path | None, inputs: Iterable[Path | None] = ()) -> None:
    """Checked before long work, so that neither its result nor one of its `inputs` is lost."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise DraftwoodError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
    if path.exists() and any(each and each.exists() and path.samefile(each) for each in inputs):
        raise DraftwoodError(f"{path} is one of this command's inputs. Name another file to write.")


def write_atomically(path: Path, content: bytes) -> None:
    """Another process, or a later run after a crash, sees the old file or the new one and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".", suffix=PARTIAL) as scratch:
        written = Path(scratch, path.name)
        with written.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        written.replace(path)
