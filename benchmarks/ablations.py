"""Ablations of `auto`: each class switches one part off.

draftwood bench MODEL --method auto --method benchmarks/ablations.py::NoNgramDrafts
"""

from dataclasses import replace

import numpy as np

from draftwood.methods.auto import Auto
from draftwood.methods.auto.calibration import Calibration


class NoLongRunRate(Auto):
    """Time is valued at plain decoding's rate."""

    def _rate(self, round, pacing):
        super()._rate(round, pacing)
        return round.batch / float(round.verify_seconds(0))


class NoDraftPrice(Auto):
    """Drafter steps look free while the tree grows."""

    def plan(self, round):
        round.expand_seconds = lambda nodes: np.zeros(np.shape(nodes))
        return super().plan(round)

    def _learn_later(self, round, pacing, seconds, search=None):
        del round.expand_seconds
        unpriced = max(0.0, round.drafted_seconds() - round.begin_seconds())  # the rate must still count it
        super()._learn_later(round, pacing, seconds + unpriced, search)


class NoCalibration(Auto):
    def __init__(self):
        super().__init__()
        self._calibration = _Trusting()


class _Trusting(Calibration):
    def ratios(self, sampled):
        return np.ones_like(super().ratios(sampled))


class NoNgramDrafts(Auto):
    def _ngram_drafts(self, round, saturated):
        return {}


class NoLookahead(Auto):
    def _lookahead_threshold(self, round):
        return np.inf


class NoNoise(Auto):
    def plan(self, round):
        round.requests = [replace(request, sampling=None) for request in round.requests]
        return super().plan(round)
