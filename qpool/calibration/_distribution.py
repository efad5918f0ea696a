"""One channel's values, and what quantizing them would cost."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from qpool._descriptions.arguments import Array
from qpool.calibration._histogram import Histogram

FLOAT32_LOWEST = float(np.finfo(np.float32).min)
# An extreme this many times beyond all other values leaves them no code but zero in 8 bits.
_STRAY_RATIO = 512


class Distribution:
    """Rising `values`, with the number of times that each occurs. Errors are sums of squares."""

    def __init__(self, values: Array, weights: Array, *, is_fine: bool = True) -> None:
        occurs = weights > 0
        self.values, self.weights = values[occurs], weights[occurs].astype(np.float64)
        self.is_fine = is_fine  # whether values are located to a fraction of an 8-bit step
        self.low, self.high = min(float(self.values[0]), 0), max(float(self.values[-1]), 0)
        self.count = float(self.weights.sum())

    @classmethod
    def of(cls, histogram: Histogram, channel: int) -> Distribution:
        """Each bin's values stand at its middle, and the two extremes where they are.

        Padding is left out where it would swamp the rest.
        """
        (above, high_counts), (below, low_counts) = (_side(histogram, channel, s) for s in (0, 1))
        padding = histogram.paddings[channel]
        zeros = histogram.total - padding - high_counts.sum() - low_counts.sum()
        padding *= not drops_padding(histogram, channel)
        return cls(
            np.concatenate([[FLOAT32_LOWEST], -below[::-1], [0], above]),
            np.concatenate([[padding], low_counts[::-1], [zeros], high_counts]),
            is_fine=not histogram.per_channel,
        )

    @cached_property
    def _moments(self) -> Array:
        terms = self.weights * self.values ** np.arange(3)[:, None]
        return np.concatenate([np.zeros((3, 1)), terms.cumsum(axis=1)], axis=1)

    @property
    def mean(self) -> float:
        return float(self._moments[1, -1] / self.count)

    @property
    def power(self) -> float:
        return float(self._moments[2, -1])

    def moments_below(self, bounds: Any) -> Array:
        """The count, sum and sum of squares of the values below each bound."""
        return np.asarray(self._moments.take(self.values.searchsorted(bounds), axis=1))

    def error_below(self, bounds: Any) -> Array:
        return squared_distance(self.moments_below(bounds), bounds)

    def error_above(self, bounds: Any) -> Array:
        below = self.moments_below(bounds)
        return squared_distance((self._moments[:, -1] - below.T).T, bounds)

    def rounding_error(self, scales: Any, lows: Any, highs: Any) -> Array:
        """Takes the values to spread evenly over each step, except for those that round to zero."""
        near_zero = self.moments_below(scales / 2) - self.moments_below(-scales / 2)
        inside = self.moments_below(highs)[0] - self.moments_below(lows)[0]
        return np.asarray(near_zero[2] + np.maximum(inside - near_zero[0], 0) * scales**2 / 12)

    def quantile(self, share: float) -> float:
        """Interpolates between neighbouring ranks, as `numpy.quantile` does."""
        rank, fraction = divmod(share * (self.count - 1), 1)
        places = self._moments[0, 1:].searchsorted([rank, rank + 1], side="right")
        first, second = self.values[np.minimum(places, len(self.values) - 1)]
        return float(first + fraction * (second - first))

    def stray(self) -> float | None:
        """An extreme that lies alone, far beyond all other values."""
        magnitudes = np.abs(self.values)
        largest = magnitudes.max()
        rest = magnitudes[magnitudes < 0.98 * largest].max(initial=0)  # past the extreme's own bin
        return (
            float(self.values[magnitudes.argmax()]) if 0 < rest < largest / _STRAY_RATIO else None
        )


def squared_distance(moments: Array, point: Any) -> Array:
    return np.asarray(np.maximum(moments[2] - 2 * point * moments[1] + point**2 * moments[0], 0))


def drops_padding(histogram: Histogram, channels: int | slice) -> Any:
    """Whether float32's lowest value occurs, far beyond the other values."""
    paddings, rest = histogram.paddings[channels], histogram.extents[channels].view(np.float32)
    is_far = rest.max(axis=-1) < -FLOAT32_LOWEST / _STRAY_RATIO
    return (paddings > 0) & (paddings < histogram.total) & is_far


def _side(histogram: Histogram, channel: int, sign: int) -> tuple[Array, Array]:
    """One sign's rising magnitudes, and their counts."""
    extent = histogram.extents[channel, sign : sign + 1]
    bins = np.flatnonzero(histogram.counts[channel, sign, : extent[0] >> histogram.shift] > 0)
    counts = np.append(histogram.counts[channel, sign, bins], 0)
    starts = (bins + histogram.floors(extent) + 1) << histogram.shift
    ends = np.minimum(starts + (1 << histogram.shift), extent)
    bits = np.append((starts + ends) // 2, extent).astype(np.int32)
    if len(bins):
        counts[-2] -= 1
    counts[-1] = extent[0] > 0
    return bits.view(np.float32).astype(np.float64), counts
