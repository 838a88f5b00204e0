"""A measured cost table, corrected by the timings of real passes.

Another process that takes memory bandwidth slows small, memory-bound passes and leaves large ones alone, so the curve
changes its shape and not only its height. Each timing therefore corrects mostly the row counts near its own.
Compute-bound passes slow down together, though: if only the usual size were corrected, further rows would look free.

A size that was measured as slower than a larger one is a *peak*. Some kernels have real ones, but a busy machine makes
false ones, which would never be corrected because no method chooses such a size. So a peak decays unless a real pass
confirms it.
"""

from dataclasses import replace

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.costs.table import Costs, Curve

_KERNEL_WIDTH = 0.3  # how far a timing's correction spreads, in doublings of the row count
_LEARNING_RATE = 0.3
_COMPUTE_BOUND_WEIGHT = 0.5  # a timing's weight at distant sizes, if both are compute-bound
_MEMORY_BOUND_RATIO = 1.05  # a pass that takes at most this many times as long as one row is memory-bound
_COMPUTE_BOUND_RISE = 0.25  # a pass this much slower than the last memory-bound size is fully compute-bound
# Sizes that look too slow are never tried, and so never corrected. Their corrections therefore decay.
_OPTIMISTIC_DECAY = 0.02
_PEAK_DECAY = 0.02
_MAX_RESIDUAL = np.log(1.5)  # larger errors are clipped, since the process was probably suspended
_TIMINGS_PER_UPDATE = 4
_DRAFTING_LEARNING_RATE = 0.1
_DRAFTING_OPTIMISTIC_DECAY = 0.005


class LiveCosts:
    def __init__(self, measured: Costs) -> None:
        self.current = self._measured = measured
        self._seconds, self._log_rows = measured.verify.without_peaks(), np.log2(measured.verify.rows)
        self._smooth = replace(measured.verify, seconds=self._seconds.tolist())
        self._peaks = np.log(np.array(measured.verify.seconds) / self._seconds)
        self._peak_shares = np.ones(len(self._log_rows))  # the share of each peak that still applies
        self._last_memory_bound = np.flatnonzero(self._seconds[0] <= _MEMORY_BOUND_RATIO * self._seconds[0, 0])[-1]
        self._errors = np.zeros(len(self._log_rows))  # log(observed seconds / the table's)
        self._drafting_error = 0.0  # the same for the drafter, with one value for all its steps
        self._timings = 0

    def observe(self, rows: int, batch: int, context: float, seconds: float) -> None:
        """Record how long a target pass took."""
        error = np.log(seconds / self._smooth(rows, batch, context))
        self._peak_shares *= 1 - _PEAK_DECAY
        if peak := self._peaks[0, nearest := np.abs(self._log_rows - np.log2(rows)).argmin()]:
            self._peak_shares[nearest] = np.clip((error - self._errors[nearest]) / peak, 0, 1)
            error -= peak * self._peak_shares[nearest]
        weights = np.exp(-0.5 * ((self._log_rows - min(np.log2(rows), self._log_rows[-1])) / _KERNEL_WIDTH) ** 2)
        shares = self._compute_bound_shares()
        weights = np.maximum(weights, _COMPUTE_BOUND_WEIGHT * shares * np.interp(np.log2(rows), self._log_rows, shares))
        residual = np.clip(error - self._errors, -_MAX_RESIDUAL, _MAX_RESIDUAL)
        self._errors += _LEARNING_RATE * weights * residual
        self._errors -= _OPTIMISTIC_DECAY * np.maximum(0, self._errors - min(0.0, error))
        self._drafting_error -= _DRAFTING_OPTIMISTIC_DECAY * max(0.0, self._drafting_error)
        self._timings += 1
        if self._timings % _TIMINGS_PER_UPDATE == 0:
            measured, factor = self._measured, float(np.exp(self._drafting_error))
            self.current = Costs(self._corrected(), measured.begin * factor, measured.expand * factor, measured.about)

    def observe_drafting(self, priced: float, seconds: float) -> None:
        """Record how long a round's drafting took, against the seconds `priced` by the current table."""
        if priced > 0 and seconds > 0:
            residual = min(max(np.log(seconds / priced), -_MAX_RESIDUAL), _MAX_RESIDUAL)
            self._drafting_error += _DRAFTING_LEARNING_RATE * residual

    def _compute_bound_shares(self) -> Floats:
        """For each row count: from 0 if its pass is now memory-bound, to 1 if it is compute-bound."""
        seconds = np.array(self.current.verify.seconds[0])
        shares: Floats = np.clip((seconds / seconds[self._last_memory_bound] - 1) / _COMPUTE_BOUND_RISE, 0, 1)
        return shares

    def _corrected(self) -> Curve:
        seconds = np.maximum.accumulate(self._seconds * np.exp(self._errors), axis=1)  # noise makes no new peaks
        seconds *= np.exp(self._peaks * self._peak_shares)
        return replace(self._measured.verify, seconds=seconds.tolist())
