"""Where two outputs differ, and by how much."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qpool._core.arguments import Array
from qpool._execution.chain import Chain

# What two sound float kernels may differ by, relative to the same pooling of |x|.
_FLOAT_TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-13}

_QUARTERS = 4
_LARGEST_UNBIASED_MEAN = 0.25
# Ties in windows of two elements are off by just that mean, so one tie more must not tip a quarter.
_ONE_TIE = 0.5


def unequal(a: Array, b: Array) -> Array:
    """Where two arrays differ. A NaN equals a NaN."""
    return np.asarray((a != b) & ~(np.isnan(a) & np.isnan(b)))


def steps_between(y: Array, wanted: Array) -> Array:
    """`y - wanted`, in integers or in units in the last place. A NaN on one side is infinite."""
    with np.errstate(all="ignore"):
        steps = np.subtract(y, wanted, dtype=np.float64)
        if y.dtype.kind == "f":
            steps /= np.spacing(np.maximum(np.abs(y), np.abs(wanted)))
    return np.where(unequal(y, wanted), np.where(np.isnan(steps), np.inf, steps), 0)


def mismatches(
    target: Chain,
    x: Array,
    own: Array,
    other: Array,
    run: Callable[[Array], Array] | None = None,
) -> Array:
    """Where `other` is not `own`, the target's output for `x`. Floats may differ by rounding.

    `run` is what gave `own`, if that is a part of the output only.
    """
    differs = unequal(own, other)
    only_picks_an_element = target.layer.op == "max" and x.dtype == own.dtype
    if own.dtype.kind != "f" or only_picks_an_element:
        return differs
    with np.errstate(all="ignore"):
        magnitude = np.abs(own)
        if x.dtype.kind == "f":  # elements that cancel leave an error as large as they are
            magnitude = np.maximum(magnitude, (run or target.output)(np.abs(x)))
        allowed = _FLOAT_TOLERANCES[own.dtype.name] * magnitude.astype(np.float64)
        allowed = np.where(np.isfinite(allowed), allowed, 0) + np.finfo(own.dtype).tiny
        is_close = np.abs(np.subtract(own, other, dtype=np.float64)) <= allowed
    return np.asarray(differs & ~is_close)


def count_differences(y: Array, wanted: Array) -> Counter[int]:
    """How many of some integers are at each difference from others."""
    differs = np.flatnonzero(y != wanted)
    found = np.subtract(y.take(differs), wanted.take(differs), dtype=np.int64)
    if y.itemsize == wanted.itemsize == 1:  # counting is quicker than sorting
        least = found.min(initial=0)
        counts = np.bincount(found - least)
        steps, counts = np.flatnonzero(counts) + least, counts[counts > 0]
    else:
        steps, counts = np.unique(found, return_counts=True)
    return +Counter(
        {
            0: y.size - int(counts.sum()),
            **dict(zip(steps.tolist(), counts.tolist(), strict=True)),
        }
    )


def shares_of(counts: Counter[int]) -> dict[int, float]:
    """The share of the outputs at each difference, in rising order."""
    return {steps: count / counts.total() for steps, count in sorted(counts.items())}


@dataclass
class Sqnr:
    """Signal and noise, added up a piece at a time. Powers are logarithms, against overflow."""

    log_signal: float = -math.inf
    log_noise: float = -math.inf

    def add(self, other: Sqnr) -> None:
        self.log_signal = float(np.logaddexp(self.log_signal, other.log_signal))
        self.log_noise = float(np.logaddexp(self.log_noise, other.log_noise))

    @property
    def db(self) -> float:
        if self.log_noise == -math.inf:
            return math.inf
        return 10 * (self.log_signal - self.log_noise) / math.log(10)


@np.errstate(all="ignore")
def log_power(values: Array) -> float:
    """The logarithm of the sum of their squares."""
    unit = np.abs(values).max(initial=0)
    relative = np.square(values / unit).sum() if 0 < unit < math.inf else 1
    return float(2 * np.log(unit) + np.log(relative))


class QuarterErrors:
    """One side's errors against the ideal values, summed in each quarter of the output's range."""

    def __init__(self, output_range: tuple[int, int]) -> None:
        lowest, highest = output_range
        quarter = (highest + 1 - lowest) / _QUARTERS
        self._starts = lowest + quarter * np.arange(1, _QUARTERS)  # but for the first
        self._counts, self._least, self._most = np.zeros((3, _QUARTERS))

    def add(self, ideal: Array, low: Array, high: Array) -> None:
        """Count outputs that lie from `low` to `high`. The ideal values must be in rising order."""
        cuts = [0, *ideal.searchsorted(self._starts).tolist(), len(ideal)]
        is_exact = low is high
        for quarter, (start, end) in enumerate(itertools.pairwise(cuts)):
            if start < end:
                wanted, least = ideal[start:end].sum(), low[start:end].sum()
                self._counts[quarter] += end - start
                self._least[quarter] += least - wanted
                self._most[quarter] += (least if is_exact else high[start:end].sum()) - wanted

    @property
    def mean(self) -> float:
        """The mean error in all the quarters, taking the middle of each output's bounds."""
        return float((self._least + self._most).sum() / 2 / max(self._counts.sum(), 1))

    @property
    def is_biased(self) -> bool:
        return bool(np.any((self._least > self._allowed) | (self._most < -self._allowed)))

    @property
    def may_be_biased(self) -> bool:
        return bool(np.any((self._most > self._allowed) | (self._least < -self._allowed)))

    @property
    def _allowed(self) -> Array:
        return np.asarray(self._counts * _LARGEST_UNBIASED_MEAN + _ONE_TIE)
