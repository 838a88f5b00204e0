"""Choosing a drafter, pairing its tokenizer with the target's, and loading it.

`drafter="auto"` tries, in order: the model's MTP head, a drafter made for this model, a small sibling, a general small
model, and n-gram lookup.
"""

import logging
import math
import os
from dataclasses import replace

from draftwood.backends import choose_backend
from draftwood.core.batch import pages_for
from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.core.plugins import SEPARATOR, load_plugin
from draftwood.drafters.base import Drafter
from draftwood.drafters.lookup import LOOKUP, LookupDrafter
from draftwood.drafters.mtp import MTP_HEAD, MtpDrafter, has_mtp_head
from draftwood.drafters.registry import DrafterCheckpoint
from draftwood.drafters.self_draft import SELF, SelfDrafter
from draftwood.drafters.translator import ByteVocabulary, Translator
from draftwood.loading.checkpoints import open_checkpoint, open_tokenizer
from draftwood.loading.source import ModelSource
from draftwood.loading.suggestions import suggestions
from draftwood.models.language_model import LanguageModel
from draftwood.models.tensors import has_mtp_tensors, open_weights
from draftwood.text.conversation.probe import marker_replacements
from draftwood.text.tokenizer import Tokenizer
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.hub import DownloadSizes

log = logging.getLogger("draftwood")
_USEFUL_CONTEXT = 8192  # tokens of KV cache that a drafter which nobody asked for must leave on a GPU


class DrafterChoice:
    """Does the cheap checks at once, so that a bad drafter is refused before the target takes its time to load."""

    def __init__(self, choice: str | os.PathLike[str] | Drafter, source: ModelSource) -> None:
        self._source = source
        self.unavailable: list[str] = []  # the drafters that "auto" tried first, and could not load
        self._given: Drafter | DrafterCheckpoint | str
        if isinstance(choice, Drafter):
            self._given = choice
        elif isinstance(choice, str) and SEPARATOR in choice:
            self._given = _plugin(choice)
        elif choice == LOOKUP:
            self._given = LookupDrafter()
        elif choice in ("auto", MTP_HEAD, SELF):  # these need the loaded target
            self._given = str(choice)
        else:
            self._given = _checked(open_checkpoint(choice), source)

    def load(self, target: LanguageModel, dtype: str) -> Drafter:
        if (drafter := self._given) == "auto":
            return self._load_best(target, dtype)
        if isinstance(drafter, DrafterCheckpoint):
            drafter = drafter.load(target, dtype)
        elif isinstance(drafter, str):
            drafter = SelfDrafter(self._source.files, target) if drafter == SELF else self._mtp_head(target, dtype)
        layers = drafter.feature_layers = tuple(drafter.feature_layers)
        if not all(isinstance(layer, int) and 0 <= layer <= target.config.num_layers for layer in layers):
            raise DraftwoodError(
                f"The drafter {drafter.name} reads the layers {layers}. Use those from 0 to {target.config.num_layers}."
            )
        log.info("Drafter: %s", drafter.name)
        return drafter

    def fetch(self, device: str) -> str:
        """Download the drafter that `load` would take, without loading the model, and return its name."""
        source, given = self._source, self._given
        if isinstance(given, DrafterCheckpoint):
            given.checkpoint.all_weight_files()
            return given.checkpoint.name
        if given != "auto":
            return given if isinstance(given, str) else given.name
        if source.config.mtp_layer and has_mtp_tensors(open_weights(source.files, source.config)):
            return MTP_HEAD
        device = choose_backend(device, "auto", source.config.default_dtype).device_name
        stored = sum(map(math.prod, source.files.tensors().shapes.values()))
        bytes_per_weight = sum(path.stat().st_size for path in source.files.weight_files()) / stored
        for name, _ in suggestions(source, device, bytes_per_weight):
            try:
                _checked(open_checkpoint(name), source).checkpoint.all_weight_files()
                return name
            except DraftwoodError as error:
                warn(f"Not drafting with {name}, so decoding is slower than it could be. {error}")
        return LOOKUP

    def _mtp_head(self, target: LanguageModel, dtype: str) -> Drafter:
        if not has_mtp_head(target):
            raise DraftwoodError(
                f"{target.name} has no MTP head that Draftwood runs: its files have none, or it runs through "
                "transformers. Use the drafter 'auto'."
            )
        return MtpDrafter(self._source.files, target.config, target, dtype)

    def _load_best(self, target: LanguageModel, dtype: str) -> Drafter:
        target.backend.keep_free(pages_for(min(_USEFUL_CONTEXT, target.config.context)) * target.page_bytes)
        if has_mtp_head(target):
            try:
                drafter = self._mtp_head(target, dtype)
                log.info("Drafter: %s (the model's own head)", MTP_HEAD)
                return drafter
            except DraftwoodError as error:
                warn(f"Not drafting with the MTP head, so decoding is slower than it could be. {error}")
                self.unavailable.append(MTP_HEAD)
        downloads = DownloadSizes()
        why_lookup = "no draft model would pay for a model of this size"
        for name, reason in suggestions(self._source, target.backend.device_name, target.format.bytes_per_weight):
            try:
                if not name.endswith(".gguf") and (size := downloads.size(name)):
                    reason += f"; {size / 1e6:,.0f} MB to download"
                log.info("Drafter: %s (%s)", name, reason)
                return _checked(open_checkpoint(name), self._source).load(target, dtype)
            except DraftwoodError as error:
                warn(f"Not drafting with {name}, so decoding is slower than it could be. {error}")
                self.unavailable.append(name)
                why_lookup = "no draft model could be loaded"
        log.info("Drafter: %s (%s)", LOOKUP, why_lookup)
        return LookupDrafter()


