"""Drafters and methods whose draft tokens a test controls."""

import numpy as np

from draftwood.core.drafting import Children, Level, Query
from draftwood.drafters.base import Drafter
from draftwood.methods.base import Method
from draftwood.methods.growth import Growth


class Oracle(Drafter):
    """Knows whole texts. `rank(request, position)` is where it lists the right token, or None to leave it out."""

    def __init__(self, texts, rank=lambda request, position: 0, decoy=None, confidence=0.9, vocab_size=256):
        self.texts, self.rank, self.decoy, self.confidence, self.vocab_size = texts, rank, decoy, confidence, vocab_size
        self.steps = 0

    def begin(self, requests, query):
        shape = (len(requests), 1)
        return self.expand(
            requests, Level(np.zeros((*shape, 0), int), np.zeros(shape, int), np.ones(shape, bool)), query
        )

    def expand(self, requests, level, query):
        self.steps += 1
        children = Children.empty(*level.live.shape, query.top_k)
        for row, column in np.argwhere(level.live):
            text = [*requests[row].tokens, *level.paths[row, column]]
            known = [each[len(text)] for each in self.texts if each[: len(text)] == text and len(each) > len(text)]
            first_wrong = (known[0] if known else 0) + 1
            drafts = [(first_wrong + offset) % self.vocab_size for offset in range(query.top_k)]
            if self.decoy is not None and [self.decoy] != known[:1]:
                drafts[0] = self.decoy
            rank = self.rank(requests[row], len(text))
            if known and rank is not None and rank < query.top_k:
                drafts[rank] = known[0]
            children.tokens[row, column] = drafts
            children.logprobs[row, column] = np.log(self.confidence * (1 - self.confidence) ** np.arange(query.top_k))
        return children


def never(request, position):
    return None


class RandomTrees(Method):
    """Trees of any shape, which often hold the drafter's favourites on a side branch."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def build(self, round):
        draw = self.random.integers
        growth = Growth(round, Query(top_k=int(draw(1, 5))), int(draw(1, 8)))
        while growth.deepen(int(draw(1, 12)), lambda children, _: self._shuffled(children.logprobs)):
            growth.narrow(draw(0, 8, len(round.requests)) + (np.arange(len(round.requests)) == 0))
        return growth.trees(draw(0, 50, len(round.requests)))

    def _shuffled(self, logprobs):
        return np.where(logprobs > -np.inf, -self.random.random(logprobs.shape), -np.inf)
