"""TAPS scorers on disk."""

import hashlib
import json
import logging
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from safetensors.numpy import save

from draftwood.core.errors import DraftwoodError
from draftwood.core.files import EMPTY_CHECKSUM, cache_folder, expanded, is_damaged, write_checked
from draftwood.drafters.base import Drafter
from draftwood.methods.taps.scorer import Scorer, scorer_shapes
from draftwood.models.language_model import LanguageModel
from draftwood.weights.checkpoint import defining_files, sampled_digest
from draftwood.weights.hub import SCORER_FILE, weights_in
from draftwood.weights.safetensors import file_metadata, open_tensors

log = logging.getLogger("draftwood")


def scorer_file(location: str | Path) -> Path:
    path = expanded(location)
    return path if path.suffix == ".safetensors" else path / SCORER_FILE


def default_scorer_file(target: LanguageModel, drafter: Drafter) -> Path:
    """Where training puts a scorer unless told otherwise, so that `taps` finds it with no setting."""
    names = [
        str(Path(name).resolve()) if Path(name).is_dir() or name.endswith(".gguf") else name
        for name in (target.name, drafter.name)
    ]
    return cache_folder() / "scorers" / f"{hashlib.sha256(json.dumps(names).encode()).hexdigest()[:20]}.safetensors"


def weight_digests(target: LanguageModel, drafter: Drafter) -> dict[str, str]:
    """A drafter with no files is known by its name. A model that the caller has loaded is left out."""
    folder = drafter.checkpoint_folder
    file = expanded(drafter.name)
    files = {
        "model": defining_files(target.checkpoint) if target.checkpoint else [],
        "drafter": [*weights_in(folder), folder / "config.json"] if folder else [file] * (file.suffix == ".gguf"),
    }
    digests = {name: sampled_digest(filter(Path.is_file, paths)) for name, paths in files.items() if paths}
    return {"drafter": drafter.name} | digests


def require_replaceable(path: Path) -> None:
    """A new scorer may take the place of an old one, and of nothing else, such as a model's weights."""
    if not path.is_file():
        return
    try:
        with open_tensors(path, "") as (file, _):
            is_scorer = file.shapes.keys() <= scorer_shapes(1, 1).keys()
    except DraftwoodError:
        is_scorer = False
    if not is_scorer:
        raise DraftwoodError(f"{path} is not a scorer, and would be overwritten. Name another file.")


def save_scorer(path: Path, tensors: Mapping[str, ArrayLike], about: Mapping[str, object]) -> None:
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    write_checked(path, save(arrays, file_metadata(about) | EMPTY_CHECKSUM), private=cache_folder() in path.parents)


def load_scorer(given: str | None, target: LanguageModel, drafter: Drafter) -> Scorer:
    """The one that was named, else one trained on this machine, else the one in the drafter's folder."""
    folder = drafter.checkpoint_folder
    usual = [default_scorer_file(target, drafter), *([folder / SCORER_FILE] if folder else [])]
    adapter = target.checkpoint and target.checkpoint.adapter
    lora = ["--lora", adapter.name] if adapter and adapter.name != target.name else []
    command = shlex.join(["draftwood", "train", "taps", target.name, "--drafter", drafter.name, *lora])
    path = next((path for path in ([scorer_file(given)] if given else usual) if path.is_file()), None)
    if path is None:
        where = f"at {given}" if given else "for this model and drafter"
        raise DraftwoodError(f"taps needs a scorer, and there is none {where}. Make one with `{command}`.")
    shapes = scorer_shapes(target.config.hidden_size, drafter.hidden_size)
    with open_tensors(path, f"Make one with `{command}`.", called=f"the scorer {path}") as (file, about):
        if not given and path == usual[0]:
            _check_cached(path, about, weight_digests(target, drafter))
        tensors = {name: file.read(name).numpy().astype(np.float32) for name in file.shapes}
        if {name: each.shape for name, each in tensors.items()} != shapes:
            raise ValueError("it was made for another model or drafter")
    return Scorer(tensors, target.backend, target.embedding)


def _check_cached(path: Path, about: Mapping[str, Any], weights: Mapping[str, str]) -> None:
    """The cache finds a scorer by two names, under which the weights may have changed."""
    if is_damaged(path.read_bytes()):
        raise ValueError("it is damaged")
    if "weights" not in about:
        log.info("The scorer %s does not record its weights. If they have changed, train it again.", path)
    for name, digest in about.get("weights", {}).items():
        if weights.get(name, digest) != digest:
            raise ValueError(f"it was fitted to other weights of the {name}, so it is used only if named by scorer=")
