"""Runs a `FloatSum` in any order of addition, on compiled loops.

The usual kernels give the least and the greatest output that each window's total allows. Only where
those differ is the window added in float32, by a program that was traced from the runtime's order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.arithmetic import Cells, FloatSum, Formula, Windows
from qpool._core.caching import cached_property
from qpool._core.floats import in_standard_floats
from qpool._core.plan import Plan
from qpool._core.tensor import value_range
from qpool._dispatch.formulas import CellKernel, alike_windows
from qpool._native import calls
from qpool._native.settling import Settler

_MOST_ELEMENTS, _MOST_SETTLERS = 2**14, 2**7  # which bound the time that planning takes
_CHECKED_WINDOWS = 64
_MAGNITUDE = 0x7FFFFFFF


class SettlingKernel(calls.Kernel):
    """`select` gives the kernel of another plan. All is prepared at the first call."""

    def __init__(self, plan: Plan, select: Callable[[Plan], calls.Kernel]) -> None:
        self._plan, self._select = plan, select

    @staticmethod
    def supports(plan: Plan) -> bool:
        if not (isinstance(plan.arithmetic, FloatSum) and plan.arithmetic.add):
            return False
        sizes = math.prod(map(len, plan.window_sizes)) * len(plan.bands)
        is_small = plan.max_elements <= _MOST_ELEMENTS and sizes <= _MOST_SETTLERS
        is_of_bytes = plan.dtype.itemsize == plan.out_dtype.itemsize == 1
        return is_small and is_of_bytes and all(axis.cells.all() for axis in plan.axes)

    def run(self, x: Array, y: Array, indices: Array | None, threads: int) -> int:
        if isinstance(parts := self._parts, CellKernel):
            return parts.run(x, y, indices, threads)
        low, high, settlers = parts
        most = np.empty_like(y)
        outcome = low.run(x, y, None, threads) | high.run(x, most, None, threads)
        if len(x):
            arrays = [each.reshape(len(x), -1).view(np.uint8) for each in (x, y, most)]
            for settler in settlers:
                settler.run(*arrays)
        return outcome

    @cached_property
    @in_standard_floats
    @np.errstate(all="ignore")
    def _parts(self) -> tuple[calls.Kernel, calls.Kernel, list[Settler]] | CellKernel:
        plan, rule = self._plan, self._plan.arithmetic
        assert isinstance(rule, FloatSum)
        try:
            settlers = _settlers(plan, rule)
        except _UntraceableError:
            return CellKernel(plan)

        def kernel_for(side: int) -> calls.Kernel:
            def bound(windows: Windows) -> Any:
                assert rule.bounds
                ends = rule.bounds(windows)[side]
                return np.where(np.isnan(ends), value_range(plan.out_dtype)[side], ends)

            return self._select(replace(plan, arithmetic=Formula(bound, rule.bands)))

        return kernel_for(0), kernel_for(1), settlers


class _UntraceableError(Exception):
    """The order of addition does more than add, or the output may fall as the sum rises."""


def _settlers(plan: Plan, rule: FloatSum) -> list[Settler]:
    planes = [math.prod(getattr(axis, name) for axis in plan.axes) for name in ("size", "count")]
    pixel, (step, out_step) = (plan.channels, (1, 1)) if plan.channels_last else (1, planes)
    every_byte, settlers = np.arange(256, dtype=np.uint8), []
    for windows in alike_windows(plan):
        places = [each * pixel for each in (windows.starts, windows.places, windows.offsets)]
        for first, end in itertools.pairwise((*plan.bands, plan.channels)):
            cells = replace(windows.cells, channel=first)
            terms = rule.terms(every_byte.view(plan.dtype).astype(np.int64), first)
            largest = np.abs(terms).max() * len(windows.offsets) * np.float32(1.01)
            thresholds = _thresholds(rule, cells, largest, every_byte.view(plan.out_dtype))
            parts = (first, end), (step, out_step), _program(rule, cells), terms, thresholds
            settlers.append(Settler(places[0], places[1], places[2], *parts))
    return settlers


def _thresholds(rule: FloatSum, cells: Cells, largest: Any, outputs: Array) -> Array:
    """For each output, the least float32 sum that gives it or more. It bisects the floats' bits."""

    def as_floats(keys: Array) -> Array:
        return np.copysign(np.abs(keys).astype(np.int32).view(np.float32), keys, dtype=np.float32)

    ends = rule.finish(np.array([-largest, largest], np.float32), cells)
    if not (np.abs(ends) < _MAGNITUDE).all():  # so a conversion may wrap
        raise _UntraceableError
    top = int(np.float32(largest).view(np.int32))
    below, above = np.full(len(outputs), -top - 1), np.full(len(outputs), top + 1)
    while (above - below > 1).any():
        middle = (below + above) // 2
        reaches = rule.finish(as_floats(middle), cells) >= outputs
        below, above = np.where(reaches, below, middle), np.where(reaches, middle, above)
    return as_floats(above)


class _Traced:
    """A value whose additions are written down."""

    def __init__(self, number: int, program: list[tuple[int, int]], terms: int) -> None:
        self.number, self._program, self._terms = number, program, terms

    def __add__(self, other: Any) -> _Traced:
        if not isinstance(other, _Traced):
            return self if other == 0 else NotImplemented
        self._program.append((self.number, other.number))
        return _Traced(self._terms + len(self._program) - 1, self._program, self._terms)

    __radd__ = __add__


def _program(rule: FloatSum, cells: Cells) -> Array:
    """The order of addition as pairs of values. It is checked against the order itself."""
    assert rule.add
    count = math.prod(cells.shape)
    program: list[tuple[int, int]] = []
    try:
        rule.add(np.array([[_Traced(n, program, count) for n in range(count)]]), cells)
    except (TypeError, ValueError, AttributeError):
        raise _UntraceableError from None
    rng = np.random.default_rng(0)
    terms = rng.standard_cauchy((_CHECKED_WINDOWS, count)).astype(np.float32)
    values = list(np.transpose(terms))
    for first, second in program:
        values.append(values[first] + values[second])
    if not np.array_equal(values[-1], rule.add(terms, cells)):
        raise _UntraceableError
    return np.array(program, np.int32).reshape(-1, 2)
