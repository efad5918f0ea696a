"""What an `OrderedSum` can give for a window's total, over all the ways to make up that total.

Float addition and every later step keep order. So the least and the greatest float sum decide.
"""

from __future__ import annotations

import numpy as np

from qpool._accuracy.port import Window
from qpool._descriptions.arguments import Array
from qpool._descriptions.plan import OrderedSum

_ONE, _ROUNDOFF = np.float32(1), 2.0**-24


class OrderedWindow:
    """Its results are whole numbers in float64, before saturation."""

    def __init__(self, ordered: OrderedSum, window: Window, limits: tuple[int, int]) -> None:
        self._ordered, self._cells, (self._low, self._high) = ordered, window.cells, limits
        self._weight, self._divisor = _ONE, np.float32(max(window.divisor, 1))
        if ordered.weigh_cells and window.is_whole:
            self._weight, self._divisor = _ONE / self._divisor, _ONE

    def sums(self, windows: Array) -> Array:
        """For each row of cells."""
        terms = np.pad(self._terms(windows), ((0, 0), (1, 0)))
        return np.asarray(terms.cumsum(axis=1, dtype=np.float32)[:, -1])

    def is_true_sum(self, added: float, total: int) -> bool:
        """Whether no term or addition was rounded."""
        centred = total - self._cells * self._ordered.zero_point
        return float(added) == centred * float(np.float32(self._ordered.scale)) * float(
            self._weight
        )

    def finish(self, sums: Array) -> Array:
        ordered, out_scale = self._ordered, np.float32(self._ordered.out_scale)
        if ordered.reciprocals:
            values = sums * (_ONE / self._divisor) * (_ONE / out_scale)
        else:
            values = sums / self._divisor / out_scale
        values = values + np.float32(ordered.out_zero_point)
        if ordered.ties_away:
            values = np.trunc(values + np.copysign(np.float32(0.5), values))
        return np.asarray(np.minimum(np.fmax(np.rint(values), -np.inf), 2**31 - 128), np.float64)

    def bounds(self, totals: Array) -> tuple[Array, Array]:
        """By the standard bound on a running sum's error."""
        cells, zero_point = self._cells, self._ordered.zero_point
        scale, weight = float(np.float32(self._ordered.scale)), float(self._weight)
        largest = max(self._high - zero_point, zero_point - self._low)
        if not cells * largest * scale < 1e38 or cells > 2**20 or self._ordered.out_scale < 1e-38:
            return np.full(totals.shape, -np.inf), np.full(totals.shape, np.inf)
        # Three roundings make a term, and the k-th addition rounds a sum of k terms.
        roundings = 3 * cells + cells * (cells + 1) / 2
        error = 1.1 * roundings * _ROUNDOFF * largest * scale * weight + cells * 2.0**-148
        numerator = scale.as_integer_ratio()[0]
        if weight == 1 and numerator // (numerator & -numerator) * largest * cells <= 2**24:
            error = 0  # every partial sum is a float32
        sums = (totals - cells * zero_point) * scale * weight
        low, high = ((sums + side * error).astype(np.float32) for side in (-1, 1))
        return self.finish(low), self.finish(high)

    def extreme_windows(self, totals: Array) -> list[Array]:
        """For each total, the cells with the least float sum, and those with the greatest."""
        terms = self._terms(np.arange(self._low, self._high + 1))
        rises = totals - self._cells * self._low
        return [self._low + _greatest(side * terms, self._cells, rises) for side in (-_ONE, _ONE)]

    def _terms(self, cells: Array) -> Array:
        centred = (cells - self._ordered.zero_point).astype(np.float32)
        return np.asarray(centred * np.float32(self._ordered.scale) * self._weight)


def _greatest(terms: Array, cells: int, totals: Array) -> Array:
    """`best[k][t]` is the greatest float sum of `k` terms whose indices add up to `t`."""
    best = [np.zeros(1, np.float32)]
    for _ in range(cells - 1):
        before, after = best[-1], np.full(len(best[-1]) + len(terms) - 1, -np.inf, np.float32)
        for index, term in enumerate(terms):
            reached = after[index : index + len(before)]
            np.maximum(reached, before + term, out=reached)
        best.append(after)
    chosen: list[Array] = []
    for before in reversed(best):
        rests = totals[:, None] - np.arange(len(terms))
        sums = before.take(rests, mode="clip") + terms
        chosen.insert(
            0, np.where((rests >= 0) & (rests < len(before)), sums, -np.inf).argmax(axis=1)
        )
        totals = totals - chosen[0]
    return np.stack(chosen, axis=1)
