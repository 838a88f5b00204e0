"""Choosing and loading a drafter."""

import logging
import os
from dataclasses import replace

from draftwood.core.drafting import Drafter
from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.core.plugins import SEPARATOR, load_plugin
from draftwood.drafters.lookup import LOOKUP, LookupDrafter
from draftwood.drafters.mtp import MTP_HEAD, MtpDrafter, has_mtp_head
from draftwood.drafters.registry import DrafterCheckpoint
from draftwood.drafters.self_draft import SELF, SelfDrafter
from draftwood.loading.auto_drafter import suggestions
from draftwood.loading.checkpoints import open_checkpoint
from draftwood.loading.cross_tokenizer import translator_for
from draftwood.loading.source import ModelSource
from draftwood.models.language_model import LanguageModel
from draftwood.weights.hub import Checkpoint, DownloadSizes

log = logging.getLogger("draftwood")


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
        elif choice in ("auto", MTP_HEAD, SELF):
            self._given = str(choice)
        else:
            self._given = LookupDrafter() if choice == LOOKUP else _checked(open_checkpoint(choice), source)

    def load(self, target: LanguageModel, dtype: str) -> Drafter:
        if (drafter := self._given) == "auto":
            return self._load_best(target, dtype)
        if drafter == MTP_HEAD:
            drafter = self._mtp_head(target, dtype)
        elif isinstance(drafter, str):
            drafter = SelfDrafter(self._source.files, target)
        elif isinstance(drafter, DrafterCheckpoint):
            drafter = drafter.load(target, dtype)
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
                f"{target.name} has no MTP head that Draftwood runs. That takes the files of a Qwen3.5 or a successor, "
                "with the tensors `mtp.*`. Use the drafter 'auto'."
            )
        return MtpDrafter(self._source.files, target.config, target, dtype)

    def _load_best(self, target: LanguageModel, dtype: str) -> Drafter:
        if has_mtp_head(target):
            try:
                drafter = self._mtp_head(target, dtype)
                log.info("Drafter: %s (the model's own head)", MTP_HEAD)
                return drafter
            except DraftwoodError as error:
                warn(f"Not drafting with the MTP head, so decoding is slower than it could be. {error}")
                self.unavailable.append(MTP_HEAD)
        downloads, why_lookup = DownloadSizes(), "no draft model would pay for a model of this size"
        for name, reason in suggestions(self._source, target.backend.device_name, target.format.bytes_per_weight):
            try:
                size = downloads.size(name)
                log.info("Drafter: %s (%s%s)", name, reason, f"; {size / 1e6:,.0f} MB to download" * bool(size))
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
