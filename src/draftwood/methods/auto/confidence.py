"""The drafter's confidence: its estimate, before calibration, that the target will choose each child.

The target samples `argmax(logprobs + temperature * gumbel_noise)`. The noise is known beforehand, so at any
temperature the only unknown is the drafter's error in the log-probabilities:

    confidence = softmax((draft_logprobs + temperature * gumbel_noise) / error_scale)
"""

from collections.abc import Sequence

import numpy as np

from draftwood.core.arrays import Floats, Ints
from draftwood.core.drafting import Children, DraftRequest
from draftwood.core.sampling import ResolvedParams, gumbel_noise

_ERROR_SCALE = 0.85  # the scale of a typical drafter's error, in nats
_MAX_TEMPERATURE = 10.0  # beyond it, the noise alone decides


def confidence(children: Children, requests: Sequence[DraftRequest], depths: Ints) -> Floats:
    """[requests, nodes, children]. `depths` are those of the nodes."""
    probabilities = np.exp(children.logprobs)
    # One extra column stands for all unlisted tokens. None of them is likelier than the last listed child, so they are
    # scored as exp(mass - least) tokens of that probability.
    least = np.log(np.where(probabilities > 0, probabilities, 1).min(axis=2, keepdims=True))
    mass = np.log(np.maximum(1 - probabilities.sum(axis=2, keepdims=True), 1e-9))
    scores = np.concatenate([children.logprobs, least + _ERROR_SCALE * (mass - least)], axis=2)
    for row, request in enumerate(requests):
        if (sampling := request.sampling) and sampling.temperature:
            sampling = sampling._replace(temperature=min(sampling.temperature, _MAX_TEMPERATURE))
            scores[row, :, -1:] = least[row] + max(_ERROR_SCALE, sampling.temperature) * (mass[row] - least[row])
            scores[row] += _gumbel_bonus(sampling, len(request.tokens) + depths, children.tokens[row], scores[row])
    weights = np.exp((scores - scores.max(axis=2, keepdims=True)) / _ERROR_SCALE)
    result: Floats = weights[:, :, :-1] / weights.sum(axis=2, keepdims=True)
    return np.fmax(result, 0)  # a NaN would corrupt the calibration for good


def _gumbel_bonus(sampling: ResolvedParams, positions: Ints, tokens: Ints, scores: Floats) -> Floats:
    """What the noise adds to `scores`, [nodes, children + 1]. The unlisted tokens get about its mean."""
    distinct, inverse = np.unique(positions, return_inverse=True)
    keys = np.array([sampling.key_at(position) for position in distinct.tolist()], np.uint64)[inverse, None]
    noise = np.concatenate([gumbel_noise(keys, tokens), np.ones((len(tokens), 1))], axis=1)
    if sampling.top_k or sampling.min_p or sampling.top_p < 1:  # noise cannot help a token that a filter drops
        weights = np.exp((scores - scores.max(axis=1, keepdims=True)) / sampling.temperature)
        dropped = (weights.cumsum(axis=1) - weights > sampling.top_p * weights.sum(axis=1, keepdims=True)) | (
            weights < sampling.min_p
        )
        dropped[:, sampling.top_k or weights.shape[1] :] = True
        noise[dropped] = np.minimum(noise[dropped], 0) - 1
    return sampling.temperature * noise
