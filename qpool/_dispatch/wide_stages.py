"""The output stages of the loop "buffered", which finish accumulators in doubles as any dtype.

`_native/wide_stages.h` has their struct. An `Exact` integer output is proved right from its scales,
or else the loop settles its near-ties. A `Formula` is checked on every accumulator, or, if it never
falls, on both sides of every step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from qpool._core.arguments import Array
from qpool._core.arithmetic import Exact, Formula, Windows
from qpool._core.geometry import Ints
from qpool._core.plan import Plan
from qpool._core.tensor import scales_of, value_range, zero_points_of
from qpool._dispatch.steps import WindowSize
from qpool._native.calls import WIDEST_VECTOR_BYTES

_MOST_TABLE_ENTRIES = 1 << 20  # over all sizes of window
_FLOAT32_BITS, _FLOAT64_FRACTION_BITS = 24, 52
# Moves a tie off its half, and is far too small to take any other quotient across one.
_ADJUSTMENT = 2.0**-34
_SAMPLED_SUMS = 512  # at the ends of the range and around 0, to choose among the lines
_SUMS_AT_ONCE = 1 << 13  # few enough for NumPy's temporary arrays to stay in the cache


@dataclass(frozen=True)
class Channels:
    """What all of a plan's stages share, laid out as `ChannelTables` wants it."""

    zero_points: Ints
    out_zero_points: Ints
    scales: Array
    out_scales: Array
    lows: Array  # the output's limits and the activation, less the output's zero point
    highs: Array
    bounds: tuple[float, float]  # the first channel's, with that zero point
    period: int
    planes: int


@dataclass(frozen=True)
class WideStage:
    """output = clamp(nearest_even((total - centre) * slope + bias) + offset).

    A float output is not made whole. `_native/wide_stages.h` explains the other fields.
    """

    kind: ClassVar[str] = "wide"
    channels: Channels
    centres: Array
    slopes: Array
    offsets: Array  # uint32
    divisor: int
    bias: float = 0
    denominator: float = 1
    takes_root: bool = False
    only_scales: bool = False
    clamps_first: bool = False
    settles_ties: bool = False
    outputs: Array | None = None


def wide_stages(plan: Plan, sizes: list[WindowSize]) -> list[WideStage] | None:
    """One stage for each size of window, or None if none is known to give the plan's results."""
    if plan.reduction == "max" and isinstance(plan.arithmetic, Exact):
        sizes = [WindowSize(1, 1)] * len(sizes)  # the size has no part in the result
    channels = _channels(plan)
    if len(set(sizes)) * len(channels.scales) > _MOST_TABLE_ENTRIES:
        return None
    stages = {}
    for size in set(sizes):
        is_formula = isinstance(plan.arithmetic, Formula)
        stage = (_formula_stage if is_formula else _exact_stage)(plan, channels, size)
        if stage is None:
            return None
        stages[size] = stage
    return [stages[size] for size in sizes]


def _channels(plan: Plan) -> Channels:
    exact = plan.arithmetic if isinstance(plan.arithmetic, Exact) else Exact()
    limits = (-math.inf, math.inf) if plan.out_dtype.kind == "f" else value_range(plan.out_dtype)
    columns = [
        zero_points_of(exact.quant),
        zero_points_of(exact.out_quant),
        scales_of(exact.quant),
        scales_of(exact.out_quant),
        *(plan.bounds or ([limit] for limit in limits)),
    ]
    count = max(map(len, columns))
    table = np.empty((len(columns), count))
    for row, column in zip(table, columns, strict=True):
        row[:] = column
    if plan.channels_last:
        period, planes, entries = count, 1, np.arange(count + WIDEST_VECTOR_BYTES) % count
    else:
        period, planes, entries = 1, count, np.arange(count).repeat(WIDEST_VECTOR_BYTES)
    zero_points, out_zero_points, scales, out_scales, lows, highs = table.take(entries, axis=1)
    return Channels(
        zero_points=zero_points.astype(np.int64),
        out_zero_points=out_zero_points.astype(np.int64),
        scales=scales,
        out_scales=out_scales,
        lows=lows - out_zero_points,
        highs=highs - out_zero_points,
        bounds=(lows[0], highs[0]),
        period=period,
        planes=planes,
    )


