"""The cost model by which `auto` decides how much to draft and to verify. It maximises

    gain = expected_accepted_tokens - rate * (draft_seconds + verify_seconds(n) - verify_seconds(0))

where `n` is the number of draft tokens verified over the whole batch, and `rate` is the long-run average of tokens per
second. A draft token is accepted only if its ancestors are, so `expected_accepted_tokens` is the sum of the `n` highest
path probabilities. `rate * seconds` is the tokens that the time would yield on average, and is called its *price*.

Maximising each round's own tokens per second would not maximise the overall speed, but maximising the gain does.
Every `n` is tried, because the cost table may have steps and dips.
"""

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.arrays import Floats
from draftwood.core.drafting import Round

MAX_DRAFT_TOKENS = 1024


class CostModel:
    """One round's prices, in tokens."""

    def __init__(self, round: Round, rate: float, passes: tuple[float, float] = (1, 1)) -> None:
        """`passes` are the drafter's, on average, for the first level and for each further one."""
        self.round, self.rate, self._passes = round, rate, passes
        self.row_prices = rate * round.verify_seconds(np.arange(MAX_DRAFT_TOKENS + 1))
        self.row_prices -= self.row_prices[0]

    def first_level_seconds(self) -> float:
        return self.round.begin_seconds() + (self._passes[0] - 1) * float(self.round.expand_seconds(self.round.batch))

    def level_prices(self, rows: ArrayLike) -> Floats:
        """Of expanding this many nodes of a level."""
        return self.rate * self._passes[1] * self.round.expand_seconds(rows)

    def best_size(self, path_probs: Floats) -> tuple[int, float]:
        """How many of these draft tokens to verify, and the gain from verifying them."""
        if not len(path_probs):
            return 0, 0.0
        ranked = np.sort(path_probs)[: -MAX_DRAFT_TOKENS - 1 : -1]
        gains = ranked.cumsum() - self.row_prices[1 : len(ranked) + 1]
        last = int(gains.argmax())
        return (last + 1, float(gains[last])) if gains[last] > 0 else (0, 0.0)

    def pays_to_expand(self, known: Floats, parents: Floats, rates: Floats, step_prices: Floats) -> bool:
        """Whether drafting one or more levels below `parents` is expected to raise the gain.

        `known` and `parents` are path probabilities: of all nodes drafted so far, and of those to expand. `rates` are
        the acceptance rates of a first and a second child, and `step_prices` has one entry per level left. Several
        depths are tried, because a big tree may repay a jump in the verification cost that a small one cannot.
        """
        current_gain = self.best_size(known)[1]
        descendants = np.outer(rates[0] ** np.arange(len(step_prices)), np.outer(rates, parents))  # [levels, nodes]
        return any(
            self.best_size(np.concatenate([known, descendants[:levels].ravel()]))[1] - step_prices[:levels].sum()
            > current_gain
            for levels in (1, 4, len(step_prices))
            if 0 < levels <= len(step_prices)
        )
