"""Passes a plan to the walk kernel, the memoryview kernel that takes every plan."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.arithmetic import Exact, Formula, OrderedSum
from qpool._core.plan import Plan
from qpool._core.tensor import scales_of, value_range, zero_points_of
from qpool._dispatch.formulas import FormulaKernel
from qpool._dispatch.geometry import geometry_of
from qpool._kernels import CHANNEL_TILE, WalkKernel
from qpool._native import calls

_LARGEST_INT32_IN_FLOAT32 = 2**31 - 128
# This kernel's time as a multiple of a vector loop's: a part for each channel, and a part for each
# window, which a pixel's channels share.
_SLOWNESS, _SLOWNESS_PER_WINDOW = 8, 200


class WalkBinding(NamedTuple):
    """What a `WalkKernel` needs beside its geometry."""

    reduction: str
    finish: str
    out_dtype: np.dtype[Any]
    lowest: float
    outside_is_zero: bool
    all_whole: bool
    double_decides: bool
    per_channel: bool
    zero_points: Array
    parameters: Array  # rows: scale, output scale, output zero point, low, high
    ordered: OrderedSum | None


def walk_kernel(plan: Plan) -> calls.Kernel:
    arithmetic = plan.arithmetic
    exact = arithmetic if isinstance(arithmetic, Exact) else Exact()
    columns = [
        zero_points_of(exact.quant),
        scales_of(exact.quant),
        scales_of(exact.out_quant),
        zero_points_of(exact.out_quant),
        *(plan.bounds or ([limit] for limit in _output_limits(plan))),
    ]
    per_channel = any(len(column) > 1 for column in columns)
    table = np.empty((len(columns), plan.channels if per_channel else CHANNEL_TILE))
    for row, column in zip(table, columns, strict=True):
        row[:] = column
    binding = WalkBinding(
        reduction=plan.reduction,
        finish={Exact: "exact", Formula: "totals", OrderedSum: "ordered"}[type(arithmetic)],
        out_dtype=plan.out_dtype,
        lowest=_limits(plan.dtype)[0],
        outside_is_zero=plan.outside == "zero",
        all_whole=not any(axis.has_borders for axis in plan.axes),
        double_decides=plan.dtype.kind != "f" and _double_decides(plan, exact),
        per_channel=per_channel,
        zero_points=table[0].astype(np.int64),
        parameters=table[1:],
        ordered=arithmetic if isinstance(arithmetic, OrderedSum) else None,
    )
    geometry = geometry_of(plan, slowness=_SLOWNESS + _SLOWNESS_PER_WINDOW / plan.pixel_channels)
    kernel = WalkKernel(geometry, binding)
    return FormulaKernel(plan, kernel, np.int64) if isinstance(arithmetic, Formula) else kernel


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    return (-math.inf, math.inf) if dtype.kind == "f" else value_range(dtype)


def _output_limits(plan: Plan) -> tuple[float, float]:
    low, high = _limits(plan.out_dtype)
    saturates_in_float32 = isinstance(plan.arithmetic, OrderedSum)
    return low, min(high, _LARGEST_INT32_IN_FLOAT32) if saturates_in_float32 else high


def _double_decides(plan: Plan, exact: Exact) -> bool:
    """Whether `total * scale / (divisor * out_scale)` in float64 always rounds the right way.

    Both products are then exact, and a quotient that is no tie lies over an ulp from one.
    """
    if plan.reduction == "squares":
        return False
    low, high = plan.sum_range(plan.max_elements)
    if set(scales_of(exact.quant) + scales_of(exact.out_quant)) == {1.0}:
        return high - low < 2**50  # `small_to_double` and the tie each need a bit of the 53
    # A scale has 24 bits, which leaves 27 for the accumulator, and for the divisor times an output
    # of 16 bits and a half.
    return plan.out_dtype.itemsize <= 2 and max(high - low, plan.max_divisor << 17) < 2**27
