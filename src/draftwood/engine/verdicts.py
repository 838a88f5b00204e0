"""How a pass's logits become tokens: on the device if every request's sampling can run there, else on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from draftwood.backends.base import Backend, Cache
from draftwood.backends.static.backend import StaticBackend
from draftwood.backends.static.pool import StaticCache
from draftwood.backends.static.verdicts import Case, judge
from draftwood.core.arrays import Activations, Floats, Ints
from draftwood.core.sampling import not_finite
from draftwood.core.tree import Tree
from draftwood.engine.request import Request


@dataclass(frozen=True)
class Verdicts:
    rows: Floats  # the logits
    # The target's best few tokens for each row, and their log-probabilities, if they were asked for.
    best: tuple[Ints, Floats] | None = None
    compacted: ClassVar[bool] = False  # whether the accepted paths' cells are already in their places

    @property
    def finite(self) -> bool:
        """A NaN inside the model reaches all of a row, so one column tells."""
        return bool(np.isfinite(self.rows[:, :1]).all())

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
    backend: Backend, cache: Cache, logits: Activations, trees: Sequence[tuple[Request, Tree]], on_host: bool, best: int
) -> Verdicts:
    """`trees` account for the rows of `logits`, in order. `best` is how many tokens `Verdicts.best` should have."""
    on_device = bool(trees) and not on_host and all(request.sampler.follows_recipe for request, _ in trees)
    if on_device and isinstance(backend, StaticBackend) and isinstance(cache, StaticCache):
        cases = [
            Case(tree, request.tokens, request.pages, request.sampler.recipe, max(best, request.alternatives))
            for request, tree in trees
        ]
        rows = judge(backend, cache, logits, cases)
        ids, logprobs = np.split(rows[:, 3:], 2, axis=1)
        return DeviceVerdicts(rows, (ids[:, :best].astype(np.int64), logprobs[:, :best]) if best else None)
    return Verdicts(backend.to_host(logits), backend.top_logprobs(logits, best, logits.shape[1])[:2] if best else None)
