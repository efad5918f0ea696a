"""How much clipping at a bound will cost on data that has not been seen.

Of `n + 1` samples in random order, the last sets a new record with probability `1 / (n + 1)`.
Otherwise it is taken to be like those seen. A record is taken to be the old record's sample,
stretched about the mean by a factor from a Pareto tail, whose index is estimated from the gaps
between the highest peaks. So the headroom that pays shrinks as the samples grow in number.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qpool._descriptions.arguments import Array
from qpool.calibration._distribution import Distribution
from qpool.calibration._survey import Side

_CHANCES = (np.arange(32) + 0.5) / 32


class Forecast:
    """One side of a tensor. Bounds have the side's sign turned, so that larger is further out."""

    def __init__(
        self, side: Side, seen: Distribution, record: Array, samples: int, ceiling: float = math.inf
    ) -> None:
        self.sign, self._seen, self._samples = side.sign, seen, samples
        self._centre = self.sign * seen.mean
        heights = self.sign * record.astype(np.float64) - self._centre
        self._record = Distribution(*np.unique(np.maximum(heights, 0), return_counts=True))
        self._stretches = _stretches(side.peaks - self._centre, samples, ceiling - self._centre)

    def error(self, bounds: Any) -> Array:
        """The expected squared error of one value."""
        clipped = self._seen.error_above(bounds) if self.sign > 0 else self._seen.error_below(-bounds)
        shrunk = np.divide.outer(bounds - self._centre, self._stretches)
        record = (self._record.error_above(shrunk) * self._stretches**2).mean(axis=-1)
        total = self._samples * clipped / self._seen.count + record / self._record.count
        return np.asarray(total / (self._samples + 1))

    def as_seen(self, bound: float) -> float:
        """The bound that cuts the seen data as `bound` cuts a typical record."""
        return float(self._centre + (bound - self._centre) / np.median(self._stretches))


def _stretches(heights: Array, samples: int, ceiling: float) -> Array:
    """Equally likely ratios of the next record to the last. `heights` fall."""
    heights = heights[heights > 0][: math.ceil(2 * math.sqrt(samples)) + 1]
    if not len(heights):
        return np.ones(1)
    # Hill's statistic: the logarithms of a Pareto tail's excesses are exponential.
    excesses = np.log(heights[:-1] / heights[-1]).tolist()
    room = math.log(max(ceiling / heights[0], 1))
    if room < math.inf:  # the prior: one excess as large as the input's range allows
        excesses.append(room)
    if not excesses:
        return np.ones(1)
    # With the exponential's rate unknown, the next excess has a Lomax distribution.
    logs = sum(excesses) * (_CHANCES ** (-1 / len(excesses)) - 1)
    # Without a ceiling, no stretch is believed beyond the spread that was seen.
    return np.exp(np.minimum(logs, room if room < math.inf else max(excesses)))
