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

from qpool._descriptions.arguments import Array
from qpool.calibration._distribution import Distribution
from qpool.calibration._survey import Side

_EXPONENTIAL = -np.log((np.arange(32) + 0.5) / 32)  # equally likely draws


class Forecast:
    """One side of a tensor. Bounds have the side's sign turned, so that larger is further out."""

    def __init__(
        self, side: Side, seen: Distribution, record: Array, samples: int, ceiling: float = math.inf
    ) -> None:
        self._sign, self._seen, self._samples = side.sign, seen, samples
        self._centre = side.sign * seen.mean
        heights = side.sign * record.astype(np.float64) - self._centre
        self._record = Distribution(*np.unique(np.maximum(heights, 0), return_counts=True))
        self._feared = self._typical = np.ones(1)
        upper = side.peaks[: samples // 2 + 1] - self._centre
        if upper[0] > 0:
            excesses = (upper[:-1] - upper[-1]) / upper[0]
            # The prior is one excess as large as the peak itself. It keeps a few peaks that happen
            # to lie close together, as crops of one photo do, from passing for a short tail.
            feared = np.append(excesses, 1).mean() * _EXPONENTIAL
            typical = excesses.sum() / max(len(excesses), 1) * np.log([2])
            most = max((ceiling - self._centre) / upper[0], 1)
            self._feared, self._typical = (np.minimum(1 + gain, most) for gain in (feared, typical))

    def risk(self, bounds: Any) -> Array:
        """One value's mean squared error over all likely records: the figure to choose by."""
        return self._error(bounds, self._feared)

    def likely_error(self, bounds: Any) -> Array:
        """The same for the median record, without the prior: the figure to report."""
        return self._error(bounds, self._typical)

    def as_seen(self, bound: float) -> float:
        """The bound that cuts the seen data as `bound` cuts a record."""
        return float(self._centre + (bound - self._centre) / np.median(self._feared))

    def _error(self, bounds: Any, stretches: Array) -> Array:
        seen = self._seen
        clipped = seen.error_above(bounds) if self._sign > 0 else seen.error_below(-bounds)
        shrunk = np.divide.outer(bounds - self._centre, stretches)
        record = (self._record.error_above(shrunk) * stretches**2).mean(axis=-1)
        total = self._samples * clipped / seen.count + record / self._record.count
        return np.asarray(total / (self._samples + 1))
