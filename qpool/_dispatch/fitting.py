"""Chooses the output stages of a plan.

For 8-bit outputs, each fast stage is tried in turn against the plan's own step function, and the
first that agrees on both sides of every step is taken. A table serves where none does.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from qpool._descriptions.arguments import Array
from qpool._descriptions.arithmetic import Exact, OrderedSum
from qpool._descriptions.geometry import Ints
from qpool._descriptions.plan import Plan
from qpool._descriptions.tensor import scales_of, value_range, zero_points_of
from qpool._dispatch.stages import (
    DivideStage,
    DoubleLineStage,
    FittedStage,
    FloatLineStage,
    IdentityStage,
    LookupStage,
    MultiplyHighEvenStage,
    MultiplyHighStage,
    OrderedStage,
    Stage,
    ThresholdStage,
)
from qpool._dispatch.steps import StepFunction, WindowSize, step_function
from qpool._kernels import WIDEST_VECTOR_BYTES

_LARGEST_UINT16 = 2**16 - 1
# Adding this even number keeps any code within 1024..2048, where float32 has only 13 bits of
# fraction. That rounds away the slope's error, and puts ties back on their halves.
_LIFT = 1536
# The slope that moves a tie away from 0, and nothing else across a half.
_JUST_OVER_ONE = 1 + 2**-22
# The search for a slope tries this many at a time, and closes in this many times.
_GRID_POINTS, _GRID_ROUNDS = 17, 6


def stages_for(plan: Plan, reduction: str, totals_in_doubles: bool) -> list[Stage] | None:
    """One stage for each size of window, or None if no stage reproduces the plan's arithmetic."""
    sizes = [_window_size(plan, group) for group in itertools.product(*plan.window_sizes)]
    if reduction in ("max", "indexed"):
        return [IdentityStage()] * len(sizes)
    if plan.reduction == "max" and isinstance(plan.arithmetic, Exact):
        # The size has no part in the result, so one stage serves all.
        sizes = [WindowSize(1, 1)] * len(sizes)
    bands = _band_of_each_channel(plan)
    stages = {}
    for size in set(sizes):
        stage = _stage(plan, size, bands, totals_in_doubles)
        if stage is None:
            return None
        stages[size] = stage
    return [stages[size] for size in sizes]


def _window_size(plan: Plan, along_axes: tuple[tuple[int, int], ...]) -> WindowSize:
    shape, divisors = zip(*along_axes, strict=True)
    return WindowSize(
        cells=math.prod(shape),
        divisor=math.prod(divisors),
        shape=shape if plan.reads_shape else (),
        is_whole=isinstance(plan.arithmetic, OrderedSum) and plan.is_whole(shape),
    )


def _band_of_each_channel(plan: Plan) -> Array:
    """The bands of a pixel's channels, repeated for as far as a vector can read past them."""
    channels = np.arange(plan.pixel_channels + WIDEST_VECTOR_BYTES) % plan.pixel_channels
    return (np.searchsorted(plan.bands, channels, side="right") - 1).astype(np.uint8)


def _stage(plan: Plan, size: WindowSize, bands: Array, totals_in_doubles: bool) -> Stage | None:
    cells, divisor = size.cells, size.divisor
    if isinstance(plan.arithmetic, OrderedSum):
        return _ordered_stage(plan.arithmetic, max(divisor, 1), size.is_whole)
    if plan.dtype.itemsize > 1:
        return DivideStage(max(divisor, 1))
    by_band = []
    for channel in plan.bands:
        steps = step_function(plan, size, channel)
        if steps is None:
            return None
        by_band.append(steps)
    first = by_band[0]
    if all(np.array_equal(other.thresholds, first.thresholds) for other in by_band):
        if fitted := _fit(plan, first, cells, max(divisor, 1), totals_in_doubles):
            return fitted
    elif not plan.channels_last:
        return None  # the loops see a plane as a one-channel image, and cannot tell its band
    if totals_in_doubles:
        return ThresholdStage(np.array([steps.thresholds for steps in by_band], np.float64), bands)
    totals = np.arange(first.top + 1)
    return LookupStage(np.array([steps.at(totals) for steps in by_band], np.uint8), bands)


def _ordered_stage(ordered: OrderedSum, count: int, is_whole: bool) -> OrderedStage:
    one = np.float32(1)
    weight, divisor, out_scale = one, np.float32(count), np.float32(ordered.out_scale)
    if ordered.weigh_cells and is_whole:
        weight, divisor = one / divisor, one
    if ordered.reciprocals:
        with np.errstate(over="ignore"):
            divisor, out_scale = one / divisor, one / out_scale
    return OrderedStage(
        zero_point=ordered.zero_point,
        scale=np.float32(ordered.scale),
        weight=weight,
        divisor=divisor,
        out_scale=out_scale,
        out_zero_point=np.float32(ordered.out_zero_point),
        reciprocals=ordered.reciprocals,
        ties_away=ordered.ties_away,
    )


