"""Choosing and loading a drafter."""

import os
import re

from draftwood.backends.base import Backend, Cache, CacheShape
from draftwood.core.drafting import Drafter
from draftwood.core.errors import DraftwoodError, warn
from draftwood.core.pages import pages_for
from draftwood.drafters.lookup import LookupDrafter
from draftwood.drafters.small_lm import SmallLMDrafter
from draftwood.engine.scheduler import MAX_BATCH
from draftwood.llm.tokenizer import Tokenizer
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import Decoder
from draftwood.models.hub import Checkpoint

# The end of a target's name -> its drafter. Each drafter is a small fraction of its target's size.
KNOWN_DRAFTERS = {
    r"SmolLM2-1\.7B(-Instruct)?": r"HuggingFaceTB/SmolLM2-135M\1",
    r"Qwen2\.5(-Coder)?-(?:3|7|14|32|72)B(-Instruct)?": r"Qwen/Qwen2.5\1-0.5B\2",
    r"Qwen3-(?:4|8|14|32)B": "Qwen/Qwen3-0.6B",
    r"Llama-3\.[13]-(?:8|70)B-Instruct": "meta-llama/Llama-3.2-1B-Instruct",
}
_SCRATCH_CELLS = 8192


def known_drafter(model: str) -> str | None:
    """Recognises a hub id, a folder named after one, and a snapshot in the hub's cache."""
    for pattern, drafter in KNOWN_DRAFTERS.items():
        if found := re.search(rf"(?:^|[/-]){pattern}(?:/snapshots/\w+)?/*$", model, re.IGNORECASE):
            return found.expand(drafter)
    return None


class DrafterChoice:
    """Does the cheap checks at once, so that a bad drafter is refused before the target takes its time to load."""

    def __init__(self, choice: str | os.PathLike[str] | Drafter, model: str, tokenizer: Tokenizer) -> None:
        self._automatic = choice == "auto"
        self._ready = choice if isinstance(choice, Drafter) else LookupDrafter()
        name = known_drafter(model) if self._automatic else choice
        self._source: tuple[Checkpoint, ModelConfig] | None = None
        if not isinstance(name, Drafter) and name != "lookup" and (name or not self._automatic):
            try:
                checkpoint = Checkpoint(name or "")
                config = ModelConfig.parse(checkpoint.config, checkpoint.name)
                tokenizer.require_same_as(checkpoint)
                self._source = checkpoint, config
            except DraftwoodError as error:
                self._fall_back(error)

    def load(self, target: Decoder, quantize: bool) -> Drafter:
        if self._source is not None:
            try:
                model = Decoder(*self._source, target.backend, quantize)
                return SmallLMDrafter(model, _cache(target, model.config.cache), target.config.vocab_size)
            except DraftwoodError as error:
                self._fall_back(error)
        return self._ready

    def _fall_back(self, error: DraftwoodError) -> None:
        if not self._automatic:
            raise error
        warn(f"Drafting with 'lookup', which is slower than this model's usual drafter. {error}")


def cache_pages(backend: Backend, shape: CacheShape, context: int, share: float) -> int:
    """Pages for a full batch of full contexts, or as many as fit in `share` of the free memory."""
    return max(1, min(MAX_BATCH * pages_for(context), int(share * backend.free_bytes()) // backend.page_bytes(shape)))


def _cache(target: Decoder, shape: CacheShape) -> Cache:
    pages = cache_pages(target.backend, shape, target.config.context + _SCRATCH_CELLS, share=0.2)
    return target.backend.cache(shape, pages)
