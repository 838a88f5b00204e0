"""Predicted outputs: drafting from a text that the user expects the answer to resemble, as when a file is edited.

A cursor follows the answer through the prediction. When they diverge, it jumps to the longest match of the answer's
last tokens, and among equal matches to the one nearest to where they diverged. Every output token updates the
prediction's hit rate, whether it was drafted or not, so a useless prediction soon stops being drafted.
"""

from collections.abc import Sequence

import numpy as np

_MAX_MATCH = 16
_START_MATCH = 3  # the match length that is assumed at the start of the answer
_NEAR = 24  # a match within this many tokens after the divergence is more likely real
# The chance that the next token is right, by the length of the match so far, and how many observations that counts for.
_MATCH_LENGTHS = np.array([1, 2, 3, 4, 8, 16])
_PRIOR_RATES = np.array([0.3, 0.6, 0.8, 0.92, 0.97, 0.99])
_PRIOR_COUNTS = np.array([2, 3, 4, 8, 20, 60])
_RECENT_WEIGHT = 0.1  # of one token, in the moving average of how often the prediction is right
_TRUSTED_RATE = 0.4  # below this average, every probability is lowered


class Prediction:
    def __init__(self, tokens: Sequence[int], prompt_length: int) -> None:
        self._tokens = np.array(tokens)
        self._prompt_length = self._seen = prompt_length
        self._cursor: int | None = 0  # the index of the predicted next token
        self._matched = _START_MATCH
        self._diverged_at = 0
        self._hits, self._counts = _PRIOR_RATES * _PRIOR_COUNTS, _PRIOR_COUNTS.astype(float)
        self._recent_rate = 0.5

    def draft(self, text: Sequence[int], max_tokens: int) -> tuple[list[int], list[float]]:
        """What should follow the text, which may only grow. Each token's probability is given those before it."""
        while self._seen < len(text):
            self._seen += 1
            self._follow(text[max(self._prompt_length, self._seen - _MAX_MATCH) : self._seen])
        if self._cursor is None:
            return [], []
        tokens = self._tokens[self._cursor : self._cursor + max_tokens]
        rates = self._hits / self._counts * min(1, self._recent_rate / _TRUSTED_RATE) ** 0.5
        return tokens.tolist(), rates[_bin(self._matched + np.arange(len(tokens)))].tolist()

    def _follow(self, recent: Sequence[int]) -> None:
        """`recent` ends in the answer's next token."""
        self._recent_rate *= 1 - _RECENT_WEIGHT
        if self._cursor is not None and self._cursor < len(self._tokens):
            right = self._tokens[self._cursor] == recent[-1]
            observed = _bin(self._matched)
            self._hits[observed] += right
            self._counts[observed] += 1
            if right:
                self._recent_rate += _RECENT_WEIGHT
                self._cursor += 1
                self._matched += 1
                if self._matched > 3:  # a short match may be chance
                    self._diverged_at = self._cursor
                return
        ends = np.flatnonzero(self._tokens == recent[-1])
        length = 1
        while length < len(recent):
            same = (ends >= length) & (self._tokens.take(ends - length, mode="clip") == recent[-1 - length])
            if not same.any():
                break
            ends = ends[same]
            length += 1
        if not len(ends):
            self._cursor = None
            return
        ahead = ends - self._diverged_at
        nearest = int(np.where(ahead >= 0, ahead, -4 * ahead + _NEAR).argmin())  # an answer seldom goes back
        self._cursor = int(ends[nearest]) + 1
        self._matched = length + int(0 <= ahead[nearest] < _NEAR)


def _bin(matched: int | np.ndarray) -> np.ndarray:
    return np.asarray(np.searchsorted(_MATCH_LENGTHS, matched, "right") - 1)
