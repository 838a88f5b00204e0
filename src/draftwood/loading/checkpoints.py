"""From a model's name to its checkpoint and tokenizer, in either format, with any LoRA adapter."""

import os
from contextlib import suppress
from pathlib import Path

from draftwood.core.errors import DraftwoodError, brief
from draftwood.core.files import expanded
from draftwood.loading.ollama import OllamaCheckpoint
from draftwood.loading.options import Location
from draftwood.models.gguf_adapter import GgufAdapter
from draftwood.models.gguf_checkpoint import GgufCheckpoint
from draftwood.text.gguf_tokenizer import gguf_tokenizer
from draftwood.text.tokenizer import VOCABULARY_FILES, Tokenizer, read_tokenizer
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.gguf_location import fetched_gguf, local_gguf
from draftwood.weights.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHT_ENTRIES, Repository, read_json, weights_in
from draftwood.weights.lora import LoraAdapter
from draftwood.weights.names import resolve_name
from draftwood.weights.stores import OLLAMA


def open_checkpoint(name: Location, lora: Location | None = None, revision: str | None = None) -> Checkpoint:
    """The name may be an adapter's, or that of a model with an adapter beside it."""
    resolved, revision = resolve_name(name, revision)
    checkpoint = OllamaCheckpoint(resolved) if resolved.startswith(OLLAMA) else _open(resolved, revision=revision)
    if revision and checkpoint.local and not checkpoint.adapter:
        raise DraftwoodError(f"{os.fspath(name)} is on this machine, so it has no revision. Leave that out.")
    if lora is None:
        return checkpoint
    if checkpoint.adapter:
        raise DraftwoodError(
            f"{os.fspath(name)} has an adapter already, and two cannot be combined. Give its base model."
        )
    lora, revision = resolve_name(lora)
    is_peft = os.path.isfile(expanded(lora) / ADAPTER_CONFIG)  # noqa: PTH113 - a name may be too long
    if not is_peft and (paths := local_gguf(lora) or fetched_gguf(lora, revision)):
        return _with_adapter(checkpoint, GgufAdapter(lora, paths[0], checkpoint))
    return _with_adapter(checkpoint, LoraAdapter(Repository(lora, revision)))


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """A tokenizer saved with an adapter is preferred, since the adapter was trained with it."""
    if (adapter := checkpoint.adapter and checkpoint.adapter.files) and _has_tokenizer(adapter):
        return read_tokenizer(adapter)
    tokenizer: Tokenizer
    if isinstance(checkpoint, GgufCheckpoint):
        tokenizer = gguf_tokenizer(checkpoint.name, checkpoint.metadata)
    else:
        tokenizer = read_tokenizer(checkpoint)
    if isinstance(checkpoint, OllamaCheckpoint):
        checkpoint.configure(tokenizer)
    if adapter and (own := _chat_template(adapter.folder)) and own.strip() != tokenizer.chat_template.strip():
        raise DraftwoodError(
            f"The adapter {adapter.name} has a chat template of its own (chat_template), but no tokenizer. "
            "Copy the base's tokenizer.json and tokenizer_config.json into its folder, unless it has them."
        )
    return tokenizer


def _has_tokenizer(files: Repository) -> bool:
    with suppress(DraftwoodError):  # a cached adapter runs without the hub
        return files.has_any(VOCABULARY_FILES)
    return False


def _chat_template(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8", "replace")
    paths = filter(Path.is_file, (folder / "tokenizer_config.json", folder / "chat_template.json"))
    return str(next(filter(None, (read_json(path).get("chat_template") for path in paths)), ""))


def _open(name: Location, is_base: bool = False, revision: str | None = None) -> Checkpoint:
    local = local_gguf(name)
    if paths := local or fetched_gguf(name, revision):
        if os.path.isfile(expanded(os.fspath(name)) / ADAPTER_CONFIG):  # noqa: PTH113 - a name may be too long
            raise DraftwoodError(
                f"{os.fspath(name)} has both an adapter and {paths[0].name}, which may or may not include it. "
                "Give that file as the model; if it is the base, give the folder as its lora."
            )
        return GgufCheckpoint(os.fspath(name), paths, bool(local))
    files = Repository(name, revision)
    if not (files.folder / ADAPTER_CONFIG).is_file():
        if stray := [each for each in ADAPTER_WEIGHTS if (files.folder / each).is_file()]:
            raise DraftwoodError(
                f"{files.name} has {stray[0]} but no {ADAPTER_CONFIG}. Restore that file; "
                f"or if the model's weights include the adapter already, delete {files.folder / stray[0]}."
            )
        return Checkpoint(name, revision)
    if is_base:
        raise DraftwoodError(f"{files.name} has an adapter too, and two cannot be combined")
    adapter = LoraAdapter(files)
    beside = _base_beside(files, revision)
    if beside and not adapter.path:
        if not files.local:  # the hub has none either, so the config was left over from merging
            return beside
        raise DraftwoodError(
            f"{files.name} has an {ADAPTER_CONFIG} but no adapter's weights. Restore {ADAPTER_WEIGHTS[0]}; "
            f"or if the model's weights include the adapter already, delete {ADAPTER_CONFIG}."
        )
    base_name = "" if beside else adapter.base_name
    try:
        checkpoint = beside or _open(base_name, is_base=True, revision=adapter.config.get("revision"))
    except DraftwoodError as error:
        raise DraftwoodError(
            f"Cannot open the base of the adapter {files.name}: {brief(error)}. "
            "Or give the base as the model, and the adapter as its lora."
        ) from error
    return _with_adapter(checkpoint, adapter)


def _base_beside(files: Repository, revision: str | None) -> Checkpoint | None:
    """Some trainers save the base's config with an adapter, but not its weights."""
    if not (files.folder / "config.json").is_file():
        return None
    has_weights = weights_in(files.folder) or files.has_any(WEIGHT_ENTRIES, WEIGHT_ENTRIES)
    return Checkpoint(files.name, revision) if has_weights else None


def _with_adapter(checkpoint: Checkpoint, adapter: LoraAdapter) -> Checkpoint:
    checkpoint.adapter = adapter
    if size := adapter.vocab_size:
        nested = checkpoint.config.get("text_config")
        text_model = nested if isinstance(nested, dict) else checkpoint.config
        text_model["vocab_size"] = size
    return checkpoint
