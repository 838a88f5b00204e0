"""Turning a drafter's confidence into the chance that the target accepts, learned from each round's verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.beam import Nodes

_BIN_EDGES = np.array([0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97])
_PRIOR_GUESSES = 4.0  # in each bin, trust the drafter as much as this many verdicts
_FADE = 0.998  # per verdict on a node's children
_RECENT_WEIGHT = 0.04
_PROBE_WEIGHT = 0.3  # while drafting is paused, verdicts are rare and each counts for more


@dataclass(frozen=True)
class Proposal:
    """One level's children, kept until the verdicts are in. Each array is [requests, nodes, children]."""

    tokens: Ints
    confidence: Floats
    bins: Ints
    expanded: Bools  # [requests, nodes]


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

    def chances(self, proposal: Proposal) -> Floats:
        chances = proposal.confidence * self._ratios[proposal.bins]
        result: Floats = chances / np.maximum(1, chances.sum(axis=2, keepdims=True) / 0.995)
        return result

    def review(
        self, proposals: Sequence[Proposal], levels: Sequence[Nodes], emitted: Sequence[Sequence[int]], probe: bool
    ) -> None:
        """Each emitted token judges all the children proposed at its place, verified or not."""
        confidence, bins, right = [], [], []
        for row, tokens in enumerate(emitted):
            node = 0
            for token, proposal, level in zip(tokens, proposals, levels, strict=False):
                if node >= proposal.expanded.shape[1] or not proposal.expanded[row, node]:
                    break
                confidence.append(proposal.confidence[row, node])
                bins.append(proposal.bins[row, node])
                right.append((proposal.tokens[row, node] == token) & (proposal.confidence[row, node] > 0))
                reached = np.flatnonzero((level.tokens[row] == token) & (level.parents[row] == node))
                if not len(reached):
                    break
                node = reached[0]
        if right:
            self._learn(confidence, bins, right, probe)

    def _learn(self, confidence: list[Floats], bins: list[Ints], right: list[Bools], probe: bool) -> None:
        """The lists have one entry per node that the target reached."""
        fade, all_bins, size = _FADE ** len(right), np.concatenate(bins), len(self._ratios)
        self._expected = fade * self._expected + np.bincount(all_bins, np.concatenate(confidence), size)
        self._accepted = fade * self._accepted + np.bincount(all_bins, np.concatenate(right), size)
        self._ratios = (self._accepted + self._prior) / (self._expected + self._prior)
        self._verdicts += len(right)
        ranks = [(each > each[hit][0]).sum() for each, hit in zip(confidence, right, strict=True) if hit.any()]
        rates = np.array([ranks.count(0), ranks.count(1)]) / len(right)
        weight = max(_PROBE_WEIGHT if probe else _RECENT_WEIGHT, 1 / self._verdicts)
        self.rank_rates += (1 - (1 - weight) ** len(right)) * (rates - self.rank_rates)
