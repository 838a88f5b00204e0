"""A drafter whose whole distribution a test can list, and a reference search over it."""

import heapq

import numpy as np
from scipy.special import log_softmax

from draftwood import Children, Drafter, Level


class Table(Drafter):
    """A block drafter. Uncorrected, a node's children depend on its depth; corrected, on its whole path."""

    def __init__(self, vocabulary=12, depth=5, correction=1.0, rows=None):
        self.vocabulary, self.block_depth, self.correction, self.rows = vocabulary, depth, correction, rows

    def logprobs(self, root, path, corrected):
        if self.rows:
            return np.log(self.rows[len(path)])
        base = 2 * np.random.default_rng([root, len(path)]).standard_normal(self.vocabulary)
        own = np.random.default_rng([root, 99, *path, 1]).standard_normal(self.vocabulary)
        return log_softmax(base + corrected * self.correction * own)

    def begin(self, requests, query):
        shape = (len(requests), 1)
        return self.expand(
            requests, Level(np.zeros((*shape, 0), int), np.zeros(shape, int), np.ones(shape, bool)), query
        )

    def expand(self, requests, level, query):
        rows = np.array(
            [
                [self.logprobs(request.tokens[-1], path, query.corrected) for path in paths.tolist()]
                for request, paths in zip(requests, level.paths, strict=True)
            ]
        )
        best = np.argsort(-rows, axis=2)[:, :, : query.top_k]
        return Children(best, np.take_along_axis(rows, best, axis=2))


def best_first(drafter, root, budget, top_k, corrected, allowed=None, bonus=0.0):
    heap, popped = [(0.0, ())], []
    while heap and len(popped) <= budget:
        cost, path = heapq.heappop(heap)
        popped.append(path)
        if len(path) < drafter.block_depth:
            row = drafter.logprobs(root, path, corrected)
            for token in np.argsort(-row)[:top_k].tolist():
                if allowed is None or (*path, token) in allowed:
                    heapq.heappush(heap, (cost - row[token] - bonus, (*path, token)))
    return popped[1:]