def _fit(
    plan: Plan, steps: StepFunction, cells: int, divisor: int, totals_in_doubles: bool
) -> FittedStage | None:
    """The fastest stage that gives the step function, if any does."""
    totals = steps.corners()
    wanted = steps.at(totals)
    lines = _lines(plan, steps, cells, divisor)
    candidates: Iterator[FittedStage] = lines
    if not totals_in_doubles:
        candidates = itertools.chain(_multiplications(steps.top, divisor), _in_float32(lines))
    with np.errstate(all="ignore"):
        for stage in candidates:
            codes = stage.codes_at(totals)
            if codes is not None and np.array_equal(codes, wanted):
                return stage
    return None


def _multiplications(top: int, divisor: int) -> Iterator[FittedStage]:
    """The usual ways to divide totals of up to `top` by a multiplication in 16 bits."""
    if top + 2 * divisor > _LARGEST_UINT16:  # a biased total could wrap
        return
    half = divisor // 2
    rounded_up = min(math.ceil(2**16 / divisor), _LARGEST_UINT16)
    rounded_down = _LARGEST_UINT16 // divisor
    for multiplier in sorted({rounded_up, rounded_down}):
        for bias in sorted({half, half + 1, max(half - 1, 0), 0, 1}):
            yield MultiplyHighStage(bias, multiplier)
        if half > 0:
            # The second takes ties to odd codes, which an odd zero point needs.
            yield MultiplyHighEvenStage(half - 1, multiplier, parity_bias=0)
            yield MultiplyHighEvenStage(half - 1, multiplier, parity_bias=divisor)


def _in_float32(lines: Iterator[DoubleLineStage]) -> Iterator[FittedStage]:
    """Each line with the three float32 slopes nearest to its own, as it is and then lifted."""
    for line in lines:
        nearest = np.float32(line.numerator / line.denominator)
        slopes = (nearest, *np.nextafter(nearest, np.array([np.inf, 0], np.float32)))
        for lift, slope in itertools.product((0, _LIFT), slopes):
            bias = np.float32(line.bias + lift)
            yield FloatLineStage(np.float32(line.centre), slope, bias, line.zero_point - lift)


def _lines(plan: Plan, steps: StepFunction, cells: int, divisor: int) -> Iterator[DoubleLineStage]:
    """Straight lines whose rounding may give the steps, the likeliest first."""
    terms = 1 if plan.reduction == "max" else cells
    low, out_low = value_range(plan.dtype)[0], value_range(plan.out_dtype)[0]
    if isinstance(exact := plan.arithmetic, Exact):
        yield DoubleLineStage(
            centre=terms * (zero_points_of(exact.quant)[0] - low),
            numerator=scales_of(exact.quant)[0],
            denominator=divisor * scales_of(exact.out_quant)[0],
            bias=0,
            zero_point=zero_points_of(exact.out_quant)[0] - out_low,
        )
    codes = np.flatnonzero((steps.thresholds > 0) & (steps.thresholds <= steps.top))
    if len(codes) < 2:
        return
    edges = steps.thresholds[codes]
    middle = len(codes) // 2
    slope, bias = _widest_line(edges - edges[middle], codes - codes[middle])
    yield DoubleLineStage(int(edges[middle]), slope, 1, bias, int(codes[middle]))
    # Where ties alternate, no line passes between the steps: it must run through the ties.
    for edge, code in zip(edges[middle:][:2].tolist(), codes[middle:][:2].tolist(), strict=True):
        for period in {divisor, round(1 / slope) or 1}:
            yield DoubleLineStage(edge - period / 2, 1, period, 0, code - 1)
            yield DoubleLineStage(edge + period / 2, 1, period, 0, code)
    # Ties that go away from a stored 0.
    yield DoubleLineStage(-terms * low, _JUST_OVER_ONE, divisor, 0, -out_low)


def _widest_line(edges: Ints, codes: Ints) -> tuple[float, float]:
    """The slope and bias that cross each `code - 0.5` furthest inside `edge - 1 .. edge`."""
    length, rise = int(edges[-1] - edges[0]), int(codes[-1] - codes[0])
    low, high = rise / (length + 1), rise / max(length - 1, 0.5)
    # The room left for the bias is concave in the slope, so a grid can close in on its peak.
    for _ in range(_GRID_ROUNDS):
        slopes = np.linspace(low, high, _GRID_POINTS)
        needed = codes - 0.5 - slopes[:, None] * edges
        least, most = needed.max(axis=1), needed.min(axis=1) + slopes
        best = int(np.argmax(most - least))
        low, high = slopes[max(best - 1, 0)], slopes[min(best + 1, _GRID_POINTS - 1)]
    return float(slopes[best]), float(least[best] + most[best]) / 2
