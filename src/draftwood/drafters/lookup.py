"""A drafter with no weights. It combines n-gram lookup in the text with the target's own earlier predictions."""

import math
from collections.abc import Sequence

import numpy as np

from draftwood.core.arrays import Floats, Ints
from draftwood.core.drafting import Children, Level, Query
from draftwood.core.ngrams import RECYCLED_CONTEXT, RecycledPredictions
from draftwood.core.tree import Tree
from draftwood.drafters.base import Drafter, DraftRequest

LOOKUP = "lookup"


class LookupDrafter(Drafter):
    name = LOOKUP
    drafts_from_ngrams = True
    target_top_k = 6

    def __init__(self) -> None:
        self._recycled = RecycledPredictions()

    def for_new_engine(self) -> Drafter:
        return type(self)()

    def observe_target(self, request: DraftRequest, tree: Tree, top_tokens: Ints, top_logprobs: Floats) -> None:
        """Token recycling: keep what the target predicted at every node, accepted or not."""
        contexts = [tuple(request.tokens[-RECYCLED_CONTEXT:])]
        for token, parent in zip(tree.tokens[1:].tolist(), tree.parents[1:].tolist(), strict=True):
            contexts.append((*contexts[parent], token)[-RECYCLED_CONTEXT:])
        tokens = top_tokens.tolist()
        probabilities = np.fmax(np.exp(top_logprobs), 0).tolist()  # one request's NaN must not reach the others
        # In reverse, so that the likeliest nodes are written last and overwrite the others.
        for node in reversed(range(len(contexts))):
            self._recycled.record(
                request.memory, contexts[node], list(zip(tokens[node], probabilities[node], strict=True))
            )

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

    def best_followers(self, request: DraftRequest, path: Sequence[int], count: int) -> list[tuple[int, float]]:
        probs = self._recycled.followers(request.memory, request.ngrams, request.tokens, path)
        return [
            (token, probs[token])
            for token in sorted(filter(probs.get, probs), key=probs.__getitem__, reverse=True)[:count]
        ]

    def _fill(self, children: Children, node: tuple[int, int], request: DraftRequest, path: list[int]) -> None:
        best = self.best_followers(request, path, children.tokens.shape[2])
        children.tokens[node][: len(best)] = [token for token, _ in best]
        children.logprobs[node][: len(best)] = [math.log(prob) for _, prob in best]
