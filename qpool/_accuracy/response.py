"""An integer output as a function of its window, for one size of window and one channel."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from qpool._accuracy.job import of_channel
from qpool._accuracy.ordered import OrderedWindow
from qpool._accuracy.port import Window
from qpool._descriptions.arguments import Array
from qpool._descriptions.plan import Exact, OrderedSum, Plan, Windows
from qpool._descriptions.tensor import value_range


class Response:
    """For a max or a sum. A total is the window's maximum or sum, as stored."""

    def __init__(self, plan: Plan, window: Window, channel: int) -> None:
        self.plan, self.window = plan, window
        self.limits = value_range(plan.out_dtype)
        if plan.bounds:
            low, high = (int(bound[channel % len(bound)]) for bound in plan.bounds)
            self.limits = low, high
        self._band = max(band for band in plan.bands if band <= channel)
        self._reads_zero = plan.outside == "zero" and not window.is_whole
        self._rule: object
        self.ordered = None
        if isinstance(arithmetic := plan.arithmetic, Exact):
            self._rule = self._quants = (
                *of_channel(arithmetic.quant, channel),
                *of_channel(arithmetic.out_quant, channel),
            )
        elif isinstance(arithmetic, OrderedSum):
            self._rule = arithmetic, arithmetic.weigh_cells and window.is_whole
            self.ordered = OrderedWindow(arithmetic, window, value_range(plan.dtype))
        else:
            self._rule = arithmetic.function, self._band

    @property
    def key(self) -> object:
        """Equal for responses that are the same function."""
        return self._rule, self.window.cells, self.window.divisor, self.limits, self._reads_zero

    def of_windows(self, windows: Array) -> Array:
        """For each row of cells."""
        if self.ordered:
            return np.asarray(
                np.clip(self.ordered.finish(self.ordered.sums(windows)), *self.limits)
            )
        lowest = value_range(self.plan.dtype)[0]
        is_max = self.plan.reduction == "max"
        return self.bounds(windows.max(1, initial=lowest) if is_max else windows.sum(1))[0]

    def bounds(self, totals: Array) -> tuple[Array, Array]:
        """No window with such a total gives less, or more. Only an ordered sum leaves a gap."""
        if self.ordered:
            low, high = self.ordered.bounds(totals)
            return np.clip(low, *self.limits), np.clip(high, *self.limits)
        if self._reads_zero:
            totals = np.maximum(totals, 0)
        if isinstance(self.plan.arithmetic, Exact):
            outputs = self._rounded_once(totals)
        else:
            size = self.window.cells, self.window.divisor
            outputs = self.plan.apply_formula(Windows(totals, *size, self._band))
        outputs = np.clip(outputs, *self.limits).astype(np.int64)
        return outputs, outputs

    def _rounded_once(self, totals: Array) -> Array:
        scale, zero_point, out_scale, out_zero_point = self._quants
        ratio = Fraction(scale) / Fraction(out_scale) / max(self.window.divisor, 1)
        centred = totals - zero_point * (1 if self.plan.reduction == "max" else self.window.cells)
        if max(int(np.abs(centred).max(initial=1)) * ratio.numerator, ratio.denominator) >= 2**61:
            centred = centred.astype(object)
        scaled = centred * ratio.numerator
        whole = scaled // ratio.denominator
        rest = scaled - whole * ratio.denominator
        return np.asarray(whole + (2 * rest + (whole & 1) > ratio.denominator) + out_zero_point)
