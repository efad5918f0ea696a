"""MNN's two kernels: 8 bits for one quantization on both sides, and float32 for all else."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Axis,
    Exact,
    Formula,
    KernelPath,
    OrderedSum,
    Problem,
    Problems,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, reciprocal

_RECIPROCAL_BITS = 24
_MAX_START = -(2**24)  # the float max starts here, and not at -inf
_FAR_IN_FRONT = -(2**62)  # of any window


class EightBitKernel(KernelPath):
    """On x86, int8 is stored with 128 added, and the max then reads those bytes as signed."""

    int8_offset = 128

    def defects(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from _miscounted_padding(self, "never counts padding in 8 bits")
        for axis, requested in zip(layer.axes, layer.requested_axes, strict=True):
            yield from self.missed_input(axis)
            if axis.kernel < requested.kernel and (axis.before or axis.count > 1):
                yield defects.warning(
                    "kernel-shrunk",
                    f"{runtime.name} cuts the 8-bit kernel of {requested.kernel} to the "
                    f"{axis.name} of {axis.size}, so that windows lose elements",
                    "Pad in a separate operator: with the lowest value for a max, and else with "
                    "the zero point.",
                )
        if self.reads_bytes_as() != layer.dtype and layer.largest_window > 1:
            yield self._wrong_sign()
        if layer.op == "avg" and layer.largest_window > 1:
            how = "rounds 8-bit averages down, by half an LSB on average"
            yield defects.biased_mean(runtime, how, "Run the layer in float32.")

    def _wrong_sign(self) -> Problem:
        name, dtype = self.runtime.name, self.layer.dtype
        if self.layer.op == "avg":
            message = (
                f"{name} adds uint8 as if it were int8, so an average of values on both sides of "
                "128 is far off"
            )
            return defects.warning("sum-wrong-sign", message, "Use int8, or float32.")
        winners = "negative values" if dtype == "int8" else "values under 128"
        message = (
            f"on {self.runtime.processor}, {name} compares {dtype} with the wrong sign, so that "
            f"stored {winners} beat the others"
        )
        hint = "Run the layer in float32, or keep all stored values on one side."
        return defects.warning("max-wrong-sign", message, hint)

    def missed_input(self, axis: Axis) -> Problems:
        overlap = least_overlap(axis)
        if overlap == 0 and self.layer.op == "max":
            yield from defects.as_warnings([checks.empty_window(axis, "it has no maximum")])
        elif overlap <= 0:
            what = f"an 8-bit window that misses the input along the {axis.name}"
            yield defects.crash(self.runtime, what, "Use less padding, or turn ceil_mode off.")

    def divisors(self, axis: Axis) -> Any:
        return axis.cells

    def reads_bytes_as(self) -> np.dtype[Any]:
        if self.layer.op != "max":
            return self.layer.dtype
        return np.dtype("uint8" if self.layer.dtype == "int8" else "int8")

    def arithmetic(self) -> Arithmetic:
        return Exact() if self.layer.op == "max" else Formula(self._average)

    def _average(self, windows: Windows) -> Any:
        offset = self.int8_offset if self.layer.dtype == "int8" else 0
        total = windows.total + offset * windows.cells
        multiplier = 2**_RECIPROCAL_BITS // windows.divisor
        return ((total * multiplier) >> _RECIPROCAL_BITS) - offset


class FloatKernel(KernelPath):
    """Integers are converted to float32 in front of it, and back behind it."""

    def defects(self) -> Problems:
        runtime, layer, name = self.runtime, self.layer, self.runtime.name
        if layer.dtype == "int32":
            yield defects.garbage(runtime, "int32, whose bits it pools as floats", "Use float32.")
        how = "counts as much trailing padding as there is leading padding"
        yield from _miscounted_padding(self, how)
        outcome = f"{name} repeats the edge" if layer.op == "max" else f"{name} writes 0"
        if layer.indices:
            outcome = f"{name} writes -2**24"
        yield from defects.as_warnings(defects.empty_windows(layer, outcome))
        if layer.op == "max" and layer.is_float:
            yield Problem(
                "max-floor",
                f"{name}'s float max starts at -2**24, so it loses lower values, such as -inf in "
                "a mask",
                "Keep the values above -16,777,216.",
                "warning",
                imitated=False,
                condition="if no value is below -2**24",
            )
        if layer.indices and any(axis.before for axis in layer.axes):
            yield defects.warning(
                "indices-wrong",
                f"with indices, {name} gives -2**24 and index 0 for windows that start in the "
                "padding, which qpool does not imitate",
                "Pad in a separate operator: with the lowest value for a max, and else with "
                "the zero point.",
                imitated=False,
            )

    def divisors(self, axis: Axis) -> Any:
        if self.layer.config.count_include_pad:  # the leading padding bounds both sides
            return axis.taps_within(_FAR_IN_FRONT, axis.size + axis.before)
        return axis.cells

    def outside_taps(self) -> Literal["skip", "edge"]:
        return "skip" if self.layer.indices else "edge"

    def arithmetic(self) -> Arithmetic:
        return Formula(self._maximum) if self.layer.op == "max" else self.average()

    def average(self) -> Arithmetic:
        layer = self.layer
        quantization = (layer.scale, layer.zero_point, layer.out_scale, layer.out_zero_point)
        return OrderedSum(*quantization, reciprocals=True, weigh_cells=True, ties_away=True)

    def dequantize(self, values: Any) -> Any:
        return f32(values - self.layer.zero_point) * f32(self.layer.scale)

    def quantize(self, real: Any) -> Any:
        return self.round(real * reciprocal(self.layer.out_scale) + f32(self.layer.out_zero_point))

    def round(self, levels: Any) -> Any:
        return np.trunc(levels + np.copysign(f32(0.5), levels))

    def _maximum(self, windows: Windows) -> Any:
        return self.quantize(np.maximum(self.dequantize(windows.total), f32(_MAX_START)))


def least_overlap(axis: Axis) -> int:
    """The least that a window shares with the input. It is negative if there is a gap."""
    ends = np.minimum(axis.starts + axis.kernel, axis.size)
    return int((ends - np.maximum(axis.starts, 0)).min())


def _miscounted_padding(path: KernelPath, how: str) -> Problems:
    if defects.divides_otherwise(path.runtime, path.layer):
        hint = "Pad with the zero point in a separate operator."
        yield defects.warning("padding-miscounted", f"{path.runtime.name} {how}", hint)
