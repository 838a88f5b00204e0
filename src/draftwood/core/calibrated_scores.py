"""The scores of a `calibrated` plan: the probability that the target accepts each child, if it accepts the parent.

1. The target samples `argmax(logprobs + temperature * gumbel_noise)`. The noise is known beforehand, so at any
   temperature the only unknown is the drafter's error in the log-probabilities:

       confidence = softmax((draft_logprobs + temperature * gumbel_noise) / error_scale)

2. Each confidence is multiplied by its bin's ratio, which the method has learned.
3. A request may have an n-gram draft: one path from its root. Where the drafter expands a node of that path, the two
   estimates of the next token are merged. The part of the path that the levels lack is its *tail*.

The plan's inputs, all by request:

    ratios         [bins]
    sampling       temperature, top-k, top-p and min-p; with `keys`, only if some request samples
    keys           [depths], of the noise
    ngram_tokens   [depths], then -1; this and the rest only if some request has such a draft
    ngram_weights  [depths, 3]: merged = max(sigmoid(w0 + w1 * log_odds(drafted)), w2 * drafted)
    ngram_probs    [depths]; each is replaced when it is merged
    ngram_drafted  [depths] of -1; each becomes the drafter's estimate when it is merged
    ngram_columns  [1 + depths]: 0 for the root, then -1; each becomes its node's column in that level
"""

import math

import numpy as np

from draftwood.core.arrays import Array
from draftwood.core.drafting import Children
from draftwood.core.plan import Beam, Candidates

BIN_EDGES = np.array([0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97])
ERROR_SCALE = 0.85  # the scale of a typical drafter's error, in nats
MAX_PROB = 0.998  # of an n-gram draft token
MAX_TOTAL = 0.995  # of a node's children


def calibrated_scores(beam: Beam, children: Children, expanded: Array) -> tuple[Array, Array]:
    """The log of each child's acceptance probability, and its confidence. `children` are of the newest level."""
    xp, inputs = beam.xp, beam.inputs
    noise = None
    if hasattr(inputs, "keys"):
        noise = xp.gumbel_noise(inputs.keys[:, len(beam.levels), None, None], children.tokens)
    if beam.kernels:
        scores, confidence = beam.kernels.calibrated_scores(
            beam, children, expanded, noise, ERROR_SCALE, MAX_PROB, MAX_TOTAL
        )
        return scores, confidence
    confidence = _confidence(beam, children, noise)
    bins = xp.searchsorted(inputs.bin_edges, confidence.reshape(len(confidence), -1))
    probs = confidence * xp.take(inputs.ratios, bins).reshape(confidence.shape)
    probs = probs / (probs.sum(axis=2, keepdims=True) / MAX_TOTAL).clip(min=1)
    if has_ngrams(beam):
        follow_ngrams(beam)
        probs = _merged(beam, children.tokens, probs, expanded)
    return xp.log(probs.clip(max=1)), confidence


def has_ngrams(beam: Beam) -> bool:
    return hasattr(beam.inputs, "ngram_tokens")


def follow_ngrams(beam: Beam) -> None:
    """Find each n-gram draft's node in the newest level."""
    if depth := len(beam.levels):
        level = beam.levels[-1]
        columns = beam.inputs.ngram_columns
        same = (level.tokens == beam.inputs.ngram_tokens[:, depth - 1, None]) & (level.scores > -math.inf)
        same = same & (level.parents == columns[:, depth - 1, None])
        columns[:, depth] = beam.xp.max(same * (beam.xp.arange(same.shape[1]) + 1))[:, 0] - 1


def ngram_tails(beam: Beam) -> tuple[Array, Array]:
    """Each n-gram draft's path probabilities, with 0 for the nodes that the levels have, and how many those are."""
    follow_ngrams(beam)
    probs = beam.inputs.ngram_probs
    shared = (beam.inputs.ngram_columns[:, 1:] >= 0).sum(axis=1, keepdims=True)
    return probs.cumprod(1) * (beam.xp.arange(probs.shape[1]) >= shared), shared


