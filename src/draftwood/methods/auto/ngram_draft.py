"""Guessing that the text goes on repeating itself, beside the drafter's guesses and past their end."""

import math
from collections.abc import Sequence

import numpy as np

from draftwood.core.arrays import Floats, Ints
from draftwood.core.beam import Nodes
from draftwood.core.drafting import DraftRequest

_LONGEST = 48
_LEAST_CHANCE = 0.02
_SUREST = 0.998
# A token's features: 1 and the match's log-odds if the drafter has not looked there; else those two and the drafter's.
_OPENING_WEIGHTS = (0.15, 1.0, 0.2, 0.2, 0.8)
_OPENING_VARIANCE = 0.1
_FADE = 0.002  # per verdict


def _log_odds(chance: float) -> float:
    chance = min(max(chance, 1 - _SUREST), _SUREST)
    return math.log(chance / (1 - chance))


class NgramCalibrator:
    """How far to believe a match, and how far the drafter: a logistic regression, fitted a verdict at a time."""

    def __init__(self) -> None:
        self._weights = np.array(_OPENING_WEIGHTS)
        self._opening = _OPENING_VARIANCE * np.eye(len(self._weights))
        self._covariance = self._opening.copy()

    def __call__(self, features: Floats) -> Floats:
        chances: Floats = np.minimum(np.exp(-np.logaddexp(0, -features @ self._weights)), _SUREST)
        return chances

    def learn(self, features: Floats, right: bool) -> None:
        chance, spread = float(self(features)), self._covariance @ features
        gain = spread / (1 + chance * (1 - chance) * (features @ spread))
        self._weights += gain * (right - chance)
        self._covariance += _FADE * (self._opening - self._covariance) - chance * (1 - chance) * np.outer(gain, spread)


class NgramDraft:
    """One path from a request's root. The drafter's levels hold its first nodes, and the rest is its tail."""

    def __init__(self, request: DraftRequest, trust: NgramCalibrator) -> None:
        guesses = request.ngrams.continuation(request.tokens, (), _LEAST_CHANCE, min(_LONGEST, request.max_depth))
        self.tokens, self._trust = [token for token, _ in guesses], trust
        self._features = np.array([(1, _log_odds(chance), 0, 0, 0) for _, chance in guesses]).reshape(-1, 5)
        self.chances = trust(self._features)  # each token's, if those before it are right
        self.held = 0  # nodes that the levels hold
        self.column = 0  # of the last of those, or of the root

    def reaches(self, depth: int) -> bool:
        """Whether it goes on from a node of the level at `depth`."""
        return self.held == depth < len(self.tokens)

    def merge(self, tokens: Ints, chances: Floats) -> None:
        """Meet the drafter's children of the last node held. Their `chances` change in place."""
        depth, same = self.held, tokens == self.tokens[self.held]
        drafted = float(chances[same].sum())
        self._features[depth] = 0, 0, 1, self._features[depth, 1], _log_odds(drafted)
        merged = self.chances[depth] = self._trust(self._features[depth])
        chances *= np.where(same, merged / max(drafted, 1e-30), (1 - merged) / max(1 - drafted, 1e-9))

    def follow(self, level: Nodes, row: int) -> None:
        """Find the next node, if the level below kept it."""
        same = (level.tokens[row] == self.tokens[self.held]) & (level.parents[row] == self.column)
        if len(found := np.flatnonzero(same & (level.scores[row] > -np.inf))):
            self.held, self.column = self.held + 1, int(found[0])

    @property
    def path_chances(self) -> Floats:
        return np.cumprod(self.chances)

    def review(self, emitted: Sequence[int]) -> None:
        for features, guess, token in zip(self._features, self.tokens, emitted, strict=False):
            self._trust.learn(features, guess == token)
            if guess != token:
                break
