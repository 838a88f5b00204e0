"""Turning a drafter's confidence into the chance that the target accepts, learned from each round's verdicts."""

import numpy as np

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.drafting import Children

# A greedy target takes a likely guess more often than its probability says, and an unlikely one less often.
_COLDEST = 0.6
_BIN_EDGES = np.array([0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97])
_PRIOR_GUESSES = 4.0  # in each bin, trust the drafter as much as this many verdicts
_FADE = 0.998  # per verdict on a node's children
_RECENT_WEIGHT = 0.04
_PROBE_WEIGHT = 0.3  # while drafting is paused, verdicts are rare and each counts for more


def sharpened(children: Children, temperatures: Floats) -> Floats:
    """The children's probabilities at the target's temperature, [requests, nodes, children]."""
    power = 1 / np.clip(temperatures, _COLDEST, 1)[:, None, None]
    probabilities = np.exp(children.logprobs)
    weights = probabilities**power
    # No unlisted token is likelier than the last listed one, which bounds their sharpened mass.
    least = np.where(probabilities > 0, probabilities, 1).min(axis=2, keepdims=True)
    rest = np.maximum(1 - probabilities.sum(axis=2, keepdims=True), 1e-9) * least ** (power - 1)
    result: Floats = weights / (weights.sum(axis=2, keepdims=True) + rest)
    return result


class Calibration:
    def __init__(self) -> None:
        # Per bin of confidence; greedy requests use the first half and sampled ones the second.
        typical = np.tile((np.append(0, _BIN_EDGES) + np.append(_BIN_EDGES, 1)) / 2, 2)
        self._prior = np.maximum(_PRIOR_GUESSES * typical, 1)
        self._expected, self._accepted = np.zeros(len(typical)), np.zeros(len(typical))
        self._ratios = np.ones(len(typical))
        self.rank_rates = np.array([0.7, 0.1])  # how often the first and second child were right of late
        self._verdicts = 2  # the opening rates count for this many

    def bins(self, confidence: Floats, sampled: Bools) -> Ints:
        result: Ints = np.searchsorted(_BIN_EDGES, confidence) + sampled[:, None, None] * (len(_BIN_EDGES) + 1)
        return result

    def chances(self, confidence: Floats, bins: Ints) -> Floats:
        chances = confidence * self._ratios[bins]
        result: Floats = chances / np.maximum(1, chances.sum(axis=2, keepdims=True) / 0.995)
        return result

    def learn(self, confidence: list[Floats], bins: list[Ints], right: list[Bools], probe: bool) -> None:
        """Take the verdicts on the children of nodes that the target reached, one list entry per node."""
        fade, all_bins, size = _FADE ** len(right), np.concatenate(bins), len(self._ratios)
        self._expected = fade * self._expected + np.bincount(all_bins, np.concatenate(confidence), size)
        self._accepted = fade * self._accepted + np.bincount(all_bins, np.concatenate(right), size)
        self._ratios = (self._accepted + self._prior) / (self._expected + self._prior)
        self._verdicts += len(right)
        rates = np.array([sum(bool(node[rank : rank + 1].any()) for node in right) for rank in (0, 1)]) / len(right)
        weight = max(_PROBE_WEIGHT if probe else _RECENT_WEIGHT, 1 / self._verdicts)
        self.rank_rates += (1 - (1 - weight) ** len(right)) * (rates - self.rank_rates)
