"""The order in which ONNX Runtime's float32 operators add a window's cells."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

from qpool._homes.onnx.kernels import Adder, FloatSteps
from qpool.models._onnx.surroundings import Surroundings
from qpool.runtimes import Layer
from qpool.runtimes._builtin.onnxruntime.qdq import sum_in_lanes
from qpool.runtimes.rounding import sum_in_order

_ROW_MAJOR_OPSET = 19  # from which AveragePool has a plain loop of its own
_LARGEST_VECTOR_KERNEL = 32
# The blocked layout (NCHWc) takes whole vectors of channels.
_AVX2_CHANNELS, _AVX512_CHANNELS = 8, 16
# A second step divides once more, or multiplies by a factor that was itself rounded.
_ROUNDINGS_OF_A_FURTHER_STEP = 3
# Operators that were seen to add once, and then to divide or multiply as they are written.
_ONE_SUM = (
    ("AveragePool",),
    ("GlobalAveragePool",),
    ("ReduceMean",),
    ("ReduceSum",),
    ("ReduceSum", "Div"),
    ("ReduceSum", "Mul"),
)


def float_steps(around: Surroundings, layer: Layer, is_x86: bool, is_optimized: bool) -> FloatSteps:
    """How the pool's float operators round, as far as that is known."""
    steps = _sums_and_roundings(around, layer, is_x86, is_optimized)
    if len(around.operators) > 1 and set(around.operators) == {"ReduceMean"}:
        if not _steps_cover_the_window(around, layer):
            return steps
        steps = replace(steps, axes_by_step=around.axes_by_step)
    elif around.operators not in _ONE_SUM:
        return steps
    return replace(steps, knows_all_but_order=is_x86)


def _steps_cover_the_window(around: Surroundings, layer: Layer) -> bool:
    """They do unless the user has given the node another window."""
    averaged = set(itertools.chain.from_iterable(around.axes_by_step))
    wide = {number for number, size in enumerate(layer.kernel) if size > 1}
    return layer.config.op == "mean" and wide <= averaged <= set(range(len(layer.axes)))


def _sums_and_roundings(
    around: Surroundings, layer: Layer, is_x86: bool, is_optimized: bool
) -> FloatSteps:
    is_half = around.has_half_scales
    if around.operators in (("ReduceSum", "Div"), ("ReduceSum", "Mul")):
        return FloatSteps(None, 0, is_half, has_factor="Mul" in around.operators[1:])
    if len(around.operators) > 1:
        return FloatSteps(None, _ROUNDINGS_OF_A_FURTHER_STEP * len(around.operators), is_half)
    may_be_blocked = is_x86 and is_optimized and len(layer.axes) == 2
    may_be_blocked = may_be_blocked and layer.channels % _AVX2_CHANNELS == 0
    if around.operators == ("AveragePool",):
        return FloatSteps(_windowed_order(around, layer, is_x86, may_be_blocked), 0, is_half)
    # A global average is blocked only if the operator before it is.
    follows_floats = around.before is not None and bool(around.before.steps)
    if around.operators == ("GlobalAveragePool",) and is_x86:
        return FloatSteps(None if may_be_blocked and follows_floats else sum_in_lanes, 0, is_half)
    return FloatSteps(None, 0, is_half)


def _windowed_order(
    around: Surroundings, layer: Layer, is_x86: bool, may_be_blocked: bool
) -> Adder | None:
    config = layer.config
    if around.opset >= _ROW_MAJOR_OPSET or (config.ceil_mode and config.count_include_pad):
        return sum_in_order
    if may_be_blocked:
        return sum_in_order if layer.channels % _AVX512_CHANNELS == 0 else None
    if not is_x86 or around.has_pad:
        return None
    if not layer.is_padded and all(a.kernel == a.size and a.stride == 1 for a in layer.axes):
        return sum_in_lanes
    has_vector_kernel = layer.axes[-1].stride <= 2 and max(layer.kernel) <= _LARGEST_VECTOR_KERNEL
    if len(layer.axes) == 1 or not has_vector_kernel:
        return sum_in_order
    return _by_columns(layer)


def _by_columns(layer: Layer) -> Adder | None:
    """Sums each column of a window, and then the columns.

    A formula is told only how many cells a window has. So this gives None if the border cuts two
    windows to different shapes of one size.
    """
    columns_of: dict[int, int] = {}
    for *outer, columns in itertools.product(*(set(axis.cells.tolist()) for axis in layer.axes)):
        cells = math.prod(outer) * columns
        groups = 1 if cells == columns else columns  # one row is added as one column is
        if cells == 0 or columns_of.setdefault(cells, groups) != groups:
            return None

    def add(terms: Any) -> Any:
        windows, cells = terms.shape
        grid = terms.reshape(windows, cells // columns_of[cells], columns_of[cells])
        return sum_in_order(sum_in_order(grid.swapaxes(1, 2)))

    return add
