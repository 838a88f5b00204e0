"""What guesses and drafter steps are worth.

Time is valued at the long-run rate in tokens per second, so a plan is worth its expected tokens minus rate times
seconds. Maximising that, unlike each round's own ratio, maximises overall speed. One row budget serves the whole
batch, and every size is tried against the cost table, which may be any staircase.
"""

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.core.drafting import Round

MAX_GUESSES = 1024


class CostModel:
    """One round's prices, in tokens."""

    def __init__(self, round: Round, rate: float) -> None:
        self.round, self.rate = round, rate
        self.row_prices = rate * round.verify_seconds(np.arange(MAX_GUESSES + 1))
        self.row_prices -= self.row_prices[0]

    def best_size(self, chances: Floats) -> tuple[int, float]:
        """How many of these guesses to verify, and what that is worth."""
        if not len(chances):
            return 0, 0.0
        ranked = np.sort(chances)[: -MAX_GUESSES - 1 : -1]
        worth = ranked.cumsum() - self.row_prices[1 : len(ranked) + 1]
        last = int(worth.argmax())
        return (last + 1, float(worth[last])) if worth[last] > 0 else (0, 0.0)

    def pays_to_expand(self, known: Floats, parents: Floats, rates: Floats, step_prices: Floats) -> bool:
        """Whether typical descendants of `parents` would earn their steps, one level down or several.

        `step_prices` has one entry per level left. Looking further than one level lets a big tree cross a
        cliff in the cost that a small one could not.
        """
        to_beat = self.best_size(known)[1]
        descendants = np.outer(rates[0] ** np.arange(len(step_prices)), np.outer(rates, parents))  # [levels, nodes]
        return any(
            self.best_size(np.concatenate([known, descendants[:levels].ravel()]))[1] - step_prices[:levels].sum()
            > to_beat
            for levels in (1, 4, len(step_prices))
            if 0 < levels <= len(step_prices)
        )
