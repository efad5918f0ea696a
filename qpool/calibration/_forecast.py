"""How much clipping at a bound will cost on data that has not been seen.

Of `n + 1` samples in random order, the last sets a new record with probability `1 / (n + 1)`.
Otherwise it is taken to be like those seen. A record is taken to be the old record's sample,
stretched about the mean to a peak from an exponential tail, which is fitted to the higher half of
the samples' peaks. So the headroom that pays shrinks as the samples grow in number.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool.calibration._distribution import Distribution
from qpool.calibration._survey import Side

_DRAWS = 32
# Equally likely draws from an exponential distribution of mean 1, and its median.
_EXPONENTIAL = -np.log((np.arange(_DRAWS) + 0.5) / _DRAWS)
_EXPONENTIAL_MEDIAN = np.log([2])


class Forecast:
    """The clipping error to expect on one side of a tensor.

    `record` is the sample with the highest peak, and no value can pass `ceiling`. Bounds have the
    side's sign turned, so that larger is further out.
    """

    def __init__(
        self, side: Side, seen: Distribution, record: Array, samples: int, ceiling: float = math.inf
    ) -> None:
        self._sign, self._seen, self._samples = side.sign, seen, samples
        self._centre = side.sign * seen.mean
        heights = side.sign * record.astype(np.float64) - self._centre
        self._record = Distribution(*np.unique(np.maximum(heights, 0), return_counts=True))
        # The factors by which a new record may be taller than the old one.
        self._feared = self._typical = np.ones(1)
        upper_half = side.peaks[: samples // 2 + 1] - self._centre
        tallest = upper_half[0]
        if tallest > 0:
            excesses = (upper_half[:-1] - upper_half[-1]) / tallest
            # The prior is one excess as large as the peak itself. It keeps a few peaks that happen
            # to lie close together, as crops of one photo do, from passing for a short tail.
            feared_gains = np.append(excesses, 1).mean() * _EXPONENTIAL
            typical_gain = excesses.sum() / max(len(excesses), 1) * _EXPONENTIAL_MEDIAN
            most = max((ceiling - self._centre) / tallest, 1)
            self._feared = np.minimum(1 + feared_gains, most)
            self._typical = np.minimum(1 + typical_gain, most)

    def risk(self, bounds: Any) -> Array:
        """One value's mean squared error over all likely records: the figure to choose by."""
        return self._error(bounds, self._feared)

    def likely_error(self, bounds: Any) -> Array:
        """One value's mean squared error at the median record, with no prior: the one to report."""
        return self._error(bounds, self._typical)

    def as_seen(self, bound: float) -> float:
        """The bound that cuts the seen data as `bound` cuts a record."""
        return float(self._centre + (bound - self._centre) / np.median(self._feared))

    def _error(self, bounds: Any, stretches: Array) -> Array:
        """The mean squared error over the samples seen and one record, stretched by each factor."""
        seen = self._seen
        clipped = seen.error_above(bounds) if self._sign > 0 else seen.error_below(-bounds)
        # Stretching the record is shrinking the bound, and then scaling the error back up.
        shrunk = np.divide.outer(bounds - self._centre, stretches)
        record = (self._record.error_above(shrunk) * stretches**2).mean(axis=-1)
        total = self._samples * clipped / seen.count + record / self._record.count
        return np.asarray(total / (self._samples + 1))
