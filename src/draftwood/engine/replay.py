"""Running a method against text that is already known, with no target passes.

A tree is accepted exactly as far as it follows plain decoding's tokens, so big trees need not be verified to
be counted. The drafter really runs, on the target's real features.
"""

from collections.abc import Sequence

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.core.params import SamplingParams
from draftwood.engine.loop import Engine, Step
from draftwood.engine.request import Request
from draftwood.engine.verdicts import Verdicts
from draftwood.models.language_model import PassOutput


class ReplayedRequest(Request):
    def __init__(
        self, known: Sequence[int], prompt_length: int, params: SamplingParams, context: int, features: Floats | None
    ) -> None:
        """`known` is a prompt and its whole answer. `features` has a row for each of its tokens but the last."""
        super().__init__(known[:prompt_length], params, (), context)
        self._known, self.features = known, features

    def emit(self, logits: Floats) -> int | None:
        self.tokens.append(self._known[len(self.tokens)])
        self.stats.tokens += 1
        self.finish_reason = "stop" if len(self.tokens) == len(self._known) else None
        return None if self.finish_reason else self.tokens[-1]


class ReplayEngine(Engine):
    def _verify(self, step: Step) -> tuple[PassOutput, Verdicts]:
        # Only a node on the known path is ever kept, and its features are those of its position.
        positions = [
            (each, each.cached + tree.depths) for each, tree in zip(step.plan.decoding, step.trees, strict=True)
        ]
        positions += [(each, each.cached + np.arange(rows)) for each, rows in step.plan.prefilling]
        unused_logits = np.zeros((sum(len(rows) for _, rows in positions), 0))
        known = [
            each.features.take(rows, axis=0, mode="clip")
            for each, rows in positions
            if isinstance(each, ReplayedRequest) and each.features is not None and self.drafter.feature_layers
        ]
        features = self.target.backend.from_host(np.concatenate(known)) if known else None
        return PassOutput(None, features), Verdicts(unused_logits)

    def _move_cells(self, request: Request, rows: Sequence[int]) -> None:
        pass
