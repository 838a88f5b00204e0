"""Finding a GGUF model's files: from a file, a folder, or `org/repo:Q4_K_M` on the hub."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import huggingface_hub

from draftwood.core.errors import DraftwoodError
from draftwood.core.files import expanded
from draftwood.weights.gguf import MAGIC
from draftwood.weights.hub import cannot_fetch, hub_silence, local_folder, weights_in

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$", re.IGNORECASE)
_TYPE_IN_NAME = re.compile(r"(?:^|[-._/])((?:UD-)?(?:I?Q\d\w*|TQ\d\w*|MXFP4\w*|B?FP?16|FP?32))\.gguf$", re.IGNORECASE)
_DRAFTER = re.compile(r"(^|/)(mtp|eagle3|dspark|dflash)-")  # how llama.cpp's converter names a file beside its model
_ON_HUB = re.compile(r"([\w.-]+/[\w.-]+):(.+)|([\w.-]+/[\w.-]+[-_]GGUF)", re.IGNORECASE)


def check_location(name: str | os.PathLike[str]) -> None:
    """Refuses a path that leads to no model, without opening the model or using the network."""
    if not local_gguf(name):
        local_folder(name)


def local_gguf(name: str | os.PathLike[str]) -> list[Path] | None:
    """A model's parts in order, or None if the name is not that of a GGUF model on this machine."""
    if not isinstance(name, str | os.PathLike) or not (name := os.fspath(name)):
        return None
    folder, _, tag = name.rpartition(":")
    if os.path.isfile(path := expanded(name)):  # noqa: PTH113 - Path's version raises for a name that is too long
        if path.suffix.lower() != ".gguf" and not _has_magic(path):
            return None
        return [path.with_name(part) for part in _parts(path.name)]
    if os.path.isdir(path):  # noqa: PTH112
        folder, tag = name, ""
    elif not (folder and os.path.isdir(path := expanded(folder))):  # noqa: PTH112
        if name.lower().endswith(".gguf") and not folder:
            raise DraftwoodError(f"There is no file {name!r}. On the hub, a GGUF model is named as 'org/repo:Q4_K_M'.")
        return None
    files = [*path.glob("*"), *(path.glob("*/*") if tag else ())]  # a type may have a folder of its own
    models = _models(str(file.relative_to(path)) for file in files)
    if not tag and (not models or weights_in(path)):
        return None
    return [path / part for part in _parts(_choose(models, folder, tag))]


def fetched_gguf(name: str | os.PathLike[str]) -> list[Path] | None:
    """None if the name is not that of a GGUF model on the hub. Cached files need no network."""
    if not (isinstance(name, str) and (found := _ON_HUB.fullmatch(name))) or os.path.exists(name):  # noqa: PTH110
        return None
    repository, tag = found[1] or found[3], found[2] or ""
    cached = _cached(repository, tag)
    if cached and tag:  # with no tag, the hub may have types that the cache lacks
        return cached
    try:
        if silence := hub_silence(repository):
            raise silence
        chosen = _choose(_models(huggingface_hub.list_repo_files(repository)), repository, tag)
        return [Path(huggingface_hub.hf_hub_download(repository, part)) for part in _parts(chosen)]
    except DraftwoodError:
        raise
    except Exception as error:  # the hub's client passes on its HTTP library's errors as they are
        if cached:
            return cached
        raise cannot_fetch(name, error) from error


def _cached(repository: str, tag: str) -> list[Path] | None:
    with suppress(OSError, ValueError, DraftwoodError):
        snapshot = huggingface_hub.snapshot_download(repository, allow_patterns=[], local_files_only=True)
        if (paths := local_gguf(f"{snapshot}:{tag}")) and all(path.is_file() for path in paths):
            return paths
    return None


def _has_magic(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False


def _parts(name: str) -> list[str]:
    """The names of all parts of a split model, from the name of any one."""
    if not (found := _PART.search(name)) or not int(found[1]):
        return [name]
    return [f"{name[: found.start()]}-{n:05}-of-{found[1]}{name[-5:]}" for n in range(1, int(found[1]) + 1)]


def _models(names: Iterable[str]) -> list[str]:
    """The first part of each model. Vision encoders, importance matrices and hidden files are no language models."""
    others = re.compile(r"mmproj|(^|/)\.|(^|/)imatrix[^/-]*$|\.imatrix\.gguf$", re.IGNORECASE)
    return sorted({_parts(name)[0] for name in names if name.lower().endswith(".gguf") and not others.search(name)})


def _tag(name: str) -> str:
    found = _TYPE_IN_NAME.search(_PART.sub(".gguf", name))
    return found[1] if found else name


def _choose(models: list[str], place: str, tag: str) -> str:
    """`tag` is a type or a file's name."""
    matching = [name for name in models if tag.lower() in ("", _tag(name).lower(), name.lower())]
    matching = [name for name in matching if not _DRAFTER.search(name)] or matching
    if len(matching) == 1:
        return matching[0]
    if not models:
        raise DraftwoodError(f"{place} has no GGUF file. Check the name.")
    tags = list(map(_tag, matching or models))
    choices = ", ".join(tags if len(set(tags)) == len(tags) else matching or models)
    problem = "several GGUF models" if matching else f"no {tag}"
    raise DraftwoodError(f"{place} has {problem}. Add a colon and one of these to its name: {choices}.")
