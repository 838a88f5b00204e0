"""A grammar's mask for every node of a tree, which the host works out while the model's pass runs.

Below the root, a mask comes from looking ahead, which can fail or run out of time. So a node is accepted only if the
mask that it was sampled with turns out to be the grammar's own.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from draftwood.core.errors import DraftwoodError
from draftwood.core.sampler_output import SamplingMetadata
from draftwood.core.sampling import Sampler


class GrammarMasks:
    def __init__(self, requests: Sequence[SamplingMetadata], vocabulary: int) -> None:
        self._vocabulary, self._children = vocabulary, dict[tuple[int, int | None], int]()
        self.bits = np.full((sum(len(each.tree) for each in requests), -(-vocabulary // 8)), 255, np.uint8)
        first = 0
        for tree, tokens, _, sampler in requests:
            with suppress(DraftwoodError):  # choosing the root's token raises it again, for this request alone
                if (allowed := sampler.allowed()) is not None:
                    self._set(first, np.packbits(allowed, bitorder="little").tobytes())
                if lookahead := sampler.grammar_lookahead(tokens):
                    for row, path in enumerate(tree.paths(), first + 1):
                        if (mask := lookahead.mask(path)) is not None:
                            self._set(row, mask)
                    edges = tree.nodes_by_edge().items()
                    self._children |= {(first + above, token): first + node for (above, token), node in edges if node}
            first += len(tree)

    def _set(self, row: int, mask: bytes) -> None:
        self.bits[row] = np.frombuffer(mask[: self.bits.shape[1]].ljust(self.bits.shape[1], b"\0"), np.uint8)

    def was_right(self, parent: int, token: int, sampler: Sampler) -> bool:
        """Whether the child of this row with this token had the mask that `sampler` now has."""
        allowed, child = sampler.allowed(), self._children.get((parent, token))
        if child is None:
            return allowed is None
        used = np.unpackbits(self.bits[child], count=self._vocabulary, bitorder="little").view(bool)
        return bool(used.all()) if allowed is None else np.array_equal(used, allowed)
