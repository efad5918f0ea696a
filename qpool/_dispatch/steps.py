"""A plan's 8-bit output as a step function of the window's sum.

Here, as in the vector loops, int8 is moved to 0..255: accumulators start at 0, and so do the codes.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.arithmetic import Exact, Formula
from qpool._core.plan import Plan
from qpool._core.tensor import scales_of, value_range, zero_points_of
from qpool._native.calls import CODES
from qpool._native.steps import StepFunction

_SUMS_AT_ONCE = 16_000  # the allocator hands larger temporaries back to the system each time
_PARTS = 16  # into which a round of the search cuts the range that holds a step


class WindowSize(NamedTuple):
    """All that an output stage may depend on. What the plan's arithmetic ignores is left blank."""

    cells: int
    divisor: int
    shape: tuple[int, ...] = ()
    is_whole: bool = False


class ExactLine(NamedTuple):
    """code = nearest_even((total - centre) * scale / (divisor * out_scale)) + zero_point."""

    centre: int
    scale: float
    divisor: int
    out_scale: float
    zero_point: int


def exact_line(plan: Plan, exact: Exact, size: WindowSize) -> ExactLine:
    terms = 1 if plan.reduction == "max" else size.cells
    return ExactLine(
        terms * (zero_points_of(exact.quant)[0] - value_range(plan.dtype)[0]),
        scales_of(exact.quant)[0],
        max(size.divisor, 1),
        scales_of(exact.out_quant)[0],
        zero_points_of(exact.out_quant)[0] - value_range(plan.out_dtype)[0],
    )


def step_function(plan: Plan, size: WindowSize, channel: int) -> StepFunction | None:
    """The plan's output for such windows, or None if it ever falls as the accumulator rises."""
    low, high = plan.sum_range(size.cells)
    if isinstance(plan.arithmetic, Exact):
        return StepFunction.exact(*exact_line(plan, plan.arithmetic, size), high - low)
    never_falls = isinstance(plan.arithmetic, Formula) and plan.arithmetic.never_falls
    if never_falls and high - low > _SUMS_AT_ONCE:
        return StepFunction.of(_searched_thresholds(plan, size, channel).tolist(), high - low)
    codes = _every_value(plan.out_dtype)
    thresholds, last = np.zeros(CODES, np.int64), codes[0]
    for first in range(low, high + 1, _SUMS_AT_ONCE):
        sums = np.arange(first, min(first + _SUMS_AT_ONCE, high + 1))
        outputs = plan.apply_formula_in_place(sums, size.cells, size.divisor, channel, size.shape)
        if outputs[0] < last or np.count_nonzero(outputs[1:] < outputs[:-1]):
            return None
        thresholds += outputs.searchsorted(
            codes
        )  # a threshold is the number of accumulators below it
        last = outputs[-1]
    return StepFunction.of(thresholds.tolist(), high - low)


def _searched_thresholds(plan: Plan, size: WindowSize, channel: int) -> Array:
    """Closes in on all the steps at once. That finds them only if the formula never falls."""
    low, high = plan.sum_range(size.cells)

    def outputs_at(offsets: Array) -> Array:
        sums = np.minimum(offsets + low, high)
        return plan.apply_formula_in_place(sums, size.cells, size.divisor, channel, size.shape)

    codes, width = _every_value(plan.out_dtype), 1
    while width * CODES * _PARTS < high - low:
        width *= _PARTS
    # Each code's threshold lies above its entry in `below`, by `width` at most.
    below = (outputs_at(np.arange(0, high - low + width, width)).searchsorted(codes) - 1) * width
    while width > 1:
        width //= _PARTS
        tried = np.maximum(below[:, None] + np.arange(1, _PARTS) * width, 0)
        is_below = outputs_at(tried.ravel()).reshape(tried.shape) < codes[:, None]
        below += is_below.sum(axis=1) * width
    return np.asarray(np.clip(below + 1, 0, high - low + 1))


@cache
def _every_value(dtype: np.dtype[Any]) -> Array:
    lowest = value_range(dtype)[0]
    return np.arange(lowest, lowest + CODES, dtype=dtype)


def code_of_each_sum(steps: StepFunction) -> Array:
    return np.arange(CODES, dtype=np.uint8).repeat(np.diff([*steps.thresholds, steps.top + 1]))
