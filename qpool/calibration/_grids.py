"""The real values that a quantized dtype can stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import as_bool, as_dtype, as_int, is_sequence
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.tensor import value_range

CALIBRATED_DTYPES = ("uint8", "int8", "uint16", "int16")
FLOAT32_LARGEST = float(np.finfo(np.float32).max)
FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_LARGEST_POWER_OF_TWO = 2.0**127
SMALLEST_SCALE = float(np.finfo(np.float32).smallest_subnormal)


class Grid(NamedTuple):
    """A scale and a zero point, with the zero point counted from the dtype's lowest code."""

    scale: float
    below: int  # codes below real zero


@dataclass(frozen=True)
class Codes:
    """A dtype's integers, or a range of them. If `symmetric`, real zero lies in their middle.

    With `power_of_two`, no other scale is allowed.
    """

    lowest: int
    steps: int  # from the lowest code to the highest
    symmetric: bool
    power_of_two: bool = False

    @classmethod
    def of(
        cls,
        dtype: DTypeLike,
        symmetric: bool,
        power_of_two: bool = False,
        quant_range: Sequence[int] | None = None,
    ) -> Codes:
        is_symmetric_by_name = isinstance(dtype, str) and dtype.lower() == "qsymm16"
        dtype = as_dtype(dtype)
        if dtype.name not in CALIBRATED_DTYPES:
            raise InputValueError(
                f"cannot calibrate {dtype}: choose from {', '.join(CALIBRATED_DTYPES)}"
            )
        low, high = value_range(dtype) if quant_range is None else _as_range(quant_range, dtype)
        symmetric = as_bool(symmetric, "symmetric") or is_symmetric_by_name
        return cls(low, high - low, symmetric, as_bool(power_of_two, "power_of_two"))

    @property
    def highest(self) -> int:
        return self.lowest + self.steps

    @property
    def middle(self) -> int:
        """How many codes lie below real zero in a symmetric grid."""
        return (self.steps + 1) // 2

    def covering(self, low: float, high: float) -> Grid:
        """The grid from `low` to `high`, widened to hold 0, and moved so that 0 is exact."""
        low, high = min(low, 0), max(high, 0)
        if low == high:  # any scale will do; real zero gets the middle code, or the nearest to 0
            below = min(max(-self.lowest, 0), self.steps)
            return Grid(1.0, self.middle if self.symmetric else below)
        if self.symmetric and self.power_of_two:  # the one extra code below zero may save a bit
            scale = max(-low / self.middle, high / (self.steps - self.middle))
            return Grid(_next_power_of_two(storable(scale)), self.middle)
        if self.symmetric:
            return Grid(storable(max(-low, high) / (self.steps // 2)), self.middle)
        scale = storable((high - low) / self.steps)
        if self.power_of_two:
            scale = _next_power_of_two(scale)
        return Grid(scale, min(round(-low / scale), self.steps))

    def ends(self, grid: Grid) -> tuple[float, float]:
        """The real values of the lowest and the highest code."""
        return -grid.below * grid.scale, (self.steps - grid.below) * grid.scale


def _as_range(quant_range: Sequence[int], dtype: np.dtype[Any]) -> tuple[int, int]:
    if not is_sequence(quant_range) or len(quant_range) != 2:
        raise InputTypeError(f"quant_range must be a pair such as (0, 127), not {quant_range!r}")
    low, high = (as_int(end, "each end of quant_range") for end in quant_range)
    least, most = value_range(dtype)
    if low < least or high > most or high - low < 2:
        raise InputValueError(
            f"quant_range must span three or more of {dtype}'s codes, which are {least} to {most}, "
            f"and is {low} to {high}"
        )
    return low, high


def _next_power_of_two(scale: float) -> float:
    """The least power of two that is not below `scale`, as far as float32 has one."""
    return min(2.0 ** math.ceil(math.log2(scale)), _LARGEST_POWER_OF_TWO)


def storable(scale: float) -> float:
    """The scale as a positive, finite float32 that is not too small to cover its range."""
    stored = float(np.float32(min(max(scale, SMALLEST_SCALE), FLOAT32_LARGEST)))
    # Subnormals lie so far apart that the nearest may fall well short. Take the next one up.
    if stored < scale * (1 - FLOAT32_EPSILON):
        return stored + SMALLEST_SCALE
    return stored
