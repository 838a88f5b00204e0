"""Confidence intervals for a ratio of two speeds that were measured on the same prompts."""

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.arrays import Floats

LEAST_SAMPLES = 5  # fewer say too little about their own spread


def ratio_interval(pairs: ArrayLike) -> tuple[float, tuple[float, float] | None]:
    """Our total speed over theirs, and its 95% interval if the sample supports one.

    Each row of `pairs` is one sample: our tokens and seconds, then their tokens and seconds.
    """
    samples = np.asarray(pairs, float)
    totals, count = samples.sum(axis=0), len(samples)
    ratio = float(_ratio(totals))
    if count < LEAST_SAMPLES:
        return ratio, None
    from scipy.special import stdtrit  # slow to import

    # A jackknife with Student's t. A bootstrap of so few samples would be far too narrow.
    error = np.sqrt(count - 1) * np.log(_ratio(totals - samples)).std()
    factor = float(np.exp(stdtrit(count - 1, 0.975) * error))
    return ratio, (ratio / factor, ratio * factor)


def _ratio(sums: Floats) -> Floats:
    ratio: Floats = sums[..., 0] / sums[..., 1] / (sums[..., 2] / sums[..., 3])
    return ratio
