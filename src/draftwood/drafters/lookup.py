"""A drafter with no weights. It combines n-gram lookup in the text with the target's own earlier predictions."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np

from draftwood.core.arrays import Floats, Ints
from draftwood.core.drafting import Children, Level, Query
from draftwood.core.tree import Tree
from draftwood.drafters.base import Drafter, DraftRequest

LOOKUP = "lookup"
_WEIGHTS = {3: 0.25, 2: 0.25, 1: 0.15}  # a recycled prediction's weight, by its context's length
_MOST_CONTEXTS = 2**16


class LookupDrafter(Drafter):
    name = LOOKUP
    drafts_from_ngrams = True
    target_top_k = 6

    def __init__(self) -> None:
        # A request's `memory` and an n-gram -> the target's latest predictions after it. Oldest first.
        self._recycled: OrderedDict[tuple[Hashable, tuple[int, ...]], list[tuple[int, float]]] = OrderedDict()

    def for_new_engine(self) -> Drafter:
        return type(self)()

    def observe_target(self, request: DraftRequest, tree: Tree, top_tokens: Ints, top_logprobs: Floats) -> None:
        """Token recycling: keep what the target predicted at every node, accepted or not."""
        contexts = [tuple(request.tokens[-len(_WEIGHTS) :])]
        for token, parent in zip(tree.tokens[1:].tolist(), tree.parents[1:].tolist(), strict=True):
            contexts.append((*contexts[parent], token)[-len(_WEIGHTS) :])
        tokens = top_tokens.tolist()
        probabilities = np.fmax(np.exp(top_logprobs), 0).tolist()  # one request's NaN must not reach the others
        # In reverse, so that the likeliest nodes are written last and overwrite the others.
        for node in reversed(range(len(contexts))):
            expected = list(zip(tokens[node], probabilities[node], strict=True))
            for length in _WEIGHTS:
                key = request.memory, contexts[node][-length:]
                self._recycled[key] = expected
                self._recycled.move_to_end(key)
        while len(self._recycled) > _MOST_CONTEXTS:
            self._recycled.popitem(last=False)

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        children = Children.empty(len(requests), 1, query.top_k)
        for index, request in enumerate(requests):
            self._fill(children, (index, 0), request, [])
        return children

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        children = Children.empty(len(requests), level.live.shape[1], query.top_k)
        for index, column in np.argwhere(level.live).tolist():
            self._fill(children, (index, column), requests[index], level.paths[index, column].tolist())
        return children

    def _fill(self, children: Children, node: tuple[int, int], request: DraftRequest, path: list[int]) -> None:
        probs = request.ngrams.followers(request.tokens, path)
        context = (*request.tokens[-len(_WEIGHTS) :], *path)
        remaining = 1 - sum(probs.values())
        for length, weight in _WEIGHTS.items():
            expected = self._recycled.get((request.memory, context[-length:]), ())
            for token, probability in expected:
                probs[token] = probs.get(token, 0.0) + remaining * weight * probability
            remaining *= 1 - weight * bool(expected)
        best = sorted(filter(probs.get, probs), key=probs.__getitem__, reverse=True)[: children.tokens.shape[2]]
        children.tokens[node][: len(best)] = best
        children.logprobs[node][: len(best)] = [math.log(probs[token]) for token in best]
