"""A transformers model that cannot verify trees. Each sequence runs alone, token by token, as in `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from draftwood.cache.kv_cache import KVCache, SequenceCache
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.models.config import ModelConfig
from draftwood.models.hf.base import CACHE_NAMES, HFModel, Packing
from draftwood.models.language_model import ModelOutput


@dataclass
class _SequenceState:
    tokens: list[int] = field(default_factory=list)
    cached: int = 0  # tokens that `cache` covers
    cache: Any = None  # the model's own cache


class _AccountingCache(KVCache):
    """The model keeps its own cache in each sequence's `state`. Pages only account for the memory."""

    def new_sequence(self) -> SequenceCache:
        sequence = super().new_sequence()
        sequence.state = _SequenceState()
        return sequence

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        raise RuntimeError("a model that decodes plainly has no slots to copy")


class SequentialModel(HFModel):
    def __init__(
        self, model: Any, name: str, config: ModelConfig, packing: Packing | None, reason: str, cached: bool
    ) -> None:
        """Unless `cached`, the whole text is prefilled again for each token."""
        super().__init__(model, name, config, packing)
        self.kv_dtype = None  # the model keeps its own cache
        self.plain_only, self._cached = reason, cached
        self.page_bytes = self.backend.page_bytes(config.cache_specs)

    def new_cache(self, pages: int) -> KVCache:
        return _AccountingCache(pages)

    def __call__(self, batch: ForwardBatch, cache: KVCache, aux_layers: tuple[int, ...] = ()) -> ModelOutput:
        logits = [each for seq in batch.slices for each in self._run(seq.state, seq)]
        joined = torch.cat(logits) if logits else torch.zeros(0, self.config.vocab_size)
        return ModelOutput(self.activations(joined), None)

    def _run(self, state: _SequenceState, seq: SequenceSlice) -> list[torch.Tensor]:
        assert len(state.tokens) == seq.start
        assert len(seq.parents) <= 1
        state.tokens += seq.tokens
        if not seq.num_logits:  # many recurrent layers take a prompt only in one piece
            return []
        if len(state.tokens) > state.cached + 1:  # a prompt whose every chunk needs logits starts afresh each time
            state.cache, state.cached = None, 0
        output = self.forward([state.tokens[state.cached :]], seq.num_logits, state.cache, use_cache=self._cached)
        state.cache = next((output[name] for name in CACHE_NAMES if self._cached and name in output), None)
        state.cached = 0 if state.cache is None else len(state.tokens)
        return [output.logits[0, -seq.num_logits :].to(self.device)]
