"""The other ways to name a model: a URL of the Hugging Face Hub, and a name in another program's store."""

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from draftwood.core.errors import DraftwoodError
from draftwood.weights.gguf_location import local_gguf
from draftwood.weights.hub import local_folder
from draftwood.weights.stores import LM_STUDIO, OLLAMA, lm_studio_path, ollama_model

_HUB = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^?#]*).*", re.IGNORECASE)
_IN_HUB = re.compile(
    r"(?P<repository>[\w.-]+(?:/[\w.-]+)??)"
    r"(?::(?P<tag>.+)|/(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+)(?:/(?P<path>.*?))?)?/?"
)


class Resolved(NamedTuple):
    name: str  # a path or a hub id, either with an optional tag, or an Ollama model's name
    revision: str | None


def resolve_name(name: str | os.PathLike[str], revision: str | None = None) -> Resolved:
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise DraftwoodError(f"A model is named by a hub id or a folder, not by {name!r}.")
    if revision is not None and not (revision and isinstance(revision, str)):
        raise DraftwoodError(f"revision is the name of a branch, a tag or a commit, not {revision!r}.")
    if not isinstance(name, str) or os.path.exists(name):  # noqa: PTH110 - Path's version raises for a long name
        return Resolved(os.fspath(name), revision)
    if name.startswith(LM_STUDIO):
        return Resolved(lm_studio_path(name), revision)
    return _from_url(name, found[1], revision) if (found := _HUB.fullmatch(name)) else Resolved(name, revision)


def _from_url(url: str, path: str, revision: str | None) -> Resolved:
    if not (found := _IN_HUB.fullmatch(path)) or path.startswith(("datasets/", "spaces/")):
        raise DraftwoodError(f"{url} is not the address of a model's repository, or of a file in one.")
    in_url = found["revision"] and unquote(found["revision"])
    if revision and in_url not in (None, revision):
        raise DraftwoodError(f"{url} names the revision {in_url}, and the option names {revision}. Leave one out.")
    tag = found["tag"] or unquote(found["path"] or "")
    if not found["tag"] and re.fullmatch(r"[^/]+\.(json|jinja|md|safetensors|bin)", tag):  # a part of the model
        tag = ""
    return Resolved(found["repository"] + (f":{tag}" if tag else ""), revision or in_url)


def check_location(name: str | os.PathLike[str]) -> None:
    """Refuses a path or a store's name that leads to no model, without opening the model or using the network."""
    name = resolve_name(name).name
    if name.startswith(OLLAMA):
        ollama_model(name)
    elif not local_gguf(name):
        local_folder(name)
