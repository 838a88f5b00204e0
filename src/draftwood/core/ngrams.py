"""Where a text has repeated itself, and what came next."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from draftwood.core.arrays import Ints

MAX_MATCH = 16  # longer matches are no more reliable
MAX_MATCHES = 48  # per suffix; bounds the time on long, repetitive text
_DOUBT = 3.2  # votes for all other tokens

Matches = dict[int, int]  # index of the token that follows a match -> the match's length


class NgramIndex:
    """Searches one text, which may only grow."""

    def __init__(self) -> None:
        self._padded = np.full(MAX_MATCH, -1)  # the text, after tokens that match nothing
        self._length = 0

    def followers(self, tokens: Sequence[int], path: Sequence[int]) -> dict[int, float]:
        """What might come after `tokens` and then `path`, each with its chance."""
        return _chances(tokens, self._matches(tokens, path))

    def ends_in_match(self, tokens: Sequence[int], length: int) -> bool:
        return len(self._places(tokens, tokens[-length:])) == length

    def continuation(
        self, tokens: Sequence[int], path: Sequence[int], least_chance: float, most: int
    ) -> list[tuple[int, float]]:
        """The likeliest way to go on copying, for as long as the whole of it has `least_chance`.

        Each token comes with its chance if those before it are right.
        """
        guesses, whole = list[tuple[int, float]](), 1.0
        matches = self._matches(tokens, path)
        text = [*tokens, *path] if matches else []
        while matches and len(guesses) < most:
            chances = _chances(text, matches)
            token = max(chances, key=chances.__getitem__)
            if (whole := whole * chances[token]) < least_chance:
                break
            guesses.append((token, chances[token]))
            text.append(token)  # a copy may run into its own output, as a loop does
            matches = {at + 1: min(length + 1, MAX_MATCH) for at, length in matches.items() if text[at] == token}
        return guesses

    def _places(self, tokens: Sequence[int], suffix: Sequence[int]) -> list[Ints]:
        """For the last 1, 2, ... tokens of `suffix`, as far as they occur: the indices of the tokens that follow."""
        end = MAX_MATCH + len(tokens)
        if end > len(self._padded):
            self._padded = np.resize(self._padded, 2 * end)
        self._padded[MAX_MATCH + self._length : end], self._length = tokens[self._length :], len(tokens)
        places, followers = list[Ints](), np.flatnonzero(self._padded[MAX_MATCH - 1 : end - 1] == suffix[-1])
        while len(followers):
            places.append(followers)
            if (known := len(places)) == len(suffix):
                break
            followers = followers[self._padded[MAX_MATCH - 1 - known :][followers] == suffix[-1 - known]]
        return places

    def _matches(self, tokens: Sequence[int], path: Sequence[int]) -> Matches:
        """Earlier places where the text ended as it does after `path`: the longest and latest ones."""
        places, found = self._places(tokens, [*tokens[-MAX_MATCH:], *path][-MAX_MATCH:]), Matches()
        for length in range(len(places), 0, -1):
            for follower in places[length - 1][: -MAX_MATCHES - 1 : -1].tolist():
                found.setdefault(follower, length)
                if len(found) == MAX_MATCHES:
                    return found
        return found


def _chances(tokens: Sequence[int], matches: Matches) -> dict[int, float]:
    """Longer matches get more votes. The rule was fitted to SmolLM2-1.7B's answers to training prompts."""
    votes: dict[int, float] = defaultdict(float)
    for follower, length in matches.items():
        votes[tokens[follower]] += length**2
    total = sum(votes.values()) + _DOUBT * math.sqrt(max(matches.values(), default=0) * len(matches))
    return {token: vote / total for token, vote in votes.items()}
