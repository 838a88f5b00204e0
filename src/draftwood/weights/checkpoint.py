"""A model's files, with any adapter, and the digests that say which weights a stored result belongs to.

A digest depends on the files' content, and not on their place or times.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from draftwood.core.errors import DraftwoodError
from draftwood.weights.hub import ADAPTER_CONFIG, WEIGHT_ENTRIES, Repository, read_json
from draftwood.weights.lora import LoraAdapter
from draftwood.weights.source import TensorFile, WeightSource, open_tensor_file

_CONFIG_FILES = ("config.json", "hf_quant_config.json", "quantize_config.json", "quantization_config.json")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class Checkpoint(Repository):
    config_name = "config.json"  # for messages
    owns_folder = True  # whether the other files in its folder, such as a tokenizer, are this model's
    encodings: Mapping[str, str] = {}  # by tensor, if they differ from one to the next
    adapter: LoraAdapter | None = None

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        super().__init__(name, revision)
        if not (self.folder / "config.json").is_file():
            raise DraftwoodError(
                f"{self.name} has no config.json. Give a model in the Hugging Face format, or name a GGUF file in it, "
                "as in 'org/repo:Q4_K_M'."
            )
        self.config = read_json(self.folder / "config.json")

    def weight_files(self) -> list[Path]:
        if (named := self.config.get("transformers_weights")) not in (None, *WEIGHT_ENTRIES):
            raise DraftwoodError(
                f"The config.json of {self.name} sets transformers_weights to {named!r}, which Draftwood does not "
                "follow. Load the model with transformers, and save it again."
            )
        if not (found := self.fetch_weights()):
            raise DraftwoodError(f"{self.name} has no model.safetensors. Give a model with Hugging Face weights.")
        for path in found:
            if not path.is_file():
                raise DraftwoodError(f"The weights file {path} is missing. Download the model again.")
        return found

    def open_weights(self, path: Path) -> TensorFile:
        return open_tensor_file(path)

    def tensors(self) -> WeightSource:
        """The model's own, without its adapter's."""
        return WeightSource(self.name, self.weight_files(), self.config_name, self.open_weights)

    def generation_config(self) -> tuple[dict[str, Any], str]:
        """Its settings, and where they come from."""
        path = self.folder / "generation_config.json"
        if self.adapter and self.adapter.files and (self.adapter.files.folder / path.name).is_file():
            path = self.adapter.files.folder / path.name
        path = path if path.is_file() else self.folder / "config.json"  # where older models keep them
        return read_json(path), str(path)

    def all_weight_files(self) -> list[Path]:
        """The model's weight files, and its adapter's."""
        return self.weight_files() + ([self.adapter.path] if self.adapter and self.adapter.path else [])

    def fingerprint(self) -> str:
        """Like `sampled_digest`, but with the samples that stored training states were identified by."""
        samples = hashlib.sha256()
        for path in self.all_weight_files():
            with path.open("rb") as file:
                for place in range(_SAMPLES):
                    file.seek(path.stat().st_size * place // _SAMPLES)
                    samples.update(file.read(_SAMPLE_BYTES))
        return samples.hexdigest()[:24]


def defining_files(checkpoint: Checkpoint) -> list[Path]:
    """All that decide the model's logits: its weights and config, and its adapter's."""
    weights = checkpoint.all_weight_files()
    configs = [checkpoint.folder / name for name in _CONFIG_FILES if checkpoint.owns_folder]
    if checkpoint.adapter and checkpoint.adapter.path:
        configs.append(checkpoint.adapter.path.with_name(ADAPTER_CONFIG))
    return weights + [path for path in configs if path.is_file()]


def whole_digest(paths: Iterable[Path]) -> str:
    """It reads every byte, which takes about a second for each gigabyte."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]


def sampled_digest(paths: Iterable[Path]) -> str:
    """It reads a megabyte from all over each file, which is quick enough for every start, and shows any training."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:24]
