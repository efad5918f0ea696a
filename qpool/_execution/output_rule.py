"""What a plan outputs for one size of window in one channel, evaluated in NumPy."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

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
from qpool._core.errors import NotModelledError
from qpool._core.float_sums import is_power_of_two, sum_bounds
from qpool._core.plan import Plan
from qpool._core.tensor import of_channel, value_range

Range = tuple[Array, Array]  # the least and the greatest; one array twice where nothing is open

_INT64_HEADROOM = 2**61  # products below this can be doubled in int64
_INT32_TOP = 2**31 - 128  # the largest float32 that an int32 holds
_LEAST_SAFE_SCALE = 1e-20  # above it, no weighted element and no quotient leaves float32's range
_ONE = np.float32(1)


class OutputRule:
    """An output as a function of its window, or of the accumulator: the window's sum or maximum."""

    def __init__(
        self,
        plan: Plan,
        shape: tuple[int, ...],
        divisor: int,
        is_whole: bool,
        channel: int,
        skipped: tuple[int, ...] = (),
    ) -> None:
        self.plan, self.is_whole, self.divisor = plan, is_whole, divisor
        self.cells = int(np.prod(shape, dtype=object))
        self.limits = channel_limits(plan.bounds, plan.out_dtype, channel)
        self._shape = (1, *shape)[-len(plan.axes) :]  # converting may have added an axis
        self._skipped = (0, *skipped)[-len(plan.axes) :] if plan.reads_skipped else ()
        self._channel = channel
        self._band = max(band for band in plan.bands if band <= channel)
        self._reads_zero = plan.outside == "zero" and not is_whole

    @property
    def key(self) -> object:
        """Equal for the windows and channels that one plan treats alike."""
        arithmetic = self.plan.arithmetic
        case: object
        if isinstance(arithmetic, Exact):
            case = self._quants(arithmetic)
        elif isinstance(arithmetic, OrderedSum):
            case = arithmetic.weigh_cells and self.is_whole
        elif isinstance(arithmetic, CellFormula):
            case = self._band, self._shape, self.is_whole, self._skipped
        else:
            case = (self._band, self._shape) if self.plan.reads_shape else self._band
        return case, self.cells, self.divisor, self.limits, self._reads_zero

    @property
    def identity(self) -> object:
        """Equal for two plans' rules that are the same function."""
        arithmetic = self.plan.arithmetic
        if isinstance(arithmetic, Formula | CellFormula):
            return self.key, type(arithmetic), arithmetic.function
        return self.key, Exact if isinstance(arithmetic, Exact) else arithmetic

    def bounds(self, sums: Array) -> Range:
        """The outputs that each accumulator allows. Several only if the elements matter."""
        arithmetic = self.plan.arithmetic
        if isinstance(arithmetic, OrderedSum):
            return self._clamped(*self._ordered_bounds(arithmetic, sums))
        if isinstance(arithmetic, CellFormula):  # without a word from the runtime, any output
            windows = Windows(sums.copy(), self.cells, self.divisor, self._band)
            stated = arithmetic.bounds(windows) if arithmetic.bounds else (sums * np.nan,) * 2
            return self._clamped(*stated)
        if self._reads_zero:
            sums = np.maximum(sums, 0)
        if isinstance(arithmetic, Exact):
            outputs = self._rounded_once(arithmetic, sums)
        else:
            windows = Windows(sums, self.cells, self.divisor, self._band, self._shape)
            outputs = self.plan.apply_formula(windows)
        outputs = np.clip(outputs, *self.limits).astype(np.int64)
        return outputs, outputs

    def of_windows(self, rows: Array) -> Range:
        """The outputs that each row of elements allows."""
        arithmetic = self.plan.arithmetic
        if isinstance(arithmetic, OrderedSum):
            outputs = self.finish_ordered(arithmetic, self.ordered_sums(arithmetic, rows))
        elif isinstance(arithmetic, CellFormula):
            elements = Cells(
                rows, self._shape, self.divisor, self._band, self.is_whole, self._skipped
            )
            outputs = self.plan.apply_cell_formula(elements)
        elif self.plan.reduction == "max":
            return self.bounds(rows.max(axis=1, initial=value_range(self.plan.dtype)[0]))
        else:
            return self.bounds(rows.sum(axis=1))
        outputs = np.clip(outputs, *self.limits).astype(np.int64)
        if isinstance(arithmetic, OrderedSum) or arithmetic.is_exact:
            return outputs, outputs
        low, high = self.bounds(rows.sum(axis=1))
        if not isinstance(arithmetic, UnorderedSum):
            return low, high
        # Adding 0 rounds nothing, and two terms have one sum in any order.
        zero_point = arithmetic.zero_points[self._channel % len(arithmetic.zero_points)]
        is_certain = np.count_nonzero(rows != zero_point, axis=1) <= 2
        return np.where(is_certain, outputs, low), np.where(is_certain, outputs, high)

    def _clamped(self, low: Any, high: Any) -> Range:
        """A bound that is NaN allows any output."""
        least, most = np.array(self.limits, np.float64)
        low, high = np.minimum(np.fmax(low, least), most), np.maximum(np.fmin(high, most), least)
        return low.astype(np.int64), high.astype(np.int64)

    def _quants(self, exact: Exact) -> tuple[float, int, float, int]:
        return *of_channel(exact.quant, self._channel), *of_channel(exact.out_quant, self._channel)

    def _rounded_once(self, exact: Exact, sums: Array) -> Array:
        scale, zero_point, out_scale, out_zero_point = self._quants(exact)
        ratio = Fraction(scale) / Fraction(out_scale) / max(self.divisor, 1)
        centred = sums - zero_point * (1 if self.plan.reduction == "max" else self.cells)
        largest = int(np.abs(centred).max(initial=1)) * ratio.numerator
        if max(largest, ratio.denominator) >= _INT64_HEADROOM:
            centred = centred.astype(object)
        scaled = centred * ratio.numerator
        whole = scaled // ratio.denominator
        twice_rest = 2 * (scaled - whole * ratio.denominator)
        is_tie_from_odd = (twice_rest == ratio.denominator) & (whole % 2 == 1)
        rounds_up = (twice_rest > ratio.denominator) | is_tie_from_odd
        return np.asarray(np.where(rounds_up, whole + 1, whole) + out_zero_point)

    def weight(self, ordered: OrderedSum) -> Any:
        """What each element of an `OrderedSum` is multiplied by."""
        is_weighted = ordered.weigh_cells and self.is_whole
        return _ONE / np.float32(max(self.divisor, 1)) if is_weighted else _ONE

    def ordered_terms(self, ordered: OrderedSum, values: Array) -> Array:
        centred = (values - ordered.zero_point).astype(np.float32)
        return np.asarray(centred * np.float32(ordered.scale) * self.weight(ordered))

    def ordered_sums(self, ordered: OrderedSum, rows: Array) -> Array:
        """The float32 sum of each row of elements, added from left to right."""
        terms = np.pad(self.ordered_terms(ordered, rows), ((0, 0), (1, 0)))
        return np.asarray(terms.cumsum(axis=1, dtype=np.float32)[:, -1])

    def finish_ordered(self, ordered: OrderedSum, sums: Array) -> Array:
        """The output for each float32 sum, as a whole float64 that is not yet saturated."""
        is_weighted = ordered.weigh_cells and self.is_whole
        divisor = _ONE if is_weighted else np.float32(max(self.divisor, 1))
        out_scale = np.float32(ordered.out_scale)
        if ordered.reciprocals:
            values = sums * (_ONE / divisor) * (_ONE / out_scale)
        else:
            values = sums / divisor / out_scale
        values = values + np.float32(ordered.out_zero_point)
        if ordered.ties_away:
            values = np.trunc(values + np.copysign(np.float32(0.5), values))
        values = np.fmax(np.rint(values), -np.inf)  # a NaN goes to the lower limit
        return np.asarray(np.minimum(values, _INT32_TOP), np.float64)

    def is_bounded(self, ordered: OrderedSum) -> bool:
        """Whether no float of an `OrderedSum` overflows, so that every step keeps order."""
        return not np.isnan(self._ordered_bounds(ordered, np.zeros(1, np.int64))).any()

    def _ordered_bounds(self, ordered: OrderedSum, sums: Array) -> Range:
        scale, weight = float(np.float32(ordered.scale)), self.weight(ordered)
        # Weighting rounds each term once more, and the bound is rounded before it is weighted.
        extra_roundings = 0 if is_power_of_two(weight) else 2
        windows = Windows(sums, self.cells, self.divisor, 0)
        low, high = sum_bounds(self.plan.dtype, scale, ordered.zero_point, windows, extra_roundings)
        is_safe = min(scale if weight != 1 else 1, ordered.out_scale) > _LEAST_SAFE_SCALE
        if not (is_safe and np.isfinite(low).all()):
            return (sums * np.nan,) * 2
        return self.finish_ordered(ordered, low * weight), self.finish_ordered(
            ordered, high * weight
        )


def refusing_doubt(plan: Plan, name: str) -> Plan:
    """The plan, with an error in place of any output that its bounds leave open."""
    arithmetic = plan.arithmetic
    if not isinstance(arithmetic, CellFormula) or arithmetic.is_exact:
        return plan

    def if_certain(cells: Cells) -> Any:
        window = cells.shape, cells.divisor, cells.is_whole
        rule = OutputRule(plan, *window, cells.channel, cells.skipped)
        if not np.array_equal(*rule.of_windows(cells.values.astype(np.int64))):
            raise NotModelledError(
                f"{name}'s order of addition is not known, and decides some outputs of this input"
            )
        return arithmetic.function(cells)

    return replace(plan, arithmetic=replace(arithmetic, function=if_certain))


def channel_limits(bounds: Range | None, dtype: np.dtype[Any], channel: int) -> tuple[int, int]:
    """The stored outputs that an activation's bounds, or else the dtype, allow in one channel."""
    if bounds is None:
        return value_range(dtype)
    return int(bounds[0][channel % len(bounds[0])]), int(bounds[1][channel % len(bounds[1])])
