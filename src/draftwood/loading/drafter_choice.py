"""Choosing and loading a drafter."""

import os
import re

from draftwood.core.drafting import Drafter
from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.core.plugins import SEPARATOR, load_plugin
from draftwood.drafters.lookup import LOOKUP, LookupDrafter
from draftwood.drafters.registry import DrafterCheckpoint
from draftwood.loading.source import ModelSource
from draftwood.models.language_model import LanguageModel
from draftwood.text.tokenizer_backends import read_tokenizer
from draftwood.weights.hub import Checkpoint

# The end of a target's name -> its drafter: a public draft network, or else a much smaller model of its family.
KNOWN_DRAFTERS = {
    r"SmolLM2-1\.7B(-Instruct)?": r"HuggingFaceTB/SmolLM2-135M\1",
    r"Qwen2\.5(-Coder)?-(?:3|7|14|32|72)B(-Instruct)?": r"Qwen/Qwen2.5\1-0.5B\2",
    r"Qwen3-(4|8)B": r"Huang2020/Qwen3-\1B-Domino-b16",
    r"Qwen3-(1\.7|14|32)B": r"AngelSlim/Qwen3-\1B_eagle3",
    r"gpt2-(?:medium|large|xl)": "distilbert/distilgpt2",
    r"Llama-3\.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    r"Llama-3\.[13]-70B-Instruct": "meta-llama/Llama-3.2-1B-Instruct",
}


def known_drafter(model: str) -> str | None:
    """Recognises a hub id, a folder named after one, and a snapshot in the hub's cache."""
    for pattern, drafter in KNOWN_DRAFTERS.items():
        if found := re.search(rf"(?:^|[/-]){pattern}(?:/snapshots/\w+)?/*$", model, re.IGNORECASE):
            return found.expand(drafter)
    return None


class DrafterChoice:
    """Does the cheap checks at once, so that a bad drafter is refused before the target takes its time to load."""

    def __init__(self, choice: str | os.PathLike[str] | Drafter, target: ModelSource) -> None:
        self._automatic = choice == "auto"
        self._ready: Drafter = LookupDrafter()
        self._stored: DrafterCheckpoint | None = None
        if self._automatic:
            choice = known_drafter(target.name) or LOOKUP
        if isinstance(choice, Drafter):
            self._ready = choice
        elif isinstance(choice, str) and SEPARATOR in choice:
            self._ready = _plugin(choice)
        elif choice != LOOKUP:
            try:
                self._stored = _checked(Checkpoint(choice), target)
            except DraftwoodError as error:
                self._fall_back(error)

    def load(self, target: LanguageModel, dtype: str) -> Drafter:
        if self._stored is not None:
            try:
                return self._stored.load(target, dtype)
            except DraftwoodError as error:
                self._fall_back(error)
        layers = self._ready.feature_layers = tuple(self._ready.feature_layers)
        if not all(isinstance(layer, int) and 0 <= layer <= target.config.num_layers for layer in layers):
            raise DraftwoodError(
                f"The drafter {self._ready.name} reads the layers {layers}. "
                f"Use those from 0 to {target.config.num_layers}."
            )
        return self._ready

    def _fall_back(self, error: DraftwoodError) -> None:
        if not self._automatic:
            raise error
        self._stored = None
        warn(f"Drafting with 'lookup', which is slower than this model's usual drafter. {error}")


def _checked(checkpoint: Checkpoint, target: ModelSource) -> DrafterCheckpoint:
    drafter, tokenizer = DrafterCheckpoint.recognise(checkpoint, target.config, target.name), target.tokenizer
    if drafter.kind.shares_tokenizer and not (
        tokenizer.has_same_file(checkpoint.folder) or tokenizer.has_same_vocabulary(read_tokenizer(checkpoint))
    ):
        raise DraftwoodError(
            f"The drafter {checkpoint.name} has a different tokenizer from {tokenizer.name}. "
            "Use a drafter of the same family, or 'lookup'."
        )
    return drafter


def _plugin(spec: str) -> Drafter:
    place, _, name = spec.rpartition(SEPARATOR)
    make = load_plugin(place, name, Drafter)  # type: ignore[type-abstract]
    try:
        drafter = make()
    except (TypeError, ValueError) as error:
        raise DraftwoodError(f"Cannot make {spec}: {brief(error)}. It is called with no arguments.") from error
    drafter.name = spec
    return drafter
