"""What followed an n-gram: in the text (prompt lookup), or in earlier predictions (token recycling)."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from itertools import takewhile
from operator import eq

MAX_MATCH = 16  # longer matches are no more reliable
MAX_MATCHES = 48  # per suffix; bounds the time on long, repetitive text
_SMOOTHING = 3.2  # scales the votes given to tokens that followed no match
_RECYCLED_WEIGHTS = {3: 0.25, 2: 0.25, 1: 0.15}  # of a recycled prediction, by its context's length
RECYCLED_CONTEXT = len(_RECYCLED_WEIGHTS)
_MOST_CONTEXTS = 2**16

TopTokens = Sequence[tuple[int, float]]  # a model's best next tokens, with their probabilities
Matches = dict[int, int]  # index of the token that follows a match -> the match's length


class NgramIndex:
    """Searches one text, which may only grow unless it is rewound."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, since Python searches strings fastest

    def rewind(self, length: int) -> None:
        """The text has changed after its first `length` tokens."""
        self._text = self._text[:length]

    def followers(self, tokens: Sequence[int], path: Sequence[int]) -> dict[int, float]:
        """What might come after `tokens` and then `path`, each with its probability."""
        return _follower_probs(tokens, self._matches(tokens, path))

    def ends_in_match(self, tokens: Sequence[int], length: int) -> bool:
        return len(tokens) > length and self._searched(tokens).rfind(self._text[-length:], 0, -1) >= 0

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

    def _searched(self, tokens: Sequence[int]) -> str:
        if len(tokens) != len(self._text):
            self._text = self._text[: len(tokens)] + _as_string(tokens[len(self._text) :])
        return self._text

    def _matches(self, tokens: Sequence[int], path: Sequence[int]) -> Matches:
        """Earlier places where the text ended as it does after `path`: the longest and latest ones."""
        text = self._searched(tokens)
        suffix = (text[-MAX_MATCH:] + _as_string(path))[-MAX_MATCH:]
        ends = [len(text) - 1]  # of the latest match of each length
        while len(ends) <= len(suffix) and (start := text.rfind(suffix[-len(ends) :], 0, ends[-1])) >= 0:
            ends.append(start + len(ends))
        found: Matches = {}
        for length in range(len(ends) - 1, 0, -1):
            ngram = suffix[-length:]
            start = ends[length] - length
            while start >= 0:
                found.setdefault(start + length, length)
                if len(found) == MAX_MATCHES:
                    return found
                start = text.rfind(ngram, 0, start + length - 1)
        return found


class RecycledPredictions:
    """A model's latest predictions after each short n-gram. `scope` is a `DraftRequest.memory`."""

    def __init__(self) -> None:
        self._table: OrderedDict[tuple[Hashable, tuple[int, ...]], TopTokens] = OrderedDict()  # oldest first
        # The arguments of `record` calls that wait for their round to be verified.
        self.pending: list[tuple[Hashable, tuple[int, ...], TopTokens]] = []

    def record(self, scope: Hashable, context: tuple[int, ...], predicted: TopTokens) -> None:
        for length in _RECYCLED_WEIGHTS:
            key = scope, context[-length:]
            self._table[key] = predicted
            self._table.move_to_end(key)
        while len(self._table) > _MOST_CONTEXTS:
            self._table.popitem(last=False)

    def record_pending(self) -> None:
        for each in self.pending:
            self.record(*each)
        self.pending.clear()

    def after(self, scope: Hashable, context: tuple[int, ...]) -> TopTokens:
        """For the longest end of `context` that it knows."""
        known = (self._table.get((scope, context[-length:])) for length in _RECYCLED_WEIGHTS)
        return next(filter(None, known), ())

    def followers(
        self, scope: Hashable, ngrams: NgramIndex, tokens: Sequence[int], path: Sequence[int]
    ) -> dict[int, float]:
        """`NgramIndex.followers`. The probability that those leave goes to the recycled predictions."""
        probs = ngrams.followers(tokens, path)
        context = (*tokens[-RECYCLED_CONTEXT:], *path)
        remaining = 1 - sum(probs.values())
        for length, weight in _RECYCLED_WEIGHTS.items():
            predicted = self._table.get((scope, context[-length:]), ())
            for token, probability in predicted:
                probs[token] = probs.get(token, 0.0) + remaining * weight * probability
            remaining *= 1 - weight * bool(predicted)
        return probs


def _as_string(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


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
