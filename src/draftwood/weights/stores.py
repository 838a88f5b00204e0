"""The models that Ollama and LM Studio have installed. Their files are read in place, and nothing is written there."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from draftwood.core.errors import DraftwoodError, brief
from draftwood.weights.hub import read_json

OLLAMA, LM_STUDIO = "ollama:", "lmstudio:"
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # of Ollama's Linux service
_DEFAULTS = ("registry.ollama.ai", "library")  # the host and the namespace
_PART = re.compile(r"\w[\w.:-]{0,350}")  # of a name, which therefore cannot lead out of a store
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_MEDIA_TYPE = "application/vnd.ollama.image."
_MAX_TEXT = 2**24  # bytes


class OllamaModel(NamedTuple):
    name: str
    layers: dict[str, list[Path]]  # its blobs, by the end of their media type, such as "model" or "system"

    def text(self, kind: str) -> str:
        """Empty if it has no such layer."""
        if not (paths := self.layers.get(kind)):
            return ""
        try:
            if paths[-1].stat().st_size > _MAX_TEXT:
                raise ValueError(f"it is over the limit of {_MAX_TEXT >> 20} MiB")
            return paths[-1].read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise DraftwoodError(f"Cannot read the {kind} of {self.name}: {brief(error)}. Pull it again.") from error


def _ollama_stores() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS"):
        return [Path(given).expanduser()]
    return [Path.home() / ".ollama" / "models", _SERVICE_STORE]


def _manifests() -> Iterator[tuple[str, Path]]:
    """Each installed model's shortest name, and its manifest."""
    for store in _ollama_stores():
        with suppress(OSError):  # the service's store may be closed to this user
            for path in sorted(store.glob("manifests/*/*/*/*")):
                if all(map(_PART.fullmatch, path.parts[-4:])) and path.is_file():
                    yield _short_name(*path.parts[-4:]), path


def _short_name(host: str, namespace: str, model: str, tag: str) -> str:
    place = [host, namespace] if host.lower() != _DEFAULTS[0] else [namespace] * (namespace.lower() != _DEFAULTS[1])
    return f"{OLLAMA}{'/'.join([*place, model])}:{tag}"


def ollama_names() -> list[str]:
    return list(dict(_manifests()))


def ollama_model(name: str) -> OllamaModel:
    """`name` is ollama:[[HOST/]NAMESPACE/]MODEL[:TAG]. As in Ollama, case does not matter."""
    *place, last = name.removeprefix(OLLAMA).split("/")
    model, _, tag = last.partition(":")
    parts = [*_DEFAULTS[: 2 - len(place)], *place, model, tag or "latest"]
    if len(place) > 2 or not all(map(_PART.fullmatch, parts)):
        raise DraftwoodError(f"{name!r} is no name of an Ollama model, which is like 'ollama:qwen3:8b'.")
    wanted = _short_name(*parts)
    if not (found := [path for each, path in _manifests() if each.lower() == wanted.lower()]):
        raise DraftwoodError(
            f"{wanted} is not in {' or '.join(map(str, _ollama_stores()))}. Run `ollama pull "
            f"{wanted.removeprefix(OLLAMA)}`, or set OLLAMA_MODELS. `draftwood list` shows what is installed."
        )
    return OllamaModel(name, _layers(name, found[0]))


def _layers(name: str, manifest: Path) -> dict[str, list[Path]]:
    listed = read_json(manifest).get("layers")
    layers: dict[str, list[Path]] = {}
    for layer in listed if isinstance(listed, list) else [None]:
        if not (digest := isinstance(layer, dict) and _DIGEST.fullmatch(str(layer.get("digest")))):
            raise DraftwoodError(f"{manifest} has a layer with no valid digest. Pull {name} again.")
        kind = str(layer.get("mediaType")).removeprefix(_MEDIA_TYPE)
        layers.setdefault(kind, []).append(manifest.parents[4] / "blobs" / f"sha256-{digest[1]}")
    if "model" not in layers:
        raise DraftwoodError(f"{name} has no GGUF file: it runs in Ollama's cloud, or is stored in another format.")
    return layers


def lm_studio_folder() -> Path:
    home = Path.home()
    choices = [home / ".lmstudio", home / ".cache" / "lm-studio"]
    with suppress(OSError, ValueError):
        if pointed := (home / ".lmstudio-home-pointer").read_text("utf-8-sig").strip():
            choices = [Path(pointed)]
    own = next(filter(Path.is_dir, choices), choices[0])
    moved = read_json(own / "settings.json").get("downloadsFolder") if (own / "settings.json").is_file() else None
    return Path(moved).expanduser() if moved and isinstance(moved, str) else own / "models"


def lm_studio_path(name: str) -> str:
    """The folder of lmstudio:PUBLISHER/REPOSITORY, with any tag still after it."""
    place, colon, tag = name.removeprefix(LM_STUDIO).partition(":")
    if len(parts := place.split("/")) != 2 or not all(map(_PART.fullmatch, parts)):
        raise DraftwoodError(f"{name!r} is no name of an LM Studio model, which is like 'lmstudio:publisher/name'.")
    if not (folder := lm_studio_folder().joinpath(*parts)).is_dir():
        raise DraftwoodError(f"LM Studio has no {place} in {lm_studio_folder()}. `draftwood list` shows its models.")
    return f"{folder}{colon}{tag}"
