"""Results that only PyTorch or transformers can give, without the seconds that it takes to import them.

The function runs once, in a child process, and its result is kept in Draftwood's cache folder.
"""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from draftwood.core.errors import brief, warn
from draftwood.core.files import cache_folder, store_record, stored_record

FORMAT_VERSION = 2
_CHILD = """
import json, runpy, sys
file, name, arguments, hidden = json.load(sys.stdin)
sys.modules.update(dict.fromkeys(hidden))
print("\\n" + json.dumps(runpy.run_path(file)[name](*arguments)))
"""


def cached_call(
    function: Callable[..., Any], arguments: Sequence[Any], libraries: Sequence[str], inputs: object = None
) -> Any:
    """`function(*arguments)`, where both the arguments and the result are JSON values. A result of None is not kept.

    `inputs` stands for whatever else decides the result, such as files. When it or a version of `libraries` changes,
    or the stored result is damaged, that is replaced. The function's file must not import Draftwood.
    """
    source = Path(function.__code__.co_filename).read_text("utf-8")
    key = [FORMAT_VERSION, function.__name__, source, arguments, inputs, *map(library_version, libraries)]
    path = cache_folder() / "resolved" / f"{function.__name__}-{_digest(arguments)}.json"
    if stored := stored_record(path, key):
        return stored["result"]
    result = function(*arguments) if sys.modules.get("torch") else _call_in_child(function, arguments, libraries)
    try:
        if result is not None:
            store_record(path, {"version": FORMAT_VERSION, "result": result}, key)
    except OSError as error:
        warn(f"Cannot store {path} ({brief(error)}), so every start is slow. Set DRAFTWOOD_CACHE to a writable folder.")
    return result


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def library_version(library: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(library)
    return None


def _call_in_child(function: Callable[..., Any], arguments: Sequence[Any], libraries: Sequence[str]) -> Any:
    hidden = [] if "torch" in libraries else ["torch"]  # transformers imports it if it can, which doubles the wait
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD],
            input=json.dumps([function.__code__.co_filename, function.__name__, arguments, hidden]).encode(),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(os.fspath(path) for path in sys.path if path)},
            capture_output=True,
            check=True,
        )
        return json.loads(child.stdout.splitlines()[-1])
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError):
        return function(*arguments)  # if the function itself failed, this raises its error
