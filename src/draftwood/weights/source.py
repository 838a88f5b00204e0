"""A checkpoint's tensors by name, whatever files they are in."""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from safetensors import SafetensorError

from draftwood.core.arrays import Ints
from draftwood.core.errors import DraftwoodError, brief
from draftwood.weights.formats import StoredTensor
from draftwood.weights.safetensors import SafetensorsFile

Shapes = Mapping[str, tuple[int, ...]]
Convert = Callable[..., StoredTensor]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DAMAGE = (SafetensorError, OSError, ValueError, RuntimeError, EOFError, pickle.UnpicklingError, AttributeError)


class TensorFile(Protocol):
    @property
    def shapes(self) -> Shapes: ...

    def read(self, name: str) -> StoredTensor: ...


def open_tensor_file(path: Path) -> TensorFile:
    if path.suffix == ".safetensors":
        file = SafetensorsFile(path)
        file.require_plausible_weights()
        return file
    from draftwood.weights.pickles import PickleFile  # imports PyTorch

    return PickleFile(path)


class _TensorLocation(NamedTuple):
    path: Path
    file: "TensorFile | _Derived"
    name: str  # in that file
    first: int = 0  # its offset in elements, if it is a part of that tensor


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DraftwoodError:
        raise
    except _DAMAGE as error:
        raise DraftwoodError(
            f"The weights file {path} is truncated or damaged ({brief(error)}). Delete it and download it again."
        ) from error


def _read(location: _TensorLocation, shape: tuple[int, ...]) -> StoredTensor:
    path, file, stored_name, first = location
    with _reading(path):
        whole, first = file.holding(first, shape) if isinstance(file, _Derived) else (file.read(stored_name), first)
    if shape == whole.shape:
        return whole
    start, stop = (each * len(whole.data) // math.prod(whole.shape) for each in (first, first + math.prod(shape)))
    return replace(whole, data=whole.data[start:stop], shape=shape)


class _Derived:
    """Stands in for a file, with one tensor that is computed from others when it is read."""

    def __init__(
        self, shape: tuple[int, ...], convert: Convert, sources: Sequence[tuple[_TensorLocation, tuple[int, ...]]]
    ) -> None:
        self._shape, self._convert, self._sources = shape, convert, sources

    def holding(self, first: int, shape: tuple[int, ...]) -> tuple[StoredTensor, int]:
        """A tensor that holds this part, and where the part starts. Of a stack, only the part's own matrix is made."""
        sources = [_read(*source) for source in self._sources]
        if len(self._shape) != 3 or len(shape) == 3:
            return self._convert(*sources), first
        index, first = divmod(first, math.prod(self._shape[1:]))
        own = [each.take(np.array([index])) if each.shape[:1] == self._shape[:1] else each for each in sources]
        return self._convert(*own), first


class WeightSource:
    def __init__(
        self, name: str, paths: Sequence[Path], config_name: str, open_file: Callable[[Path], TensorFile]
    ) -> None:
        """The two names are for messages."""
        self.name = name
        self._config_name = config_name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._locations: dict[str, _TensorLocation] = {}
        for path in paths:
            with _reading(path):
                file = open_file(path)
            for tensor, shape in file.shapes.items():
                self._add(tensor, shape, _TensorLocation(path, file, tensor))

    def _add(self, name: str, shape: tuple[int, ...], location: _TensorLocation) -> None:
        """Some checkpoints store a tensor twice. If the two differ, nothing says which is meant."""
        if (other := self._locations.get(name)) and not self.read(name).equals(_read(location, shape)):
            raise DraftwoodError(
                f"{self.name} has two different tensors for {name}: {other.name} in {other.path.name}, and "
                f"{location.name} in {location.path.name}. Download or save it again."
            )
        self.shapes[name], self._locations[name] = shape, location

    def take(self, name: str, other: "WeightSource", name_there: str) -> None:
        """From now on, read `name` from the other source's tensor `name_there`."""
        self.shapes[name], self._locations[name] = other.shapes[name_there], other._locations[name_there]

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """A tensor whose new name is None is left out."""
        shapes, locations = self.shapes, self._locations
        self.shapes, self._locations = {}, {}
        for old, shape in shapes.items():
            if new := new_name(old):
                self._add(new, shape, locations[old])

    def split(self, name: str, parts: Shapes) -> None:
        """Replace a tensor with consecutive slices of its elements, which have these names and shapes."""
        location = self._locations.pop(name)
        del self.shapes[name]
        first = location.first
        for part, shape in parts.items():
            self._add(part, shape, location._replace(first=first))
            first += math.prod(shape)

    def derive(self, sources: Sequence[str], parts: Mapping[str, tuple[tuple[int, ...], Convert]]) -> None:
        """Replace the tensors `sources` with `parts`. Each has a shape, and a function that makes it from those."""
        found = [(self._locations.pop(name), self.shapes.pop(name)) for name in sources]
        path, _, stored_name, _ = found[0][0]
        for part, (shape, convert) in parts.items():
            self._add(part, shape, _TensorLocation(path, _Derived(shape, convert, found), stored_name))

    def select_rows(self, name: str, width: int, parts: Mapping[str, Ints]) -> None:
        """Replace a matrix with others, which take these of its rows. One of another size is left for `check`."""
        if self.shapes.get(name) == (sum(map(len, parts.values())), width):
            takers = {part: ((len(rows), width), methodcaller("take", rows)) for part, rows in parts.items()}
            self.derive([name], takers)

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
        return _read(self._locations[name], self.shapes[name])

    def read_weight(self, name: str) -> StoredTensor:
        """`read`, for a tensor that must be in an encoding that the back ends take."""
        tensor = self.read(name)
        if not tensor.is_weight:
            raise DraftwoodError(
                f"The tensor {name} of {self.name} is {tensor.encoding}. Use a bfloat16, float16 or float32 checkpoint."
            )
        return tensor
