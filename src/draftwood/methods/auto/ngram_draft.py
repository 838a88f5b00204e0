"""N-gram drafts (prompt lookup), which `auto` merges into the drafter's tree and extends below it."""

import math
from collections.abc import Sequence

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.core.buckets import power_of_two
from draftwood.core.calibrated_scores import MAX_PROB
from draftwood.core.prediction import Prediction
from draftwood.drafters.base import DraftRequest

_MAX_TOKENS = 48
_MAX_PREDICTED = 96
_MIN_PATH_PROB = 0.02
_LEAST_PADDED = 16  # tokens
# The calibrator's input for one token is
#   (1, n-gram log-odds, 0, 0, 0)                   if the drafter has not expanded the token's parent, and
#   (0, 0, 1, n-gram log-odds, drafter's log-odds)  if it has.
_PRIOR_WEIGHTS = (0.15, 1.0, 0.2, 0.2, 0.8)
_PRIOR_VARIANCE = 0.1
_FORGETTING = 0.002  # per accepted or rejected token


def _log_odds(prob: float) -> float:
    prob = min(max(prob, 1 - MAX_PROB), MAX_PROB)
    return math.log(prob / (1 - prob))


class NgramCalibrator:
    """The probability that an n-gram draft token is accepted: online Bayesian logistic regression."""

    def __init__(self) -> None:
        self._weights = np.array(_PRIOR_WEIGHTS)
        self._prior = _PRIOR_VARIANCE * np.eye(len(self._weights))  # covariance
        self._covariance = self._prior.copy()

    def __call__(self, features: Floats) -> Floats:
        probs: Floats = np.minimum(np.exp(-np.logaddexp(0, -features @ self._weights)), MAX_PROB)
        return probs

    def merge_weights(self, log_odds: Floats) -> Floats:
        """For tokens with these n-gram log-odds: the `ngram_weights` of `calibrated_scores`."""
        _, _, bias, own, drafted = self._weights
        return np.column_stack([bias + own * log_odds, 0 * log_odds + drafted, 0 * log_odds])

    def learn(self, features: Floats, accepted: bool) -> None:
        prob = float(self(features))
        spread = self._covariance @ features
        gain = spread / (1 + prob * (1 - prob) * (features @ spread))
        self._weights += gain * (accepted - prob)
        self._covariance += _FORGETTING * (self._prior - self._covariance) - prob * (1 - prob) * np.outer(gain, spread)


class NgramDraft:
    """One path from a request's root."""

    def __init__(self, request: DraftRequest, calibrator: NgramCalibrator, depth: int | None = None) -> None:
        depth = min(depth or _MAX_TOKENS, request.max_depth)
        draft = request.ngrams.continuation(request.tokens, (), _MIN_PATH_PROB, depth)
        if request.grammar:
            draft = draft[: request.grammar.valid_length([token for token, _ in draft])]
        self.tokens = [token for token, _ in draft]
        self._calibrator = calibrator
        self._features = np.array([(1, _log_odds(prob), 0, 0, 0) for _, prob in draft]).reshape(-1, 5)
        self.probs = calibrator(self._features)  # of each token being accepted, if those before it are

    @property
    def merge_weights(self) -> Floats:
        return self._calibrator.merge_weights(self._features[:, 1])

    @property
    def path_probs(self) -> Floats:
        return np.cumprod(self.probs)

    def review(self, emitted: Sequence[int], drafted: Floats) -> None:
        """`drafted` is the drafter's estimate for each token, or -1 if it has none."""
        for features, prob, own, token in zip(self._features, drafted, self.tokens, emitted, strict=False):
            merged = features if prob < 0 else np.array([0, 0, 1, features[1], _log_odds(prob)])
            self._calibrator.learn(merged, own == token)
            if own != token:
                break


class PredictedDraft(NgramDraft):
    """From the request's `prediction`, which calibrates itself."""

    def __init__(self, request: DraftRequest, prediction: Prediction) -> None:
        tokens, probs = prediction.draft(request.tokens, min(_MAX_PREDICTED, request.max_depth))
        length = request.grammar.valid_length(tokens) if request.grammar else len(tokens)
        self.tokens, self.probs = tokens[:length], np.array(probs[:length])

    def shorten(self, length: int) -> None:
        self.tokens, self.probs = self.tokens[:length], self.probs[:length]

    def replaces(self, ngram: NgramDraft) -> bool:
        """Whether it is the better of the two. If they agree, it takes the higher probability for each token."""
        shared = min(len(self.tokens), len(ngram.tokens))
        if self.tokens[:shared] == ngram.tokens[:shared]:
            self.probs[:shared] = np.maximum(self.probs[:shared], ngram.probs[:shared])
        return bool(self.path_probs.sum() >= ngram.path_probs[:shared].sum())

    @property
    def merge_weights(self) -> Floats:
        """The higher of the two estimates counts."""
        return np.array([(_log_odds(prob), 0, 1) for prob in self.probs.tolist()])

    def review(self, emitted: Sequence[int], drafted: Floats) -> None:
        pass


def ngram_inputs(drafts: dict[int, NgramDraft], batch: int, depth: int) -> dict[str, np.ndarray]:
    """Those of `calibrated_scores`, for a plan of this depth. `drafts` is keyed by a request's index in the batch."""
    if not drafts:
        return {}
    shape = batch, power_of_two(max(depth, *(len(each.tokens) for each in drafts.values())), _LEAST_PADDED)
    tokens, probs, weights = np.full(shape, -1), np.zeros(shape), np.zeros((*shape, 3))
    for row, draft in drafts.items():
        here = row, slice(len(draft.tokens))
        tokens[here], probs[here], weights[here] = draft.tokens, draft.probs, draft.merge_weights
    columns = np.full((batch, 1 + shape[1]), -1)
    columns[:, 0] = 0
    state = {"ngram_probs": probs, "ngram_drafted": np.full(shape, -1.0), "ngram_columns": columns}
    return {"ngram_tokens": tokens, "ngram_weights": weights, **state}
