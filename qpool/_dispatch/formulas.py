"""Runs a `Formula` or a `CellFormula` in NumPy, where no compiled loop fits it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import Array
from qpool._core.arithmetic import Cells
from qpool._core.caching import cached_property
from qpool._core.floats import in_standard_floats
from qpool._core.geometry import Axis, Ints, per_output, taps_below
from qpool._core.plan import Plan
from qpool._native import calls

_SUMS_AT_ONCE = 1 << 18  # bounds the memory that they take


class FormulaKernel(calls.Kernel):
    """Evaluates the plan's formula on what `totals` writes, which has that dtype."""

    def __init__(self, plan: Plan, totals: calls.Kernel, dtype: DTypeLike) -> None:
        self._plan, self._totals, self._dtype = plan, totals, dtype
        counts = tuple(axis.count for axis in plan.axes)
        self._shape = (*counts, plan.channels) if plan.channels_last else (plan.channels, *counts)

    @in_standard_floats
    def run(self, x: Array, y: Array, indices: Array | None, threads: int) -> int:
        step = max(_SUMS_AT_ONCE // math.prod(self._shape), 1)
        for first in range(0, len(x), step):
            part = slice(first, first + step)
            outputs = y[part].reshape(-1, *self._shape)
            sums = np.empty(outputs.shape, self._dtype)
            self._totals.run(x[part], sums, None if indices is None else indices[part], threads)
            if not self._plan.channels_last:
                sums, outputs = np.moveaxis(sums, 1, -1), np.moveaxis(outputs, 1, -1)
            self._finish(sums, outputs)
        return 0

    @cached_property
    def _sizes(self) -> list[list[tuple[int, int, Ints]]]:
        """For each axis and each size of window along it: the elements, divisor and outputs."""
        plan, sizes = self._plan, []
        for axis, divisors, pairs in zip(plan.axes, plan.divisors, plan.window_sizes, strict=True):
            elements, divisors = per_output(axis, axis.cells), per_output(axis, divisors)
            sizes.append(
                [
                    (count, divisor, np.flatnonzero((elements == count) & (divisors == divisor)))
                    for count, divisor in pairs
                ]
            )
        return sizes

    @cached_property
    def _groups(self) -> list[tuple[tuple[Any, ...], tuple[int, int, int, tuple[int, ...]]]]:
        """For each size of window and band of channels: its outputs, and the rest of `Windows`."""
        plan, groups = self._plan, []
        has_one_size = all(len(sizes) == 1 for sizes in self._sizes)
        for group in itertools.product(*self._sizes):
            shape, divisors, places = zip(*group, strict=True)
            spatial = (Ellipsis,) if has_one_size else np.ix_(*places)
            for first, end in itertools.pairwise((*plan.bands, plan.channels)):
                where = (slice(None), *spatial, slice(first, end))
                groups.append((where, (math.prod(shape), math.prod(divisors), first, shape)))
        return groups

    def _finish(self, sums: Array, outputs: Array) -> None:
        plan = self._plan
        for where, fields in self._groups:
            chosen = sums[where].astype(np.int64, copy=False)
            results = plan.apply_formula_in_place(chosen.ravel(), *fields)
            outputs[where] = results.reshape(chosen.shape)
        if plan.bounds:
            np.clip(outputs, *(bound.astype(outputs.dtype) for bound in plan.bounds), out=outputs)


_ELEMENTS_AT_ONCE = 1 << 16  # so that the function's temporaries stay in the cache
# A function may loop over a window's elements in Python, so large windows come many at a time too.
_LEAST_WINDOWS_AT_ONCE, _MOST_ELEMENTS_AT_ONCE = 1 << 9, 1 << 21


class _Group(NamedTuple):
    """The windows along one axis that have the same size and divisor."""

    outputs: Ints
    first_elements: Ints  # for each output, the position of its first input element
    cells: int
    divisor: int
    skipped: int  # taps before the input, or 0 for all if the formula does not read that


class AlikeWindows(NamedTuple):
    """The windows of one size, as positions in a plane."""

    cells: Cells  # with no values
    starts: Ints
    places: Ints  # in the output
    offsets: Ints  # of a window's elements, from its start


def alike_windows(plan: Plan) -> Iterator[AlikeWindows]:
    along_axes = zip(plan.axes, plan.divisors, strict=True)
    for groups in itertools.product(*(_groups(*each, plan.reads_skipped) for each in along_axes)):
        sizes, counts = [axis.size for axis in plan.axes], [axis.count for axis in plan.axes]
        shape = tuple(group.cells for group in groups)
        taps = [
            np.arange(elements) * a.dilation for elements, a in zip(shape, plan.axes, strict=True)
        ]
        offsets = _flat_positions(taps, sizes)
        starts = _flat_positions([group.first_elements for group in groups], sizes)
        places = _flat_positions([group.outputs for group in groups], counts)
        divisor = math.prod(group.divisor for group in groups)
        is_whole = plan.is_whole(shape)
        skipped = tuple(group.skipped for group in groups) if plan.reads_skipped else ()
        cells = Cells(offsets[:0], shape, divisor, 0, is_whole, skipped)
        yield AlikeWindows(cells, starts, places, offsets)


class CellKernel(calls.Kernel):
    """All in NumPy, on one thread."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @cached_property
    def _windows(self) -> list[AlikeWindows]:
        """Made at the first call, so that planning takes no memory for a long axis."""
        return list(alike_windows(self._plan))

    @in_standard_floats
    def run(self, x: Array, y: Array, indices: Array | None, threads: int) -> int:
        plan = self._plan
        pixels = self._as_pixels(x, math.prod(axis.size for axis in plan.axes))
        outputs = self._as_pixels(y, math.prod(axis.count for axis in plan.axes))
        for windows in self._windows:
            self._pool(windows, pixels, outputs)
        if plan.bounds:
            np.clip(outputs, *(bound.astype(outputs.dtype) for bound in plan.bounds), out=outputs)
        return 0

    def _as_pixels(self, array: Array, plane: int) -> Array:
        """A view as [image, position in the plane, channel], with the dtype that the plan reads."""
        plan = self._plan
        if array.dtype.itemsize == 1 and plan.dtype == plan.out_dtype:
            array = array.view(plan.dtype)
        if plan.channels_last:
            return array.reshape(len(array), plane, plan.channels)
        return array.reshape(len(array), plan.channels, plane).swapaxes(1, 2)

    def _pool(self, windows: AlikeWindows, pixels: Array, outputs: Array) -> None:
        plan, (blank, starts, places, offsets) = self._plan, windows
        elements = max(len(offsets), 1)
        elements_at_once = min(
            max(_ELEMENTS_AT_ONCE, elements * _LEAST_WINDOWS_AT_ONCE), _MOST_ELEMENTS_AT_ONCE
        )
        windows_at_once = max(elements_at_once // elements, 1)
        for band, channels in self._channel_runs(windows_at_once):
            width = channels.stop - channels.start
            step = max(windows_at_once // width, 1)
            end = len(pixels) * len(starts)
            for first in range(0, end, step):
                images, numbers = np.divmod(np.arange(first, min(first + step, end)), len(starts))
                gathered = pixels[images, offsets[:, None] + starts[numbers], channels]
                values = gathered.reshape(len(offsets), len(images) * width).T
                cells = replace(blank, values=values, channel=band)
                results = plan.apply_cell_formula(cells)
                outputs[images, places[numbers], channels] = results.reshape(-1, width)

    def _channel_runs(self, longest: int) -> Iterator[tuple[int, slice]]:
        """Each band's first channel, with its channels in runs of at most `longest`."""
        for band, end in itertools.pairwise((*self._plan.bands, self._plan.channels)):
            for first in range(band, end, longest):
                yield band, slice(first, min(first + longest, end))


def _groups(axis: Axis, distinct_divisors: Ints, by_skipped: bool) -> Iterator[_Group]:
    elements, divisors = per_output(axis, axis.cells), per_output(axis, distinct_divisors)
    skipped = per_output(axis, taps_below(axis, 0))
    starts = np.arange(axis.count) * axis.stride - axis.before if axis.is_regular else axis.starts
    first_elements = starts + skipped * axis.dilation
    for size, divisor in sorted(
        set(zip(axis.cells.tolist(), distinct_divisors.tolist(), strict=True))
    ):
        outputs = np.flatnonzero((elements == size) & (divisors == divisor))
        for taps in np.unique(skipped[outputs]).tolist() if by_skipped else [0]:
            alike = outputs[skipped[outputs] == taps] if by_skipped else outputs
            yield _Group(alike, first_elements[alike], size, divisor, taps)


def _flat_positions(along_axes: list[Ints], sizes: list[int]) -> Ints:
    """Every combination of positions along the axes, as row-major offsets into a plane."""
    flat = np.zeros(1, np.int64)
    for positions, size in zip(along_axes, sizes, strict=True):
        flat = (flat[:, None] * size + positions).ravel()
    return flat
