"""The vector loops: which plans each one takes, and what it needs to run them.

A limit that a result depends on is asked of the C++. The constants here say where a loop pays.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from qpool._core.geometry import Axis, covers_input
from qpool._core.plan import Plan
from qpool._core.text import alternatives
from qpool._native.calls import SHARED_WINDOW_BYTES, UNROLLED_TAPS, CompiledLoop

# Past this pixel size, a walk along a row steps over whole pages, which no prefetcher follows.
_PAGE_BYTES = 4096
# A walk with steps of this size uses too few of the cache's sets to keep five rows.
_ROWWISE_FEWEST_PIXEL_BYTES = 512
NARROWEST_VECTOR_BYTES = 16

# The least task of "flat" and "box" is a segment of a row, a few windows wide or more, which they
# keep in scratch memory.
_FLAT_SEGMENT_COLUMNS = 2048
_FLAT_MOST_LINE_ITEMS = 1 << 20
_FLAT_MOST_SEGMENT_ITEMS = 1 << 26
_FLAT_FEWEST_ELEMENTS_IN_3D = 27
_FLAT_FEWEST_COLUMNS_IN_3D = 3
_FLAT_FEWEST_ELEMENTS_IN_1D = 12
_BOX_FEWEST_FLOATS, _BOX_FEWEST_BYTES = 25, 64  # in a window

_ONE_ROW = Axis("height", size=1, kernel=1, count=1)
_SEPARABLE_FEWEST_ELEMENTS = 16
_SEPARABLE_FEWEST_READS = 8  # how often the direct loop would read each input
_SEPARABLE_MOST_TILES = 1 << 16  # of scratch memory, each of up to four vectors

_STREAMED_FEWEST_ELEMENTS = 32
# A pass adds up several taps first, so this many floats round no more often than a full
# accumulator's do one by one.
_STREAMED_MOST_ELEMENTS = 500
_STREAMED_FEWEST_CHANNELS = 512

# A row of outputs is the least task of "binned", and it keeps an accumulator for each input column.
_BINNED_MOST_COLUMNS = 1 << 16
_BINNED_MOST_ROW_ELEMENTS = 1 << 24
# Regular windows must have this many rows to repay adding their columns one by one.
_BINNED_FEWEST_ROWS = 6

# Totals in doubles hold such sums with a bit to spare for rounding.
_LARGE_MOST_TERMS = 2**40
_LARGE_MOST_INT32_TERMS = 2**20
# "large" also pays for a window that fits the lanes, if its rows are this long.
_LONG_ROW_ELEMENTS = 256
_LONG_ROW_VECTORS = 2048


@dataclass(frozen=True)
class Loop:
    """A loop in `_native/vector/`. The table has a row for it in each build."""

    name: str
    takes: str  # in words, to follow "it takes" in a message
    supports: Callable[[Plan, CompiledLoop], bool]
    sums_in_doubles: bool = False  # it finishes accumulators as doubles, and not in vector lanes
    tries_float32: bool = False  # before doubles, it takes a `FloatLineStage` if one fits
    reads_blank_row: bool = False  # it reads a row of blanks in place of a row of padding
    adds_in_order: bool = False  # it adds a window's taps one by one, in row-major order
    reuses_taps: bool = False  # its time hardly grows with the window


def _fits_lanes(plan: Plan, loop: CompiledLoop) -> bool:
    """Whether an accumulator holds a whole window."""
    terms = plan.max_elements
    if plan.dtype.kind == "i" and plan.dtype.itemsize > 1:
        terms = max(terms, plan.max_divisor)  # their exact division has the same limit
    return terms <= loop.max_terms


def _is_dense(plan: Plan, stride: int) -> bool:
    is_dense = all(axis.stride == stride and axis.dilation == 1 for axis in plan.axes)
    return plan.is_regular and is_dense


def _is_dense_2d(plan: Plan, stride: int) -> bool:
    return len(plan.axes) == 2 and _is_dense(plan, stride)


def _rows_and_columns(plan: Plan) -> tuple[Axis, Axis]:
    """A 1-D pool reaches the loops as one row."""
    rows, columns = (_ONE_ROW, *plan.axes)[-2:]
    return rows, columns


def is_global(plan: Plan) -> bool:
    return len(plan.axes) == 1 and covers_input(plan.axes[0])


def _window_takes(plan: Plan, loop: CompiledLoop) -> bool:
    """Whether a pixel fills a vector, and an accumulator holds a whole window."""
    return plan.pixel_channels >= loop.lanes and _fits_lanes(plan, loop)


def _packed_takes(plan: Plan, loop: CompiledLoop) -> bool:
    return plan.pixel_channels < loop.lanes and _fits_lanes(plan, loop)


def _fixed_takes(plan: Plan, loop: CompiledLoop) -> bool:
    taps = math.prod(axis.kernel for axis in plan.axes)
    return taps in UNROLLED_TAPS and _window_takes(plan, loop)


def _is_square(plan: Plan, kernel: int, stride: int) -> bool:
    return _is_dense_2d(plan, stride) and all(axis.kernel == kernel for axis in plan.axes)


def _pixel_bytes(plan: Plan) -> int:
    return plan.pixel_channels * plan.dtype.itemsize


def _sliding3x3_takes(plan: Plan, loop: CompiledLoop) -> bool:
    pays = _pixel_bytes(plan) <= _PAGE_BYTES
    return _is_square(plan, 3, stride=1) and pays and _window_takes(plan, loop)


def _sliding3x3s2_takes(plan: Plan, loop: CompiledLoop) -> bool:
    spare_lanes = loop.lanes - plan.pixel_channels
    # Half of a vector is all of a narrower one, unless there is none.
    is_narrowest = _pixel_bytes(plan) < NARROWEST_VECTOR_BYTES
    fills_enough = spare_lanes < plan.pixel_channels or (
        spare_lanes == plan.pixel_channels and is_narrowest
    )
    return _is_square(plan, 3, stride=2) and fills_enough and _fits_lanes(plan, loop)


def _sliding5x5_takes(plan: Plan, loop: CompiledLoop) -> bool:
    return _is_square(plan, 5, stride=1) and _window_takes(plan, loop)


def _rowwise5x5_takes(plan: Plan, loop: CompiledLoop) -> bool:
    return _pixel_bytes(plan) >= _ROWWISE_FEWEST_PIXEL_BYTES and _sliding5x5_takes(plan, loop)


def _flat_takes(plan: Plan, loop: CompiledLoop) -> bool:
    # No other loop reuses taps in 3-D, so there it pays on wide pixels too.
    is_large_3d = len(plan.axes) == 3 and plan.max_elements >= _FLAT_FEWEST_ELEMENTS_IN_3D
    is_narrow = _pixel_bytes(plan) < NARROWEST_VECTOR_BYTES
    if not (is_narrow or is_large_3d) or not _is_dense(plan, stride=1):
        return False
    *outer, columns = plan.axes
    rows = math.prod(int(axis.cells.max()) for axis in outer)
    line = min(columns.count, 2 * max(2 * columns.kernel, _FLAT_SEGMENT_COLUMNS)) + columns.kernel
    line_items = line * plan.pixel_channels
    return (
        columns.before >= 0
        and (bool(outer) or columns.kernel >= _FLAT_FEWEST_ELEMENTS_IN_1D)
        and bool(columns.cells.all())
        and min(columns.size, columns.count) * plan.pixel_channels >= loop.lanes
        and (is_narrow or columns.count >= columns.kernel >= _FLAT_FEWEST_COLUMNS_IN_3D)
        and line_items <= _FLAT_MOST_LINE_ITEMS
        and rows * line_items <= _FLAT_MOST_SEGMENT_ITEMS
    )


def _box_takes(plan: Plan, loop: CompiledLoop) -> bool:
    fewest = _BOX_FEWEST_FLOATS if plan.dtype.kind == "f" else _BOX_FEWEST_BYTES
    is_narrow = _pixel_bytes(plan) < NARROWEST_VECTOR_BYTES
    pays = plan.max_elements >= fewest if is_narrow else not _fits_lanes(plan, loop)
    return pays and _flat_takes(plan, loop) and _fits_doubles(plan)


def _global_takes(plan: Plan, loop: CompiledLoop) -> bool:
    window_bytes = plan.max_elements * _pixel_bytes(plan)
    # Only in the loop "large" can threads share one window.
    return is_global(plan) and window_bytes < SHARED_WINDOW_BYTES and _window_takes(plan, loop)


def _overlaps_widely(plan: Plan, loop: CompiledLoop) -> bool:
    """Whether a pixel fills a vector, and it pays to pool the rows and then the columns."""
    if len(plan.axes) > 2 or plan.pixel_channels < loop.lanes or not _is_dense(plan, stride=1):
        return False
    rows, columns = _rows_and_columns(plan)
    taps = rows.count * columns.count * plan.max_elements
    return (
        plan.max_elements >= _SEPARABLE_FEWEST_ELEMENTS
        and taps >= _SEPARABLE_FEWEST_READS * rows.size * columns.size
    )


def _running_takes(plan: Plan, loop: CompiledLoop) -> bool:
    return (
        _overlaps_widely(plan, loop)
        and all(axis.cells.max() <= loop.max_terms for axis in plan.axes)
        and plan.axes[-1].size <= _SEPARABLE_MOST_TILES
    )


def _separable64_takes(plan: Plan, loop: CompiledLoop) -> bool:
    if not (_overlaps_widely(plan, loop) and _fits_doubles(plan)):
        return False
    rows, columns = _rows_and_columns(plan)
    return min(rows.kernel, rows.count) * columns.size <= _SEPARABLE_MOST_TILES


def _separable_takes(plan: Plan, loop: CompiledLoop) -> bool:
    if not _separable64_takes(plan, loop):
        return False
    if plan.dtype.kind != "f":
        return _fits_lanes(plan, loop)
    # A float is rounded as its column is added up, and then as the columns are.
    return sum(int(axis.cells.max()) for axis in plan.axes) <= loop.max_terms


def _planes_takes(plan: Plan, loop: CompiledLoop) -> bool:
    return (
        plan.pixel_channels == 1
        and is_global(plan)
        and plan.max_elements * plan.dtype.itemsize < SHARED_WINDOW_BYTES
        and _fits_doubles(plan)
    )


def _streamed_takes(plan: Plan, loop: CompiledLoop) -> bool:
    window_bytes = plan.max_elements * _pixel_bytes(plan)
    if is_global(plan) and window_bytes >= SHARED_WINDOW_BYTES:
        return False  # only in the loop "large" can threads share one window
    return (
        plan.pixel_channels >= _STREAMED_FEWEST_CHANNELS
        and _STREAMED_FEWEST_ELEMENTS <= plan.max_elements <= _STREAMED_MOST_ELEMENTS
    )


def _fits_doubles(plan: Plan) -> bool:
    """Whether a double holds a whole window's sum."""
    sums_int32 = plan.dtype == "int32" and plan.reduction == "sum"
    most_terms = _LARGE_MOST_INT32_TERMS if sums_int32 else _LARGE_MOST_TERMS
    return max(plan.max_elements, plan.max_divisor) <= most_terms


