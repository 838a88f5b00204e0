"""Ablations of `auto`: each class switches one part off.

draftwood bench MODEL --method auto --method benchmarks/ablations.py::NoNgramDrafts
"""

from dataclasses import replace
from functools import partial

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

    def build(self, round):
        trees = super().build(round)
        del round.expand_seconds
        learn = round.reviewers.pop()  # the rate must still count the drafter's time
        seconds = round.drafted_seconds() + float(round.verify_seconds(sum(map(len, trees)) - len(trees)))
        round.reviewers.append(partial(learn, seconds=seconds))
        return trees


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
