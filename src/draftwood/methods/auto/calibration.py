"""Calibrating a drafter's confidence against the tokens that the target accepts.

Confidences are binned, and each bin keeps decaying sums over its draft tokens:

    acceptance probability = confidence * (tokens accepted + prior) / (sum of confidences + prior)

An *observation* is one node that the target reached, which shows which of its children was right, if any.
"""

from collections.abc import Sequence

import numpy as np

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.calibrated_scores import BIN_EDGES
from draftwood.methods.auto.cost_model import MAX_DRAFT_TOKENS, GainRecord

_BINS = len(BIN_EDGES) + 1
_PRIOR_COUNT = 4.0  # each bin starts as if the drafter had been well calibrated on this many draft tokens
_DECAY = 0.998  # per observation
_RECENT_WEIGHT = 0.04  # of one observation in the moving average `child_rates`
_PROBE_WEIGHT = 0.3  # the same while drafting is paused, when observations are rare
_TYPICAL_WEIGHT = 0.1  # of one round in `typical_tree_probs`


class Calibration:
    def __init__(self) -> None:
        # Per bin of confidence; greedy requests use the first half and sampled ones the second.
        midpoints = np.tile((np.append(0, BIN_EDGES) + np.append(BIN_EDGES, 1)) / 2, 2)
        self._prior = np.maximum(_PRIOR_COUNT * midpoints, 1)
        self._expected, self._accepted = np.zeros(len(midpoints)), np.zeros(len(midpoints))
        self._ratios = np.ones(len(midpoints))
        self.child_rates = np.array([0.7, 0.1])  # recent acceptance rates of the first and the second child
        self._observations = 2  # the initial rates count for this many
        self._typical: dict[int, Floats] = {}  # by batch size

    def ratios(self, sampled: bool) -> Floats:
        return self._ratios[sampled * _BINS :][:_BINS]

    def typical_tree_probs(self, batch: int, depth: int) -> Floats:
        """The path probabilities of a batch's best nodes, averaged rank by rank over recent rounds."""
        if batch in self._typical:
            return self._typical[batch]
        return np.outer(self.child_rates[0] ** np.arange(depth), self.child_rates).repeat(batch)

    def observe_tree_probs(self, probs: Floats) -> None:
        ranked = np.sort(np.append(probs, np.zeros(MAX_DRAFT_TOKENS)))[: -MAX_DRAFT_TOKENS - 1 : -1]
        typical = self._typical.setdefault(len(probs), ranked)
        typical += _TYPICAL_WEIGHT * (ranked - typical)

    def review(
        self, record: GainRecord, width: int, emitted: Sequence[Sequence[int]], sampled: Sequence[bool], probing: bool
    ) -> None:
        """Compare each emitted token with all the children proposed at its position, verified or not.

        A level has at most `width` nodes.
        """
        confidence, bins, hits = [], [], []
        for row, tokens in enumerate(emitted):
            node = start = 0  # the candidates' columns: of the node that was reached, and of its level's first
            end = 1
            for token, (children, confidences, expanded) in zip(tokens, record.confidences, strict=False):
                if (column := node - start) >= expanded.shape[1] or expanded[row, column] == -np.inf:
                    break
                own = confidences[row, column]
                confidence.append(own)
                bins.append(np.searchsorted(BIN_EDGES, own) + sampled[row] * _BINS)
                hits.append((children[row, column] == token) & (own > 0))
                start, end = end, end + min(width, confidences[0].size)
                reached = (record.tokens[row, start:end] == token) & (record.parents[row, start:end] == node)
                if not reached.any():
                    break
                node = start + int(reached.argmax())
        if hits:
            self._learn(confidence, bins, hits, probing)

    def _learn(self, confidence: list[Floats], bins: list[Ints], hits: list[Bools], probing: bool) -> None:
        """The lists have one entry per node that the target reached."""
        decay = _DECAY ** len(hits)
        all_bins = np.concatenate(bins)
        size = len(self._ratios)
        self._expected = decay * self._expected + np.bincount(all_bins, np.concatenate(confidence), size)
        self._accepted = decay * self._accepted + np.bincount(all_bins, np.concatenate(hits), size)
        self._ratios = (self._accepted + self._prior) / (self._expected + self._prior)
        self._observations += len(hits)
        # For each right child: how many of its siblings the drafter preferred.
        preferred = [(each > each[hit][0]).sum() for each, hit in zip(confidence, hits, strict=True) if hit.any()]
        rates = np.array([preferred.count(0), preferred.count(1)]) / len(hits)
        weight = max(_PROBE_WEIGHT if probing else _RECENT_WEIGHT, 1 / self._observations)
        self.child_rates += (1 - (1 - weight) ** len(hits)) * (rates - self.child_rates)
