"""The answers that a run learns from, and what is known of them as a whole."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from draftwood.train.answers import Answer, AnswerStore
from draftwood.train.mix import Item

_SURVEYED = 2048  # answers; more would hardly move the estimates


class Corpus:
    def __init__(self, store: AnswerStore, items: Sequence[Item], seed: int) -> None:
        self._store, self._items, self._seed = store, items, seed

    def __len__(self) -> int:
        return len(self._items)

    def draw(self, turn: int) -> tuple[Answer, torch.Generator]:
        """The answer for this turn of an endless, shuffled round, and the chance that goes with it.

        Both depend on the turn alone, so neither a restart nor the number of processes changes them.
        """
        epoch, place = divmod(turn, len(self))
        item = self._items[_shuffled(self._seed, epoch, len(self))[place]]
        seed = int(np.random.default_rng([self._seed, 1, turn]).integers(2**62))
        return self._store.load(item.tokens), torch.Generator().manual_seed(seed)

    def survey(self, vocab_size: int) -> tuple[Tensor, Tensor]:
        """How often each token is to be expected, and the usual size of each column of the features."""
        counts, squares = torch.zeros(vocab_size), []
        for item in self._items[:_SURVEYED]:
            answer = self._store.load(item.tokens)
            counts.index_add_(0, answer.likely.flatten(), answer.logprobs.exp().flatten())
            # The prompt is left out, since its first token's features can be a thousand times the rest.
            squares.append(answer.features[answer.prompt_length :].float().square().mean(0))
        return counts, torch.stack(squares).mean(0).sqrt().clamp(min=1e-6)


@lru_cache(maxsize=4)
def _shuffled(seed: int, epoch: int, count: int) -> list[int]:
    return list(np.random.default_rng([seed, 0, epoch]).permutation(count))
