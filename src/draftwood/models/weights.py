"""Reading a checkpoint's tensors: one at a time, each against the shape that its config implies."""

import math
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from draftwood.backends.base import Backend, Matrix, Vector
from draftwood.core.errors import DraftwoodError, brief
from draftwood.models.hub import Checkpoint

Shapes = Mapping[str, tuple[int, ...]]
_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, RuntimeError, EOFError, pickle.UnpicklingError, AttributeError) as error:
        raise DraftwoodError(
            f"The weights file {path} is truncated or damaged ({brief(error)}). Delete it and download it again."
        ) from error


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._sources: dict[str, Path | torch.Tensor] = {}
        self._stored_as: dict[str, str] = {}
        for path in checkpoint.weight_files():
            with _reading(path):
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt") as file:
                        for name in file.keys():  # noqa: SIM118 - not a mapping
                            self.shapes[name], self._sources[name] = tuple(file.get_slice(name).get_shape()), path
                else:
                    for name, tensor in torch.load(path, map_location="cpu", weights_only=True).items():
                        self.shapes[name], self._sources[name] = tuple(tensor.shape), tensor

    def drop_prefix(self, prefix: str) -> None:
        for name in [name for name in self.shapes if name.startswith(prefix)]:
            short = name.removeprefix(prefix)
            self.shapes[short], self._stored_as[short] = self.shapes.pop(name), name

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
                f"The weights of {self.name} do not match its config.json: the tensor {problems[0]}{more}. "
                "Check that both come from the same model."
            )

    def raw(self, name: str) -> torch.Tensor:
        name = self._stored_as.get(name, name)
        source = self._sources[name]
        if isinstance(source, torch.Tensor):
            return source.detach()
        # A mapping per tensor: one kept open would count the whole file against our memory a second time.
        with _reading(source), safe_open(source, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def floats(self, name: str) -> torch.Tensor:
        tensor = self.raw(name)
        if tensor.dtype not in _FLOAT_TYPES:
            raise DraftwoodError(
                f"The tensor {name} of {self.name} is {tensor.dtype}. Use a bfloat16, float16 or float32 checkpoint."
            )
        return tensor


def require_memory(name: str, shapes: Shapes, stored: torch.dtype, backend: Backend, quantize: bool) -> None:
    needed = sum(math.prod(shape) for shape in shapes.values()) * backend.weight_bytes(stored, quantize)
    if needed > (free := backend.free_bytes()):
        raise DraftwoodError(
            f"{name} needs {needed / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB is free. "
            "Free some, or use a smaller model."
        )


class Loader(Protocol):
    """Gives a network its tensors by name."""

    def matrix(self, module: str) -> Matrix: ...

    def matrices(self, *modules: str) -> list[Matrix]:
        """Those that multiply the same input."""

    def split(self, tensor: str, parts: int) -> list[Matrix]:
        """Matrices that are stored one above the other."""

    def vector(self, *modules: str) -> Vector:
        """Several are joined end to end."""


class BackendLoader:
    """Moves a checkpoint's tensors onto a back end."""

    def __init__(self, weights: Weights, backend: Backend, quantize: bool) -> None:
        self.weights, self.backend, self.quantize = weights, backend, quantize

    def matrix(self, module: str) -> Matrix:
        return self.backend.matrix(*self._tensors(module), self.quantize)

    def matrices(self, *modules: str) -> list[Matrix]:
        return self.backend.matrices(map(self._tensors, modules), self.quantize)

    def split(self, tensor: str, parts: int) -> list[Matrix]:
        return self.backend.matrices(((part, None) for part in self.weights.floats(tensor).chunk(parts)), self.quantize)

    def _tensors(self, module: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        bias = self.weights.floats(f"{module}.bias") if f"{module}.bias" in self.weights.shapes else None
        return self.weights.floats(f"{module}.weight"), bias

    def vector(self, *modules: str) -> Vector:
        return self.backend.vector(torch.cat([self.weights.floats(f"{module}.weight") for module in modules]))
