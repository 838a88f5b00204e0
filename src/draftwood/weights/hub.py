"""Finding a checkpoint's files, in a folder or on the Hugging Face Hub. Cached files need no network."""

import hashlib
import json
import os
import queue
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub  # it imports its parts on first use

from draftwood.core.errors import DraftwoodError, brief
from draftwood.core.files import expanded
from draftwood.weights.safetensors import SafetensorsFile

if TYPE_CHECKING:
    from draftwood.weights.lora import LoraAdapter
    from draftwood.weights.source import TensorFile

SCORER_FILE = "taps.safetensors"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
MASK_EMBEDDING_FILE = "mask_embedding.pt"  # of some block drafters
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", SCORER_FILE]
_SMALL_FILES += [MASK_EMBEDDING_FILE]
# In order of preference. Some repositories hold the same weights again under other names.
_WEIGHT_FILES = (["model*.safetensors"], ["pytorch_model*.bin"])
_SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
WEIGHT_ENTRIES = [name + suffix for name in _SINGLE_FILES for suffix in ("", ".index.json")]
_REPLY_SECONDS = 1.5  # how long a download that is optional waits for the hub's first reply
_SAMPLES, _SAMPLE_BYTES = 256, 4096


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
        self.name, self.local, self._revision = os.fspath(name), folder is not None, revision
        self.folder = folder or self._fetch_small_files()

    def has_any(self, names: Sequence[str], patterns: list[str] = _SMALL_FILES) -> bool:
        """Another program may have cached the model without these, so the hub is asked before the answer is no."""
        if not self.local and not any((self.folder / name).is_file() for name in names):
            self._download(patterns, revision=self.folder.name)
        return any((self.folder / name).is_file() for name in names)

    def open_weights(self, path: Path) -> "TensorFile":
        if path.suffix == ".safetensors":
            return SafetensorsFile(path)
        from draftwood.weights.pickles import PickleFile  # imports PyTorch

        return PickleFile(path)

    def _fetch_small_files(self) -> Path:
        if (folder := _cached_folder(self.name, self._revision)) is None:
            return self._download(_SMALL_FILES)
        # A snapshot with no weights may lack other files too.
        if not weights_in(folder) and not (folder / ADAPTER_WEIGHTS[0]).is_file():
            with suppress(DraftwoodError):
                return self._download(_SMALL_FILES)
        return folder

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=revision or self._revision, allow_patterns=patterns, ignore_patterns="*/*"
                )
            )
        except Exception as error:  # the hub's client passes on its HTTP library's errors as they are
            raise cannot_fetch(self.name, error) from error


class Checkpoint(Repository):
    """A model's files."""

    config_name = "config.json"  # for messages
    owns_folder = True  # whether the other files in its folder, such as a tokenizer, are this model's
    encodings: Mapping[str, str] = {}  # by tensor, if they differ from one to the next
    adapter: "LoraAdapter | None" = None

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        super().__init__(name, revision)
        if not (self.folder / "config.json").is_file():
            raise DraftwoodError(
                f"{self.name} has no config.json. Give a model in the Hugging Face format, or name a GGUF file in it, "
                "as in 'org/repo:Q4_K_M'."
            )
        self.config = read_json(self.folder / "config.json")

    def weight_files(self) -> list[Path]:
        found = weights_in(self.folder)
        for patterns in _WEIGHT_FILES:
            if not self.local and not (found and all(path.is_file() for path in found)):
                self.folder = self._download(_SMALL_FILES + patterns)
                found = weights_in(self.folder)
        if not found:
            raise DraftwoodError(f"{self.name} has no model.safetensors. Give a model with Hugging Face weights.")
        for path in found:
            if not path.is_file():
                raise DraftwoodError(f"The weights file {path} is missing. Download the model again.")
        return found

    def generation_config(self) -> tuple[dict[str, Any], str]:
        """Its settings, and where they come from."""
        path = self.folder / "generation_config.json"
        if self.adapter and (self.adapter.files.folder / path.name).is_file():
            path = self.adapter.files.folder / path.name
        path = path if path.is_file() else self.folder / "config.json"  # where older models keep them
        return read_json(path), str(path)

    def all_weight_files(self) -> list[Path]:
        """The model's weight files, and its adapter's."""
        return self.weight_files() + ([self.adapter.path] if self.adapter and self.adapter.path else [])

    def fingerprint(self) -> str:
        """A hash of samples from all over the weights. It changes with training, and not with copying."""
        samples = hashlib.sha256()
        for path in self.all_weight_files():
            with path.open("rb") as file:
                for place in range(_SAMPLES):
                    file.seek(path.stat().st_size * place // _SAMPLES)
                    samples.update(file.read(_SAMPLE_BYTES))
        return samples.hexdigest()[:24]


class DownloadSizes:
    """Asks the hub about optional models. If it does not reply quickly, it is not asked again."""

    def __init__(self) -> None:
        self._unreachable: Exception | None = None

    def size(self, name: str) -> int:
        """The bytes that loading this model would download. Raises if it cannot be had."""
        folder = local_folder(name) or _cached_folder(name)
        if folder and (weights := weights_in(folder)) and all(path.is_file() for path in weights):
            return 0
        try:
            self._require_reply(name)
            files = huggingface_hub.snapshot_download(
                name, allow_patterns=_SMALL_FILES + _WEIGHT_FILES[0], ignore_patterns="*/*", dry_run=True
            )
        except Exception as error:
            raise cannot_fetch(name, error) from error
        return sum(file.file_size or 0 for file in files if file.will_download)

    def _require_reply(self, name: str) -> None:
        """In a thread, since the client's timeouts cover neither a name lookup nor its own retries."""
        replies = queue.SimpleQueue[Exception | None]()

        def ask() -> None:
            try:
                huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))
                replies.put(None)
            except Exception as error:
                replies.put(error)

        if not (error := self._unreachable):
            threading.Thread(target=ask, daemon=True).start()
            try:
                error = replies.get(timeout=_REPLY_SECONDS)
            except queue.Empty:
                error = self._unreachable = TimeoutError(f"no reply within {_REPLY_SECONDS} seconds")
        if error:
            raise error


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
