"""Output stages for the vector loops: `layer.h`'s Stage, as data.

For 8-bit outputs, each fast form is tried in turn against the plan's own step function, and the
first that agrees on both sides of every step is taken. A table serves where none does.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from qpool._descriptions.arguments import Array
from qpool._descriptions.geometry import Ints
from qpool._descriptions.plan import Exact, OrderedSum, Plan
from qpool._descriptions.tensor import scales_of, value_range, zero_points_of
from qpool._dispatch.steps import Steps, steps_of

_STAGE = np.dtype(
    [
        ("form", "i4"),
        ("flip", "u4"),
        ("words", "u4", 6),
        ("reals", "f8", 5),
        ("table", "uintp"),
        ("bands", "uintp"),
    ],
    align=True,
)
_WIDEST_VECTOR = 64


class Form(IntEnum):
    """What a total `s` gives. `high(t)` is `(t * multiplier) >> 16`; `rne` takes ties to even."""

    SHORT = 0  # high(s + bias)
    SHORT_EVEN = 1  # high(s + bias + (high(s + parity_bias) & 1))
    SINGLE = 2  # rne((s - centre) * slope + bias) + zero, in float32
    TABLE = 3  # table[s]
    DOUBLE = 4  # rne((s - centre) * numerator / denominator + bias) + zero, in float64
    STEPS = 5  # the last code whose threshold is at most s


class Stage(NamedTuple):
    form: int = 0
    words: tuple[int, ...] = ()
    reals: tuple[float, ...] = ()
    table: Array | None = None


class Stages(NamedTuple):
    records: Array
    referents: list[Any]  # what the records point to


class _Line(NamedTuple):
    centre: float
    numerator: float
    denominator: float
    bias: float
    zero: int


def stages_for(plan: Plan, reduction: str, in_doubles: bool) -> Stages | None:
    """One stage per size of window. `in_doubles`: for a loop that holds its totals in doubles."""
    sizes = [
        (math.prod(cells for cells, _ in group), math.prod(divisor for _, divisor in group))
        for group in itertools.product(*plan.window_sizes)
    ]
    if plan.reduction == "max" and isinstance(plan.arithmetic, Exact):
        sizes = [(1, 1)] * len(sizes)
    stages = {size: _stage(plan, reduction, in_doubles, *size) for size in set(sizes)}
    # Only a stage with a table per band reads a channel's band, and planes have just one.
    channels = np.arange(plan.pixel + _WIDEST_VECTOR) % plan.pixel
    bands = (np.searchsorted(plan.bands, channels, side="right") - 1).astype(np.uint8)
    flip = 0x80808080 if plan.out_dtype == np.int8 else 0
    records = []
    for size in sizes:
        if (stage := stages[size]) is None:
            return None
        words, reals = (*stage.words, *[0] * 6)[:6], (*stage.reals, *[0] * 5)[:5]
        table = 0 if stage.table is None else stage.table.ctypes.data
        records.append((stage.form, flip, words, reals, table, bands.ctypes.data))
    return Stages(np.array(records, _STAGE), [bands, stages])


def _stage(plan: Plan, reduction: str, in_doubles: bool, cells: int, divisor: int) -> Stage | None:
    if reduction in ("max", "indexed"):
        return Stage()
    if isinstance(plan.arithmetic, OrderedSum):
        return _ordered_stage(plan.arithmetic, max(divisor, 1), cells == _kernel_cells(plan))
    if plan.dtype.itemsize > 1:
        divisor = max(divisor, 1)
        return Stage(words=(*_floats(divisor, 1 / divisor), divisor % 2**32), reals=(divisor,))
    by_band = [steps_of(plan, cells, divisor, channel) for channel in plan.bands]
    rising = [steps for steps in by_band if steps]
    if len(rising) < len(by_band):
        return None
    steps = rising[0]
    if all(np.array_equal(other.thresholds, steps.thresholds) for other in rising):
        if fitted := _fit(plan, steps, cells, max(divisor, 1), in_doubles):
            return fitted
    elif not plan.channels_last:
        return None
    if in_doubles:
        return Stage(Form.STEPS, table=np.array([band.thresholds for band in rising], np.float64))
    table = np.array([band.at(np.arange(steps.top + 1)) for band in rising], np.uint8)
    return Stage(Form.TABLE, (steps.top + 1,), table=table)


def _kernel_cells(plan: Plan) -> int:
    return math.prod(axis.kernel for axis in plan.axes)


def _floats(*values: Any) -> tuple[int, ...]:
    return tuple(np.array(values, np.float32).view(np.uint32).tolist())


def _shorts(*values: int) -> tuple[int, ...]:
    return tuple((value & 0xFFFF) * 0x10001 for value in values)


def _ordered_stage(ordered: OrderedSum, divisor: int, is_whole: bool) -> Stage:
    one = np.float32(1)
    weight, by, out_by = one, np.float32(divisor), np.float32(ordered.out_scale)
    if ordered.weigh_cells and is_whole:
        weight, by = one / by, one
    if ordered.reciprocals:
        with np.errstate(over="ignore"):
            by, out_by = one / by, one / out_by
    floats = _floats(ordered.scale, weight, by, out_by, ordered.out_zero_point)
    return Stage(ordered.reciprocals + 2 * ordered.ties_away, (ordered.zero_point % 2**32, *floats))


def _fit(plan: Plan, steps: Steps, cells: int, divisor: int, in_doubles: bool) -> Stage | None:
    totals = steps.corners()
    codes = steps.at(totals)
    lines = _lines(plan, steps, cells, divisor)
    if in_doubles:
        candidates = _double_forms(totals, lines)
    else:
        candidates = itertools.chain(_short_forms(totals, divisor), _single_forms(totals, lines))
    with np.errstate(all="ignore"):
        return next((stage for stage, got in candidates if np.array_equal(got, codes)), None)


def _short_forms(totals: Ints, divisor: int) -> Iterator[tuple[Stage, Array]]:
    if totals[-1] + 2 * divisor > 0xFFFF:
        return
    half = divisor // 2
    for multiplier in sorted({min(-(-65536 // divisor), 65535), 65535 // divisor}):
        for bias in sorted({half, half + 1, max(half - 1, 0), 0, 1}):
            yield Stage(Form.SHORT, _shorts(bias, multiplier)), (totals + bias) * multiplier >> 16
        for parity_bias in (0, divisor) if half else ():
            is_odd = (totals + parity_bias) * multiplier >> 16 & 1
            stage = Stage(Form.SHORT_EVEN, _shorts(half - 1, multiplier, parity_bias))
            yield stage, (totals + half - 1 + is_odd) * multiplier >> 16


def _rounded(values: Array, zero: int) -> Array:
    """The codes, or nothing where a value is too large for the loops to convert."""
    fits = (np.abs(values) < 2**30).all()
    return np.clip(np.rint(values) + zero, 0, 255) if fits else np.empty(0)


def _single_forms(totals: Ints, lines: Iterator[_Line]) -> Iterator[tuple[Stage, Array]]:
    for line in lines:
        nearest = np.float32(line.numerator / line.denominator)
        slopes = (nearest, *np.nextafter(nearest, np.array([np.inf, 0], np.float32)))
        # A large even lift rounds away the slope's error, which puts ties back on their halves.
        for lift, slope in itertools.product((0, 1536), slopes):
            centre, bias = np.float32(line.centre), np.float32(line.bias + lift)
            zero = line.zero - lift
            stage = Stage(Form.SINGLE, _floats(centre, slope, bias) + _shorts(zero))
            yield stage, _rounded((totals.astype(np.float32) - centre) * slope + bias, zero)


def _double_forms(totals: Ints, lines: Iterator[_Line]) -> Iterator[tuple[Stage, Array]]:
    for line in lines:
        values = (totals - float(line.centre)) * line.numerator / line.denominator + line.bias
        yield Stage(Form.DOUBLE, reals=line), _rounded(values, line.zero)


def _lines(plan: Plan, steps: Steps, cells: int, divisor: int) -> Iterator[_Line]:
    """Straight lines whose rounding may give the steps, the likeliest first."""
    terms = 1 if plan.reduction == "max" else cells
    low, out_low = value_range(plan.dtype)[0], value_range(plan.out_dtype)[0]
    if isinstance(exact := plan.arithmetic, Exact):
        centre = terms * (zero_points_of(exact.quant)[0] - low)
        ratio = scales_of(exact.quant)[0], divisor * scales_of(exact.out_quant)[0]
        yield _Line(centre, *ratio, 0, zero_points_of(exact.out_quant)[0] - out_low)
    codes = np.flatnonzero((steps.thresholds > 0) & (steps.thresholds <= steps.top))
    if len(codes) < 2:
        return
    edges = steps.thresholds[codes]
    middle = len(codes) // 2
    slope, margin = _widest_line(edges - edges[middle], codes - codes[middle])
    yield _Line(int(edges[middle]), slope, 1, margin, int(codes[middle]))
    # Where ties alternate, no line passes between the steps: it must run through the ties.
    for edge, code in zip(edges[middle:][:2].tolist(), codes[middle:][:2].tolist(), strict=True):
        for period in {divisor, round(1 / slope) or 1}:
            yield _Line(edge - period / 2, 1, period, 0, code - 1)
            yield _Line(edge + period / 2, 1, period, 0, code)
    # Ties that go away from a stored 0.
    yield _Line(-terms * low, 1 + 2**-22, divisor, 0, -out_low)


def _widest_line(edges: Ints, codes: Ints) -> tuple[float, float]:
    """The slope and bias that cross each `code - 0.5` furthest inside `edge - 1 .. edge`."""
    length, rise = int(edges[-1] - edges[0]), int(codes[-1] - codes[0])
    low, high = rise / (length + 1), rise / max(length - 1, 0.5)
    for _ in range(6):  # the gap is concave in the slope, so a grid can close in on its peak
        slopes = np.linspace(low, high, 17)
        needed = codes - 0.5 - slopes[:, None] * edges
        least, most = needed.max(axis=1), needed.min(axis=1) + slopes
        best = int(np.argmax(most - least))
        low, high = slopes[max(best - 1, 0)], slopes[min(best + 1, 16)]
    return float(slopes[best]), float(least[best] + most[best]) / 2
