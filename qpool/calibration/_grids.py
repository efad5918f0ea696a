"""The real values that a quantized dtype can stand for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from qpool._descriptions.arguments import as_bool, as_dtype
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.tensor import value_range

CALIBRATED_DTYPES = ("uint8", "int8", "int16")
_SMALLEST_SCALE = float(np.finfo(np.float32).smallest_subnormal)
_LARGEST_SCALE = float(np.finfo(np.float32).max)


class Grid(NamedTuple):
    scale: float
    below: int  # codes below real zero


@dataclass(frozen=True)
class Codes:
    """A dtype's integers. If `symmetric`, real zero lies in their middle."""

    lowest: int
    steps: int
    symmetric: bool

    @classmethod
    def of(cls, dtype: DTypeLike, symmetric: bool) -> Codes:
        if (dtype := as_dtype(dtype)).name not in CALIBRATED_DTYPES:
            raise InputValueError(
                f"cannot calibrate {dtype}: choose from {', '.join(CALIBRATED_DTYPES)}"
            )
        low, high = value_range(dtype)
        return cls(low, high - low, as_bool(symmetric, "symmetric"))

    @property
    def middle(self) -> int:
        return (self.steps + 1) // 2

    def covering(self, low: float, high: float) -> Grid:
        """The grid from `low` to `high`, widened to hold 0, and moved so that 0 is exact."""
        low, high = min(low, 0), max(high, 0)
        if low == high:
            return Grid(1.0, self.middle if self.symmetric else -self.lowest)
        if self.symmetric:
            return Grid(storable(max(-low, high) / (self.steps // 2)), self.middle)
        scale = storable((high - low) / self.steps)
        return Grid(scale, min(round(-low / scale), self.steps))

    def ends(self, grid: Grid) -> tuple[float, float]:
        return -grid.below * grid.scale, (self.steps - grid.below) * grid.scale


def storable(scale: float) -> float:
    """The nearest float32; among the subnormals, which lie far apart, the next one up."""
    stored = float(np.float32(min(max(scale, _SMALLEST_SCALE), _LARGEST_SCALE)))
    return stored + _SMALLEST_SCALE if stored < scale * (1 - 2**-23) else stored