def _binned_takes(plan: Plan, loop: CompiledLoop) -> bool:
    *outer, columns = plan.axes
    if plan.pixel_channels != 1 or columns.dilation != 1 or not _fits_doubles(plan):
        return False
    rows = math.prod(int(axis.cells.max()) for axis in outer)
    is_short = max(columns.size, columns.count) <= _BINNED_MOST_COLUMNS
    if not is_short or rows * columns.size > _BINNED_MOST_ROW_ELEMENTS:
        return False
    if not all(axis.cells.all() for axis in plan.axes):
        return False
    if rows < _BINNED_FEWEST_ROWS:
        return not columns.is_regular and columns.kernel <= _LONG_ROW_ELEMENTS
    tiles_the_row = _BINNED_FEWEST_ROWS <= columns.stride <= columns.kernel <= 2 * columns.stride
    return tiles_the_row or not columns.is_regular


def _large_takes(plan: Plan, loop: CompiledLoop) -> bool:
    columns = plan.axes[-1]
    if columns.dilation != 1 or not _fits_doubles(plan):
        return False
    if not _fits_lanes(plan, loop):
        return True
    row_elements = int(columns.cells.max())
    is_narrow = plan.pixel_channels < loop.lanes
    has_many_vectors = row_elements * plan.pixel_channels >= _LONG_ROW_VECTORS * loop.lanes
    return row_elements > _LONG_ROW_ELEMENTS and (is_narrow or has_many_vectors)


