"""Everything that a kernel needs, with no trace of the runtime that it came from."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from qpool._descriptions.arguments import Array
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.geometry import Axis, Ints
from qpool._descriptions.tensor import QuantParams, value_range


@dataclass(frozen=True)
class Exact:
    """Real arithmetic, rounded once to nearest with ties to even. None is scale 1, zero point 0."""

    quant: QuantParams | None = None
    out_quant: QuantParams | None = None


@dataclass(frozen=True)
class Windows:
    """Windows of one size in one band of channels: the argument of a `Formula`."""

    total: Ints  # each window's sum or maximum, of the integers as stored
    cells: int  # input cells in each window
    divisor: int
    channel: int  # the band's first channel


@dataclass(frozen=True)
class Formula:
    """Integer outputs as a NumPy function of `Windows`. Its results are then saturated.

    `bands` lists the channels, after 0, at which the function changes.
    """

    function: Callable[[Windows], Array]
    bands: tuple[int, ...] = ()


@dataclass(frozen=True)
class OrderedSum:
    """An integer average that adds dequantized cells in float32, in row-major order.

    `round(sum(scale * (x - zero_point)) / divisor / out_scale + out_zero_point)`, each step in
    float32. So is the saturation: int32 ends at 2**31 - 128.
    """

    scale: float = 1.0
    zero_point: int = 0
    out_scale: float = 1.0
    out_zero_point: int = 0
    reciprocals: bool = False  # multiply by 1 / divisor and 1 / out_scale
    weigh_cells: bool = False  # in a window wholly inside, scale each cell and not the sum
    ties_away: bool = False  # add 0.5 and truncate, instead of rounding ties to even


Arithmetic = Exact | Formula | OrderedSum
Reduction = Literal["max", "sum", "squares"]
# What a max reads for a tap outside the input: nothing, the nearest edge cell, or a stored 0.
Outside = Literal["skip", "edge", "zero"]


@dataclass(frozen=True)
class Numbering:
    """An index is `image * per_image + channel * per_channel + position * per_position`."""

    dtype: str = "int64"
    per_image: int = 0
    per_channel: int = 0
    per_position: int = 1


@dataclass(frozen=True, eq=False)
class Plan:
    """A valid layer, reduced to data. It serves any batch size."""

    reduction: Reduction
    dtype: np.dtype[Any]  # as the kernel reads and compares the input
    out_dtype: np.dtype[Any]
    channels: int
    channels_last: bool
    axes: tuple[Axis, ...]
    divisors: tuple[Ints, ...]  # per axis and distinct window; a window's is their product
    arithmetic: Arithmetic
    bounds: tuple[Array, Array] | None  # the activation, as stored values; per channel or single
    outside: Outside
    numbering: Numbering | None  # None without indices

    @property
    def pixel(self) -> int:
        """How many channels lie side by side in memory."""
        return self.channels if self.channels_last else 1

    @property
    def keeps_values(self) -> bool:
        """Whether inputs and outputs are the same kind of number, with nothing to convert."""
        return self.arithmetic == Exact() and self.dtype == self.out_dtype

    @cached_property
    def max_cells(self) -> int:
        return math.prod(int(axis.cells.max(initial=0)) for axis in self.axes)

    @cached_property
    def max_divisor(self) -> int:
        return math.prod(int(divisors.max(initial=0)) for divisors in self.divisors)

    @cached_property
    def window_sizes(self) -> tuple[list[tuple[int, int]], ...]:
        """Per axis, the different (cells, divisor) pairs among its windows."""
        return tuple(
            sorted(set(zip(axis.cells.tolist(), divisors.tolist(), strict=True)))
            for axis, divisors in zip(self.axes, self.divisors, strict=True)
        )

    @cached_property
    def bands(self) -> tuple[int, ...]:
        """The first channel of each run of channels that a formula treats alike."""
        splits = self.arithmetic.bands if isinstance(self.arithmetic, Formula) else ()
        return (0, *sorted({split for split in splits if 0 < split < self.channels}))

    def total_range(self, cells: int) -> tuple[int, int]:
        """The least and the greatest total of a window of integers."""
        low, high = value_range(self.dtype)
        return (low, high) if self.reduction == "max" else (low * cells, high * cells)

    def apply_formula(self, windows: Windows) -> Array:
        """The outputs of a plan with a `Formula`, before the activation."""
        assert isinstance(self.arithmetic, Formula)
        with np.errstate(all="ignore"):
            values = np.asarray(self.arithmetic.function(windows))
            if values.shape != windows.total.shape:
                raise InputValueError(
                    f"the runtime's formula returned shape {values.shape} "
                    f"for totals of shape {windows.total.shape}"
                )
            # In float64, which holds int32's limits exactly. fmax takes NaN to the lower one.
            low, high = np.array(value_range(self.out_dtype), np.float64)
            return np.asarray(np.minimum(np.fmax(values, low), high), self.out_dtype)
