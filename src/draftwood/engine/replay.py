"""Running a method against text that is already known, with no target passes.

A tree is accepted exactly as far as it follows plain decoding's tokens, so acceptance can be counted without
verifying it. The drafter really runs, on the target's real features.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from draftwood.backends.base import Backend
from draftwood.core.arrays import Floats
from draftwood.core.params import SamplingParams
from draftwood.core.sampling import SamplerOutput
from draftwood.drafters.base import DraftRequest
from draftwood.engine.model_runner import Decoding, ModelRunner, Prefilling, RunnerOutput
from draftwood.engine.request import Request


class ReplayedRequest(Request):
    def __init__(
        self, known: Sequence[int], prompt_length: int, params: SamplingParams, context: int, features: Floats | None
    ) -> None:
        """`known` is a prompt and its whole answer. `features` has a row for each of its tokens but the last."""
        super().__init__(known[:prompt_length], params, (), context)
        self._known, self.features = known, features

    def for_drafting(self) -> DraftRequest:
        return replace(super().for_drafting(), target_sequence=None)  # no pass has written it

    def emit(self, sampled: SamplerOutput, first_row: int, node: int = 0) -> int | None:
        self.tokens.append(self._known[len(self.tokens)])
        self.stats.tokens += 1
        self.finish_reason = "stop" if len(self.tokens) == len(self._known) else None
        return None if self.finish_reason else self.tokens[-1]


class ReplayRunner(ModelRunner):
    """For `ReplayedRequest`s. It runs no pass, and returns their stored features."""

    def network(self, aux_layers: tuple[int, ...], backend: Backend) -> None:
        return None

    def run(
        self,
        decoding: Decoding,
        prefilling: Prefilling,
        aux_layers: tuple[int, ...],
        top_k: int = 0,
        host_logits: bool = False,
    ) -> RunnerOutput:
        # Only a node on the known path is ever committed, and its features are those of its position.
        positions = [(each, each.cached + tree.depths) for each, tree in decoding]
        positions += [(each, each.cached + np.arange(rows)) for each, rows in prefilling]
        no_logits = np.zeros((sum(len(rows) for _, rows in positions), 0))
        known = [
            each.features.take(rows, axis=0, mode="clip")
            for each, rows in positions
            if isinstance(each, ReplayedRequest) and each.features is not None and aux_layers
        ]
        features = self.model.backend.from_host(np.concatenate(known)) if known else None
        prefilled = {each for each, rows in prefilling if each.cached + rows == len(each.tokens)}
        return RunnerOutput(SamplerOutput(no_logits, compacted=True), features, prefilled=prefilled)
