"""Where Draftwood keeps what it makes, and how it writes it."""

import os
import tempfile
from pathlib import Path

import platformdirs

PARTIAL = ".partial"  # ends the name of a folder in which a file is being written


def cache_folder() -> Path:
    return Path(os.environ.get("DRAFTWOOD_CACHE") or platformdirs.user_cache_dir("draftwood"))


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
