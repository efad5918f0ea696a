"""The ordered table of implementations. The first row that supports a plan runs it.

Rows differ in speed, never in result (floats: within the documented bound).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from qpool import _kernels
from qpool._descriptions.arguments import as_name
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.geometry import covers_input
from qpool._descriptions.plan import Plan
from qpool._dispatch.geometry import geometry_of
from qpool._dispatch.isa import BUILDS, enabled_isas
from qpool._dispatch.memoryviews import memoryview_kernel
from qpool._dispatch.vectors import vector_kernel, vector_reduction


@dataclass(frozen=True)
class Implementation:
    name: str
    isa: str
    takes: str
    prepare: Callable[[Plan], _kernels.Kernel | None]  # None for a plan that it does not support


class Loop(NamedTuple):
    """A loop of `loops.cpp`. `supports` also gets the number of items in a vector."""

    name: str
    takes: str
    supports: Callable[[Plan, int], bool]


def _max_terms(plan: Plan) -> float:
    """How many taps a vector accumulator holds: `kMaxTerms` in reductions.h."""
    if plan.reduction == "max" or vector_reduction(plan) == "ordered":
        return math.inf
    return 128 if plan.dtype.kind == "f" else 257 if plan.dtype.itemsize == 1 else 256


def _fits_lanes(plan: Plan) -> bool:
    is_wide_integer = plan.dtype.kind == "i" and plan.dtype.itemsize > 1
    return max(plan.max_cells, plan.max_divisor if is_wide_integer else 0) <= _max_terms(plan)


def _is_dense_2d(plan: Plan, stride: int) -> bool:
    return [(axis.stride, axis.dilation) for axis in plan.axes] == [(stride, 1)] * 2


def _is_global(plan: Plan) -> bool:
    return len(plan.axes) == 1 and covers_input(plan.axes[0])


def _unrolls(plan: Plan, lanes: int) -> bool:
    cells = math.prod(axis.kernel for axis in plan.axes)
    return plan.pixel >= lanes and cells in (2, 3, 4, 9) and _fits_lanes(plan)


def _slides(kernel: int, stride: int, plan: Plan, lanes: int) -> bool:
    # Past this, a walk along a row steps over whole pages, which no prefetcher follows.
    is_near = kernel > 3 or plan.pixel * plan.dtype.itemsize <= 4096
    is_square = _is_dense_2d(plan, stride) and all(axis.kernel == kernel for axis in plan.axes)
    return plan.pixel >= lanes and is_near and is_square and _fits_lanes(plan)


def _separates(plan: Plan, lanes: int) -> bool:
    if plan.pixel < lanes or not _is_dense_2d(plan, 1) or not _fits_lanes(plan):
        return False
    rows, columns = plan.axes
    overlaps = rows.count * columns.count * plan.max_cells >= 8 * rows.size * columns.size
    scratch_tiles = min(rows.kernel, rows.count) * columns.size  # of 256 bytes each
    return plan.max_cells >= 20 and overlaps and scratch_tiles <= 1 << 16


def _streams(plan: Plan, lanes: int) -> bool:
    is_wide = plan.pixel >= (512 if plan.dtype.itemsize == 4 else 4096)
    # A pass adds up 6 taps first, so 500 floats round no more often than 128 in a row.
    fits = plan.dtype.kind == "f" or _fits_lanes(plan)
    # Threads can share one window only in the loop "large".
    is_shared = _is_global(plan) and plan.max_cells * plan.pixel * plan.dtype.itemsize >= 1 << 20
    return is_wide and 32 <= plan.max_cells <= 500 and fits and not is_shared


def _is_large(plan: Plan, lanes: int) -> bool:
    # Its totals are doubles, which hold a sum of 2**20 int32 with a bit to spare for rounding.
    most = 2**20 if plan.dtype == "int32" and plan.reduction == "sum" else 2**40
    row = int(plan.axes[-1].cells.max())
    is_long = row > 256 and (plan.pixel < lanes or row * plan.pixel >= 2048 * lanes)
    return (
        plan.axes[-1].dilation == 1
        and max(plan.max_cells, plan.max_divisor) <= most
        and (not _fits_lanes(plan) or is_long)
    )


LOOPS = (
    Loop("sliding3x3", "3x3 windows with stride 1", partial(_slides, 3, 1)),
    Loop("sliding3x3s2", "3x3 windows with stride 2", partial(_slides, 3, 2)),
    Loop("sliding5x5", "5x5 windows with stride 1", partial(_slides, 5, 1)),
    Loop("fixed", "windows of 2, 3, 4 or 9 cells, unrolled", _unrolls),
    Loop("separable", "overlapping 2-D windows of 20 cells or more with stride 1", _separates),
    Loop(
        "planes",
        "global pooling with the channels first",
        lambda plan, lanes: plan.pixel == 1 and _is_global(plan) and plan.max_cells <= 120 * lanes,
    ),
    Loop("streamed", "windows of many cells, on wide pixels", _streams),
    Loop("large", "large windows, global ones above all", _is_large),
    Loop(
        "window",
        "any window whose sum fits the lanes",
        lambda plan, lanes: plan.pixel >= lanes and _fits_lanes(plan),
    ),
)
# These come after all of the above: a narrower vector that a pixel fills beats a wide one that
# it does not.
NARROW_PIXEL_LOOPS = (
    Loop(
        "packed",
        "any window of narrow pixels whose sum fits the lanes",
        lambda plan, lanes: plan.pixel < lanes and _fits_lanes(plan),
    ),
    Loop(
        "indexed",
        "a max with indices",
        # Positions are held in 32-bit lanes, and every window must have a first cell.
        lambda plan, lanes: (
            math.prod(axis.size for axis in plan.axes) < 2**30
            and all(axis.cells.all() for axis in plan.axes)
        ),
    ),
)


def _prepare_copy(plan: Plan) -> _kernels.Kernel | None:
    copies = (
        plan.keeps_values
        and plan.reduction != "squares"
        and plan.max_divisor == 1
        and not (plan.bounds or plan.numbering)
        and all((a.kernel, a.stride, a.before, a.count) == (1, 1, 0, a.size) for a in plan.axes)
    )
    return _kernels.CopyKernel(geometry_of(plan)) if copies else None


def _prepare_loop(build: str, loop: Loop, plan: Plan) -> _kernels.Kernel | None:
    reduction = vector_reduction(plan)
    if reduction is None:
        return None
    lanes = _kernels.loop_lanes(build, loop.name, reduction, plan.dtype.name)
    if not lanes or not loop.supports(plan, lanes):
        return None
    return vector_kernel(plan, build, loop.name, reduction)


TABLE = (
    Implementation("copy", "baseline", "1x1 windows that change no value", _prepare_copy),
    *(
        Implementation(f"{loop.name}_{build}", isa, loop.takes, partial(_prepare_loop, build, loop))
        for loops in (LOOPS, NARROW_PIXEL_LOOPS)
        for build, isa in BUILDS.items()
        for loop in loops
    ),
    Implementation("generic", "baseline", "every plan", memoryview_kernel),
)


def enabled_rows() -> tuple[Implementation, ...]:
    isas = enabled_isas()
    return tuple(row for row in TABLE if row.isa in isas)


def implementations() -> tuple[str, ...]:
    """The names of the implementations that can run here, in the order that they are tried."""
    return tuple(row.name for row in enabled_rows())


def find_row(name: str) -> Implementation:
    rows = {row.name: row for row in enabled_rows()}
    return rows[as_name(name, rows, "implementation")]


def select(plan: Plan, forced: Implementation | None) -> tuple[str, _kernels.Kernel]:
    for row in [forced] if forced else enabled_rows():
        if kernel := row.prepare(plan):
            return row.name, kernel
    raise InputValueError(
        f"implementation {row.name!r} does not support this layer: it takes {row.takes}. "
        f"This layer would run on {select(plan, None)[0]!r}"
    )
