"""Choosing a drafter, pairing its tokenizer with the target's, and loading it.

`drafter="auto"` tries, in order: the model's MTP head, a drafter made for this model, a small sibling, a general small
model, and n-gram lookup.
"""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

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
from draftwood.models.language_model import LanguageModel
from draftwood.text.conversation.probe import marker_replacements
from draftwood.text.tokenizer import Tokenizer
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.hub import DownloadSizes

log = logging.getLogger("draftwood")
# A target's whole name -> the public draft network that reads its features. A fine-tune's features are different.
_MADE_FOR = {
    r"Qwen3-(4|8)B": r"Huang2020/Qwen3-\1B-Domino-b16",
    r"Qwen3-(1\.7|14|32)B": r"AngelSlim/Qwen3-\1B_eagle3",
    r"(?:Meta-)?Llama-3\.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    r"gemma-4-(E2B|E4B|26B-A4B|31B)-it": r"google/gemma-4-\1-it-assistant",
}
_GGUF = r"(?:-i1)?-GGUF(?::.*)?|[-.](?:UD-|i1-)?(?:I?Q|B?F)\d\w*(?:-\d+-of-\d+)?\.gguf"


@dataclass(frozen=True)
class _SmallModel:
    base: str
    parameters: float
    instruct_suffix: str = "-Instruct"

    def name_for(self, target: ModelSource) -> str:
        return self.base + (self.instruct_suffix if target.tokenizer.chat_template else "")


_SMOLLM2 = _SmallModel("HuggingFaceTB/SmolLM2-135M", 135e6)
_USEFUL_CONTEXT = 8192  # tokens of KV cache that a drafter which nobody asked for must leave on a GPU
# A family is known by its `model_type`, and if that is shared, by the ids that its tokenizer gives to "Hello world".
_SIBLINGS: dict[tuple[str, tuple[int, ...] | None], _SmallModel] = {
    ("llama", (19556, 905)): _SMOLLM2,
    ("llama", (9906, 1917)): _SmallModel("meta-llama/Llama-3.2-1B", 1.24e9),
    ("qwen2", (9707, 1879)): _SmallModel("Qwen/Qwen2.5-0.5B", 494e6),
    **{(family, (9707, 1879)): _SmallModel("Qwen/Qwen3-0.6B", 596e6, "") for family in ("qwen3", "qwen3_moe")},
    **{(family, None): _SmallModel("Qwen/Qwen3.5-0.8B", 752e6, "") for family in ("qwen3_5_text", "qwen3_5_moe_text")},
    ("gpt2", (15496, 995)): _SmallModel("distilbert/distilgpt2", 82e6, ""),
}
_QWEN_CODER = _SmallModel("Qwen/Qwen2.5-Coder-0.5B", 494e6)
_SIBLING_RATIO = 4  # a target must have this many times its sibling's parameters
# The least that a target must have for a general model to pay. docs/benchmarks.md has the figures. On a GPU a pass
# costs by its layers more than by its weights, and the small model has about as many as a target.
_LEAST_PARAMETERS, _LEAST_PARAMETERS_ON_GPU = 1e9, 20e9
_LARGER = _SmallModel("HuggingFaceTB/SmolLM2-360M", 362e6)
_LEAST_BYTES_FOR_LARGER = 24e9


class Suggestion(NamedTuple):
    drafter: str
    reason: str


def suggestions(target: ModelSource, device: str, bytes_per_weight: float) -> Iterator[Suggestion]:
    """Best first. There are none for a model too small to gain from another."""
    parameters = target.config.parameters
    if not target.adapter and (drafter := made_for(target.name)):
        yield Suggestion(drafter, "made for this model")
    ids = tuple(target.tokenizer.encode("Hello world", 16, False))
    sibling = _SIBLINGS.get((target.model_type, ids)) or _SIBLINGS.get((target.model_type, None))
    if sibling and target.model_type == "qwen2" and "coder" in target.name.lower():  # only the name tells
        sibling = _QWEN_CODER
    if sibling and parameters >= _SIBLING_RATIO * sibling.parameters:
        yield Suggestion(sibling.name_for(target), "a small model of the same family")
    reason = f"a general small model, sized for {parameters * bytes_per_weight / 1e9:.1f} GB of weights"
    if device == "cpu" and parameters * bytes_per_weight >= _LEAST_BYTES_FOR_LARGER:
        yield Suggestion(_LARGER.name_for(target), reason)
    if sibling != _SMOLLM2 and parameters >= (_LEAST_PARAMETERS if device == "cpu" else _LEAST_PARAMETERS_ON_GPU):
        yield Suggestion(_SMOLLM2.name_for(target), reason)


def made_for(model: str) -> str | None:
    """Recognises a hub id, a folder or GGUF file named after one, and a snapshot in the hub's cache."""
    for pattern, drafter in _MADE_FOR.items():
        if found := re.search(rf"(?:^|/|--)(?:Qwen_|google_)?{pattern}(?:{_GGUF}|(?:/snapshots/\w+)?/*)$", model, re.I):
            return found.expand(drafter)
    return None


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
                if size := downloads.size(name):
                    reason += f"; {size / 1e6:,.0f} MB to download"
                log.info("Drafter: %s (%s)", name, reason)
                return _checked(Checkpoint(name), self._source).load(target, dtype)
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
