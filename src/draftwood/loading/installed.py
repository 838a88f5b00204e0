"""The models on this machine: in the hub's cache, Ollama's store and LM Studio's folder. No weights are read."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from draftwood.core.errors import DraftwoodError, warn
from draftwood.weights.gguf import GgufFile
from draftwood.weights.gguf_location import gguf_models
from draftwood.weights.hub import read_json, weights_in
from draftwood.weights.stores import LM_STUDIO, lm_studio_folder, ollama_model, ollama_names


class Installed(NamedTuple):
    name: str  # by which to load it
    size: int  # of its weights, in bytes
    type: str


def installed_models() -> list[Installed]:
    return [*_in_hub_cache(), *_in_ollama(), *_in_lm_studio()]


def _in_hub_cache() -> Iterator[Installed]:
    for repository in sorted(Path(huggingface_hub.constants.HF_HUB_CACHE).glob("models--*")):
        with suppress(OSError):  # a name loads the main branch, so other snapshots are left out
            snapshot = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
            yield from _in_folder(repository.name.removeprefix("models--").replace("--", "/"), snapshot)


def _in_ollama() -> Iterator[Installed]:
    for name in ollama_names():
        try:
            yield from _gguf(name, ollama_model(name).layers["model"], "")
        except DraftwoodError as error:
            warn(str(error))


def _in_lm_studio() -> Iterator[Installed]:
    for folder in sorted(lm_studio_folder().glob("[!.]*/[!.]*/")):
        yield from _in_folder(f"{LM_STUDIO}{folder.parent.name}/{folder.name}", folder)


def _in_folder(name: str, folder: Path) -> Iterator[Installed]:
    try:
        for tag, parts in gguf_models(folder).items():
            yield from _gguf(f"{name}:{tag}", parts, "" if tag.endswith(".gguf") else tag)
        if (folder / "config.json").is_file() and (size := _size(weights_in(folder))):
            config = read_json(folder / "config.json")
            quantized = config.get("quantization_config")
            method = quantized.get("quant_method", "quantized") if isinstance(quantized, dict) else None
            yield Installed(name, size, str(method or config.get("dtype") or config.get("torch_dtype") or "float32"))
    except DraftwoodError as error:
        warn(f"{name}: {error}")


def _gguf(name: str, parts: Sequence[Path], type: str) -> Iterator[Installed]:
    """Unless its name tells its type, that is the one that holds the most bytes."""
    if not (size := _size(parts)):
        return
    if not type:
        tensors = [each for part in parts for each in GgufFile(part).tensors.values()]
        encodings = {each.encoding for each in tensors}
        type = max(encodings, key=lambda kind: sum(each.size for each in tensors if each.encoding == kind), default="")
    yield Installed(name, size, type)


def _size(files: Sequence[Path]) -> int:
    """0 if any is missing."""
    return sum(path.stat().st_size for path in files) if all(map(Path.is_file, files)) else 0
