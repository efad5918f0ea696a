"""Passes a plan to the loop "buffered", which takes the arithmetic that the other loops lack."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qpool._core.arithmetic import Exact, Formula
from qpool._core.plan import Plan
from qpool._dispatch.fitting import window_sizes_of
from qpool._dispatch.formulas import FormulaKernel
from qpool._dispatch.geometry import geometry_of
from qpool._dispatch.vectors import Fallback, VectorBinding, suits_vectors
from qpool._dispatch.wide_stages import checks_steps_alone, wide_stages
from qpool._native import calls

# Checking a formula takes some nanoseconds for each accumulator, which a small layer would never
# repay.
_MOST_CHECKED_SUMS = 1 << 23
_MOST_CHECKED_SUMS_PER_ITEM = 1024
_SLOWNESS = 3  # as a multiple of the other vector loops' time


def has_buffered(build: str) -> bool:
    return calls.find_loop(build, "buffered", "max", "uint8") is not None


def buffered_kernel(build: str, plan: Plan) -> calls.Kernel | None:
    """A kernel that runs the plan on that build of the loop, or None if the loop cannot."""
    loop = calls.find_loop(build, "buffered", plan.reduction, plan.dtype.name)
    if loop is None or not _takes(plan, loop):
        return None
    if isinstance(plan.arithmetic, Exact):
        fallback = Fallback(plan) if plan.dtype.kind == "f" else None
        return _kernel(loop, plan, plan.out_dtype.name, fallback)
    if max(map(abs, plan.sum_range(plan.max_elements))) >= 2**31 - 1:
        return None  # a formula's accumulators and outputs pass through 32 bits
    if _is_worth_checking(plan) and (fitted := _kernel(loop, plan, plan.out_dtype.name)):
        return fitted
    # NumPy applies the formula to accumulators from the loop.
    ones = tuple(np.ones_like(divisors) for divisors in plan.divisors)
    of_sums = replace(
        plan, arithmetic=Exact(), out_dtype=np.dtype(np.int32), divisors=ones, bounds=None
    )
    sums = _kernel(loop, of_sums, "int32")
    return sums and FormulaKernel(plan, sums, of_sums.out_dtype)


def buffered_bfloat16_kernel(build: str, plan: Plan, fallback: calls.Kernel) -> calls.Kernel | None:
    """A kernel that runs a float32 plan from bfloat16 to bfloat16, if a pixel fills a vector."""
    loop = calls.find_loop(build, "buffered", plan.reduction, "bfloat16")
    if loop is None or plan.pixel_channels < loop.lanes or not _takes(plan, loop):
        return None
    return _kernel(loop, plan, "bfloat16", fallback)


def _takes(plan: Plan, loop: calls.CompiledLoop) -> bool:
    if not isinstance(plan.arithmetic, Exact | Formula) or plan.numbering:
        return False
    if plan.reduction == "max" and not all(axis.cells.all() for axis in plan.axes):
        return False
    return (
        suits_vectors(plan)
        and max(plan.max_elements, plan.max_divisor) <= loop.max_terms
        and (plan.dtype.kind != "f" or _keeps_float_bound(plan))
    )


def _keeps_float_bound(plan: Plan) -> bool:
    """Whether the loop's lanes are precise enough for the output of a float input."""
    if plan.out_dtype.kind != "f":
        return False  # such a pool is defined in float64, and NaN in it is an error
    if plan.reduction == "max":  # it is rounded once, and the loop reaches float16 through float32
        return (plan.dtype.name, plan.out_dtype.name) != ("float64", "float16")
    return plan.out_dtype != "float64" or plan.dtype == "float64"


def _is_worth_checking(plan: Plan) -> bool:
    """Whether a formula is the same in all channels, and has few enough accumulators to check."""
    sizes = set(window_sizes_of(plan))
    sums = sum(high - low for low, high in (plan.sum_range(size.cells) for size in sizes))
    if checks_steps_alone(plan):
        sums = min(sums, 2 * 256**plan.out_dtype.itemsize * len(sizes))
    items = plan.channels * math.prod(axis.size for axis in plan.axes)
    most = min(_MOST_CHECKED_SUMS, _MOST_CHECKED_SUMS_PER_ITEM * items)
    return len(plan.bands) == 1 and sums <= most


def _kernel(
    loop: calls.CompiledLoop, plan: Plan, out_dtype: str, fallback: calls.Kernel | None = None
) -> calls.Kernel | None:
    stages = wide_stages(plan, window_sizes_of(plan))
    if stages is None:
        return None
    binding = VectorBinding(
        loop=loop,
        out_dtype=out_dtype,
        stages=stages,
        blank_row=np.empty(0, plan.dtype),
        clamp=None,
        fallback=fallback,
        takes_squares=plan.reduction == "squares",
    )
    return calls.VectorKernel(geometry_of(plan, _SLOWNESS), binding)
