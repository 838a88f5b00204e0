"""Guesses that text repeats: a node's children are what followed its suffix earlier in the request."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from draftwood.core.drafting import Children, Drafter, DraftRequest, Level, Query

MAX_MATCH = 16  # longer matches are no more reliable
MAX_MATCHES = 48  # per node; bounds the time on long, repetitive text
_INDEXED_LENGTHS = (4, 2, 1)

Matches = dict[int, int]  # index of the token that follows a match -> the match's length


@dataclass
class _History:
    followers: dict[tuple[int, ...], list[int]] = field(default_factory=lambda: defaultdict(list))  # by n-gram
    indexed: int = 0

    def catch_up(self, tokens: Sequence[int]) -> None:
        for follower in range(self.indexed, len(tokens)):
            for length in _INDEXED_LENGTHS:
                if follower >= length:
                    self.followers[tuple(tokens[follower - length : follower])].append(follower)
        self.indexed = len(tokens)

    def matches(self, tokens: Sequence[int], path: Sequence[int]) -> Matches:
        """Earlier places where the text ended as it does after `path`: the longest and latest ones."""
        suffix = [*tokens[-MAX_MATCH:], *path][-MAX_MATCH:]
        found: Matches = {}
        for known in _INDEXED_LENGTHS:
            for follower in reversed(self.followers.get(tuple(suffix[-known:]), [])[-MAX_MATCHES:]):
                if follower not in found and len(found) < MAX_MATCHES:
                    length, most = min(known, len(suffix)), min(len(suffix), follower)
                    while length < most and tokens[follower - 1 - length] == suffix[-1 - length]:
                        length += 1
                    found[follower] = length
        return found


def _estimate(tokens: Sequence[int], matches: Matches) -> list[tuple[float, int]]:
    """(probability, token), best first. Longer matches get more votes, and leave less room for doubt."""
    votes: dict[int, float] = defaultdict(float)
    for follower, length in matches.items():
        votes[tokens[follower]] += length**2
    total = sum(votes.values()) + 3 * max(matches.values(), default=1)
    return sorted(((vote / total, token) for token, vote in votes.items()), key=lambda pair: -pair[0])


class LookupDrafter(Drafter):
    name = "lookup"

    def open(self) -> _History:
        return _History()

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        children = Children.empty(len(requests), 1, query.top_k)
        for index, request in enumerate(requests):
            request.state.catch_up(request.tokens)
            self._fill(children, (index, 0), request, [])
        return children

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        children = Children.empty(len(requests), level.live.shape[1], query.top_k)
        for index, column in np.argwhere(level.live).tolist():
            self._fill(children, (index, column), requests[index], level.paths[index, column].tolist())
        return children

    def _fill(self, children: Children, node: tuple[int, int], request: DraftRequest, path: list[int]) -> None:
        best = _estimate(request.tokens, request.state.matches(request.tokens, path))[: children.tokens.shape[2]]
        children.tokens[node][: len(best)] = [token for _, token in best]
        children.logprobs[node][: len(best)] = np.log([probability for probability, _ in best])
