"""Chooses the output stages of a plan.

For 8-bit outputs, each fast stage is tried in turn against the plan's own step function, and the
first that agrees on both sides of every step is taken. A table serves where none does.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.arithmetic import Exact, Formula, OrderedSum, RowMajorSum
from qpool._core.float_sums import is_power_of_two, mean_in_float32
from qpool._core.plan import Plan
from qpool._core.tensor import value_range
from qpool._dispatch.stages import (
    DivideStage,
    DoubleLineStage,
    FittedStage,
    FixedLineStage,
    FloatLineStage,
    IdentityStage,
    LookupStage,
    MultiplyHighEvenStage,
    MultiplyHighStage,
    OrderedStage,
    Stage,
    ThresholdStage,
)
from qpool._dispatch.steps import WindowSize, code_of_each_sum, exact_line, step_function
from qpool._native.calls import WIDEST_VECTOR_BYTES
from qpool._native.steps import StepFunction, nearest_floats

# These bound the time and memory that planning takes.
MAX_WINDOW_SIZES = 1 << 13
_MAX_FORMULA_SUMS = 1 << 24
_MAX_BANDS = 256  # a channel's band is stored in a byte
_LARGEST_UINT16 = 2**16 - 1
# Adding this even number keeps any code within 1024..2048, where float32 has only 13 bits of
# fraction. That rounds away the slope's error, and puts ties back on their halves.
_LIFT = 1536
# The slope that moves a tie away from 0, and nothing else across a half.
_JUST_OVER_ONE = 1 + 2**-22


class _Line(NamedTuple):
    """A candidate, with the fields of `DoubleLineStage`."""

    centre: float
    numerator: float
    denominator: float
    bias: float
    zero_point: int


def can_fit(plan: Plan) -> bool:
    """Whether an 8-bit plan's outputs follow from its accumulators, and are quick enough to fit."""
    arithmetic, sizes = plan.arithmetic, math.prod(map(len, plan.window_sizes))
    if sizes > MAX_WINDOW_SIZES:
        return False
    if isinstance(arithmetic, Formula):
        bands, (low, high) = len(plan.bands), plan.sum_range(plan.max_elements)
        sums = sizes * (high - low)  # at most, which nearly always settles it
        if sums * bands > _MAX_FORMULA_SUMS:
            ranges = (plan.sum_range(size.cells) for size in set(window_sizes_of(plan)))
            sums = sum(high - low for low, high in ranges)
        return bands <= _MAX_BANDS and sums * bands <= _MAX_FORMULA_SUMS
    return isinstance(arithmetic, Exact) and all(
        quant is None or quant.axis is None for quant in (arithmetic.quant, arithmetic.out_quant)
    )


def is_mean_in_float32(plan: Plan) -> bool:
    """Whether the plan has the one formula for int32 that the vector loops know."""
    is_known = isinstance(plan.arithmetic, Formula) and plan.arithmetic.function is mean_in_float32
    return is_known and plan.dtype == plan.out_dtype == np.int32 and plan.reduction == "sum"


def stages_for(
    plan: Plan,
    reduction: str,
    sums_in_doubles: bool,
    tries_float32: bool = False,
    tries_fixed_point: bool = False,
) -> list[Stage] | None:
    """One stage for each size of window, or None if no stage reproduces the plan's arithmetic."""
    if reduction in ("max", "indexed"):
        return [IdentityStage()] * math.prod(map(len, plan.window_sizes))
    sizes = window_sizes_of(plan)
    if plan.reduction == "max" and isinstance(plan.arithmetic, Exact):
        # The size has no part in the result, so one stage serves all.
        sizes = [WindowSize(1, 1)] * len(sizes)
    stages = {}
    for size in set(sizes):
        stage = _stage(plan, size, sums_in_doubles, tries_float32, tries_fixed_point)
        if stage is None:
            return None
        stages[size] = stage
    return [stages[size] for size in sizes]


def window_sizes_of(plan: Plan) -> list[WindowSize]:
    """Every combination of the axes' sizes, in the order of a kernel's stages."""
    combined: list[tuple[int, int, tuple[int, ...]]] = [(1, 1, ())]
    for sizes in plan.window_sizes:
        combined = [
            (elements * more_elements, divisor * factor, (*shape, more_elements))
            for elements, divisor, shape in combined
            for more_elements, factor in sizes
        ]
    reads_shape, is_ordered = plan.reads_shape, plan.ordered is not None
    return [
        WindowSize(
            elements, divisor, shape if reads_shape else (), is_ordered and plan.is_whole(shape)
        )
        for elements, divisor, shape in combined
    ]


def _band_of_each_channel(plan: Plan) -> Array:
    """The bands of a pixel's channels, repeated for as far as a vector can read past them."""
    channels = np.arange(plan.pixel_channels + WIDEST_VECTOR_BYTES) % plan.pixel_channels
    return (np.searchsorted(plan.bands, channels, side="right") - 1).astype(np.uint8)


