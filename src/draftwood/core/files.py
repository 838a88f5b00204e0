"""Where Draftwood keeps what it makes, and how it writes it."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("DRAFTWOOD_CACHE") or platformdirs.user_cache_dir("draftwood"))


def write_atomically(path: Path, content: bytes) -> None:
    """Another process, or a later run after a crash, sees the old file or the new one and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        written = Path(scratch, path.name)
        written.write_bytes(content)
        written.replace(path)
