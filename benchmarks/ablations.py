"""`auto`, less one of its parts each: draftwood bench MODEL --method auto --method benchmarks/ablations.py::NoCopies"""

from dataclasses import replace

import numpy as np

from draftwood.methods.auto import Auto
from draftwood.methods.auto.calibration import Calibration


class NoLongRunRate(Auto):
    """Time is valued at plain decoding's rate."""

    def _rate(self, round):
        super()._rate(round)
        return round.batch / float(round.verify_seconds(0))


class NoDraftPrice(Auto):
    """Drafter steps look free while the tree grows."""

    def build(self, round):
        round.expand_seconds = lambda nodes: np.zeros(np.shape(nodes))
        trees = super().build(round)
        del round.expand_seconds
        self._seconds = round.drafted_seconds() + float(round.verify_seconds(sum(map(len, trees)) - len(trees)))
        return trees


class NoCalibration(Auto):
    def __init__(self):
        super().__init__()
        self._calibration = _Trusting()


class _Trusting(Calibration):
    def chances(self, proposal):
        return proposal.confidence.copy()


class NoCopies(Auto):
    def _find_copies(self, round):
        return {}


class NoReadingAhead(Auto):
    def _read_ahead(self, round):
        return np.inf


class NoNoise(Auto):
    def build(self, round):
        round.requests = [replace(request, recipe=None) for request in round.requests]
        return super().build(round)
