"""Choosing and loading a drafter."""

import os
import re
from pathlib import Path

from draftwood.core.drafting import LOOKUP, Drafter
from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.core.plugins import SEPARATOR, load_plugin
from draftwood.drafters.block import BlockDrafter
from draftwood.drafters.eagle3 import Eagle3Drafter
from draftwood.drafters.lookup import LookupDrafter
from draftwood.drafters.small_lm import SmallLMDrafter
from draftwood.llm.source import Source
from draftwood.models.config import ModelConfig
from draftwood.models.draft_config import BlockConfig, Eagle3Config, parse_drafter
from draftwood.models.hub import Checkpoint
from draftwood.models.language_model import LanguageModel
from draftwood.models.loading import load_small_drafter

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

    def __init__(self, choice: str | os.PathLike[str] | Drafter, target: Source) -> None:
        self._automatic = choice == "auto"
        self._ready: Drafter = LookupDrafter()
        self._stored: tuple[Checkpoint, BlockConfig | Eagle3Config | ModelConfig] | None = None
        if self._automatic:
            choice = known_drafter(target.name) or LOOKUP
        if isinstance(choice, Drafter):
            self._ready = choice
        elif isinstance(choice, str) and SEPARATOR in choice:
            self._ready = _plugin(choice)
        elif choice != LOOKUP:
            try:
                checkpoint = Checkpoint(choice)
                config = parse_drafter(checkpoint, target.config, target.name)
                if isinstance(config, ModelConfig):
                    target.tokenizer.require_same_as(checkpoint)
                self._stored = checkpoint, config
            except DraftwoodError as error:
                self._fall_back(error)

    @property
    def folder(self) -> Path | None:
        return self._stored[0].folder if self._stored else None

    def load(self, target: LanguageModel, dtype: str) -> Drafter:
        if self._stored is not None:
            (checkpoint, config), quantize = self._stored, dtype != "float32"
            try:
                if isinstance(config, BlockConfig):
                    return BlockDrafter(checkpoint, config, target, quantize)
                if isinstance(config, Eagle3Config):
                    return Eagle3Drafter(checkpoint, config, target, quantize)
                return SmallLMDrafter(
                    load_small_drafter(checkpoint, config, target, dtype), target.config, not quantize
                )
            except DraftwoodError as error:
                self._fall_back(error)
        layers = self._ready.feature_layers = tuple(self._ready.feature_layers)
        if not all(isinstance(layer, int) and 0 <= layer <= target.config.layers for layer in layers):
            raise DraftwoodError(
                f"The drafter {self._ready.name} reads the layers {layers}. Use those from 0 to {target.config.layers}."
            )
        return self._ready

    def _fall_back(self, error: DraftwoodError) -> None:
        if not self._automatic:
            raise error
        self._stored = None
        warn(f"Drafting with 'lookup', which is slower than this model's usual drafter. {error}")


def _plugin(spec: str) -> Drafter:
    place, _, name = spec.rpartition(SEPARATOR)
    make = load_plugin(place, name, Drafter)  # type: ignore[type-abstract]
    try:
        drafter = make()
    except (TypeError, ValueError) as error:
        raise DraftwoodError(f"Cannot make {spec}: {brief(error)}. It is called with no arguments.") from error
    drafter.name = spec
    return drafter