def _stage(
    plan: Plan,
    size: WindowSize,
    sums_in_doubles: bool,
    tries_float32: bool,
    tries_fixed_point: bool,
) -> Stage | None:
    divisor = size.divisor
    if plan.ordered:
        return _ordered_stage(plan.ordered, max(divisor, 1), size.is_whole)
    if plan.dtype.itemsize > 1:
        return DivideStage(max(divisor, 1), is_mean_in_float32(plan))
    by_band = []
    for channel in plan.bands:
        steps = step_function(plan, size, channel)
        if steps is None:
            return None
        by_band.append(steps)
    first, *others = by_band
    if all(other.thresholds == first.thresholds for other in others):
        in_float32 = _fit_in_float32(first, _lines(plan, first, size)) if tries_float32 else None
        if fitted := in_float32 or _fit(plan, first, size, sums_in_doubles, tries_fixed_point):
            return fitted
    elif not plan.channels_last:
        return None  # the loops see a plane as a one-channel image, and cannot tell its band
    bands = _band_of_each_channel(plan)
    if sums_in_doubles:
        return ThresholdStage(np.array([steps.thresholds for steps in by_band], np.float64), bands)
    return LookupStage(np.array([code_of_each_sum(steps) for steps in by_band]), bands)


def _ordered_stage(ordered: OrderedSum, count: int, is_whole: bool) -> OrderedStage:
    rule = ordered if isinstance(ordered, RowMajorSum) else RowMajorSum(**vars(ordered))
    one = np.float32(1)
    weight, divisor, out_scale = one, np.float32(count), np.float32(rule.out_scale)
    if rule.weigh_cells and is_whole:
        weight, divisor = one / divisor, one
    is_exact_step = is_power_of_two(float(divisor))  # so the faster product has the same bits
    multiplies, scales = (
        rule.reciprocals or is_exact_step,
        rule.reciprocals or rule.scale_reciprocal,
    )
    with np.errstate(over="ignore"):
        divisor, out_scale = (
            one / divisor if multiplies else divisor,
            one / out_scale if scales else out_scale,
        )
    half = np.nextafter(np.float32(0.5), np.float32(0)) if rule.is_fused else np.float32(0.5)
    return OrderedStage(
        zero_point=rule.zero_point,
        scale=np.float32(rule.scale),
        weight=one if rule.is_fused else weight,
        fused_weight=weight if rule.is_fused else one,
        divisor=divisor,
        out_scale=out_scale,
        out_zero_point=np.float32(0 if rule.zero_point_last else rule.out_zero_point),
        last_zero_point=rule.out_zero_point if rule.zero_point_last else 0,
        half=half,
        divisor_is_reciprocal=multiplies,
        scale_is_reciprocal=scales,
        ties_away=rule.ties_away,
    )


def _fit(
    plan: Plan,
    steps: StepFunction,
    size: WindowSize,
    sums_in_doubles: bool,
    tries_fixed_point: bool,
) -> FittedStage | None:
    """The fastest stage that gives the step function, if any does."""
    lines = _lines(plan, steps, size)
    if sums_in_doubles:
        return next((DoubleLineStage(*line) for line in lines if steps.is_double_line(*line)), None)
    if fitted := _fit_multiplication(steps, max(size.divisor, 1)):
        return fitted
    if tries_fixed_point and (fields := steps.fixed_line()):
        return FixedLineStage(*fields)
    return _fit_in_float32(steps, lines)


def _fit_multiplication(steps: StepFunction, divisor: int) -> FittedStage | None:
    """Try the usual ways to divide by a multiplication in 16 bits."""
    if steps.top + 2 * divisor > _LARGEST_UINT16:  # a biased accumulator could wrap
        return None
    half = divisor // 2
    rounded_up = min(math.ceil(2**16 / divisor), _LARGEST_UINT16)
    rounded_down = _LARGEST_UINT16 // divisor
    for multiplier in (rounded_down, rounded_up):
        for bias in (0, 1, max(half - 1, 0), half, half + 1):
            if steps.is_multiply_high(bias, multiplier):
                return MultiplyHighStage(bias, multiplier)
        # The second takes ties to odd codes, which an odd zero point needs.
        for parity_bias in (0, divisor):
            if half > 0 and steps.is_multiply_high_even(half - 1, multiplier, parity_bias):
                return MultiplyHighEvenStage(half - 1, multiplier, parity_bias)
    return None


def _fit_in_float32(steps: StepFunction, lines: Iterator[_Line]) -> FloatLineStage | None:
    """Try each line with the three float32 slopes nearest to its own, as it is and then lifted."""
    for centre, numerator, denominator, bias, zero_point in lines:
        for lift, slope in itertools.product((0, _LIFT), nearest_floats(numerator / denominator)):
            if steps.is_float_line(centre, slope, bias + lift, zero_point - lift):
                return FloatLineStage(
                    np.float32(centre),
                    np.float32(slope),
                    np.float32(bias + lift),
                    zero_point - lift,
                )
    return None


def _lines(plan: Plan, steps: StepFunction, size: WindowSize) -> Iterator[_Line]:
    """Straight lines whose rounding may give the steps, the likeliest first."""
    divisor = max(size.divisor, 1)
    if isinstance(plan.arithmetic, Exact):
        line = exact_line(plan, plan.arithmetic, size)
        yield _Line(line.centre, line.scale, divisor * line.out_scale, 0, line.zero_point)
    middle_steps = steps.middle_steps()
    if not middle_steps:
        return
    edge, code = middle_steps[0]
    slope, bias = steps.widest_line(code)
    yield _Line(edge, slope, 1, bias, code)
    # Where ties alternate, no line passes between the steps: it must run through the ties.
    for edge, code in middle_steps:
        for period in {divisor, round(1 / slope) or 1}:
            yield _Line(edge - period / 2, 1, period, 0, code - 1)
            yield _Line(edge + period / 2, 1, period, 0, code)
    # Ties that go away from a stored 0.
    lowest_sum = plan.sum_range(size.cells)[0]
    yield _Line(-lowest_sum, _JUST_OVER_ONE, divisor, 0, -value_range(plan.out_dtype)[0])