def _checked(checkpoint: Checkpoint, target: ModelSource) -> DrafterCheckpoint:
    drafter = DrafterCheckpoint.recognise(checkpoint, target.config, target.name)
    if not drafter.kind.has_tokenizer:
        if checkpoint.adapter:
            raise DraftwoodError(
                f"The draft network {checkpoint.name} takes no adapter. Merge {checkpoint.adapter.name} into it."
            )
        return drafter
    translator = translator_for(target.tokenizer, target.config.vocab_size, checkpoint, drafter.config.vocab_size)
    return replace(drafter, translator=translator)


def _plugin(spec: str) -> Drafter:
    place, _, name = spec.rpartition(SEPARATOR)
    make = load_plugin(place, name, Drafter)  # type: ignore[type-abstract]
    try:
        drafter = make()
    except (TypeError, ValueError) as error:
        raise DraftwoodError(f"Cannot make {spec}: {brief(error)}. It is called with no arguments.") from error
    drafter.name = spec
    return drafter


def translator_for(target: Tokenizer, target_size: int, drafter: Checkpoint, drafter_size: int) -> Translator | None:
    """None if the two have the same tokenizer. The sizes are those of the models' vocabularies."""
    same_file = drafter.owns_folder and not drafter.adapter and target.has_same_file(drafter.folder)
    if same_file or target.has_same_vocabulary(own := open_tokenizer(drafter)):
        return None
    vocabularies = _byte_vocabulary(target, target_size), _byte_vocabulary(own, drafter_size)
    target_start, start = map(_bos_bytes, (target, own), vocabularies)
    markers = {old.encode(): new.encode() for old, new in marker_replacements(target, own).items()}
    return Translator(*vocabularies, ({target_start: b""} if target_start else {}) | markers, start)


def _byte_vocabulary(tokenizer: Tokenizer, size: int) -> ByteVocabulary:
    try:
        return ByteVocabulary(tokenizer.backend_tokenizer(), size)
    except ValueError as error:
        raise DraftwoodError(
            f"Cannot draft across tokenizers with that of {tokenizer.name}: {brief(error)}. "
            "Use a drafter with the model's own tokenizer, or 'lookup'."
        ) from error


def _bos_bytes(tokenizer: Tokenizer, vocabulary: ByteVocabulary) -> bytes:
    """Its BOS token, if it puts one before every text."""
    return vocabulary.decode([token for token in tokenizer.encode("a", 16)[:1] if token in vocabulary.special])
