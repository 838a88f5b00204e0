"""The training set: the answers in shuffled order, and statistics over them."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from draftwood.train.answers import Answer, AnswerStore
from draftwood.train.mix import EncodedPrompt

_STATISTICS_SAMPLE = 2048  # answers; more would hardly move the estimates


class Corpus:
    def __init__(self, store: AnswerStore, items: Sequence[EncodedPrompt], seed: int) -> None:
        self._store, self._items, self._seed = store, items, seed

    def __len__(self) -> int:
        return len(self._items)

    def sample(self, index: int) -> tuple[Answer, torch.Generator]:
        """The answer at `index` of an endless run of shuffled epochs, and a random generator to use with it.

        Both depend only on the seed and `index`, so neither a restart nor the number of processes changes them.
        """
        epoch, position = divmod(index, len(self))
        item = self._items[_shuffled(self._seed, epoch, len(self))[position]]
        seed = int(np.random.default_rng([self._seed, 1, index]).integers(2**62))
        return self._store.load(item.tokens), torch.Generator().manual_seed(seed)

    def statistics(self, vocab_size: int) -> tuple[Tensor, Tensor]:
        """Each token's expected count under the target's distributions, and the RMS of each feature column."""
        counts, squares = torch.zeros(vocab_size), []
        for item in self._items[:_STATISTICS_SAMPLE]:
            answer = self._store.load(item.tokens)
            counts.index_add_(0, answer.top_tokens.flatten(), answer.logprobs.exp().flatten())
            # The prompt is left out, since its first token's features can be a thousand times the rest.
            squares.append(answer.features[answer.prompt_length :].float().square().mean(0))
        return counts, torch.stack(squares).mean(0).sqrt().clamp(min=1e-6)


@lru_cache(maxsize=4)
def _shuffled(seed: int, epoch: int, count: int) -> list[int]:
    return list(np.random.default_rng([seed, 0, epoch]).permutation(count))