def _exact_stage(plan: Plan, channels: Channels, size: WindowSize) -> WideStage | None:
    if np.abs([channels.zero_points, channels.out_zero_points]).max() > 2**31:
        return None  # only a runtime that checks nothing has such, and a double could round them
    takes_root, divisor = plan.reduction == "squares", max(size.divisor, 1)
    if takes_root and not _has_one_zero_point_in_range(plan, channels):
        return None
    denominator = math.sqrt(divisor) if takes_root else float(divisor)
    are_narrow_floats = {plan.dtype.name, plan.out_dtype.name} <= {"float16", "float32"}
    only_scales = are_narrow_floats and plan.bounds is None
    if plan.out_dtype == "float64":  # it has no bits to spare for a reciprocal, so the loop divides
        slopes = channels.scales / channels.out_scales
    else:
        slopes = channels.scales / ((divisor if only_scales else denominator) * channels.out_scales)
    stage = WideStage(
        channels,
        centres=_aligned(channels.zero_points * float(0 if takes_root else size.cells)),
        slopes=_aligned(slopes),
        offsets=np.zeros(len(slopes), np.uint32),
        divisor=divisor,
        denominator=denominator,
        takes_root=takes_root,
        only_scales=only_scales,
    )
    return stage if plan.out_dtype.kind == "f" else _rounding(plan, stage, size.cells)


def _has_one_zero_point_in_range(plan: Plan, channels: Channels) -> bool:
    """Whether the loop can take the zero point from its elements, and square them exactly."""
    if plan.dtype.kind == "f":
        return True
    low, high = value_range(plan.dtype)
    return bool(low <= channels.zero_points.min() == channels.zero_points.max() <= high)


def _rounding(plan: Plan, stage: WideStage, elements: int) -> WideStage:
    """The stage with a large even bias, near which the doubles lie `spacing` apart.

    A value has at most six roundings behind it. Unless it is clamped, they come to under half that
    spacing. So adding the bias puts every tie exactly on its half, and no other value on the wrong
    side of one. If only ties can come within that spacing of a half, nothing is left to settle.
    """
    channels = stage.channels
    largest = math.inf
    if not stage.takes_root:
        farthest = max(map(abs, plan.sum_range(elements))) + np.abs(stage.centres).max()
        largest = farthest * stage.slopes.max()
    unclamped = min(largest, max(-channels.lows.min(), channels.highs.max())) + 1
    _, exponent = math.frexp(4 * unclamped)
    bias = 3 * 2**exponent  # the middle of a binade
    spacing = 2.0 ** (exponent + 1 - _FLOAT64_FRACTION_BITS)
    settles_ties = stage.takes_root or _least_gap(channels, stage.divisor) < spacing
    may_wrap = largest + np.abs(channels.out_zero_points).max() + 1 >= 2**31
    return replace(
        stage,
        bias=bias,
        offsets=_aligned((channels.out_zero_points - bias).astype(np.uint32)),
        clamps_first=settles_ties or may_wrap or _has_bounds_per_channel(plan),
        settles_ties=settles_ties,
    )


def _has_bounds_per_channel(plan: Plan) -> bool:
    return any(len(bound) > 1 for bound in plan.bounds or ())


def _aligned(values: Array) -> Array:
    """A copy that starts a cache line, so that no vector of it straddles two."""
    room = np.empty(len(values) + WIDEST_VECTOR_BYTES, values.dtype)
    first = -room.ctypes.data % WIDEST_VECTOR_BYTES // values.itemsize
    copy = room[first : first + len(values)]
    copy[:] = values
    return copy


