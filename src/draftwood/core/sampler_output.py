"""The input and output of `Backend.sample`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from draftwood.core.arrays import Floats, Ints
from draftwood.core.sampling import Sampler, token_logprobs
from draftwood.core.tree import Tree


class SamplingMetadata(NamedTuple):
    """One request's rows of the logits: one per node of its tree."""

    tree: Tree
    tokens: Sequence[int]  # the prompt and the output, up to the root
    pages: Sequence[int]
    sampler: Sampler


class SamplerOutput:
    """The logits on the host. A row is sampled only when acceptance reaches it, so penalties see no draft token."""

    def __init__(self, rows: Floats, top: tuple[Ints, Floats] | None = None, compacted: bool = False) -> None:
        """`top` has the target's best tokens for each row, and their log-probabilities, if they were asked for.

        `compacted` is whether the accepted paths' keys and values have already been moved into place.
        """
        self.rows, self.top, self.compacted = rows, top, compacted

    def wait(self) -> list[Tree]:
        """Call this first. It waits for the device, and returns the trees if they were verified without being read."""
        return []

    def finite(self, rows: slice = slice(None)) -> bool:
        """A NaN inside the model reaches all of a row, so it is enough to check one column."""
        return bool(np.isfinite(self.rows[rows, :1]).all())

    def choose(self, row: int, sampler: Sampler) -> tuple[int, dict[int, float]]:
        """The target's token at this row, and the log-probabilities that the request asked for."""
        token = sampler.choose(self.rows[row])
        return token, token_logprobs(self.rows[row], token, sampler.num_logprobs)

    def continues(self, row: int, sampler: Sampler) -> bool:
        """After `sampler` has advanced by this row's token: whether the child with that token may be accepted."""
        return True
