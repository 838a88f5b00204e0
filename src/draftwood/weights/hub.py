"""Finding a model's or an adapter's files, in a folder or on the Hugging Face Hub. Cached files need no network."""

import glob
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub  # it imports its parts on first use

from draftwood.core.errors import DraftwoodError, brief
from draftwood.core.files import expanded

SCORER_FILE = "taps.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MASK_EMBEDDING_FILE = "mask_embedding.pt"  # of some block drafters
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", SCORER_FILE]
_SMALL_FILES += [MASK_EMBEDDING_FILE]
# In order of preference. Some repositories hold the same weights again under other names.
_WEIGHT_FILES = (["model*.safetensors"], ["pytorch_model*.bin"])
_SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
WEIGHT_ENTRIES = [name + suffix for name in _SINGLE_FILES for suffix in ("", ".index.json")]
REPLY_SECONDS = 1.5  # how long a download that is optional waits for the hub's first reply


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DraftwoodError(f"Cannot read {path}: {brief(error)}. Repair it, or download it again.") from error
    if not isinstance(content, dict):
        raise DraftwoodError(f"{path} should hold a JSON object. Repair it, or download it again.")
    return content


def local_folder(name: str | os.PathLike[str]) -> Path | None:
    """None if the name may be a hub id. A path that leads to no folder is refused."""
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise DraftwoodError(f"A model is named by a hub id or a folder, not by {name!r}.")
    name = os.fspath(name)
    if os.path.isdir(path := expanded(name)):  # noqa: PTH112 - Path's version raises for a name that is too long
        return path
    if os.path.exists(path) or name.startswith((".", "/", "~")):  # noqa: PTH110
        raise DraftwoodError(
            f"{name!r} is not a folder or a GGUF file. Give one of those, or a hub id like 'org/name'."
        )
    return None


class Repository:
    """A folder, or the cached snapshot of a hub id. Weights are fetched only when asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        folder = local_folder(name)
        self.name = os.fspath(name)
        self.local = folder is not None
        self._revision = revision
        self.folder = folder or self._fetch_small_files()

    def has_any(self, names: Sequence[str], patterns: list[str] = _SMALL_FILES) -> bool:
        """Another program may have cached the model without these, so the hub is asked before the answer is no."""
        if not self.local and not any((self.folder / name).is_file() for name in names):
            self._download(patterns, commit=self.folder.name)
        return any((self.folder / name).is_file() for name in names)

    def fetch_weights(self) -> list[Path]:
        """`weights_in` the folder, after downloading what it lacks."""
        found = weights_in(self.folder)
        for patterns in _WEIGHT_FILES:
            if not self.local and not _is_complete(found):
                self.folder = self._download(_SMALL_FILES + patterns)
                found = weights_in(self.folder)
            if not self.local and found and not _is_complete(found):  # its index lists shards with other names
                self.folder = self._download(_SMALL_FILES + [glob.escape(path.name) for path in found])
                found = weights_in(self.folder)
        return found

    def _fetch_small_files(self) -> Path:
        if (folder := _cached_folder(self.name, self._revision)) is None:
            return self._download(_SMALL_FILES)
        # A snapshot with no weights may lack other files too.
        if not weights_in(folder) and not (folder / ADAPTER_WEIGHTS[0]).is_file():
            with suppress(DraftwoodError):
                return self._download(_SMALL_FILES)
        return folder

    def _download(self, patterns: list[str], commit: str | None = None) -> Path:
        """From the cache alone if the hub is silent. The list of a commit's files is cached, so that needs no reply."""
        silence = None if commit else hub_silence(self.name)
        try:
            return Path(
                _snapshot(self.name, patterns, revision=commit or self._revision, local_files_only=bool(silence))
            )
        except Exception as error:  # the hub's client passes on its HTTP library's errors as they are
            raise cannot_fetch(self.name, silence or error) from error


