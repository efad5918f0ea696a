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


def by_total_if_possible(path: KernelPath, formula: CellFormula) -> Formula | CellFormula:
    """Give a `Formula`, which runs on the compiled loops, if the bounds meet at every total.

    They do where no average is near a tie, as with an odd divisor and one scale, and where every
    sum is exact, as with a scale that is a power of two.
    """
    layer, bounds = path.layer, formula.bounds
    stored, output = np.iinfo(layer.dtype), np.iinfo(layer.dst.dtype)
    bands = {0, *formula.bands} - {layer.channels}
    along_axes = []
    for axis in layer.axes:
        divisors = np.broadcast_to(path.divisors(axis), axis.cells.shape)
        along_axes.append(set(zip(axis.cells.tolist(), divisors.tolist(), strict=True)))
    all_cells = math.prod(sum(cells for cells, _ in sizes) for sizes in along_axes)
    if bounds is None or len(bands) * all_cells * (stored.max - stored.min) > _MOST_TOTALS_TRIED:
        return formula
    for channel, *sizes in itertools.product(bands, *along_axes):
        cells, divisor = map(math.prod, zip(*sizes, strict=True))
        totals = np.arange(cells * stored.min, cells * stored.max + 1)
        with np.errstate(all="ignore"):
            ends = bounds(Windows(totals, cells, divisor, channel))
        low, high = np.clip(ends, output.min, output.max)
        if not np.array_equal(low, high):
            return formula
    return Formula(lambda windows: bounds(windows)[0], formula.bands)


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
        is_by_total = isinstance(by_total_if_possible(self.path, self.of_cells()), Formula)
        return Formula(self._output_of_total) if is_by_total else None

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
