"""A user's own class, named as `file.py::Class` or `module::Class`."""

import importlib
import inspect
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from draftwood.core.errors import DraftwoodError, brief, unknown

SEPARATOR = "::"
Base = TypeVar("Base")


def load_plugin(place: str, name: str, base: type[Base]) -> type[Base]:
    try:
        module = _run_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:  # a user's code can raise anything
        raise DraftwoodError(f"Cannot load {place!r}: {brief(error)}. Name a .py file or a module.") from error
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    if name not in classes:
        raise unknown(f"{base.__name__} in {place},", name, classes)
    if inspect.isabstract(classes[name]):
        missing = ", ".join(sorted(classes[name].__abstractmethods__))  # type: ignore[attr-defined]
        raise DraftwoodError(f"{name} in {place} is incomplete. Define {missing}.")
    return classes[name]


def _run_file(path: Path) -> ModuleType:
    name = f"draftwood plugin {path.resolve()}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec and spec.loader  # as for any .py file
        sys.modules[name] = module_from_spec(spec)  # dataclasses look their module up while it runs
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
