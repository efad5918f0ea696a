"""Integer averages that dequantize each cell and add float32 values, for several libraries."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpool.runtimes import (
    CellFormula,
    Cells,
    Formula,
    KernelPath,
    Layer,
    Problem,
    Runtime,
    Windows,
    defects,
)
from qpool.runtimes.rounding import f32, float_sum_range, sum_in_order

ROUNDING_MARGIN = 1.001  # for the rounding errors of a float32 sum
_MOST_TOTALS_TRIED = 2**18  # which keeps planning to milliseconds


def dequantized(layer: Layer, stored: Any) -> Any:
    """The real values of stored integers, as DequantizeLinear gives them."""
    return f32(stored - layer.zero_point) * f32(layer.scale)


def can_overflow_float32(layer: Layer) -> bool:
    """Whether some window's real values, or their sum, are too large for float32."""
    limits = np.iinfo(layer.dtype)
    steps = max(limits.max - layer.zero_point, layer.zero_point - limits.min)
    terms = 1 if layer.op == "max" else layer.largest_window
    return steps * layer.scale * terms * ROUNDING_MARGIN >= float(np.finfo(np.float32).max)


def extreme_scales(runtime: Runtime, layer: Layer) -> Problem:
    """The warning for scales that float32 cannot work with."""
    return defects.warning(
        "scale-extreme",
        f"with scales of {layer.scale:.3g} and {layer.out_scale:.3g}, {runtime.name}'s float32 "
        "arithmetic can overflow, or lose whole steps",
        "Choose scales that are nearer to each other, and to 1.",
        imitated=False,
    )


@dataclass(frozen=True)
class FloatAverage:
    """The output is `quantize(add(real cells) / divisor)`. `quantize` must keep order."""

    path: KernelPath
    quantize: Callable[[Any], Any]
    add: Callable[[Any], Any] = sum_in_order

    def of_cells(self) -> CellFormula:
        return CellFormula(self._output, bounds=self._bounds)

    def of_totals(self) -> Formula | None:
        """The same bytes on the compiled loops, if no order of the cells can change an output."""
        limits = np.iinfo(self.path.layer.dtype)
        out_limits = np.iinfo(self.path.layer.dst.dtype)
        totals_tried = 0
        for cells, divisor in self._window_sizes():
            totals_tried += cells * (limits.max - limits.min) + 1
            if totals_tried > _MOST_TOTALS_TRIED:
                return None
            totals = np.arange(cells * limits.min, cells * limits.max + 1)
            with np.errstate(all="ignore"):
                bounds = self._bounds(Windows(totals, cells, divisor, channel=0))
            low, high = np.clip(bounds, out_limits.min, out_limits.max)
            if not np.array_equal(low, high):
                return None
        return Formula(self._output_of_total)

    def _output(self, cells: Cells) -> Any:
        return self._finish(self.add(dequantized(self.path.layer, cells.values)), cells.divisor)

    def _output_of_total(self, windows: Windows) -> Any:
        layer = self.path.layer
        real_sum = (windows.total - windows.cells * layer.zero_point) * layer.scale
        return self._finish(f32(real_sum), windows.divisor)

    def _bounds(self, windows: Windows) -> tuple[Any, Any]:
        low, high = float_sum_range(self.path.layer, windows)
        return self._finish(low, windows.divisor), self._finish(high, windows.divisor)

    def _finish(self, sums: Any, divisor: int) -> Any:
        return self.quantize(sums / f32(divisor))

    def _window_sizes(self) -> set[tuple[int, int]]:
        """Each pair of a number of cells and a divisor that some window has."""
        along_axes = []
        for axis in self.path.layer.axes:
            divisors = np.broadcast_to(self.path.divisors(axis), axis.cells.shape)
            along_axes.append(set(zip(axis.cells.tolist(), divisors.tolist(), strict=True)))
        return {
            (math.prod(cells for cells, _ in sides), math.prod(divisor for _, divisor in sides))
            for sides in itertools.product(*along_axes)
        }
