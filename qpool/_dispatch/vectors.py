"""Passes a plan to a vector loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from qpool._core.arguments import Array
from qpool._core.arithmetic import CellFormula
from qpool._core.caching import cached_property
from qpool._core.floats import in_standard_floats
from qpool._core.plan import Plan
from qpool._core.tensor import dtype_name, value_range
from qpool._dispatch.fitting import MAX_WINDOW_SIZES, can_fit, is_mean_in_float32, stages_for
from qpool._dispatch.geometry import geometry_of
from qpool._dispatch.lines import memoryview_kernel
from qpool._dispatch.loops import Loop
from qpool._dispatch.stages import Stage
from qpool._dispatch.wide_stages import WideStage
from qpool._native import calls

_PARTIAL_BUILD = "avx2_128"
_MAX_PIXEL = 1 << 20  # bounds the memory that planning takes
# These reductions do several times the work for each byte, having widened it to 32 bits.
_SLOWNESS = {"ordered": 4, "indexed": 4}
# Every row that is tried asks for it.
_REDUCTION_OF_PLAN: WeakKeyDictionary[Plan, str | None] = WeakKeyDictionary()


class Clamp(NamedTuple):
    """The activation, as a second pass over the output."""

    loop: calls.CompiledLoop
    low: float
    high: float


class Fallback(calls.Kernel):
    """The memoryview kernel of a plan, prepared when a call first needs it. Few ever do."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @cached_property
    def _kernel(self) -> calls.Kernel:
        return memoryview_kernel(self._plan, expects_special_floats=True)

    @in_standard_floats
    def run(self, x: Array, y: Array, indices: Array | None, threads: int) -> int:
        return self._kernel.run(x, y, indices, threads)


class VectorBinding(NamedTuple):
    """What a `VectorKernel` needs beside its geometry."""

    loop: calls.CompiledLoop
    out_dtype: str
    stages: Sequence[Stage | WideStage]
    blank_row: Array
    clamp: Clamp | None
    fallback: calls.Kernel | None  # redoes a float call that meets NaN or overflows
    takes_squares: bool = False  # then an underflow calls for the fallback too


def is_compiled(build: str, loop: Loop) -> bool:
    """Whether the build has the loop. A partial build has only some."""
    if build != _PARTIAL_BUILD:
        return True
    probes = (("max", "uint8"), ("sum", "uint8"), ("sum", "float32"))
    return any(calls.find_loop(build, loop.name, *probe) for probe in probes)


def vector_kernel(build: str, loop: Loop, plan: Plan) -> calls.Kernel | None:
    """A kernel that runs the plan on that build of the loop, or None if the loop cannot."""
    reduction = vector_reduction(plan)
    if reduction is None:
        return None
    compiled = calls.find_loop(build, loop.name, reduction, dtype_name(plan.dtype))
    if compiled is None or not loop.supports(plan, compiled):
        return None
    stages = stages_for(
        plan, reduction, loop.sums_in_doubles, loop.tries_float32, tries_fixed_point=True
    )
    if stages is None:
        return None
    # A row's last vector may run on past its end.
    row_items = plan.axes[-1].size * plan.pixel_channels + compiled.lanes
    binding = VectorBinding(
        loop=compiled,
        out_dtype=dtype_name(plan.out_dtype),
        stages=stages,
        blank_row=np.full(row_items if loop.reads_blank_row else 0, _blank(plan), plan.dtype),
        clamp=_clamp(build, plan),
        fallback=Fallback(plan) if plan.dtype.kind == "f" else None,
    )
    geometry = geometry_of(plan, _SLOWNESS.get(reduction, 1), loop.reuses_taps)
    return calls.VectorKernel(geometry, binding)


def vector_reduction(plan: Plan) -> str | None:
    """The name of the reduction in `reductions.h` that computes the plan, if there is one."""
    try:
        return _REDUCTION_OF_PLAN[plan]
    except KeyError:
        return _REDUCTION_OF_PLAN.setdefault(plan, _find_reduction(plan))


def _find_reduction(plan: Plan) -> str | None:
    if (isinstance(plan.arithmetic, CellFormula) and not plan.ordered) or not suits_vectors(plan):
        return None
    if plan.dtype == np.float64 or any(len(bound) > 1 for bound in plan.bounds or ()):
        return None
    if plan.reduction == "max" and plan.keeps_values:
        return "indexed" if plan.numbering else "max"
    if plan.reduction == "squares" or plan.numbering:
        return None
    if plan.ordered:
        return "ordered" if plan.out_dtype == plan.dtype else None
    if is_mean_in_float32(plan):
        return "sum"
    if plan.dtype.itemsize > 1 or plan.out_dtype.itemsize > 1:
        # SumInts estimates the quotient in 32 bits, so it must be no larger than an item.
        return "sum" if plan.keeps_values and (plan.averages or plan.dtype.kind == "f") else None
    if not can_fit(plan):
        return None
    return "converted" if plan.reduction == "max" else "sum"


def suits_vectors(plan: Plan) -> bool:
    """Whether the plan's windows are of the kind that vector loops know."""
    return (
        plan.outside == "skip"
        and plan.pixel_channels <= _MAX_PIXEL
        and all(axis.stride > 0 and axis.size for axis in plan.axes)
        and math.prod(map(len, plan.window_sizes)) <= MAX_WINDOW_SIZES
    )


def _blank(plan: Plan) -> float:
    """The item that leaves an accumulator as it is."""
    if plan.reduction == "max":
        return -math.inf if plan.dtype.kind == "f" else value_range(plan.dtype)[0]
    # The loops add int8 as codes, and the lowest value is code 0.
    return value_range(plan.dtype)[0] if plan.dtype == np.int8 else 0


def _clamp(build: str, plan: Plan) -> Clamp | None:
    if plan.bounds is None:
        return None
    loop = calls.find_loop(build, "clamp", "max", dtype_name(plan.out_dtype))
    assert loop is not None, "every dtype that a vector loop writes has a clamp"
    lows, highs = plan.bounds
    return Clamp(loop, lows[0], highs[0])
