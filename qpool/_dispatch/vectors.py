"""Hands a plan to a vector loop."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from qpool import _kernels
from qpool._descriptions.arguments import Array
from qpool._descriptions.plan import Formula, OrderedSum, Plan
from qpool._descriptions.tensor import value_range
from qpool._dispatch.geometry import geometry_of
from qpool._dispatch.memoryviews import memoryview_kernel
from qpool._dispatch.stages import stages_for

# These bound the time and memory that planning takes.
_MAX_WINDOW_SIZES = 1024
_MAX_FORMULA_TOTALS = 1 << 23
_MAX_PIXEL = 1 << 20


class VectorBinding(NamedTuple):
    build: str
    loop: str
    reduction: str
    dtype: str
    out_dtype: str
    stages: Array
    referents: object
    blank_row: Array
    bounds: tuple[float, float] | None
    careful: _kernels.Kernel | None


def vector_reduction(plan: Plan) -> str | None:
    """The reduction in `loops.cpp` that computes the plan, if there is one."""
    if not _is_regular(plan):
        return None
    if plan.reduction == "max" and plan.keeps_values:
        return "indexed" if plan.numbering else "max"
    if plan.reduction == "squares" or plan.numbering:
        return None
    if plan.dtype.itemsize > 1 or plan.out_dtype.itemsize > 1:
        # SumInts estimates the quotient in 32 bits, so it must be no larger than an item.
        averages = all(d >= c for sizes in plan.window_sizes for c, d in sizes)
        return "sum" if plan.keeps_values and (averages or plan.dtype.kind == "f") else None
    if isinstance(plan.arithmetic, OrderedSum):
        return "ordered" if plan.out_dtype == plan.dtype else None
    if isinstance(plan.arithmetic, Formula):
        low, high = plan.total_range(plan.max_cells)
        totals = (high - low) * len(plan.bands) * math.prod(map(len, plan.window_sizes))
        if totals > _MAX_FORMULA_TOTALS or len(plan.bands) > 256:
            return None
    elif any(q and q.axis is not None for q in (plan.arithmetic.quant, plan.arithmetic.out_quant)):
        return None
    return "converted" if plan.reduction == "max" else "sum"


def _is_regular(plan: Plan) -> bool:
    return (
        plan.outside == "skip"
        and plan.pixel <= _MAX_PIXEL
        and all(axis.stride > 0 and axis.size for axis in plan.axes)
        and math.prod(map(len, plan.window_sizes)) <= _MAX_WINDOW_SIZES
        and (plan.bounds is None or all(len(bound) == 1 for bound in plan.bounds))
    )


def vector_kernel(plan: Plan, build: str, loop: str, reduction: str) -> _kernels.Kernel | None:
    """None if no output stage of the vector loops reproduces the plan's arithmetic."""
    stages = stages_for(plan, reduction, in_doubles=loop in ("large", "planes"))
    if stages is None:
        return None
    is_float = plan.dtype.kind == "f"
    lowest = -math.inf if is_float else value_range(plan.dtype)[0]
    blank = lowest if plan.reduction == "max" or plan.dtype == np.int8 else 0
    row = plan.axes[-1].size * plan.pixel if loop.startswith("sliding") else 0
    binding = VectorBinding(
        build=build,
        loop=loop,
        reduction=reduction,
        dtype=plan.dtype.name,
        out_dtype=plan.out_dtype.name,
        stages=stages.records,
        referents=stages.referents,
        blank_row=np.full(row, blank, plan.dtype),
        bounds=None if plan.bounds is None else (plan.bounds[0][0], plan.bounds[1][0]),
        careful=memoryview_kernel(plan) if is_float else None,
    )
    slowness = 4 if reduction in ("ordered", "indexed") else 1
    geometry = geometry_of(plan, slowness, reuses_taps=loop.startswith(("sliding", "separable")))
    return _kernels.VectorKernel(geometry, binding)
