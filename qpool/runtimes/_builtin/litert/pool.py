"""The builtin AVERAGE_POOL_2D, MAX_POOL_2D and L2_POOL_2D."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Axis,
    Exact,
    Formula,
    KernelPath,
    Layer,
    Problem,
    Problems,
    Runtime,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, ties_away, wrap

_FUSED_BOUNDS = ((0, math.inf), (0, 6), (-1, 1))  # RELU, RELU6 and RELU_N1_TO_1
_TINY_SCALE_HINT = "Use a larger scale, or relu: the upper bound is never reached at this one."


class StoredPool(KernelPath):
    """Pools the integers as they are stored, whatever the scales are. Padding never counts."""

    def divisors(self, axis: Axis) -> Any:
        return axis.cells

    def arithmetic(self) -> Arithmetic:
        if self.layer.op != "avg":
            return Exact()
        if self._can_wrap():
            return Formula(self._wrapping_average)
        return Formula(self._average, never_falls=True)

    def stored_bound(self, bound: float, scale: float, zero_point: int) -> float:
        return zero_point + _steps(bound, scale)

    def overflow_defects(self) -> Problems:
        """Warn of an average whose sum, with half the divisor added to round it, can wrap."""
        layer = self.layer
        if layer.op != "avg" or layer.is_float or not layer.has_outputs:
            return
        if self._can_wrap():
            yield defects.wrapping_sum(self.runtime, layer, "Pool in two steps.")

    def _can_wrap(self) -> bool:
        elements, (least, most) = self.layer.largest_window, _range_of(self.layer.dtype)
        highest = most * elements + elements // 2
        lowest = least * elements - elements // 2 if least < 0 else 0
        return not fits(lowest, highest, dtype=self._accumulator())

    def _accumulator(self) -> str:
        return "uint32" if self.layer.dtype == "uint8" else "int32"

    def _average(self, windows: Windows) -> Any:
        """The nearest integer, with ties away from a stored 0, whatever the zero point."""
        divisor = max(windows.divisor, 1)
        # A negative sum's tie goes down, which takes 1 less where the divisor is even.
        has_negative_ties = self.layer.dtype.kind == "i" and divisor % 2 == 0
        total = windows.total - (windows.total < 0) if has_negative_ties else windows.total
        return (total + divisor // 2) // divisor

    def _wrapping_average(self, windows: Windows) -> Any:
        """The same in the library's own steps, each of which may wrap."""
        divisor, accumulator = max(windows.divisor, 1), self._accumulator()
        total = wrap(windows.total, accumulator)
        adjusted = wrap(total + np.sign(total) * (divisor // 2), accumulator)
        return np.sign(adjusted) * (np.abs(adjusted) // divisor)


class Pool(StoredPool):
    """LiteRT's operators: that arithmetic, behind their checks."""

    def dtypes(self) -> tuple[str, ...]:
        return ("float32",) if self.layer.op == "rms" else ("uint8", "int8", "int16", "float32")

    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from is_an_image(runtime, layer)
        yield from checks.dtype_among(layer, self.dtypes(), f"{runtime.name}'s {layer.op}")
        yield from checks.feature_unused(runtime, layer, "dtype conversion")
        yield from checks.at_least_one(layer, "stride")
        if layer.is_global and 0 in layer.kernel:  # its stride is the plane's size
            yield from checks.input_not_empty(layer)
        yield from activation_is_fusable(runtime, layer)
        if layer.dtype == "uint8" and layer.op == "avg":  # the others ignore that these fail
            yield from self._clamp_has_scale()
            yield from self._bounds_are_in_range()

    def defects(self) -> Problems:
        yield from defects.as_warnings(checks.at_least_one(self.layer, "kernel"))
        yield from defects.empty_output(self.layer)
        yield from self.value_defects()

    def value_defects(self) -> Problems:
        if self.layer.has_outputs:
            yield from self._clamp_has_scale()
            yield from self.bound_defects()
        yield from self.overflow_defects()
        if self.layer.requantizes:
            yield from self.requantization_defects()

    def bound_defects(self) -> Problems:
        """A bound beyond int32 is left unset, or wraps."""
        layer = self.layer
        stored = [layer.out_zero_point + steps for steps in self._bounds_in_steps()]
        if not fits(*stored):
            what = f"{layer.config.activation} at a scale of {layer.out_scale:g}"
            yield defects.garbage(self.runtime, what, _TINY_SCALE_HINT)

    def requantization_defects(self) -> Problems:
        yield ignored_quantization(self.runtime, self.layer)

    def _bounds_in_steps(self) -> list[float]:
        """How far each finite bound of the activation lies from the output's zero point."""
        layer = self.layer
        if layer.is_float or not 0 < layer.out_scale < math.inf:
            return []
        finite = filter(math.isfinite, layer.activation_bounds)
        return [_steps(bound, layer.out_scale) for bound in finite]

    def _bounds_are_in_range(self) -> Problems:
        layer = self.layer
        # LiteRT compares in float32, where int32's limit rounds up to 2**31.
        if any(abs(steps) > 2**31 for steps in self._bounds_in_steps()):
            yield Problem(
                "bound-range",
                f"at a scale of {layer.out_scale:g}, {layer.config.activation} has a bound beyond "
                "int32",
                _TINY_SCALE_HINT,
            )

    def _clamp_has_scale(self) -> Problems:
        layer = self.layer
        if layer.config.activation and not layer.is_float and not layer.dst.quant:
            yield Problem(
                "quant-missing",
                f"{self.runtime.name} needs a scale to apply {layer.config.activation} to "
                f"{layer.dtype}",
                "Give the tensors quantization parameters, such as QuantParams(1, 0).",
            )


def ignored_quantization(runtime: Runtime, layer: Layer) -> Problem:
    """The warning for an operator that passes stored integers on under another quantization."""
    hint = "Give the output the input's scale and zero point, and requantize afterwards."
    if layer.op == "avg" and layer.is_global:
        hint += " Or use MEAN, which takes a scale."
    return defects.warning(
        "quant-ignored",
        f"{runtime.name} pools the stored integers and labels them {layer.dst.quant}, "
        f"without converting them from {layer.src.quant}",
        hint,
    )


def is_an_image(runtime: Runtime, layer: Layer) -> Problems:
    """Check for the one rank that the pools take. Only the reductions take the others."""
    if layer.channels_last and layer.src.layout != "NHWC":
        what = f"the layout {layer.src.layout} in a pool"
        yield checks.cannot_express(runtime, what, "Transpose or reshape the input to NHWC.")


def activation_is_fusable(runtime: Runtime, layer: Layer) -> Problems:
    """Check that the activation is one of the three that a .tflite pool can name."""
    if layer.config.activation and layer.activation_bounds not in _FUSED_BOUNDS:
        hint = "Clamp in a separate operator: only relu, relu6 and relu_n1_to_1 are fused."
        yield checks.cannot_express(runtime, f"the activation {layer.config.activation}", hint)


def fits(*values: float, dtype: str = "int32") -> bool:
    """Whether an accumulator holds each of the values."""
    least, most = _range_of(dtype)
    return all(least <= value <= most for value in values)


@cache
def _range_of(dtype: str | np.dtype[Any]) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return limits.min, limits.max


def _steps(bound: float, scale: float) -> float:
    with np.errstate(over="ignore"):
        return float(ties_away(f32(bound) / f32(scale)))


def swapped_rows(rows: Axis) -> list[tuple[range, range]]:
    """List the taps that XNNPACK's average reads in place of an output row's own, with the latter.

    Its table of windows has the top rows, one middle row and the bottom rows. It looks in the wrong
    place for a row that counts among both the top and the bottom ones.
    """
    top, bottom = (-(-padding // rows.stride) for padding in (rows.before, rows.after))
    first_of_bottom, upper = rows.count - bottom, min(top + 1, rows.count)

    def taps(row: int) -> range:
        start = row * rows.stride - rows.before
        return range(start, start + rows.kernel)

    pairs = []
    for row in range(first_of_bottom, min(top, rows.count)) if first_of_bottom >= 0 else ():
        entry = 2 * row + 1 - first_of_bottom
        read = entry if entry < upper else first_of_bottom + entry - upper
        if read != row:
            pairs.append((taps(read), taps(row)))
    return pairs


def misreads_rows(rows: Axis) -> bool:
    """Return whether XNNPACK's average adds up other input rows than some window has."""
    return any(
        max(read.start, 0) != max(own.start, 0)
        or min(read.stop, rows.size) != min(own.stop, rows.size)
        for read, own in swapped_rows(rows)
    )