def _indexed_takes(plan: Plan, loop: CompiledLoop) -> bool:
    positions = math.prod(axis.size for axis in plan.axes)
    every_window_has_an_element = all(axis.cells.all() for axis in plan.axes)
    return positions <= loop.max_terms and every_window_has_an_element


def _sliding(name: str, takes: str, supports: Callable[[Plan, CompiledLoop], bool]) -> Loop:
    return Loop(name, takes, supports, reads_blank_row=True, reuses_taps=True)


BINNED = Loop(
    "binned",
    "adaptive or tall windows, with the channels first",
    _binned_takes,
    sums_in_doubles=True,
)
FLAT = Loop(
    "flat", "a max with stride 1, on narrow pixels or in 3-D", _flat_takes, reuses_taps=True
)
BOX = Loop(
    "box",
    "8-bit and float32 sums over large windows with stride 1, on narrow pixels or in 3-D",
    _box_takes,
    sums_in_doubles=True,
    reuses_taps=True,
)
LOOPS = (
    Loop("global", "global pooling with the channels last", _global_takes),
    _sliding("sliding3x3", "3x3 windows with stride 1", _sliding3x3_takes),
    _sliding("sliding3x3s2", "3x3 windows with stride 2", _sliding3x3s2_takes),
    _sliding("rowwise5x5", "5x5 windows with stride 1, on wide pixels", _rowwise5x5_takes),
    _sliding("sliding5x5", "5x5 windows with stride 1", _sliding5x5_takes),
    FLAT,
    BOX,
    Loop(
        "fixed",
        f"windows of {alternatives(UNROLLED_TAPS)} elements, unrolled",
        _fixed_takes,
        adds_in_order=True,
    ),
    Loop(
        "separable",
        f"overlapping 1-D or 2-D windows of {_SEPARABLE_FEWEST_ELEMENTS} elements or more "
        "with stride 1",
        _separable_takes,
        reuses_taps=True,
    ),
    Loop(
        "running",
        f"8-bit sums over overlapping 1-D or 2-D windows of {_SEPARABLE_FEWEST_ELEMENTS} elements "
        "or more with stride 1",
        _running_takes,
        sums_in_doubles=True,
        tries_float32=True,
        reuses_taps=True,
    ),
    Loop(
        "separable64",
        f"float32 and int16 sums over overlapping 1-D or 2-D windows of "
        f"{_SEPARABLE_FEWEST_ELEMENTS} elements or more with stride 1",
        _separable64_takes,
        reuses_taps=True,
    ),
    Loop("planes", "global pooling with the channels first", _planes_takes, sums_in_doubles=True),
    BINNED,
    Loop("streamed", "float32 windows of many elements, on wide pixels", _streamed_takes),
    Loop("large", "large windows, global ones above all", _large_takes, sums_in_doubles=True),
    Loop("window", "any window whose sum fits the lanes", _window_takes, adds_in_order=True),
)
PACKED = Loop(
    "packed",
    "any window of narrow pixels whose sum fits the lanes",
    _packed_takes,
    adds_in_order=True,
)
NARROW_PIXEL_LOOPS = (
    PACKED,
    Loop("indexed", "a max with indices", _indexed_takes),
)


def in_order(builds: Sequence[str]) -> Iterator[tuple[str, Loop]]:
    """The loops of these builds, as they are tried. The builds come widest first.

    A narrower vector that a pixel fills beats a wide one that it does not, and one that reuses taps
    beats a wide one that reads them all. So each of three groups goes through every build.
    """
    reusing = [loop for loop in LOOPS if loop.reuses_taps]
    direct = [loop for loop in LOOPS if not loop.reuses_taps]
    for loops in (reusing, direct, NARROW_PIXEL_LOOPS):
        yield from itertools.product(builds, loops)
