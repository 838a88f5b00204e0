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
from draftwood.weights.hub import REPLY_SECONDS, cannot_fetch, hub_silence, weights_in

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$", re.IGNORECASE)
_TYPE_IN_NAME = re.compile(r"(?:^|[-._/])((?:UD-)?(?:I?Q\d\w*|TQ\d\w*|MXFP4\w*|B?FP?16|FP?32))\.gguf$", re.IGNORECASE)
_DRAFTER = re.compile(r"(^|/)(mtp|eagle3|dspark|dflash)-")  # how llama.cpp's converter names a file beside its model
_MTP_HEAD = re.compile(r"(^|/)mtp-[^/]*$")
_ON_HUB = re.compile(r"([\w.-]+/[\w.-]+):(.+)|([\w.-]+/[\w.-]+[-_]GGUF)", re.IGNORECASE)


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


def fetched_gguf(name: str | os.PathLike[str], revision: str | None = None) -> list[Path] | None:
    """None if the name is not that of a GGUF model on the hub. Cached files need no network."""
    if not (isinstance(name, str) and (found := _ON_HUB.fullmatch(name))) or os.path.exists(name):  # noqa: PTH110
        return None
    repository, tag = found[1] or found[3], found[2] or ""
    cached = _cached(repository, tag, revision)
    if cached and tag:  # with no tag, the hub may have types that the cache lacks
        return cached
    try:
        if silence := hub_silence(repository):
            raise silence
        chosen = _choose(_models(huggingface_hub.list_repo_files(repository, revision=revision)), repository, tag)
        return [Path(huggingface_hub.hf_hub_download(repository, part, revision=revision)) for part in _parts(chosen)]
    except DraftwoodError:
        raise
    except Exception as error:  # the hub's client passes on its HTTP library's errors as they are
        if cached:
            return cached
        raise cannot_fetch(name, error) from error


def _cached(repository: str, tag: str, revision: str | None) -> list[Path] | None:
    with suppress(OSError, ValueError, DraftwoodError):
        snapshot = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=[], local_files_only=True
        )
        if (paths := local_gguf(f"{snapshot}:{tag}")) and all(path.is_file() for path in paths):
            return paths
    return None


def mtp_heads_beside(name: str, model: Path) -> list[str]:
    """The names of the `mtp-*.gguf` files that belong to this GGUF model, those of its own type first."""
    on_hub = not local_gguf(name) and _ON_HUB.fullmatch(name)
    repository = on_hub and (on_hub[1] or on_hub[3])
    folder = model.parent.parent if model.parent.name == _tag(model.name) else model.parent
    files = _models(str(file.relative_to(folder)) for file in (*folder.glob("*"), *folder.glob("MTP/*")))
    if repository and not any(map(_MTP_HEAD.search, files)):
        with suppress(Exception):  # the model runs without the hub
            files = (
                [] if hub_silence(repository, REPLY_SECONDS) else _models(huggingface_hub.list_repo_files(repository))
            )
    heads = sorted(filter(_MTP_HEAD.search, files), key=lambda each: _tag(each) != _tag(model.name))
    if repository:
        return [f"{repository}:{each}" for each in heads]
    # A folder may hold several models, and a head is named after its own.
    own = [each for each in heads if _stem(model.name).startswith(_stem(Path(each).name[4:]))]
    is_alone = len({_stem(each) for each in files if not _DRAFTER.search(each)}) <= 1
    return [str(folder / each) for each in (heads if is_alone else own)]


def gguf_models(folder: Path) -> dict[str, list[Path]]:
    """The parts of each model in a folder, by the tag that chooses it."""
    models = _models(str(file.relative_to(folder)) for file in (*folder.glob("*"), *folder.glob("*/*")))
    tags = [name if _DRAFTER.search(name) else _tag(name) for name in models]
    return {
        tag if tags.count(tag) == 1 else name: [folder / part for part in _parts(name)]
        for tag, name in zip(tags, models, strict=True)
    }


def _stem(name: str) -> str:
    return _TYPE_IN_NAME.sub("", _PART.sub(".gguf", name)).removesuffix(".gguf").lower()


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
    exact = [name for name in models if tag.lower() in ("", _tag(name).lower(), name.lower())]
    dynamic = [name for name in models if f"ud-{tag}".lower() == _tag(name).lower()]  # Unsloth's mix of that type
    # A drafter beside the model has a type too, and is meant only if no model has that one.
    choices_in_order = ([name for name in each if not _DRAFTER.search(name)] for each in (exact, dynamic))
    matching = next(filter(None, choices_in_order), exact)
    if len(matching) == 1:
        return matching[0]
    if not models:
        raise DraftwoodError(f"{place} has no GGUF file. Check the name.")
    tags = list(map(_tag, matching or models))
    choices = ", ".join(tags if len(set(tags)) == len(tags) else matching or models)
    problem = "several GGUF models" if matching else f"no {tag}"
    raise DraftwoodError(f"{place} has {problem}. Add a colon and one of these to its name: {choices}.")