def with_ngram_tails(beam: Beam, candidates: Candidates) -> Candidates:
    """The candidates, then a column for each token of the n-gram drafts. Those that the levels have are padding."""
    xp = beam.xp
    probs, shared = ngram_tails(beam)
    places = xp.broadcast_to(xp.arange(probs.shape[1]), probs.shape)
    last = (candidates.depths < shared).sum(axis=1, keepdims=True) + xp.take(beam.inputs.ngram_columns, shared)
    last = last.clip(max=candidates.tokens.shape[1] - 1)  # for a request that is only padding
    above = xp.take(candidates.scores, last)
    scores = xp.minimum(xp.log(probs), above)
    tails = Candidates(
        tokens=beam.inputs.ngram_tokens.clip(min=0),
        parents=xp.where(places == shared, last, places + (candidates.tokens.shape[1] - 1)),
        depths=places + 1,
        scores=scores,
        logprobs=xp.take(candidates.logprobs, last) + scores - above,
    )
    return Candidates(*(xp.concat(pair, 1) for pair in zip(candidates, tails, strict=True)))


def _confidence(beam: Beam, children: Children, noise: Array | None) -> Array:
    xp, logprobs = beam.xp, children.logprobs
    probs = xp.exp(logprobs)
    # One extra column stands for all unlisted tokens. None of them is likelier than the last listed child, so they are
    # scored as exp(unlisted_logprob - min_logprob) tokens of that probability.
    min_logprob = -xp.max(xp.where(probs > 0, -logprobs, 0))
    unlisted_logprob = xp.log((1 - probs.sum(axis=2, keepdims=True)).clip(min=1e-9))
    sampled = noise is not None
    spread = beam.inputs.sampling[:, :1, None].clip(min=ERROR_SCALE) if sampled else ERROR_SCALE
    scores = xp.concat([logprobs, min_logprob + spread * (unlisted_logprob - min_logprob)], 2)
    if sampled:
        scores = scores + _gumbel_bonus(beam, noise, scores)
    weights = xp.exp((scores - xp.max(scores)) / ERROR_SCALE)
    confidence = weights[:, :, :-1] / weights.sum(axis=2, keepdims=True)
    return xp.where(confidence > 0, confidence, 0)  # a NaN would corrupt the calibration for good


def _gumbel_bonus(beam: Beam, noise: Array, scores: Array) -> Array:
    """What the noise adds to `scores`. The unlisted tokens get about its mean."""
    xp = beam.xp
    temperature, top_k, top_p, min_p = beam.inputs.sampling.T[:, :, None, None]
    noise = xp.concat([noise, 0 * noise[:, :, :1] + 1], 2)
    weights = xp.exp((scores - xp.max(scores)) / temperature.clip(min=1e-9))
    dropped = (weights.cumsum(2) - weights > top_p * weights.sum(axis=2, keepdims=True)) | (weights < min_p)
    dropped = dropped | (xp.arange(scores.shape[2]) >= top_k)
    return temperature * xp.where(dropped, noise.clip(max=0) - 1, noise)  # it cannot help a token that a filter drops


def _merged(beam: Beam, tokens: Array, probs: Array, expanded: Array) -> Array:
    """`probs`, with the n-gram draft's estimate merged into that of its token, and the siblings rescaled to match."""
    xp, inputs = beam.xp, beam.inputs
    depth = len(beam.levels)
    token = inputs.ngram_tokens[:, depth, None]
    parent = (xp.arange(probs.shape[1]) == inputs.ngram_columns[:, depth, None]) & expanded & (token >= 0)
    same = parent[:, :, None] & (tokens == token[:, :, None])
    drafted = (probs * same).sum(axis=(1, 2))
    found = parent.any(1)
    bias, slope, floor = inputs.ngram_weights[:, depth].T
    clipped = drafted.clip(1 - MAX_PROB, MAX_PROB)
    merged = xp.maximum(1 / (1 + xp.exp(-bias - slope * xp.log(clipped / (1 - clipped)))), floor * drafted)
    merged = merged.clip(max=MAX_PROB)
    inputs.ngram_probs[:, depth] = xp.where(found, merged, inputs.ngram_probs[:, depth])
    inputs.ngram_drafted[:, depth] = xp.where(found, drafted, -1)
    own = merged / drafted.clip(min=1e-30)
    others = (1 - merged) / (1 - drafted).clip(min=1e-9)
    return probs * xp.where(same, own[:, None, None], xp.where(parent, others[:, None], 1)[:, :, None])
