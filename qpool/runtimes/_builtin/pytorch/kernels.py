"""PyTorch's own kernels. Most quantized averages ignore the scale, which cancels."""

from __future__ import annotations

from typing import Any

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Axis,
    Exact,
    FloatPool,
    Formula,
    KernelPath,
    Layer,
    Problems,
    Runtime,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, fma, reciprocal, ties_even, trunc_div, wrap

from .adaptive import float32_end_defects, is_adaptive_operator, with_float32_ends
from .float_mean import as_plane_mean

_INT32 = np.iinfo(np.int32)


def x86_cast(values: Any, dtype: np.dtype[Any]) -> Any:
    """Whole floats as x86 stores them: one that is too high for int32 becomes its lowest value."""
    if dtype != "int32":
        return values
    return np.where(values >= _INT32.max + 1, _INT32.min, values)


def _mixed_channels(runtime: Runtime, layer: Layer) -> Problems:
    """Planes of one element choose the channels-last kernel, but keep a channels-first output."""
    has_larger_output = any(axis.count > 1 for axis in layer.axes) and layer.has_outputs
    has_two_orders = layer.channels > 1 and not layer.channels_last
    if layer.plane_cells == 1 and has_larger_output and has_two_orders:
        yield defects.warning(
            "channels-mixed",
            f"from planes of one element, {runtime.name} writes a channels-first output with the "
            "channels last, which mixes them up",
            "Expand the input in place of pooling it, or pool floats.",
            imitated=False,
        )


class AtenKernel(KernelPath):
    """Any max, and a float average."""

    def refusals(self) -> Problems:
        layer = self.layer
        yield from self.padding_refusals()
        yield from checks.at_least_one(layer, "kernel", "stride", "dilation")
        yield from checks.input_not_empty(layer)
        yield from checks.outputs_at_least(layer, 1)
        if layer.op == "avg" and len(layer.axes) == 3:  # even where padding would make it fit
            yield from (checks.kernel_too_large(a) for a in layer.axes if a.kernel > a.size)

    def padding_refusals(self) -> Problems:
        yield from checks.padding_not_negative(self.layer)
        for axis in self.layer.axes:
            yield from checks.padding_at_most(axis, self.most_padding(axis), "half is the most")

    def adaptive_windows(self, axis: Axis) -> Axis:
        return axis

    def most_padding(self, axis: Axis) -> int:
        return trunc_div(axis.kernel, 2)

    def arithmetic(self) -> Arithmetic:
        return Exact(self.layer.src.quant, self.layer.src.quant)

    def centred(self, windows: Windows) -> Any:
        """The sum less its zero points: an int32, converted to float32."""
        return f32(wrap(windows.total - windows.cells * self.layer.zero_point))


class QuantizedAverage(AtenKernel):
    """It checks little more than the padding."""

    product_bits = 64  # of the integer from which an adaptive window's end is worked out

    def refusals(self) -> Problems:
        layer = self.layer
        yield from self.padding_refusals()
        if any(axis.stride == 0 for axis in layer.axes):
            yield from checks.at_least_one(layer, "stride")
        yield from (checks.too_few_outputs(axis) for axis in layer.axes if axis.count < 0)

    def defects(self) -> Problems:
        if self.layer.dtype == "int32":
            yield defects.float32_integers(self.runtime)
        if self.layer.is_adaptive:
            yield from float32_end_defects(self.runtime, self.layer, self.product_bits)
        yield from _mixed_channels(self.runtime, self.layer)

    def adaptive_windows(self, axis: Axis) -> Axis:
        return with_float32_ends(axis)

    def cast(self, values: Any) -> Any:
        return x86_cast(values, self.layer.dtype)


class WrappingAverage(QuantizedAverage):
    """It holds the sum, less its zero points, in an int32."""

    def defects(self) -> Problems:
        layer, stored = self.layer, np.iinfo(self.layer.dtype)
        lowest = layer.largest_window * (stored.min - layer.zero_point)
        highest = layer.largest_window * (stored.max - layer.zero_point)
        if lowest < _INT32.min or highest > _INT32.max:
            yield defects.wrapping_sum(self.runtime, layer, "Keep each window's sum within int32.")
        yield from super().defects()


class ChannelsFirstAverage(WrappingAverage):
    def arithmetic(self) -> Arithmetic:
        return Formula(self._output)

    def _output(self, windows: Windows) -> Any:
        mean = self.centred(windows) * reciprocal(windows.divisor)
        return self.cast(ties_even(mean + f32(self.layer.zero_point)))


class ChannelsFirstAdaptiveAverage(QuantizedAverage):
    """It runs global averages too. Its sum has 64 bits."""

    product_bits = 32

    def arithmetic(self) -> Arithmetic:
        return Formula(self._output, reads_shape=self.layer.is_adaptive)

    def _output(self, windows: Windows) -> Any:
        multiplier = f32(1)
        for size in windows.shape or self.layer.kernel:
            multiplier = multiplier / f32(size)
        return self.cast(ties_even(f32(windows.total) * multiplier))


class ChannelsLastAverage(WrappingAverage):
    """Whole vectors of 8-bit channels round in one way, and the channels left over in another."""

    def __init__(self, runtime: Runtime, layer: Layer, lanes: int) -> None:
        super().__init__(runtime, layer)
        is_vectorized = layer.dtype.itemsize == 1
        self._end_of_vectors = layer.channels - layer.channels % lanes if is_vectorized else 0

    def arithmetic(self) -> Arithmetic:
        return Formula(self._output, bands=(self._end_of_vectors,))

    def _output(self, windows: Windows) -> Any:
        centred, zero_point = self.centred(windows), self.layer.zero_point
        multiplier = reciprocal(windows.divisor)
        is_in_vector = windows.channel < self._end_of_vectors
        if is_in_vector and not is_adaptive_operator(self.layer):
            return ties_even(centred * multiplier) + zero_point
        # The others pass the multiplier on as a scale, so that it is inverted twice.
        multiplier = reciprocal(reciprocal(multiplier))
        if is_in_vector:
            return ties_even(fma(centred, multiplier, zero_point))
        return ties_even(centred * multiplier + f32(zero_point))


class QuantizedMean(QuantizedAverage):
    """A 3-D average of the whole input is a `mean`, which places no windows."""

    def defects(self) -> Problems:
        if self.layer.dtype == "int32":
            yield defects.float32_integers(self.runtime)

    def adaptive_windows(self, axis: Axis) -> Axis:
        return axis


class ContiguousMean(QuantizedMean):
    """It adds planes of integers, in 64 bits."""

    def arithmetic(self) -> Arithmetic:
        return Formula(self._output)

    def _output(self, windows: Windows) -> Any:
        return self.cast(ties_even(f32(windows.total) / f32(windows.divisor)))


class DequantizedMean(QuantizedMean):
    """With the channels last, a `mean` goes through floats, and so the scale matters."""

    def arithmetic(self) -> Arithmetic:
        if self.layer.dtype == "int32":  # only the 8-bit loop is fused
            return as_plane_mean(self.layer, FloatPool(quantize=_quantize, dequantize=_dequantize))
        return as_plane_mean(self.layer, FloatPool(quantize="reciprocal-fused"))


def _dequantize(values: Any, scale: Any, zero_point: int) -> Any:
    return f32(wrap(values - zero_point)) * scale


def _quantize(real: Any, scale: Any, zero_point: int) -> Any:
    return ties_even(real * reciprocal(scale) + f32(zero_point))
