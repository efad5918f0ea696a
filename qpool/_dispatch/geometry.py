"""A plan's windows in the form of `layer.h`, and a rough time for them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qpool._core.arithmetic import CellFormula
from qpool._core.geometry import Axis, Ints, interior, taps_below
from qpool._core.plan import Plan

# A vector loop's speed, roughly. It only decides how a call is cut up and how many threads join.
_MEMORY_BYTES_PER_NANOSECOND = 80
_TAP_BYTES_PER_NANOSECOND = 200  # taps that overlap come from the cache
_FEWEST_PIXEL_BYTES = 2  # a narrower pixel is no faster
_TAPS_WITH_REUSE = 9  # a loop that reuses taps pays for about this many, in any window
# A row of outputs is cut into blocks, so that threads can share it and Ctrl-C need not wait.
_MOST_BLOCK_COLUMNS = 2048
_MOST_BLOCK_NANOSECONDS = 1e7


class KernelAxis(NamedTuple):
    """`Axis` in `layer.h`."""

    size: int
    outputs: int
    kernel: int
    stride: int
    dilation: int
    before: int
    lead: int
    tail: int
    slots: Ints  # for each distinct window, a `Slot`: skip, taps, divisor, stage


class Geometry(NamedTuple):
    """What every kernel needs of `Layer` in `layer.h`."""

    depth: KernelAxis
    rows: KernelAxis
    columns: KernelAxis
    channels: int
    planes: int
    dtype: np.dtype[Any]
    nanoseconds: float
    block_columns: int


# Stands in for the axes that a 1-D or 2-D layer lacks.
_UNIT_AXIS = KernelAxis(
    size=1,
    outputs=1,
    kernel=1,
    stride=1,
    dilation=1,
    before=0,
    lead=0,
    tail=1,
    slots=np.array([[0, 1, 1, 0]], np.int64),
)


def with_unit_axes_first(plan: Plan) -> Plan:
    """The same pool of the same memory, with the axes of one element in front.

    The loops are fastest along the last axis, and a 1-D pool is often stored with a width of 1.
    """
    is_unit = [(a.size, a.kernel, a.count, a.before) == (1, 1, 1, 0) for a in plan.axes]
    tells_axes_apart = (
        plan.numbering or plan.reads_shape or isinstance(plan.arithmetic, CellFormula)
    )
    if not is_unit[-1] or tells_axes_apart:
        return plan
    order = sorted(range(len(plan.axes)), key=lambda number: not is_unit[number])
    axes, divisors = zip(*((plan.axes[n], plan.divisors[n]) for n in order), strict=True)
    return replace(plan, axes=axes, divisors=divisors)


def geometry_of(plan: Plan, slowness: float = 1, reuses_taps: bool = False) -> Geometry:
    """The plan's geometry, for a kernel that takes `slowness` times as long as a vector loop."""
    axes = [_kernel_axis(plan, number) for number in range(len(plan.axes))]
    depth, rows, columns = [_UNIT_AXIS, _UNIT_AXIS, *axes][-3:]
    nanoseconds = slowness * _nanoseconds_per_image(plan, reuses_taps)
    outputs = math.prod(axis.count for axis in plan.axes)
    columns_in_time = int(_MOST_BLOCK_NANOSECONDS * outputs / (nanoseconds + 1))
    return Geometry(
        depth,
        rows,
        columns,
        channels=plan.pixel_channels,
        planes=plan.channels // plan.pixel_channels,
        dtype=plan.dtype,
        nanoseconds=nanoseconds,
        block_columns=min(max(columns_in_time, 1), _MOST_BLOCK_COLUMNS),
    )


def _kernel_axis(plan: Plan, number: int) -> KernelAxis:
    axis, divisors = plan.axes[number], plan.divisors[number]
    # The stages are listed for every combination of the axes' window sizes, in row-major order.
    stage_step = math.prod(len(sizes) for sizes in plan.window_sizes[number + 1 :])
    stage_of = {size: index * stage_step for index, size in enumerate(plan.window_sizes[number])}
    stages = [stage_of[size] for size in zip(axis.cells.tolist(), divisors.tolist(), strict=True)]
    inside = interior(axis)
    if len(inside) == axis.count:  # no tap is outside the input
        skips, taps = np.zeros(len(stages), np.int64), axis.cells
    else:
        skips, taps = _taps(axis, repeats_edges=plan.outside == "edge")
    if not axis.is_regular:
        # Every output has a slot, whose skip leads from where the stride puts it to its first
        # element.
        skips = axis.starts - np.arange(axis.count) * axis.stride
    # A window that counts no element has an accumulator of 0, which any divisor leaves alone.
    slots = np.array([skips, taps, np.maximum(divisors, 1), stages], np.int64).T.copy()
    return KernelAxis(
        size=axis.size,
        outputs=axis.count,
        kernel=axis.kernel,
        stride=axis.stride,
        dilation=axis.dilation,
        before=axis.before,
        lead=inside.start,
        tail=inside.stop,
        slots=slots,
    )


def _taps(axis: Axis, repeats_edges: bool) -> tuple[Ints, Ints]:
    """For each distinct window, the taps to skip and the taps to read."""
    skips = taps_below(axis, 0)
    if not repeats_edges:
        return skips, axis.cells
    # One tap on either side stands for all those that the kernel clamps to that edge.
    skips = np.maximum(skips - 1, 0)
    return skips, np.minimum(taps_below(axis, axis.size) + 1, axis.kernel) - skips


def _nanoseconds_per_image(plan: Plan, reuses_taps: bool) -> float:
    """A vector loop's time, which is bound either by memory or by the taps that it reads."""
    inputs = math.prod(axis.size for axis in plan.axes)
    outputs = math.prod(axis.count for axis in plan.axes)
    taps = outputs * (
        min(plan.max_elements, _TAPS_WITH_REUSE) if reuses_taps else plan.max_elements
    )
    pixel_bytes = max(plan.pixel_channels * plan.dtype.itemsize, _FEWEST_PIXEL_BYTES)
    for_memory = (min(inputs, taps) + outputs) * pixel_bytes / _MEMORY_BYTES_PER_NANOSECOND
    for_taps = taps * pixel_bytes / _TAP_BYTES_PER_NANOSECOND
    return max(for_memory, for_taps)
