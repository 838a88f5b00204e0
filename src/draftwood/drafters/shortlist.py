"""The part of a large vocabulary that a drafter ranks, so that a step reads only that part of the LM head.

Half of it is fixed: the lowest ids, which are a BPE tokenizer's commonest tokens, and the special tokens at the end.
The other half follows the text's language and subject: it takes the tokens that were last in the text or among the
target's predictions. A token brings its whole block of the LM head with it.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from draftwood.backends.base import OUTPUT_BLOCK
from draftwood.core.arrays import Ints

SHORTLIST_TOKENS = 2**16
_LAST_TOKENS = 1024  # of the vocabulary, where the special tokens are
_RECENT_TEXT = 1024  # tokens


class Shortlist:
    def __init__(self, vocab_size: int, size: int) -> None:
        count, self._blocks = -(-vocab_size // OUTPUT_BLOCK), -(-min(size, vocab_size) // OUTPUT_BLOCK)
        self._last_seen = -np.arange(count) / count  # by block; at first, lower ids count as more recent
        # The fixed blocks never expire.
        self._last_seen[: self._blocks // 2] = np.inf
        self._last_seen[-min(_LAST_TOKENS, size // 4) // OUTPUT_BLOCK :] = np.inf
        self._time = 0

    def note(self, tokens: Ints) -> None:
        self._time += 1
        np.maximum.at(self._last_seen, tokens.ravel() // OUTPUT_BLOCK, self._time)

    def blocks(self, texts: Iterable[Sequence[int]]) -> Ints:
        """The indices of the blocks to rank for these texts, in ascending order."""
        times = self._last_seen.copy()
        for text in texts:
            blocks = np.array(text[-_RECENT_TEXT:]) // OUTPUT_BLOCK
            times[blocks] = np.maximum(times[blocks], self._time + 1)
        return np.sort(np.argpartition(-times, self._blocks - 1)[: self._blocks])