def _least_gap(channels: Channels, divisor: int) -> float:
    """How near a half `total * scale / (divisor * out_scale)` can come without being a tie."""
    fractions, (exponents, out_exponents) = np.frexp([channels.scales, channels.out_scales])
    wholes, out_wholes = (fractions * 2**_FLOAT32_BITS).astype(np.int64)
    shifts = np.maximum(out_exponents - exponents, 0)
    denominators = out_wholes // np.gcd(wholes, out_wholes) * 2.0**shifts
    return float(0.5 / (divisor * denominators.max()))


def _formula_stage(plan: Plan, channels: Channels, size: WindowSize) -> WideStage | None:
    """A plain division that agrees with the formula on every accumulator, or else a table of it."""
    assert isinstance(plan.arithmetic, Formula)
    if _has_bounds_per_channel(plan):
        return None
    low, high = plan.sum_range(size.cells)
    divisor = max(size.divisor, 1)
    zeros = np.zeros(len(channels.scales))
    plain = WideStage(channels, zeros, zeros + 1 / divisor, zeros.astype(np.uint32), divisor)

    def formula_at(sums: Ints) -> Array:
        outputs = plan.apply_formula(Windows(sums, size.cells, size.divisor, 0, size.shape))
        least, most = map(int, channels.bounds)
        return outputs.clip(least, most) if plan.bounds else outputs

    sample = np.add.outer([low, 0, high], np.arange(-_SAMPLED_SUMS, _SAMPLED_SUMS))
    sample = sample.ravel().clip(low, high)
    wanted = formula_at(sample)
    for line in _divisions(plain):
        if (_outputs_at(line, sample) != wanted).any():
            continue
        parts = _corners(line, low, high) if checks_steps_alone(plan) else _in_parts(low, high)
        if all((_outputs_at(line, sums) == formula_at(sums)).all() for sums in parts):
            return line
    if (high - low) * math.prod(map(len, plan.window_sizes)) > _MOST_TABLE_ENTRIES:
        return None
    outputs = np.concatenate([formula_at(sums) for sums in _in_parts(low, high)])
    return replace(plain, centres=zeros + low, outputs=outputs.astype(np.int32))


def checks_steps_alone(plan: Plan) -> bool:
    """Whether the plan's formula is known from far fewer accumulators than all."""
    never_falls = isinstance(plan.arithmetic, Formula) and plan.arithmetic.never_falls
    return never_falls and plan.out_dtype.itemsize <= 2


def _outputs_at(division: WideStage, sums: Ints) -> Array:
    """The loop's own arithmetic, in NumPy."""
    offset = int(division.offsets.view(np.int32)[0])
    rounded = np.rint(sums * division.slopes[0] + division.bias) + offset
    outputs: Array = rounded.clip(*division.channels.bounds)
    return outputs


def _corners(division: WideStage, low: int, high: int) -> Iterator[Ints]:
    """Both sides of every step. Two rising functions that agree on these agree everywhere."""
    ends = np.array([low, high])
    yield ends
    lowest, highest = map(int, _outputs_at(division, ends))
    shift = division.bias + int(division.offsets.view(np.int32)[0])
    for outputs in _in_parts(lowest + 1, highest):
        edges = np.ceil((outputs - 0.5 - shift) * division.divisor).astype(np.int64)
        while (short := _outputs_at(division, edges) < outputs).any():
            edges += short
        while (past := _outputs_at(division, edges - 1) >= outputs).any():
            edges -= past
        yield edges - 1
        yield edges


def _divisions(plain: WideStage) -> Iterator[WideStage]:
    """A division with its ties taken away from 0, up, down and to even; and one that floors."""
    yield replace(plain, slopes=plain.slopes * (1 + 2.0**-48))
    yield replace(plain, bias=_ADJUSTMENT)
    yield replace(plain, bias=-_ADJUSTMENT)
    lift = 3 * 2**18  # as in `_rounding`, for 16 bits
    yield replace(plain, bias=lift, offsets=plain.offsets - np.uint32(lift))
    yield replace(plain, bias=_ADJUSTMENT - 0.5)


def _in_parts(low: int, high: int) -> Iterator[Ints]:
    for first in range(low, high + 1, _SUMS_AT_ONCE):
        yield np.arange(first, min(first + _SUMS_AT_ONCE, high + 1))
