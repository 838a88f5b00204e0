"""`drafter="self"`: the target's own weights, rounded to 4 bits.

It needs no prefill. For each round it forks the target's sequence, and so reads the target's own keys and values.
"""

from collections.abc import Sequence

from draftwood.core.arrays import Activations, Bools
from draftwood.drafters.base import DraftRequest
from draftwood.drafters.small_lm import SmallLMDrafter
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import Decoder
from draftwood.models.language_model import LanguageModel
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import INT4

SELF = "self"


class SelfDrafter(SmallLMDrafter):
    windowed = False

    def __init__(self, checkpoint: Checkpoint, target: LanguageModel) -> None:
        super().__init__(checkpoint, target.config, target, "auto")
        self.name = SELF
        self.checkpoint_folder = None
        self._own_cache = self.cache  # for the profiler and for replays, where the target has no real sequence

    def _load(self, checkpoint: Checkpoint, config: ModelConfig, target: LanguageModel, dtype: str) -> LanguageModel:
        return Decoder(checkpoint, config, target.backend, INT4, target.kv_dtype)

    def identity(self) -> object:
        return [SELF, super().identity()]

    def uncached(self, request: DraftRequest) -> int:
        return 1 if request.target_sequence else super().uncached(request)

    def catch_up(
        self, requests: Sequence[DraftRequest], spare: int = 0, chains: Sequence[Sequence[int]] = ()
    ) -> tuple[Bools, list[Activations]]:
        self.cache = self._own_cache
        for request in requests:
            if target := request.target_sequence:
                request.state.sequence.release()
                request.state.sequence = target.fork(target.length)
                self.cache = target.cache
        return super().catch_up(requests, spare, chains)

    def end_drafting(self, requests: Sequence[DraftRequest]) -> None:
        for request in requests:
            if request.target_sequence:  # verification needs the pages
                request.state.sequence.release()
                request.state.sequence, request.state.draft_nodes = self._own_cache.new_sequence(), {}
        self.cache = self._own_cache
