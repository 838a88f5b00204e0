"""A checkpoint's tensors by name, whatever files they are in."""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from safetensors import SafetensorError

from draftwood.core.errors import DraftwoodError, brief
from draftwood.weights.formats import StoredTensor
from draftwood.weights.hub import Checkpoint, Repository

Shapes = Mapping[str, tuple[int, ...]]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class TensorFile(Protocol):
    @property
    def shapes(self) -> Shapes: ...

    def read(self, name: str) -> StoredTensor: ...


class _TensorLocation(NamedTuple):
    path: Path
    file: TensorFile
    name: str  # in that file
    first: int = 0  # its offset in elements, if it is a part of that tensor


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        SafetensorError,
        OSError,
        ValueError,
        RuntimeError,
        EOFError,
        pickle.UnpicklingError,
        AttributeError,
    ) as error:
        raise DraftwoodError(
            f"The weights file {path} is truncated or damaged ({brief(error)}). Delete it and download it again."
        ) from error


class WeightSource:
    def __init__(self, files: Repository, paths: Sequence[Path], config_name: str) -> None:
        self.name, self._config_name = files.name, config_name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._locations: dict[str, _TensorLocation] = {}
        for path in paths:
            with _reading(path):
                file = files.open_weights(path)
            self.shapes |= file.shapes
            self._locations |= {name: _TensorLocation(path, file, name) for name in file.shapes}

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "WeightSource":
        """With the tensors that its adapter replaces."""
        weights = cls(checkpoint, checkpoint.weight_files(), checkpoint.config_name)
        if checkpoint.adapter:
            checkpoint.adapter.replace_in(weights)
        return weights

    def take(self, name: str, other: "WeightSource", name_there: str) -> None:
        """From now on, read `name` from the other source's tensor `name_there`."""
        self.shapes[name], self._locations[name] = other.shapes[name_there], other._locations[name_there]

    def drop_prefix(self, prefix: str) -> None:
        self.rename(lambda name: name.removeprefix(prefix))

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """A tensor whose new name is None is left out."""
        names = {new: old for old in self.shapes if (new := new_name(old))}
        self.shapes = {new: self.shapes[old] for new, old in names.items()}
        self._locations = {new: self._locations[old] for new, old in names.items()}

    def split(self, name: str, parts: Shapes) -> None:
        """Replace a tensor with consecutive slices of its elements, which have these names and shapes."""
        location, first = self._locations.pop(name), 0
        del self.shapes[name]
        for part, shape in parts.items():
            self.shapes[part], self._locations[part] = shape, location._replace(first=location.first + first)
            first += math.prod(shape)

    def stored_name(self, name: str) -> str:
        return self._locations[name].name

    def check(self, expected: Shapes, ignored: tuple[str, ...] = ()) -> None:
        """Refuse any missing, extra or misshapen tensor. Extra ones may end in one of `ignored`."""
        problems = [f"{name} is missing" for name in expected if name not in self.shapes]
        for name, shape in self.shapes.items():
            if name not in expected and not name.endswith(ignored):
                problems.append(f"{name} is unexpected")
            elif shape != expected.get(name, shape):
                problems.append(f"{name} has shape {list(shape)}, not {list(expected[name])}")
        if problems:
            more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
            raise DraftwoodError(
                f"The weights of {self.name} do not match its {self._config_name}: the tensor {problems[0]}{more}. "
                "Check that both come from the same model."
            )

    def read(self, name: str) -> StoredTensor:
        (path, file, stored_name, first), shape = self._locations[name], self.shapes[name]
        with _reading(path):
            whole = file.read(stored_name)
        if shape == whole.shape:
            return whole
        start, stop = (each * len(whole.data) // math.prod(whole.shape) for each in (first, first + math.prod(shape)))
        return replace(whole, data=whole.data[start:stop], shape=shape)

    def read_weight(self, name: str) -> StoredTensor:
        """`read`, for a tensor that must be in an encoding that the back ends take."""
        tensor = self.read(name)
        if not tensor.is_weight:
            raise DraftwoodError(
                f"The tensor {name} of {self.name} is {tensor.encoding}. Use a bfloat16, float16 or float32 checkpoint."
            )
        return tensor
