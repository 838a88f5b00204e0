"""From a model's name to its checkpoint and tokenizer, in either format, with any LoRA adapter."""

import os

from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.core.files import expanded
from draftwood.loading.options import Location
from draftwood.models.gguf_checkpoint import GgufCheckpoint
from draftwood.text.gguf_tokenizer import gguf_tokenizer
from draftwood.text.tokenizer import Tokenizer
from draftwood.text.tokenizer_backends import VOCABULARY_FILES, read_tokenizer
from draftwood.weights.gguf_location import fetched_gguf, local_gguf
from draftwood.weights.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHT_ENTRIES, Checkpoint, Repository, weights_in
from draftwood.weights.lora import LoraAdapter


def open_checkpoint(name: Location, lora: Location | None = None) -> Checkpoint:
    """The name may be an adapter's, or that of a model with an adapter beside it."""
    checkpoint = _open(name)
    if lora is None:
        return checkpoint
    if checkpoint.adapter:
        raise DraftwoodError(
            f"{os.fspath(name)} has an adapter already, and two cannot be combined. Give its base model."
        )
    return _with_adapter(checkpoint, LoraAdapter(Repository(lora)))


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """A tokenizer saved with an adapter is preferred, since the adapter was trained with it."""
    if checkpoint.adapter and any((checkpoint.adapter.files.folder / name).is_file() for name in VOCABULARY_FILES):
        return read_tokenizer(checkpoint.adapter.files)
    if checkpoint.adapter and (template := checkpoint.adapter.files.folder / "chat_template.jinja").is_file():
        warn(f"{template} is not used, since no tokenizer is beside it. Save the whole tokenizer with the adapter.")
    if isinstance(checkpoint, GgufCheckpoint):
        return gguf_tokenizer(checkpoint.name, checkpoint.metadata)
    return read_tokenizer(checkpoint)


def _open(name: Location, is_base: bool = False, revision: str | None = None) -> Checkpoint:
    if paths := (local := local_gguf(name)) or fetched_gguf(name):
        if os.path.isfile(expanded(os.fspath(name)) / ADAPTER_CONFIG):  # noqa: PTH113 - a name may be too long
            raise DraftwoodError(
                f"{os.fspath(name)} has both an adapter and {paths[0].name}, which may or may not include it. "
                "Give that file as the model; if it is the base, give the folder as its lora."
            )
        return GgufCheckpoint(os.fspath(name), paths, bool(local))
    files = Repository(name, revision)
    if not (files.folder / ADAPTER_CONFIG).is_file():
        if stray := [each for each in ADAPTER_WEIGHTS if (files.folder / each).is_file()]:
            warn(f"{files.name} has {stray[0]} but no {ADAPTER_CONFIG}, so that adapter is not used.")
        return Checkpoint(name, revision)
    if is_base:
        raise DraftwoodError(f"{files.name} has an adapter too, and two cannot be combined")
    adapter, beside = LoraAdapter(files), _base_beside(files)
    if beside and not adapter.path:
        warn(f"{files.name} has an {ADAPTER_CONFIG} but no adapter's weights, so it runs with no adapter.")
        return beside
    base_name = "" if beside else adapter.base_name
    try:
        checkpoint = beside or _open(base_name, is_base=True, revision=adapter.config.get("revision"))
    except DraftwoodError as error:
        raise DraftwoodError(
            f"Cannot open the base of the adapter {files.name}: {brief(error)}. "
            "Or give the base as the model, and the adapter as its lora."
        ) from error
    return _with_adapter(checkpoint, adapter)


def _base_beside(files: Repository) -> Checkpoint | None:
    """Some trainers save the base's config with an adapter, but not its weights."""
    if not (files.folder / "config.json").is_file():
        return None
    has_weights = weights_in(files.folder) or files.has_any(WEIGHT_ENTRIES, WEIGHT_ENTRIES)
    return Checkpoint(files.name) if has_weights else None


def _with_adapter(checkpoint: Checkpoint, adapter: LoraAdapter) -> Checkpoint:
    checkpoint.adapter = adapter
    if size := adapter.vocab_size:
        config, resized = checkpoint.config, {"vocab_size": size}
        is_nested = isinstance(config.get("text_config"), dict)
        checkpoint.config = config | ({"text_config": config["text_config"] | resized} if is_nested else resized)
    return checkpoint
