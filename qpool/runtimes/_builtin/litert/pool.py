"""The builtin AVERAGE_POOL_2D, MAX_POOL_2D and L2_POOL_2D."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Axis,
    Exact,
    Formula,
    KernelPath,
    Problem,
    Problems,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import divide_ties_away, f32, ties_away

_FUSED_BOUNDS = ((0, math.inf), (0, 6), (-1, 1))  # RELU, RELU6 and RELU_N1_TO_1


class Pool(KernelPath):
    """Pools the integers as they are stored, whatever the scales are."""

    def dtypes(self) -> tuple[str, ...]:
        return ("float32",) if self.layer.op == "rms" else ("uint8", "int8", "int16", "float32")

    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from checks.dtype_among(layer, self.dtypes(), f"{runtime.name}'s {layer.op}")
        yield from checks.feature_unused(runtime, layer, "dtype conversion")
        yield from checks.at_least_one(layer, "stride")
        if layer.is_global and 0 in layer.kernel:  # its stride is the plane's size
            yield from checks.input_not_empty(layer)
        if layer.config.activation and layer.activation_bounds not in _FUSED_BOUNDS:
            hint = "Use relu, relu6 or relu_n1_to_1, or clamp in a step of its own."
            yield checks.cannot_express(runtime, f"the activation {layer.config.activation}", hint)
        if layer.dtype == "uint8" and layer.op == "avg":  # the others find out too late
            yield from self._clamp_has_scale()

    def defects(self) -> Problems:
        layer = self.layer
        yield from defects.as_warnings(checks.at_least_one(layer, "kernel"))
        yield from defects.empty_output(layer)
        if layer.has_outputs:
            yield from self._clamp_has_scale()
        if layer.requantizes:
            yield from self.requantization_defects()

    def requantization_defects(self) -> Problems:
        layer = self.layer
        hint = "Give the output the input's scale and zero point, and requantize afterwards."
        if layer.op == "avg" and layer.is_global:
            hint += " Or use MEAN, which takes a scale."
        yield defects.warning(
            "quant-ignored",
            f"{self.runtime.name} pools the stored integers and labels them {layer.dst.quant}, "
            f"without converting them from {layer.src.quant}",
            hint,
        )

    def divisors(self, axis: Axis) -> Any:
        return axis.cells

    def arithmetic(self) -> Arithmetic:
        return Formula(stored_average) if self.layer.op == "avg" else Exact()

    def stored_bound(self, bound: float, scale: float, zero_point: int) -> float:
        with np.errstate(over="ignore"):
            return float(zero_point + ties_away(f32(bound) / f32(scale)))

    def _clamp_has_scale(self) -> Problems:
        layer = self.layer
        if layer.config.activation and not layer.is_float and not layer.dst.quant:
            yield Problem(
                "quant-missing",
                f"{self.runtime.name} needs a scale to apply {layer.config.activation} to "
                f"{layer.dtype}",
                "Give the tensors quantization parameters, such as QuantParams(1, 0).",
            )


def stored_average(windows: Windows) -> Any:
    """The nearest integer, with ties away from a stored 0, whatever the zero point."""
    return divide_ties_away(windows.total, max(windows.divisor, 1))
