"""N-gram drafts (prompt lookup), which `auto` merges into the drafter's tree and extends below it."""

import math
from collections.abc import Sequence

import numpy as np

from draftwood.core.arrays import Floats, Ints
from draftwood.core.beam import Nodes
from draftwood.core.drafting import DraftRequest
from draftwood.core.prediction import Prediction

_MAX_TOKENS = 48
_MAX_PREDICTED = 96
_MIN_PATH_PROB = 0.02
_MAX_PROB = 0.998
# The calibrator's input for one token is
#   (1, n-gram log-odds, 0, 0, 0)                   if the drafter has not expanded the token's parent, and
#   (0, 0, 1, n-gram log-odds, drafter's log-odds)  if it has.
_PRIOR_WEIGHTS = (0.15, 1.0, 0.2, 0.2, 0.8)
_PRIOR_VARIANCE = 0.1
_FORGETTING = 0.002  # per accepted or rejected token


def _log_odds(prob: float) -> float:
    prob = min(max(prob, 1 - _MAX_PROB), _MAX_PROB)
    return math.log(prob / (1 - prob))


class NgramCalibrator:
    """The probability that an n-gram draft token is accepted: online Bayesian logistic regression."""

    def __init__(self) -> None:
        self._weights = np.array(_PRIOR_WEIGHTS)
        self._prior = _PRIOR_VARIANCE * np.eye(len(self._weights))  # covariance
        self._covariance = self._prior.copy()

    def __call__(self, features: Floats) -> Floats:
        probs: Floats = np.minimum(np.exp(-np.logaddexp(0, -features @ self._weights)), _MAX_PROB)
        return probs

    def learn(self, features: Floats, accepted: bool) -> None:
        prob, spread = float(self(features)), self._covariance @ features
        gain = spread / (1 + prob * (1 - prob) * (features @ spread))
        self._weights += gain * (accepted - prob)
        self._covariance += _FORGETTING * (self._prior - self._covariance) - prob * (1 - prob) * np.outer(gain, spread)


class NgramDraft:
    """One path from a request's root. Its first nodes may be in the drafter's tree too; the rest are its *tail*."""

    def __init__(self, request: DraftRequest, calibrator: NgramCalibrator) -> None:
        draft = request.ngrams.continuation(request.tokens, (), _MIN_PATH_PROB, min(_MAX_TOKENS, request.max_depth))
        if request.grammar:
            draft = draft[: request.grammar.valid_length([token for token, _ in draft])]
        self.tokens, self._calibrator = [token for token, _ in draft], calibrator
        self._features = np.array([(1, _log_odds(prob), 0, 0, 0) for _, prob in draft]).reshape(-1, 5)
        self.probs = calibrator(self._features)  # of each token being accepted, if those before it are
        self.shared = 0  # how many of its nodes the drafter's tree has too
        self.column = 0  # of the last shared node in its level, or of the root

    def continues_from(self, depth: int) -> bool:
        """Whether its last shared node is at `depth`, with more tokens to follow."""
        return self.shared == depth < len(self.tokens)

    def merge(self, tokens: Ints, probs: Floats) -> None:
        """Combine the next token's estimate with the drafter's children of the last shared node. Updates `probs`."""
        depth, same = self.shared, tokens == self.tokens[self.shared]
        drafted = float(probs[same].sum())
        merged = self.probs[depth] = self._merged_prob(depth, drafted)
        probs *= np.where(same, merged / max(drafted, 1e-30), (1 - merged) / max(1 - drafted, 1e-9))

    def _merged_prob(self, depth: int, drafted: float) -> float:
        self._features[depth] = 0, 0, 1, self._features[depth, 1], _log_odds(drafted)
        return float(self._calibrator(self._features[depth]))

    def follow(self, level: Nodes, row: int) -> None:
        """Advance to the next token's node, if the new `level` has it."""
        same = (level.tokens[row] == self.tokens[self.shared]) & (level.parents[row] == self.column)
        if len(found := np.flatnonzero(same & (level.scores[row] > -np.inf))):
            self.shared, self.column = self.shared + 1, int(found[0])

    @property
    def path_probs(self) -> Floats:
        return np.cumprod(self.probs)

    def review(self, emitted: Sequence[int]) -> None:
        for features, drafted, token in zip(self._features, self.tokens, emitted, strict=False):
            self._calibrator.learn(features, drafted == token)
            if drafted != token:
                break


class PredictedDraft(NgramDraft):
    """From the request's `prediction`, which calibrates itself."""

    def __init__(self, request: DraftRequest, prediction: Prediction) -> None:
        tokens, probs = prediction.draft(request.tokens, min(_MAX_PREDICTED, request.max_depth))
        length = request.grammar.valid_length(tokens) if request.grammar else len(tokens)
        self.tokens, self.probs, self.shared, self.column = tokens[:length], np.array(probs[:length]), 0, 0

    def shorten(self, length: int) -> None:
        self.tokens, self.probs = self.tokens[:length], self.probs[:length]

    def replaces(self, ngram: NgramDraft) -> bool:
        """Whether it is the better of the two. If they agree, it takes the higher probability for each token."""
        shared = min(len(self.tokens), len(ngram.tokens))
        if self.tokens[:shared] == ngram.tokens[:shared]:
            self.probs[:shared] = np.maximum(self.probs[:shared], ngram.probs[:shared])
        return bool(self.path_probs.sum() >= ngram.path_probs[:shared].sum())

    def _merged_prob(self, depth: int, drafted: float) -> float:
        return min(max(float(self.probs[depth]), drafted), _MAX_PROB)

    def review(self, emitted: Sequence[int]) -> None:
        pass
