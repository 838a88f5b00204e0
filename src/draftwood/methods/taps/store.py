"""TAPS scorers on disk."""

import hashlib
import json
import shlex
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from safetensors.numpy import save

from draftwood.core.drafting import Drafter
from draftwood.core.errors import DraftwoodError
from draftwood.core.files import cache_folder, expanded, write_atomically
from draftwood.methods.taps.scorer import Scorer, scorer_shapes
from draftwood.models.language_model import LanguageModel
from draftwood.weights.hub import SCORER_FILE
from draftwood.weights.tensor_files import file_metadata, open_tensors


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
    write_atomically(path, save(arrays, file_metadata(about)))


def load_scorer(given: str | None, target: LanguageModel, drafter: Drafter) -> Scorer:
    """The one that was named, else one trained on this machine, else the one in the drafter's folder."""
    folder = drafter.checkpoint_folder
    usual = [default_scorer_file(target, drafter), *([folder / SCORER_FILE] if folder else [])]
    command = shlex.join(["draftwood", "train", "taps", target.name, "--drafter", drafter.name])
    path = next((path for path in ([scorer_file(given)] if given else usual) if path.is_file()), None)
    if path is None:
        where = f"at {given}" if given else "for this model and drafter"
        raise DraftwoodError(f"taps needs a scorer, and there is none {where}. Make one with `{command}`.")
    shapes = scorer_shapes(target.config.hidden_size, drafter.hidden_size)
    with open_tensors(path, f"Make one with `{command}`.", called=f"the scorer {path}") as (file, _):
        tensors = {name: file.read(name).numpy().astype(np.float32) for name in file.shapes}
        if {name: each.shape for name, each in tensors.items()} != shapes:
            raise ValueError("it was made for another model or drafter")
    return Scorer(tensors, target.backend, target.embedding)
