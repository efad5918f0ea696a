"""Passes a plan to the line kernel, the memoryview kernel for the usual maxima and means."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from qpool._core.plan import Plan
from qpool._dispatch.fitting import can_fit, stages_for
from qpool._dispatch.geometry import geometry_of
from qpool._dispatch.stages import Stage
from qpool._dispatch.walks import walk_kernel
from qpool._kernels import MOST_LINE_TAPS, NARROW_PIXEL_BYTES, LineKernel
from qpool._native import calls

_UINT16, _FLOAT32, _FLOAT64 = np.dtype("uint16"), np.dtype("float32"), np.dtype("float64")
_SLOWNESS, _SLOWNESS_PER_WINDOW = 3, 12  # walks.py says what they mean
_LINE_BYTES = 1 << 13  # a line, and what it is made from, then stay in the first cache
_MOST_LINE_ITEMS = 1 << 18
_BLOCK_SPANS = 4  # a block is this many windows wide, since its neighbours redo what overlaps
_LONG_STRIDE = 16  # from here on, a window of one row is worth folding
_MOST_PICK_BYTES = 64  # from one picked pixel to the next
_FOLD_BYTES = 256  # a shorter pass costs more to start than to run
# Up to this, float64 holds a sum of int32 and decides its ties, and a sum of float32 needs no care.
_MOST_WIDE_ELEMENTS = 1 << 18


class LineBinding(NamedTuple):
    """What a `LineKernel` needs beside its geometry."""

    is_max: bool
    line_dtype: np.dtype[Any]
    total_dtype: np.dtype[Any]
    out_dtype: np.dtype[Any]
    line_items: int
    fold_columns: int  # if not 0, each window's rows are folded to this width, an output at a time
    picks: bool  # whether to reduce at every column of the line, and then pick the outputs
    stages: list[Stage]  # for 8-bit means
    bounds: tuple[float, float] | None
    fallback: calls.Kernel | None  # redoes a call in which a float32 sum is not finite


class _Cut(NamedTuple):
    """How a row of outputs is cut up."""

    block_columns: int
    line_columns: int
    fold_columns: int


def memoryview_kernel(plan: Plan, expects_special_floats: bool = False) -> calls.Kernel:
    """`expects_special_floats` skips a first try that NaN or an overflow would spoil."""
    return line_kernel(plan, expects_special_floats) or walk_kernel(plan)


def line_kernel(plan: Plan, expects_special_floats: bool = False) -> calls.Kernel | None:
    """A line kernel for the plan, or None if it needs the walk kernel."""
    if not (_has_plain_windows(plan) and _has_plain_arithmetic(plan)):
        return None
    line_dtype, total_dtype = _working_dtypes(plan, expects_special_floats)
    is_max = plan.reduction == "max"
    stages: list[Stage] | None = []
    if line_dtype == _UINT16:
        stages = stages_for(plan, "sum", total_dtype == _FLOAT64)
    if stages is None:
        return None
    sums_in_float32 = not is_max and line_dtype == _FLOAT32
    geometry = geometry_of(plan, _SLOWNESS + _SLOWNESS_PER_WINDOW / plan.pixel_channels)
    cut = _cut(plan, line_dtype, geometry.block_columns)
    if sums_in_float32 and cut.fold_columns and len(plan.axes) > 1:
        total_dtype = _FLOAT64  # folded rows are added one by one, which rounds too often
    pixel_bytes = plan.pixel_channels * total_dtype.itemsize
    binding = LineBinding(
        is_max=is_max,
        line_dtype=line_dtype,
        total_dtype=total_dtype,
        out_dtype=plan.out_dtype,
        line_items=cut.line_columns * plan.pixel_channels,
        fold_columns=cut.fold_columns,
        picks=pixel_bytes <= NARROW_PIXEL_BYTES
        and plan.axes[-1].stride * pixel_bytes <= _MOST_PICK_BYTES,
        stages=stages,
        bounds=plan.bounds and (plan.bounds[0][0], plan.bounds[1][0]),
        fallback=line_kernel(plan, expects_special_floats=True) if sums_in_float32 else None,
    )
    return LineKernel(geometry._replace(block_columns=cut.block_columns), binding)


def _has_plain_windows(plan: Plan) -> bool:
    return (
        plan.outside == "skip"
        and 0 < plan.pixel_channels <= _MOST_LINE_ITEMS
        and all(axis.stride > 0 and axis.count > 0 and axis.cells.all() for axis in plan.axes)
    )


def _has_plain_arithmetic(plan: Plan) -> bool:
    if plan.numbering or (plan.bounds and any(len(bound) > 1 for bound in plan.bounds)):
        return False
    if plan.reduction == "max":
        return plan.keeps_values and plan.dtype != np.float16
    if plan.reduction != "sum":
        return False
    if plan.dtype.itemsize == plan.out_dtype.itemsize == 1:
        return can_fit(plan)
    if not plan.keeps_values or plan.max_elements > _MOST_WIDE_ELEMENTS:
        return False
    return plan.dtype == _FLOAT32 or (plan.dtype.kind == "i" and plan.averages)


def _working_dtypes(
    plan: Plan, expects_special_floats: bool
) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """The dtypes of the line, and of a window's sum."""
    if plan.reduction == "max":
        return plan.dtype, plan.dtype
    line: np.dtype[Any] = _FLOAT64
    if plan.dtype.itemsize == 1:
        line = _UINT16
    elif plan.dtype == _FLOAT32 and not expects_special_floats:
        line = _FLOAT32
    return line, line if plan.max_elements <= MOST_LINE_TAPS else _FLOAT64


def _cut(plan: Plan, line_dtype: np.dtype[Any], most_block_columns: int) -> _Cut:
    *outer, columns = plan.axes
    rows = math.prod(int(axis.cells.max()) for axis in outer)
    block, line_columns = min(columns.count, most_block_columns), columns.size
    if columns.is_regular:
        wanted = _LINE_BYTES // (plan.pixel_channels * line_dtype.itemsize)
        if columns.stride < columns.span:
            wanted = max(wanted, _BLOCK_SPANS * columns.span)
        wanted = min(wanted, _MOST_LINE_ITEMS // plan.pixel_channels)
        if columns.stride > _BLOCK_SPANS * columns.span:  # most of a line would be of no use
            block = 1
        elif wanted < columns.size:
            block = min(block, max((wanted - columns.span) // columns.stride + 1, 1))
        line_columns = min((block - 1) * columns.stride + columns.span, columns.size)
    is_one_long_row = rows == 1 and (
        columns.count == 1 or min(columns.stride, columns.kernel) >= _LONG_STRIDE
    )
    fits = rows <= MOST_LINE_TAPS and line_columns * plan.pixel_channels <= _MOST_LINE_ITEMS
    if fits and not is_one_long_row:
        return _Cut(min(block, _MOST_LINE_ITEMS // plan.pixel_channels), line_columns, 0)
    width = _fold_columns(plan)
    return _Cut(1, width, width)


def _fold_columns(plan: Plan) -> int:
    """A power of two. The passes are fewest when the folded row is about square."""
    columns, width = plan.axes[-1], 1
    pixel_bytes, elements = plan.pixel_channels * plan.dtype.itemsize, int(columns.cells.max())
    while columns.dilation == 1 and width * pixel_bytes < _FOLD_BYTES and 2 * width**2 <= elements:
        width *= 2
    return width