class DownloadSizes:
    """Asks the hub about optional models. If it does not reply quickly, it is not asked again."""

    def __init__(self) -> None:
        self._silence: TimeoutError | None = None

    def size(self, name: str) -> int:
        """The bytes that loading this model would download. Raises if it cannot be had."""
        folder = local_folder(name) or _cached_folder(name)
        if folder and _is_complete(weights_in(folder)):
            return 0
        self._silence = self._silence or hub_silence(name, REPLY_SECONDS)
        if self._silence:
            raise cannot_fetch(name, self._silence)
        try:
            # Unlike a download, this fails at once if the model is gated or the hub has a fault.
            huggingface_hub.get_hf_file_metadata(_config_url(name), timeout=REPLY_SECONDS)
            files = _snapshot(name, _SMALL_FILES + _WEIGHT_FILES[0], dry_run=True)
        except Exception as error:
            raise cannot_fetch(name, error) from error
        return sum(file.file_size or 0 for file in files if file.will_download)


def hub_silence(name: str, seconds: float | None = None) -> TimeoutError | None:
    """The error, if the hub does not reply within `seconds`, or by default the client's HF_HUB_ETAG_TIMEOUT.

    The client's first request for a repository has no timeout, so it would wait for a silent hub for ever.
    """
    from huggingface_hub import constants, get_session

    seconds = seconds or constants.HF_HUB_ETAG_TIMEOUT
    started = time.monotonic()
    try:
        get_session().head(_config_url(name), timeout=seconds, follow_redirects=False)
    except Exception:  # a timeout's type depends on the client's HTTP library. The next request reports other errors.
        if time.monotonic() - started >= seconds:
            return TimeoutError(f"no reply within {seconds} seconds")
    return None


def _config_url(name: str) -> str:
    return huggingface_hub.hf_hub_url(name, "config.json")


def _snapshot(name: str, patterns: list[str], **options: Any) -> Any:
    """Fetches the matching files, but none in a subfolder."""
    return huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*", **options)


def _cached_folder(name: str, revision: str | None = None) -> Path | None:
    """The cached snapshot that has a config. It may lack other files, since programs fetch only what they need."""
    with suppress(OSError, ValueError):
        for config in ("config.json", ADAPTER_CONFIG):
            if isinstance(path := huggingface_hub.try_to_load_from_cache(name, config, revision=revision), str):
                return Path(path).parent
    return None


def weights_in(folder: Path) -> list[Path]:
    """The files of the best format present, some of which may still be missing."""
    listed: list[Path] = []
    for single in _SINGLE_FILES:
        if (folder / single).is_file():
            return [folder / single]
        if (index := folder / f"{single}.index.json").is_file():
            shards = read_json(index).get("weight_map")
            if not isinstance(shards, dict):
                raise DraftwoodError(f"{index} has no weight_map. Download the model again.")
            paths = sorted({folder / Path(str(shard)).name for shard in shards.values()})
            if all(path.is_file() for path in paths):
                return paths
            listed = listed or paths
    return listed


def _is_complete(weights: list[Path]) -> bool:
    return bool(weights) and all(path.is_file() for path in weights)


def cannot_fetch(name: str, error: Exception) -> DraftwoodError:
    return DraftwoodError(f"Cannot fetch {name!r}: {_explain(error)}")


def _explain(error: Exception) -> str:
    from huggingface_hub import errors as hub_errors

    cause = error.__cause__ or error
    if isinstance(error, hub_errors.HFValidationError):
        return "it is neither a folder nor a hub id like 'org/name'. Check the name."
    if isinstance(error, hub_errors.GatedRepoError):
        return "it is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    if isinstance(cause, hub_errors.OfflineModeIsEnabled):
        return "it is not cached and HF_HUB_OFFLINE is set. Unset that, or give a local folder."
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(error, hub_errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return "no such folder, and the hub has no such model for you. Check the name; if private, run `hf auth login`."
    if isinstance(error, OSError) and error.errno:
        return f"{brief(error)}. Check the free space and permissions of the hub's cache (HF_HOME)."
    return (
        f"it is not cached and the hub cannot be reached ({brief(cause)}). Check the network, or give a local folder."
    )
