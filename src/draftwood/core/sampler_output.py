"""What a back end's `sample` takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class SamplerOutput:
    """The logits on the host. A row is sampled only when acceptance reaches it, so penalties see no draft token."""

    rows: Floats
    # The target's best tokens for each row, and their log-probabilities, if they were asked for.
    top: tuple[Ints, Floats] | None = None
    compacted: bool = False  # whether the accepted paths' keys and values have already been moved into place

    def finite(self, rows: slice = slice(None)) -> bool:
        """A NaN inside the model reaches all of a row, so one column tells."""
        return bool(np.isfinite(self.rows[rows, :1]).all())

    def choose(self, row: int, sampler: Sampler) -> tuple[int, dict[int, float]]:
        """The target's token at this row, and the log-probabilities that the request asked for."""
        token = sampler.choose(self.rows[row])
        return token, token_logprobs(self.rows[row], token, sampler.num_logprobs)
