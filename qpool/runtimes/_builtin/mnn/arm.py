"""MNN 3.6 in its aarch64 build: signed bytes, fused sums, and no trap on a division by zero."""

from __future__ import annotations

from typing import Any

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Axis,
    CellFormula,
    Cells,
    Problems,
    Windows,
    defects,
)
from qpool.runtimes.rounding import f32, float_sum_range, fma, reciprocal, sum_in_order, ties_away

from ..float_average import by_total_if_possible
from .kernels import EightBitKernel, FloatKernel, least_overlap
from .runtime import Mnn

_LEAST_SAFE_SCALE = 1e-20  # above it, no weighed cell underflows


class _EightBitKernel(EightBitKernel):
    """It reads every byte as int8."""

    int8_offset = 0

    def reads_bytes_as(self) -> np.dtype[Any]:
        return np.dtype("int8")

    def missed_input(self, axis: Axis) -> Problems:
        if least_overlap(axis) <= 0:  # that output is never written
            what = f"an 8-bit window that misses the input along the {axis.name}"
            yield defects.garbage(self.runtime, what, "Use less padding, or turn ceil_mode off.")


class _FloatKernel(FloatKernel):
    def round(self, levels: Any) -> Any:
        return ties_away(levels)

    def average(self) -> Arithmetic:
        return by_total_if_possible(self, CellFormula(self._average, bounds=self._bounds))

    def _average(self, cells: Cells) -> Any:
        terms, weight = self.dequantize(cells.values), _weight(cells.divisor)
        if not cells.is_whole:
            return self.quantize(sum_in_order(terms) * weight)
        mean = f32(0)
        for column in terms.T:
            mean = fma(column, weight, mean)
        return self.quantize(mean)

    def _bounds(self, windows: Windows) -> tuple[Any, Any]:
        layer = self.layer
        weighs_exactly = windows.divisor.bit_count() == 1 and layer.scale > _LEAST_SAFE_SCALE
        is_plain_sum = windows.cells < layer.kernel_cells or weighs_exactly
        # Weighing rounds the first term once more, and the bound is rounded before it is weighed.
        low, high = float_sum_range(layer, windows, extra_roundings=0 if is_plain_sum else 2)
        weight = _weight(windows.divisor)
        return self.quantize(low * weight), self.quantize(high * weight)


class MnnArm(Mnn):
    name = "mnn-arm"
    processor = "Arm Neoverse N1"
    measured_on = "qemu emulating a Neoverse N1"
    device_groups = ("arm",)

    eight_bit_kernel = _EightBitKernel
    float_kernel = _FloatKernel
    traps_division_by_zero = False


def _weight(divisor: int) -> Any:
    return reciprocal(divisor) if divisor > 0 else f32(0)
