"""What an `OrderedSum` can give for a window's total, over all the ways to make up that total.

Float addition and every later step keep order. So the least and the greatest float sum decide.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from qpool._converting.windows import OutputWindow
from qpool._core.arguments import Array
from qpool._core.arithmetic import OrderedSum
from qpool._core.float32_errors import (
    EXACT_INTEGERS,
    MARGIN,
    ROUNDOFF,
    SAFE_CELLS,
    SAFE_MAGNITUDE,
)

_ONE = np.float32(1)
_UNDERFLOW_ERROR = 2.0**-148  # the absolute error of a term that is subnormal
_INT32_TOP = 2**31 - 128  # the largest float32 that an int32 holds
_SAFE_SCALE = 1e-38  # the error bound holds for no smaller one


class OrderedWindow:
    """An `OrderedSum` over one size of window. Results are whole float64s, not yet saturated."""

    def __init__(self, ordered: OrderedSum, window: OutputWindow, limits: tuple[int, int]) -> None:
        self._ordered, self._cells = ordered, window.cells
        self._low, self._high = limits
        self._weight, self._divisor = _ONE, np.float32(max(window.divisor, 1))
        if ordered.weigh_cells and window.is_whole:
            self._weight, self._divisor = _ONE / self._divisor, _ONE

    def sums(self, windows: Array) -> Array:
        """The float32 sum of each row of cells, added from left to right."""
        terms = np.pad(self._terms(windows), ((0, 0), (1, 0)))
        return np.asarray(terms.cumsum(axis=1, dtype=np.float32)[:, -1])

    def is_true_sum(self, added: float, total: int) -> bool:
        """Whether no term or addition was rounded."""
        centred = total - self._cells * self._ordered.zero_point
        scale = float(np.float32(self._ordered.scale))
        return float(added) == centred * scale * float(self._weight)

    def finish(self, sums: Array) -> Array:
        """The output for each float32 sum."""
        ordered, out_scale = self._ordered, np.float32(self._ordered.out_scale)
        if ordered.reciprocals:
            values = sums * (_ONE / self._divisor) * (_ONE / out_scale)
        else:
            values = sums / self._divisor / out_scale
        values = values + np.float32(ordered.out_zero_point)
        if ordered.ties_away:
            values = np.trunc(values + np.copysign(np.float32(0.5), values))
        values = np.fmax(np.rint(values), -np.inf)  # a NaN goes to the lower limit
        return np.asarray(np.minimum(values, _INT32_TOP), np.float64)

    def bounds(self, totals: Array) -> tuple[Array, Array]:
        """The least and the greatest output for each total, by a running sum's error bound."""
        cells, zero_point = self._cells, self._ordered.zero_point
        scale, weight = float(np.float32(self._ordered.scale)), float(self._weight)
        largest = max(self._high - zero_point, zero_point - self._low)
        is_safe = cells * largest * scale < SAFE_MAGNITUDE and cells <= SAFE_CELLS
        if not is_safe or self._ordered.out_scale < _SAFE_SCALE:
            return np.full(totals.shape, -np.inf), np.full(totals.shape, np.inf)
        # Three roundings make a term, and the k-th addition rounds a sum of k terms.
        roundings = 3 * cells + cells * (cells + 1) / 2
        error = MARGIN * roundings * ROUNDOFF * largest * scale * weight + cells * _UNDERFLOW_ERROR
        if weight == 1 and _odd_significand(scale) * largest * cells <= EXACT_INTEGERS:
            error = 0  # every partial sum is a float32
        sums = (totals - cells * zero_point) * scale * weight
        low, high = (sums - error).astype(np.float32), (sums + error).astype(np.float32)
        return self.finish(low), self.finish(high)

    def extreme_windows(self, totals: Array) -> list[Array]:
        """For each total, the cells with the least float sum, and those with the greatest."""
        terms = self._terms(np.arange(self._low, self._high + 1))
        rises = totals - self._cells * self._low
        return [self._low + _greatest(side * terms, self._cells, rises) for side in (-_ONE, _ONE)]

    def _terms(self, cells: Array) -> Array:
        centred = (cells - self._ordered.zero_point).astype(np.float32)
        return np.asarray(centred * np.float32(self._ordered.scale) * self._weight)


def _odd_significand(value: float) -> int:
    """The odd integer that a power of two turns into `value`."""
    numerator, _ = value.as_integer_ratio()
    lowest_bit = numerator & -numerator
    return numerator // lowest_bit


@lru_cache(maxsize=4)  # both extremes of two sides, which no output scale changes
def _greatest_sums(term_bytes: bytes, cells: int) -> list[Array]:
    """Entry [k][t] is the greatest float sum of k terms whose indices add up to t."""
    terms = np.frombuffer(term_bytes, np.float32)
    best = [np.zeros(1, np.float32)]
    for _ in range(cells - 1):
        before, after = best[-1], np.full(len(best[-1]) + len(terms) - 1, -np.inf, np.float32)
        for index, term in enumerate(terms):
            reached = after[index : index + len(before)]
            np.maximum(reached, before + term, out=reached)
        best.append(after)
    return best


def _greatest(terms: Array, cells: int, totals: Array) -> Array:
    """For each total, the `cells` indices into `terms` that add up to it with the greatest sum."""
    best = _greatest_sums(terms.tobytes(), cells)
    chosen: list[Array] = []
    for before in reversed(best):
        rests = totals[:, None] - np.arange(len(terms))
        sums = before.take(rests, mode="clip") + terms
        is_reachable = (rests >= 0) & (rests < len(before))
        chosen.insert(0, np.where(is_reachable, sums, -np.inf).argmax(axis=1))
        totals = totals - chosen[0]
    return np.stack(chosen, axis=1)
