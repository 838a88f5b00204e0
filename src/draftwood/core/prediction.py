"""Following an answer through a text that it was predicted to resemble.

After an edit, the place is found again by the longest match of the answer's last tokens, and of equal matches the
nearest to where it was lost. Every token of the answer shows whether the prediction was right there, drafted or not, so
a useless prediction soon draws no drafts.
"""

from collections.abc import Sequence

import numpy as np

_LONGEST_MATCH = 16
_START_MATCH = 3  # what it counts for that both texts start here
_NEAR = 24  # tokens past the place that was lost, within which a match is more likely real
# The chance that the next token is right, by the length of the match so far, and how many observations that counts for.
_MATCH_LENGTHS = np.array([1, 2, 3, 4, 8, 16])
_PRIOR_RATES = np.array([0.3, 0.6, 0.8, 0.92, 0.97, 0.99])
_PRIOR_COUNTS = np.array([2, 3, 4, 8, 20, 60])
_RECENT_WEIGHT = 0.1  # of one token, in the moving average of how often the prediction is right
_TRUSTED_RATE = 0.4  # below this average, every probability is lowered


class Prediction:
    def __init__(self, tokens: Sequence[int], prompt_length: int) -> None:
        self._tokens, self._prompt_length, self._seen = np.array(tokens), prompt_length, prompt_length
        self._place: int | None = 0  # of the token that should come next
        self._matched, self._lost_at = _START_MATCH, 0
        self._hits, self._counts = _PRIOR_RATES * _PRIOR_COUNTS, _PRIOR_COUNTS.astype(float)
        self._recent_rate = 0.5

    def draft(self, text: Sequence[int], most: int) -> tuple[list[int], list[float]]:
        """What should follow the text, which may only grow. Each token's probability is given those before it."""
        while self._seen < len(text):
            self._seen += 1
            self._follow(text[max(self._prompt_length, self._seen - _LONGEST_MATCH) : self._seen])
        if self._place is None:
            return [], []
        tokens = self._tokens[self._place : self._place + most]
        rates = self._hits / self._counts * min(1, self._recent_rate / _TRUSTED_RATE) ** 0.5
        return tokens.tolist(), rates[_bin(self._matched + np.arange(len(tokens)))].tolist()

    def _follow(self, recent: Sequence[int]) -> None:
        """`recent` ends in the answer's next token."""
        self._recent_rate *= 1 - _RECENT_WEIGHT
        if self._place is not None and self._place < len(self._tokens):
            right, observed = self._tokens[self._place] == recent[-1], _bin(self._matched)
            self._hits[observed] += right
            self._counts[observed] += 1
            if right:
                self._recent_rate += _RECENT_WEIGHT
                self._place, self._matched = self._place + 1, self._matched + 1
                self._lost_at = self._place if self._matched > 3 else self._lost_at  # a short match may be chance
                return
        ends, length = np.flatnonzero(self._tokens == recent[-1]), 1
        while length < len(recent):
            same = (ends >= length) & (self._tokens.take(ends - length, mode="clip") == recent[-1 - length])
            if not same.any():
                break
            ends, length = ends[same], length + 1
        if not len(ends):
            self._place = None
            return
        ahead = ends - self._lost_at
        nearest = int(np.where(ahead >= 0, ahead, -4 * ahead + _NEAR).argmin())  # an answer seldom goes back
        self._place, self._matched = int(ends[nearest]) + 1, length + int(0 <= ahead[nearest] < _NEAR)


def _bin(matched: "int | np.ndarray") -> np.ndarray:
    return np.asarray(np.searchsorted(_MATCH_LENGTHS, matched, "right") - 1)
