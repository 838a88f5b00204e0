"""Calibrating a drafter's confidence against the tokens that the target accepts.

Confidences are binned, and each bin keeps decaying sums over its draft tokens:

    acceptance probability = confidence * (tokens accepted + prior) / (sum of confidences + prior)

An *observation* is one node that the target reached, which shows which of its children was right, if any.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.beam import Nodes

_BIN_EDGES = np.array([0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97])
_PRIOR_COUNT = 4.0  # each bin starts as if the drafter had been well calibrated on this many draft tokens
_DECAY = 0.998  # per observation
_RECENT_WEIGHT = 0.04  # of one observation in the moving average `rank_rates`
_PROBE_WEIGHT = 0.3  # the same while drafting is paused, when observations are rare


@dataclass(frozen=True)
class Proposal:
    """One level's children, kept until the round is verified. Each array is [requests, nodes, children]."""

    tokens: Ints
    confidence: Floats
    bins: Ints
    expanded: Bools  # [requests, nodes]


class Calibration:
    def __init__(self) -> None:
        # Per bin of confidence; greedy requests use the first half and sampled ones the second.
        midpoints = np.tile((np.append(0, _BIN_EDGES) + np.append(_BIN_EDGES, 1)) / 2, 2)
        self._prior = np.maximum(_PRIOR_COUNT * midpoints, 1)
        self._expected, self._accepted = np.zeros(len(midpoints)), np.zeros(len(midpoints))
        self._ratios = np.ones(len(midpoints))
        self.rank_rates = np.array([0.7, 0.1])  # recent acceptance rates of the first and the second child
        self._observations = 2  # the initial rates count for this many

    def bins(self, confidence: Floats, sampled: Bools) -> Ints:
        result: Ints = np.searchsorted(_BIN_EDGES, confidence) + sampled[:, None, None] * (len(_BIN_EDGES) + 1)
        return result

    def acceptance_probs(self, proposal: Proposal) -> Floats:
        probs = proposal.confidence * self._ratios[proposal.bins]
        result: Floats = probs / np.maximum(1, probs.sum(axis=2, keepdims=True) / 0.995)
        return result

    def review(
        self, proposals: Sequence[Proposal], levels: Sequence[Nodes], emitted: Sequence[Sequence[int]], probing: bool
    ) -> None:
        """Compare each emitted token with all the children proposed at its position, verified or not."""
        confidence, bins, hits = [], [], []
        for row, tokens in enumerate(emitted):
            node = 0
            for token, proposal, level in zip(tokens, proposals, levels, strict=False):
                if node >= proposal.expanded.shape[1] or not proposal.expanded[row, node]:
                    break
                confidence.append(proposal.confidence[row, node])
                bins.append(proposal.bins[row, node])
                hits.append((proposal.tokens[row, node] == token) & (proposal.confidence[row, node] > 0))
                reached = np.flatnonzero((level.tokens[row] == token) & (level.parents[row] == node))
                if not len(reached):
                    break
                node = reached[0]
        if hits:
            self._learn(confidence, bins, hits, probing)

    def _learn(self, confidence: list[Floats], bins: list[Ints], hits: list[Bools], probing: bool) -> None:
        """The lists have one entry per node that the target reached."""
        decay, all_bins, size = _DECAY ** len(hits), np.concatenate(bins), len(self._ratios)
        self._expected = decay * self._expected + np.bincount(all_bins, np.concatenate(confidence), size)
        self._accepted = decay * self._accepted + np.bincount(all_bins, np.concatenate(hits), size)
        self._ratios = (self._accepted + self._prior) / (self._expected + self._prior)
        self._observations += len(hits)
        ranks = [(each > each[hit][0]).sum() for each, hit in zip(confidence, hits, strict=True) if hit.any()]
        rates = np.array([ranks.count(0), ranks.count(1)]) / len(hits)
        weight = max(_PROBE_WEIGHT if probing else _RECENT_WEIGHT, 1 / self._observations)
        self.rank_rates += (1 - (1 - weight) ** len(hits)) * (rates - self.rank_rates)
