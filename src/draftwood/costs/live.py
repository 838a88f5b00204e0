"""A measured cost table, kept true by the clock.

A neighbour that takes memory bandwidth slows small passes and leaves large ones alone, so the curve changes its
shape and not only its height. Each timing therefore corrects mostly the row counts near its own. Passes that
arithmetic limits slow down together, though: if only the usual one were corrected, the rows beyond it would look free.
"""

from dataclasses import replace

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.costs.table import Costs, Curve

_REACH = 0.3  # of a timing, in doublings of the row count
_LEARNING_RATE = 0.3
_SHARED = 0.5  # how far a timing counts for distant sizes, if arithmetic limits both
_FREE = 1.05  # times the price of one row
_CLEARLY_DEARER = 0.25  # than the last size that is free
# Sizes that look too dear are never tried, and so never corrected. Slowly assume the best of them.
_OPTIMISTIC_DECAY = 0.02
_LARGEST_SURPRISE = np.log(1.5)  # beyond this, the process was probably suspended
_TIMINGS_PER_UPDATE = 4
_DRAFTING_RATE = 0.1
_DRAFTING_OPTIMISTIC_DECAY = 0.005


class LiveCosts:
    def __init__(self, measured: Costs) -> None:
        self.current = self._measured = measured
        self._seconds, self._log_rows = np.array(measured.verify.seconds), np.log2(measured.verify.rows)
        self._last_free = np.flatnonzero(self._seconds[0] <= _FREE * self._seconds[0, 0])[-1]
        self._errors = np.zeros(len(self._log_rows))  # log of the clock's time over the table's
        self._drafting_error = 0.0  # the same for the drafter, whose steps share one
        self._timings = 0

    def observe(self, rows: int, batch: int, context: float, seconds: float) -> None:
        """Take the time of a target pass."""
        error = np.log(seconds / self._measured.verify(rows, batch, context))
        nearness = np.exp(-0.5 * ((self._log_rows - min(np.log2(rows), self._log_rows[-1])) / _REACH) ** 2)
        busy = self._arithmetic_shares()
        nearness = np.maximum(nearness, _SHARED * busy * np.interp(np.log2(rows), self._log_rows, busy))
        surprise = np.clip(error - self._errors, -_LARGEST_SURPRISE, _LARGEST_SURPRISE)
        self._errors += _LEARNING_RATE * nearness * surprise
        self._errors -= _OPTIMISTIC_DECAY * np.maximum(0, self._errors - min(0.0, error))
        self._drafting_error -= _DRAFTING_OPTIMISTIC_DECAY * max(0.0, self._drafting_error)
        self._timings += 1
        if self._timings % _TIMINGS_PER_UPDATE == 0:
            measured, factor = self._measured, float(np.exp(self._drafting_error))
            self.current = Costs(self._corrected(), measured.begin * factor, measured.expand * factor, measured.about)

    def observe_drafting(self, priced: float, seconds: float) -> None:
        """Take the time of a round's drafting, and its price in the current table."""
        if priced > 0 and seconds > 0:
            surprise = min(max(np.log(seconds / priced), -_LARGEST_SURPRISE), _LARGEST_SURPRISE)
            self._drafting_error += _DRAFTING_RATE * surprise

    def _arithmetic_shares(self) -> Floats:
        """By row count, from 0 where rows are free at present to 1 where they clearly are not."""
        seconds = np.array(self.current.verify.seconds[0])
        shares: Floats = np.clip((seconds / seconds[self._last_free] - 1) / _CLEARLY_DEARER, 0, 1)
        return shares

    def _corrected(self) -> Curve:
        # Keep the dips that were measured, and make no new ones out of noise.
        envelope = np.maximum.accumulate(self._seconds, axis=1)
        seconds = np.maximum.accumulate(envelope * np.exp(self._errors), axis=1) * self._seconds / envelope
        return replace(self._measured.verify, seconds=seconds.tolist())
