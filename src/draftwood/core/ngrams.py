"""N-gram matching (prompt lookup): find earlier occurrences of a text's suffix, and what followed them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from operator import eq

import numpy as np

from draftwood.core.arrays import Ints

MAX_MATCH = 16  # longer matches are no more reliable
MAX_MATCHES = 48  # per suffix; bounds the time on long, repetitive text
_SMOOTHING = 3.2  # scales the votes given to tokens that followed no match

Matches = dict[int, int]  # index of the token that follows a match -> the match's length


class NgramIndex:
    """Searches one text, which may only grow."""

    def __init__(self) -> None:
        self._padded = np.full(MAX_MATCH, -1)  # the text, after tokens that match nothing
        self._length = 0

    def followers(self, tokens: Sequence[int], path: Sequence[int]) -> dict[int, float]:
        """What might come after `tokens` and then `path`, each with its probability."""
        return _follower_probs(tokens, self._matches(tokens, path))

    def ends_in_match(self, tokens: Sequence[int], length: int) -> bool:
        return len(self._occurrences(tokens, tokens[-length:])) == length

    def continuation(
        self, tokens: Sequence[int], path: Sequence[int], min_prob: float, max_tokens: int
    ) -> list[tuple[int, float]]:
        """The likeliest continuation, cut at `max_tokens` or where its joint probability falls below `min_prob`.

        Each token comes with its probability given those before it.
        """
        draft: list[tuple[int, float]] = []
        joint = 1.0
        matches = self._matches(tokens, path)
        text = [*tokens, *path] if matches else []
        while matches and len(draft) < max_tokens:
            probs = _follower_probs(text, matches)
            token = max(probs, key=probs.__getitem__)
            joint *= probs[token]
            if joint < min_prob:
                break
            draft.append((token, probs[token]))
            text.append(token)  # a match may run on into the draft itself, as in a loop
            matches = {at + 1: min(length + 1, MAX_MATCH) for at, length in matches.items() if text[at] == token}
        return draft

    def _occurrences(self, tokens: Sequence[int], suffix: Sequence[int]) -> list[Ints]:
        """For the last 1, 2, ... tokens of `suffix`, as far as they occur: the indices of the tokens that follow."""
        end = MAX_MATCH + len(tokens)
        if end > len(self._padded):
            self._padded = np.resize(self._padded, 2 * end)
        self._padded[MAX_MATCH + self._length : end] = tokens[self._length :]
        self._length = len(tokens)
        places: list[Ints] = []
        followers = (self._padded[MAX_MATCH - 1 : end - 1] == suffix[-1]).nonzero()[0]
        while len(followers):
            places.append(followers)
            if (known := len(places)) == len(suffix):
                break
            followers = followers[self._padded[MAX_MATCH - 1 - known :][followers] == suffix[-1 - known]]
        return places

    def _matches(self, tokens: Sequence[int], path: Sequence[int]) -> Matches:
        """Earlier places where the text ended as it does after `path`: the longest and latest ones."""
        places = self._occurrences(tokens, [*tokens[-MAX_MATCH:], *path][-MAX_MATCH:])
        found: Matches = {}
        for length in range(len(places), 0, -1):
            for follower in places[length - 1][: -MAX_MATCHES - 1 : -1].tolist():
                found.setdefault(follower, length)
                if len(found) == MAX_MATCHES:
                    return found
        return found


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of the prefix that two texts share."""
    return sum(takewhile(bool, map(eq, first, second)))


def _follower_probs(tokens: Sequence[int], matches: Matches) -> dict[int, float]:
    """Longer matches get more votes. The rule was fitted to SmolLM2-1.7B's answers to training prompts."""
    votes: dict[int, float] = defaultdict(float)
    for follower, length in matches.items():
        votes[tokens[follower]] += length**2
    total = sum(votes.values()) + _SMOOTHING * math.sqrt(max(matches.values(), default=0) * len(matches))
    return {token: vote / total for token, vote in votes.items()}
