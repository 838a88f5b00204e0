"""Where a text has repeated itself, and what came next."""

import math
from collections import defaultdict
from collections.abc import Sequence

MAX_MATCH = 16  # longer matches are no more reliable
MAX_MATCHES = 48  # per suffix; bounds the time on long, repetitive text
_INDEXED_LENGTHS = (4, 2, 1)
_DOUBT = 3.2  # votes for all other tokens

Matches = dict[int, int]  # index of the token that follows a match -> the match's length


class Repeats:
    """An index of one text, which may only grow."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by n-gram
        self._indexed = 0

    def followers(self, tokens: Sequence[int], path: Sequence[int]) -> dict[int, float]:
        """What might come after `tokens` and then `path`, each with its chance."""
        return _chances(tokens, self._matches(tokens, path))

    def ends_in_match(self, tokens: Sequence[int], length: int) -> bool:
        """`length` is one of those that are indexed."""
        self._catch_up(tokens)
        return tuple(tokens[-length:]) in self._followers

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

    def _catch_up(self, tokens: Sequence[int]) -> None:
        for follower in range(self._indexed, len(tokens)):
            for length in _INDEXED_LENGTHS:
                if follower >= length:
                    self._followers[tuple(tokens[follower - length : follower])].append(follower)
        self._indexed = len(tokens)

    def _matches(self, tokens: Sequence[int], path: Sequence[int]) -> Matches:
        """Earlier places where the text ended as it does after `path`: the longest and latest ones."""
        self._catch_up(tokens)
        suffix = [*tokens[-MAX_MATCH:], *path][-MAX_MATCH:]
        found: Matches = {}
        for known in _INDEXED_LENGTHS:
            for follower in reversed(self._followers.get(tuple(suffix[-known:]), [])[-MAX_MATCHES:]):
                if follower not in found and len(found) < MAX_MATCHES:
                    length, most = min(known, len(suffix)), min(len(suffix), follower)
                    while length < most and tokens[follower - 1 - length] == suffix[-1 - length]:
                        length += 1
                    found[follower] = length
        return found


def _chances(tokens: Sequence[int], matches: Matches) -> dict[int, float]:
    """Longer matches get more votes. The rule was fitted to SmolLM2-1.7B's answers to training prompts."""
    votes: dict[int, float] = defaultdict(float)
    for follower, length in matches.items():
        votes[tokens[follower]] += length**2
    total = sum(votes.values()) + _DOUBT * math.sqrt(max(matches.values(), default=0) * len(matches))
    return {token: vote / total for token, vote in votes.items()}
