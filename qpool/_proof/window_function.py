"""An integer output as a function of its window, for one size of window and one channel."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from qpool._converting.windows import OutputWindow
from qpool._core.arguments import Array
from qpool._core.arithmetic import (
    CellFormula,
    Cells,
    Exact,
    Formula,
    OrderedSum,
    UnorderedSum,
    Windows,
)
from qpool._core.plan import Plan
from qpool._core.tensor import QuantParams, scales_of, value_range, zero_points_of
from qpool._proof.ordered import OrderedWindow

_INT64_HEADROOM = 2**61  # products below this can be doubled in int64


def of_channel(quant: QuantParams | None, channel: int) -> tuple[float, int]:
    """One channel's scale and zero point."""
    scales, zero_points = scales_of(quant), zero_points_of(quant)
    return scales[channel % len(scales)], zero_points[channel % len(zero_points)]


class WindowFunction:
    """What a plan outputs for a window's total: the maximum or the sum of its stored cells."""

    def __init__(self, plan: Plan, window: OutputWindow, channel: int) -> None:
        self.plan, self.window = plan, window
        self.limits = value_range(plan.out_dtype)
        if plan.bounds:
            low, high = (int(bound[channel % len(bound)]) for bound in plan.bounds)
            self.limits = low, high
        self._band = max(band for band in plan.bands if band <= channel)
        self._reads_zero = plan.outside == "zero" and not window.is_whole
        self._case: object
        self.ordered = None
        if isinstance(arithmetic := plan.arithmetic, Exact):
            self._case = self._quants = (
                *of_channel(arithmetic.quant, channel),
                *of_channel(arithmetic.out_quant, channel),
            )
        elif isinstance(arithmetic, OrderedSum):
            self._case = arithmetic.weigh_cells and window.is_whole
            self.ordered = OrderedWindow(arithmetic, window, value_range(plan.dtype))
        elif isinstance(arithmetic, CellFormula):
            self._case = self._band, self._shape, window.is_whole
        else:
            self._case = (self._band, self._shape) if plan.reads_shape else self._band

    @property
    def depends_on_cells(self) -> bool:
        """Whether two windows with the same total can give different outputs."""
        return isinstance(self.plan.arithmetic, OrderedSum | CellFormula)

    @property
    def is_exact(self) -> bool:
        """False if only its bounds can be trusted."""
        arithmetic = self.plan.arithmetic
        return arithmetic.is_exact if isinstance(arithmetic, CellFormula) else True

    @property
    def neutral_cell(self) -> int | None:
        """For a sum in an unknown order, the cell that adds nothing to it."""
        arithmetic = self.plan.arithmetic
        if not isinstance(arithmetic, UnorderedSum):
            return None
        return arithmetic.zero_points[self._band % len(arithmetic.zero_points)]

    @property
    def _shape(self) -> tuple[int, ...]:
        """The window's cells along the plan's axes, of which converting may have added one."""
        sizes = (1, *map(len, self.window.taps))
        return sizes[-len(self.plan.axes) :]

    @property
    def key(self) -> object:
        """Equal for the windows and channels that one plan treats alike."""
        return self._case, self.window.cells, self.window.divisor, self.limits, self._reads_zero

    @property
    def rule(self) -> object:
        """Equal, along with `key`, for two plans' functions that are the same function."""
        arithmetic = self.plan.arithmetic
        if isinstance(arithmetic, Formula | CellFormula):
            return type(arithmetic), arithmetic.function
        return Exact if isinstance(arithmetic, Exact) else arithmetic

    def of_windows(self, windows: Array) -> Array:
        """The output for each row of cells."""
        if self.ordered:
            return np.asarray(
                np.clip(self.ordered.finish(self.ordered.sums(windows)), *self.limits)
            )
        if isinstance(self.plan.arithmetic, CellFormula):
            outputs = self.plan.apply_cell_formula(self._as_cells(windows))
            return np.clip(outputs.astype(np.int64), *self.limits)
        outputs, _ = self.bounds(self._totals_of(windows))
        return outputs

    def bounds_of_windows(self, windows: Array) -> tuple[Array, Array]:
        """The least and the greatest output that the runtime may give for each row of cells."""
        outputs, arithmetic = self.of_windows(windows), self.plan.arithmetic
        if self.is_exact:
            return outputs, outputs
        low, high = self.bounds(self._totals_of(windows))
        if not isinstance(arithmetic, UnorderedSum):
            return low, high
        is_certain = arithmetic.is_certain(self._as_cells(windows))
        return np.where(is_certain, outputs, low), np.where(is_certain, outputs, high)

    def _as_cells(self, windows: Array) -> Cells:
        return Cells(windows, self._shape, self.window.divisor, self._band, self.window.is_whole)

    def _totals_of(self, windows: Array) -> Array:
        if self.plan.reduction != "max":
            return np.asarray(windows.sum(axis=1))
        lowest, _ = value_range(self.plan.dtype)
        return np.asarray(windows.max(axis=1, initial=lowest))

    def bounds(self, totals: Array) -> tuple[Array, Array]:
        """The least and the greatest output for each total. They differ only if cells matter."""
        if self.ordered:
            low, high = self.ordered.bounds(totals)
            return np.clip(low, *self.limits), np.clip(high, *self.limits)
        if isinstance(self.plan.arithmetic, CellFormula):
            return self._stated_bounds(self.plan.arithmetic, totals)
        if self._reads_zero:
            totals = np.maximum(totals, 0)
        if isinstance(self.plan.arithmetic, Exact):
            outputs = self._rounded_once(totals)
        else:
            size = self.window.cells, self.window.divisor
            outputs = self.plan.apply_formula(Windows(totals, *size, self._band, self._shape))
        outputs = np.clip(outputs, *self.limits).astype(np.int64)
        return outputs, outputs

    def _stated_bounds(self, formula: CellFormula, totals: Array) -> tuple[Array, Array]:
        """What the runtime vouches for. Without a word from it, or for a NaN, any output."""
        low = high = np.full(totals.shape, np.nan)
        if formula.bounds:
            size = self.window.cells, self.window.divisor
            low, high = formula.bounds(Windows(totals.copy(), *size, self._band))
        least, most = np.array(self.limits, np.float64)
        return np.minimum(np.fmax(low, least), most), np.maximum(np.fmin(high, most), least)

    def _rounded_once(self, totals: Array) -> Array:
        scale, zero_point, out_scale, out_zero_point = self._quants
        ratio = Fraction(scale) / Fraction(out_scale) / max(self.window.divisor, 1)
        centred = totals - zero_point * (1 if self.plan.reduction == "max" else self.window.cells)
        largest = int(np.abs(centred).max(initial=1)) * ratio.numerator
        if max(largest, ratio.denominator) >= _INT64_HEADROOM:
            centred = centred.astype(object)
        scaled = centred * ratio.numerator
        whole = scaled // ratio.denominator
        twice_rest = 2 * (scaled - whole * ratio.denominator)
        is_tie_from_odd = (twice_rest == ratio.denominator) & (whole % 2 == 1)
        rounds_up = (twice_rest > ratio.denominator) | is_tie_from_odd
        return np.asarray(np.where(rounds_up, whole + 1, whole) + out_zero_point)
