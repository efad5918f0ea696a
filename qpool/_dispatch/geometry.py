"""A plan's windows in the form of `layer.h`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from qpool._descriptions.geometry import Axis, Ints, interior, taps_below
from qpool._descriptions.plan import Plan

_UNIT_AXIS = (1, 1, 1, 1, 1, 0, 0, 1, np.array([[0, 1, 1, 0]], np.int64))


class Geometry(NamedTuple):
    axes: tuple[tuple[Any, ...], ...]
    channels: int
    planes: int
    dtype: np.dtype[Any]
    nanoseconds: float
    block_columns: int


def geometry_of(plan: Plan, slowness: float = 1, reuses_taps: bool = False) -> Geometry:
    """`slowness` is the kernel's time per byte, as a multiple of a vector loop's."""
    axes, stage_step = [], 1
    for axis, divisors, sizes in zip(
        plan.axes[::-1], plan.divisors[::-1], plan.window_sizes[::-1], strict=True
    ):
        numbers = {size: number * stage_step for number, size in enumerate(sizes)}
        stages = [
            numbers[size] for size in zip(axis.cells.tolist(), divisors.tolist(), strict=True)
        ]
        skips, taps = _taps(axis, repeats_edges=plan.outside == "edge")
        # A window that counts no cell has a total of 0, which any divisor leaves alone.
        slots = np.stack([skips, taps, np.maximum(divisors, 1), stages], axis=1, dtype=np.int64)
        inside = interior(axis)
        sizes_and_steps = (axis.size, axis.count, axis.kernel, axis.stride, axis.dilation)
        axes.append((*sizes_and_steps, axis.before, inside.start, inside.stop, slots))
        stage_step *= len(sizes)
    padded = (*[_UNIT_AXIS] * (3 - len(axes)), *axes[::-1])
    planes = plan.channels // plan.pixel
    nanoseconds = slowness * _time(plan, reuses_taps)
    outputs = math.prod(axis.count for axis in plan.axes)
    # Threads can share a long row, and Ctrl-C waits for no more than about 10 ms of it.
    block_columns = min(max(int(1e7 * outputs / (nanoseconds + 1)), 1), 2048)
    return Geometry(padded, plan.pixel, planes, plan.dtype, nanoseconds, block_columns)


def _taps(axis: Axis, repeats_edges: bool) -> tuple[Ints, Ints]:
    """For each distinct window, the taps to skip and the taps to read."""
    skips = taps_below(axis, 0)
    if not repeats_edges:
        return skips, axis.cells
    # One tap on either side stands for all those that the kernel clamps to that edge.
    skips = np.maximum(skips - 1, 0)
    return skips, np.minimum(taps_below(axis, axis.size) + 1, axis.kernel) - skips


def _time(plan: Plan, reuses_taps: bool) -> float:
    """Nanoseconds for an image in a vector loop: memory at 80 bytes, or taps at 200, in each."""
    inputs = math.prod(axis.size for axis in plan.axes)
    outputs = math.prod(axis.count for axis in plan.axes)
    taps = outputs * (min(plan.max_cells, 9) if reuses_taps else plan.max_cells)
    pixel_bytes = plan.pixel * plan.dtype.itemsize
    return max(min(inputs, taps) + outputs, taps * 0.4) * max(pixel_bytes, 2) / 80
