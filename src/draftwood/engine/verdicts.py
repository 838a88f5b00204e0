"""How a pass's logits become tokens: on the device if every request's sampling can run there, else on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from draftwood.backends.base import Backend, Cache
from draftwood.backends.static.backend import StaticBackend
from draftwood.backends.static.pool import StaticCache
from draftwood.backends.static.verdicts import Case, judge
from draftwood.core.arrays import Activations, Floats
from draftwood.core.sampling import not_finite
from draftwood.core.tree import Tree
from draftwood.engine.request import Request


@dataclass(frozen=True)
class Verdicts:
    rows: Floats  # the logits
    compacted: ClassVar[bool] = False  # whether the accepted paths' cells are already in their places

    def emit(self, request: Request, row: int) -> int | None:
        return request.emit(self.rows[row])


class DeviceVerdicts(Verdicts):
    """Its rows are those of `judge`."""

    compacted = True

    def emit(self, request: Request, row: int) -> int | None:
        peak, token, logprob, *best = self.rows[row].tolist()
        if not math.isfinite(peak):
            request.fail(not_finite())
            return None
        ids = map(int, best[: request.alternatives][: len(best) // 2])
        return request.take(int(token), {int(token): logprob} | dict(zip(ids, best[len(best) // 2 :], strict=False)))


def reach_verdicts(
    backend: Backend, cache: Cache, logits: Activations, trees: Sequence[tuple[Request, Tree]], on_host: bool
) -> Verdicts:
    """`trees` account for the rows of `logits`, in order."""
    if isinstance(backend, StaticBackend) and isinstance(cache, StaticCache) and trees and not on_host:
        cases = [
            Case(tree, request.tokens, request.pages, recipe, request.alternatives)
            for request, tree in trees
            if (recipe := request.sampler.recipe())
        ]
        if len(cases) == len(trees):
            return DeviceVerdicts(judge(backend, cache, logits, cases))
    return Verdicts(backend.to_host(logits))
