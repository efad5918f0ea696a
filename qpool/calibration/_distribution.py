"""One channel's values, and what quantizing them would cost."""

from __future__ import annotations

from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.caching import cached_property
from qpool.calibration._histogram import Histogram

FLOAT32_LOWEST = float(np.finfo(np.float32).min)
# An extreme this many times beyond all other values leaves them no code but zero in 8 bits.
STRAY_RATIO = 512
# Values within this share of an extreme may be the extreme itself, seen at the middle of its bin.
SAME_BIN_SHARE = 0.98
# The mean squared error of rounding values that spread evenly is step**2 / 12.
UNIFORM_ERROR_DIVISOR = 12
_POSITIVE, _NEGATIVE = 0, 1


class Distribution:
    """Rising `values`, with the number of times that each occurs (`weights`).

    `low` and `high` are its range, widened to hold 0. An *error* is a sum of squares. The *moments*
    of some values are their count, their sum and their sum of squares, along an array's first axis.
    """

    def __init__(self, values: Array, weights: Array, *, is_fine: bool = True) -> None:
        occurs = weights > 0
        self.values, self.weights = values[occurs], weights[occurs].astype(np.float64)
        self.is_fine = is_fine  # whether values are located to a fraction of an 8-bit step
        self.low, self.high = min(float(self.values[0]), 0), max(float(self.values[-1]), 0)
        self.count = float(self.weights.sum())

    @classmethod
    def of(cls, histogram: Histogram, channel: int) -> Distribution:
        """One channel of a histogram.

        Each bin's values stand at its middle, and the two extremes where they are. Padding is left
        out where it would swamp the rest.
        """
        above, high_counts = _magnitudes(histogram, channel, _POSITIVE)
        below, low_counts = _magnitudes(histogram, channel, _NEGATIVE)
        padding = histogram.paddings[channel]
        kept = histogram.total - histogram.omitted[channel]
        zeros = kept - padding - high_counts.sum() - low_counts.sum()
        if drops_padding(histogram, channel):
            padding = 0
        return cls(
            np.concatenate([[FLOAT32_LOWEST], -below[::-1], [0], above]),
            np.concatenate([[padding], low_counts[::-1], [zeros], high_counts]),
            is_fine=not histogram.per_channel,
        )

    @cached_property
    def _moments(self) -> Array:
        """Column i has the moments of the first i values."""
        terms = self.weights * self.values ** np.arange(3)[:, None]
        return np.concatenate([np.zeros((3, 1)), terms.cumsum(axis=1)], axis=1)

    @property
    def mean(self) -> float:
        return float(self._moments[1, -1] / self.count)

    @property
    def power(self) -> float:
        """The sum of the squares of all values."""
        return float(self._moments[2, -1])

    def moments_below(self, bounds: Any) -> Array:
        """The moments of the values below each bound."""
        return np.asarray(self._moments.take(self.values.searchsorted(bounds), axis=1))

    def error_below(self, bounds: Any) -> Array:
        """The error of raising every value below each bound to it."""
        return squared_distance(self.moments_below(bounds), bounds)

    def error_above(self, bounds: Any) -> Array:
        """The error of lowering every value above each bound to it."""
        below = self.moments_below(bounds)
        above = (self._moments[:, -1] - below.T).T
        return squared_distance(above, bounds)

    def rounding_error(self, scales: Any, lows: Any, highs: Any) -> Array:
        """The error of rounding the values between `lows` and `highs` to multiples of `scales`.

        They are taken to spread evenly over each step, except for those that round to zero.
        """
        near_zero = self.moments_below(scales / 2) - self.moments_below(-scales / 2)
        zero_count, _, zero_error = near_zero
        inside_count = self.moments_below(highs)[0] - self.moments_below(lows)[0]
        other_count = np.maximum(inside_count - zero_count, 0)
        return np.asarray(zero_error + other_count * scales**2 / UNIFORM_ERROR_DIVISOR)

    def quantile(self, share: float) -> float:
        """The value with this share below it, interpolated as `numpy.quantile` does."""
        rank, fraction = divmod(share * (self.count - 1), 1)
        places = self._moments[0, 1:].searchsorted([rank, rank + 1], side="right")
        first, second = self.values[np.minimum(places, len(self.values) - 1)]
        return float(first + fraction * (second - first))

    def stray(self) -> float | None:
        """An extreme that lies alone, far beyond all other values."""
        magnitudes = np.abs(self.values)
        largest = magnitudes.max()
        rest = magnitudes[magnitudes < SAME_BIN_SHARE * largest].max(initial=0)
        if 0 < rest < largest / STRAY_RATIO:
            return float(self.values[magnitudes.argmax()])
        return None


def squared_distance(moments: Array, point: Any) -> Array:
    """The sum of (value - point)**2 over the values that have these moments."""
    count, total, squares = moments
    return np.asarray(np.maximum(squares - 2 * point * total + point**2 * count, 0))


def drops_padding(histogram: Histogram, channels: int | slice) -> Any:
    """Whether float32's lowest value occurs, far beyond the other values."""
    paddings, rest = histogram.paddings[channels], histogram.extents[channels].view(np.float32)
    is_far = rest.max(axis=-1) < -FLOAT32_LOWEST / STRAY_RATIO
    kept = histogram.total - histogram.omitted[channels]
    return (paddings > 0) & (paddings < kept) & is_far


def _magnitudes(histogram: Histogram, channel: int, sign: int) -> tuple[Array, Array]:
    """One sign's rising magnitudes and their counts: each bin's middle, and last the extreme."""
    shift, all_counts = histogram.shift, histogram.counts[channel, sign]
    extent = histogram.extents[channel, sign]
    bins = np.flatnonzero(all_counts[: extent >> shift] > 0)
    starts = (bins + histogram.floors(extent) + 1) << shift
    ends = np.minimum(starts + (1 << shift), extent)
    bits = np.append((starts + ends) // 2, extent).astype(np.int32)

    counts = all_counts[bins]
    if len(bins):
        counts[-1] -= 1  # the extreme leaves its bin, to stand at its own value
    extreme_count = 1 if extent > 0 else 0
    return bits.view(np.float32).astype(np.float64), np.append(counts, extreme_count)
