"""The cost model by which `auto` decides how much to draft and to verify. It maximises

    gain = expected_accepted_tokens - rate * (draft_seconds + verify_seconds(n) - verify_seconds(0))

where `n` is the number of draft tokens verified over the whole batch, and `rate` is the long-run average of tokens per
second. A draft token is accepted only if its ancestors are, so `expected_accepted_tokens` is the sum of the `n` highest
path probabilities. `rate * seconds` is the tokens that the time would yield on average, and is called its *price*.

Maximising each round's own tokens per second would not maximise the overall speed, but maximising the gain does.
Every `n` is tried, because the cost table may have steps and dips.
"""

import math
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.array_ops import HOST, ArrayOps
from draftwood.core.arrays import Array, Floats
from draftwood.core.drafting import Round

MAX_DRAFT_TOKENS = 1024


class CostModel:
    """One round's prices, in tokens."""

    def __init__(self, round: Round, rate: float, passes: tuple[float, float] = (1, 1)) -> None:
        """`passes` are the drafter's, on average, for the first level and for each further one."""
        self.round, self.rate, self._passes = round, rate, passes
        self.row_prices = rate * round.verify_seconds(np.arange(MAX_DRAFT_TOKENS + 1))
        self.row_prices -= self.row_prices[0]

    @cached_property
    def first_level_seconds(self) -> float:
        return self.round.begin_seconds() + (self._passes[0] - 1) * float(self.round.expand_seconds(self.round.batch))

    def level_prices(self, rows: ArrayLike) -> Floats:
        """Of expanding this many nodes of a level."""
        return self.rate * self._passes[1] * self.round.expand_seconds(rows)

    def best_size(self, path_probs: Floats) -> int:
        """How many of these draft tokens to verify."""
        return int(best_size(HOST, HOST.sorted(path_probs), self.row_prices)[0])

    def any_pays(self, path_prob: float) -> bool:
        """Whether any number of draft tokens with this path probability is worth verifying."""
        return self.best_size(np.full(MAX_DRAFT_TOKENS, path_prob)) > 0

    def pays_to_draft(self, roots: Floats, rates: Floats, first_price: float, levels: int) -> bool:
        if roots.sum() * rates[0] - self.row_prices[min(len(roots), MAX_DRAFT_TOKENS)] > first_price:
            return True  # the roots' first children pay by themselves
        price = self.level_prices([len(roots)])
        gains = expansion_gains(HOST, roots[:0], roots, rates, price, np.array([levels]), levels, self.row_prices)
        return bool(gains[0] > first_price - price[0])


def _gains(xp: ArrayOps, ranked: Array, row_prices: Array) -> Array:
    """From verifying the first 1, 2, ... of these descending path probabilities, among which 0 is padding."""
    ranked = ranked[..., : len(row_prices) - 1]
    return xp.where(ranked > 0, ranked.cumsum(-1) - row_prices[1 : ranked.shape[-1] + 1], -math.inf)


def best_size(xp: ArrayOps, ranked: Array, row_prices: Array) -> Array:
    """How many of these descending path probabilities to verify, as an array of one number."""
    return xp.concat([row_prices[:1], _gains(xp, ranked, row_prices)]).argmax(axis=0, keepdims=True)


def expansion_gains(
    xp: ArrayOps, known: Array, parents: Array, rates: Array, price: Array, left: Array, most: int, row_prices: Array
) -> Array:
    """The most that drafting further levels below `parents` is expected to add to the gain, as an array of one number.

    `known` and `parents` are path probabilities: of all nodes drafted so far, and of those to expand. `rates` are the
    acceptance rates of a first and a second child. Each level has the `price`, and `left` remain, which is at `most`
    that many. Several depths are tried, because a big tree may repay a jump in the verification cost that a small one
    cannot.
    """
    depths, tries = xp.arange(most), xp.concat([xp.arange(3) ** 2, left])  # 0, 1, 4 or all levels
    decay = (depths < tries[:, None]) * rates[:1] ** depths
    descendants = (decay[:, :, None] * (rates[:, None] * parents).reshape(-1)).reshape(len(tries), -1)
    nodes = xp.concat([known + 0 * tries[:, None], descendants], 1)  # `known` again for each try
    gains = xp.max(_gains(xp, xp.sorted(nodes), row_prices))[:, 0].clip(min=0) - price * tries
    return xp.max(xp.where(tries <= left, gains, -math.inf)[1:]) - gains[:1]
