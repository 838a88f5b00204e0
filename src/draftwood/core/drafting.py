"""What passes between a method and a drafter.

Trees grow a level at a time on arrays shaped [requests, nodes], padded where requests differ.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.ngrams import RecycledPredictions


@dataclass(frozen=True)
class Query:
    """How a method wants children proposed. It stays the same through a round."""

    top_k: int
    # The next two concern block drafters that correct their logits by the path so far.
    corrected: bool = True
    candidates: int = 64  # correct and normalise over this many of a depth's best tokens; 0 is all of them
    hidden: bool = False  # whether `Children.hidden` is wanted
    # Lookahead: a drafter's pass may also run guesses at the next levels' nodes, if they are at least this likely.
    lookahead_threshold: float = np.inf
    # Where the drafter keeps its own predictions, to guess from. Each engine has its own.
    recycled: RecycledPredictions | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Level:
    """The nodes of one depth that a drafter is asked to expand."""

    paths: Ints  # [requests, nodes, depth]: tokens from the root down, the root left out
    parents: Ints  # [requests, nodes]: each node's column in the level before; 0 at depth 1
    live: Bools  # [requests, nodes]: false for padding

    @property
    def depth(self) -> int:
        return int(self.paths.shape[2])

    @property
    def tokens(self) -> Ints:
        return self.paths[:, :, -1]


@dataclass(frozen=True)
class Children:
    """Each node's best children, best first. A log-probability of -inf marks padding."""

    tokens: Ints  # [requests, nodes, at most top_k]
    logprobs: Floats
    _: KW_ONLY
    # Optional, for learned scorers. A node axis of length 1 stands for every node.
    entropy: Floats | None = None  # [requests, nodes], of the whole distribution
    hidden: Floats | None = None  # [requests, nodes, the drafter's hidden_size]: each parent's hidden state
    # [requests, nodes]: nodes that the drafter did not expand, for lack of room or time.
    # Calibration does not count them as misses.
    skipped: Bools | None = None
    pass_rows: Sequence[int] | None = None  # the rows of each pass that this took, if not one pass with a row per node
    looked_ahead: Bools | None = None  # like `tokens`: the children that it can expand with no further pass

    @classmethod
    def empty(cls, requests: int, nodes: int, count: int) -> "Children":
        return cls(np.zeros((requests, nodes, count), np.int64), np.full((requests, nodes, count), -np.inf))

    def expanded(self, live: Bools) -> Bools:
        """Which of the `live` nodes the drafter did expand."""
        return live if self.skipped is None else live & ~self.skipped
