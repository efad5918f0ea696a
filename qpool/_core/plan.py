"""Everything that a kernel needs, with no trace of the runtime that it came from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from qpool._core.arguments import Array
from qpool._core.arithmetic import (
    CellFormula,
    Cells,
    Exact,
    FloatSum,
    Formula,
    OrderedSum,
    PlannedArithmetic,
    Windows,
)
from qpool._core.caching import cached_property
from qpool._core.errors import InputValueError
from qpool._core.geometry import Axis, Ints, distinct_outputs
from qpool._core.tensor import value_range

Reduction = Literal["max", "sum", "squares"]
# What a max reads for a tap outside the input: nothing, the nearest edge element, or a stored 0.
Outside = Literal["skip", "edge", "zero"]


@dataclass(frozen=True)
class Numbering:
    """How a runtime numbers the positions of maxima.

    An index is `image * per_image + channel * per_channel + position * per_position`, where
    `position` counts row by row within one channel's plane.

    Parameters
    ----------
    dtype : str, default "int64"
        The dtype of the indices.
    per_image, per_channel, per_position : int
        What each adds to an index. The defaults number the positions of a plane.

    Examples
    --------
    >>> class Interleaved(qpool.runtimes.Runtime):
    ...     def numbering(self, layer):
    ...         return qpool.runtimes.Numbering(per_channel=1, per_position=layer.channels)
    >>> x = np.arange(8, dtype=np.int8).reshape(1, 2, 2, 2)
    >>> qpool.max_pool(x, 2, return_indices=True, runtime=Interleaved())[1].ravel().tolist()
    [6, 7]
    """

    dtype: str = "int64"
    per_image: int = 0
    per_channel: int = 0
    per_position: int = 1


@dataclass(frozen=True, eq=False)
class Plan:
    """A valid layer, reduced to data. It serves any batch size, unless `depends_on_batch`."""

    reduction: Reduction
    dtype: np.dtype[Any]  # as the kernel reads and compares the input
    out_dtype: np.dtype[Any]
    channels: int
    channels_last: bool
    axes: tuple[Axis, ...]
    divisors: tuple[Ints, ...]  # per axis and distinct window; a window's is their product
    arithmetic: PlannedArithmetic
    bounds: tuple[Array, Array] | None  # the activation, as stored values; per channel or single
    outside: Outside
    numbering: Numbering | None  # None without indices
    folded_shape: tuple[int, ...] = ()  # the input's sizes, if `axes` has them as one "plane"

    @cached_property
    def is_regular(self) -> bool:
        """Whether no axis lists its windows in a table."""
        return all(axis.is_regular for axis in self.axes)

    @property
    def reads_shape(self) -> bool:
        """Whether a `Formula` tells apart windows with the same number of elements."""
        return isinstance(self.arithmetic, Formula) and self.arithmetic.reads_shape

    @property
    def averages(self) -> bool:
        """Whether every window is divided by at least its elements, as in a mean."""
        return all(
            divisor >= elements for sizes in self.window_sizes for elements, divisor in sizes
        )

    @property
    def reads_skipped(self) -> bool:
        """Whether an output depends on how many of its window's taps lie before the input."""
        return isinstance(self.arithmetic, CellFormula) and self.arithmetic.reads_skipped

    def is_whole(self, shape: Sequence[int]) -> bool:
        """Whether a window with so many elements along each axis lies wholly inside the input."""
        along_axes = zip(shape, self.axes, strict=True)
        return all(elements == axis.kernel for elements, axis in along_axes if axis.is_regular)

    @property
    def pixel_channels(self) -> int:
        """How many channels lie side by side in memory."""
        return self.channels if self.channels_last else 1

    @cached_property
    def keeps_values(self) -> bool:
        """Whether inputs and outputs are the same kind of number, with nothing to convert."""
        return self.arithmetic == Exact() and self.dtype == self.out_dtype

    @cached_property
    def max_elements(self) -> int:
        """The most input elements that any window holds."""
        return math.prod([sizes[-1][0] if sizes else 0 for sizes in self.window_sizes])

    @cached_property
    def max_divisor(self) -> int:
        """The largest divisor of any window."""
        return math.prod(max((each for _, each in sizes), default=0) for sizes in self.window_sizes)

    @cached_property
    def window_sizes(self) -> tuple[list[tuple[int, int]], ...]:
        """Per axis, the different (elements, divisor) pairs among its windows, in order."""
        return tuple(
            sorted(set(zip(axis.cells.tolist(), divisors.tolist(), strict=True)))
            for axis, divisors in zip(self.axes, self.divisors, strict=True)
        )

    @cached_property
    def bands(self) -> tuple[int, ...]:
        """The first channel of each run of channels that a formula treats alike."""
        splits = self.arithmetic.bands if isinstance(self.arithmetic, Formula | CellFormula) else ()
        return (0, *sorted({split for split in splits if 0 < split < self.channels}))

    @property
    def ordered(self) -> OrderedSum | None:
        """Its arithmetic as a sum in row-major order, if it is one."""
        rule = self.arithmetic
        return (
            rule.row_major
            if isinstance(rule, FloatSum)
            else rule
            if isinstance(rule, OrderedSum)
            else None
        )

    def of_one_output(self, position: Sequence[int]) -> Plan:
        """The plan that reads the same input, and gives only the output at a spatial position."""
        axes, divisors = [], []
        for axis, distinct_divisors, output in zip(self.axes, self.divisors, position, strict=True):
            first, taps = output * axis.stride - axis.before, axis.kernel
            if axis.table:
                first, taps = axis.table[output]
            axes.append(replace(axis, kernel=taps, before=-first, stride=1, count=1, table=None))
            row = distinct_outputs(axis).searchsorted(output, "right") - 1
            divisors.append(distinct_divisors[row : row + 1])
        return replace(self, axes=tuple(axes), divisors=tuple(divisors))

    def sum_range(self, cells: int) -> tuple[int, int]:
        """The least and the greatest accumulator of a window of integers."""
        low, high = value_range(self.dtype)
        return (low, high) if self.reduction == "max" else (low * cells, high * cells)

    def apply_formula(self, windows: Windows) -> Array:
        """The outputs of a plan with a `Formula`, before the activation."""
        # A function that works in place must not change the accumulators that another is given
        # next.
        return self.apply_formula_in_place(
            windows.total.copy(), windows.cells, windows.divisor, windows.channel, windows.shape
        )

    def apply_formula_in_place(
        self, totals: Ints, elements: int, divisor: int, channel: int, shape: tuple[int, ...]
    ) -> Array:
        """The same for the fields of `Windows`. The formula may overwrite `totals`."""
        assert isinstance(self.arithmetic, Formula)
        shape = (self.folded_shape or shape) if self.arithmetic.reads_shape else ()
        windows = Windows(totals, elements, divisor, channel, shape)
        with np.errstate(all="ignore"):
            return self._saturated(self.arithmetic.function(windows), len(totals))

    def apply_cell_formula(self, elements: Cells) -> Array:
        """The outputs of a plan with a `CellFormula`, before the activation."""
        assert isinstance(self.arithmetic, CellFormula)
        own_copy = replace(elements, values=elements.values.astype(np.int64))
        with np.errstate(all="ignore"):
            return self._saturated(self.arithmetic.function(own_copy), len(elements.values))

    def _saturated(self, results: Any, windows: int) -> Array:
        results = np.asarray(results)
        if results.shape != (windows,):
            raise InputValueError(
                f"the runtime's formula returned shape {results.shape} for {windows} windows"
            )
        least, most = value_range(self.out_dtype)
        # Most formulas stay in range, and looking is quicker than clamping. A NaN is found too.
        if windows == 0 or (
            least <= results.item(results.argmin()) and results.item(results.argmax()) <= most
        ):
            return np.array(results, self.out_dtype)
        if results.dtype == np.int64:
            return np.asarray(np.minimum(np.maximum(results, least), most), self.out_dtype)
        # In float64, which holds int32's limits exactly. fmax takes NaN to the lower one.
        low, high = np.float64(least), np.float64(most)
        return np.asarray(np.minimum(np.fmax(results, low), high), self.out_dtype)
