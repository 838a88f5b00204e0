"""A drafter and a method from outside the package.

draftwood bench MODEL --drafter examples/plugin.py::Pairs --method examples/plugin.py::Funnel:width=4
"""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from draftwood import Children, Drafter, Growth, Method, Query


class Pairs(Drafter):
    """Predicts that a token is followed by what has followed it before."""

    def begin(self, requests, query):
        roots = np.array([[request.tokens[-1]] for request in requests])
        return self.followers(requests, roots, query.top_k)

    def expand(self, requests, level, query):
        return self.followers(requests, level.tokens, query.top_k)

    def followers(self, requests, tokens, count):
        children = Children.empty(*tokens.shape, count)
        for (row, node), token in np.ndenumerate(tokens):
            seen = Counter(after for before, after in pairwise(requests[row].tokens) if before == token)
            for rank, (after, times) in enumerate(seen.most_common(count)):
                children.tokens[row, node, rank] = after
                children.logprobs[row, node, rank] = np.log(times / (seen.total() + 1))
        return children


@dataclass
class Funnel(Method):
    """A tree that loses one node of its width at each level."""

    width: int = 3

    def build(self, round):
        growth = Growth(round, Query(top_k=self.width))
        for width in range(self.width, 0, -1):
            growth.deepen(keep=width)
        return growth.trees(sizes=self.width**2)
