"""Runs a `Formula` in NumPy, on window totals from a compiled kernel."""

from __future__ import annotations

import itertools
import math
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import Array
from qpool._core.arithmetic import Windows
from qpool._core.floats import in_standard_floats
from qpool._core.geometry import Ints, per_output
from qpool._core.plan import Plan
from qpool._native import calls

_TOTALS_AT_ONCE = 1 << 18  # bounds the memory that they take


class FormulaKernel(calls.Kernel):
    """Evaluates the plan's formula on what `totals` writes, which has that dtype."""

    def __init__(self, plan: Plan, totals: calls.Kernel, dtype: DTypeLike) -> None:
        self._plan, self._totals, self._dtype = plan, totals, dtype
        counts = tuple(axis.count for axis in plan.axes)
        self._shape = (*counts, plan.channels) if plan.channels_last else (plan.channels, *counts)

    @in_standard_floats
    def run(self, x: Array, y: Array, indices: Array | None, threads: int) -> int:
        step = max(_TOTALS_AT_ONCE // math.prod(self._shape), 1)
        for first in range(0, len(x), step):
            part = slice(first, first + step)
            outputs = y[part].reshape(-1, *self._shape)
            totals = np.empty(outputs.shape, self._dtype)
            self._totals.run(x[part], totals, None if indices is None else indices[part], threads)
            if not self._plan.channels_last:
                totals, outputs = np.moveaxis(totals, 1, -1), np.moveaxis(outputs, 1, -1)
            self._finish(totals, outputs)
        return 0

    @cached_property
    def _sizes(self) -> list[list[tuple[int, int, Ints]]]:
        """For each axis and each size of window along it: the cells, divisor and outputs."""
        plan, sizes = self._plan, []
        for axis, divisors, pairs in zip(plan.axes, plan.divisors, plan.window_sizes, strict=True):
            cells, divisors = per_output(axis, axis.cells), per_output(axis, divisors)
            sizes.append(
                [
                    (count, divisor, np.flatnonzero((cells == count) & (divisors == divisor)))
                    for count, divisor in pairs
                ]
            )
        return sizes

    def _finish(self, totals: Array, outputs: Array) -> None:
        """Applies the formula to each size of window and band of channels in turn."""
        plan = self._plan
        has_one_size = all(len(sizes) == 1 for sizes in self._sizes)
        for group in itertools.product(*self._sizes):
            all_cells, all_divisors, places = zip(*group, strict=True)
            spatial = (Ellipsis,) if has_one_size else np.ix_(*places)
            for first, end in itertools.pairwise((*plan.bands, plan.channels)):
                where = (slice(None), *spatial, slice(first, end))
                chosen = totals[where].astype(np.int64, copy=False)
                size = math.prod(all_cells), math.prod(all_divisors)
                results = plan.apply_formula(Windows(chosen.ravel(), *size, first, all_cells))
                outputs[where] = results.reshape(chosen.shape)
        if plan.bounds:
            np.clip(outputs, *(bound.astype(outputs.dtype) for bound in plan.bounds), out=outputs)
