"""PyTorch's own kernels. A quantized average ignores the scale, which cancels."""

from __future__ import annotations

from typing import Any

from qpool.runtimes import (
    Arithmetic,
    Axis,
    Exact,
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

    def most_padding(self, axis: Axis) -> int:
        return trunc_div(axis.kernel, 2)

    def arithmetic(self) -> Arithmetic:
        return Exact(self.layer.src.quant, self.layer.src.quant)

    def centred(self, windows: Windows) -> Any:
        """The total less its zero points: an int32, converted to float32."""
        return f32(wrap(windows.total - windows.cells * self.layer.zero_point))


class _QuantizedAverage(AtenKernel):
    """It checks little more than the padding."""

    def refusals(self) -> Problems:
        layer = self.layer
        yield from self.padding_refusals()
        if any(axis.stride == 0 for axis in layer.axes):
            yield from checks.at_least_one(layer, "stride")
        yield from (checks.too_few_outputs(axis) for axis in layer.axes if axis.count < 0)

    def defects(self) -> Problems:
        if self.layer.dtype == "int32":
            hint = "Keep each window's sum within int32."
            yield defects.wrapping_sum(self.runtime, self.layer, hint)
            yield defects.float32_integers(self.runtime)


class ChannelsFirstAverage(_QuantizedAverage):
    def arithmetic(self) -> Arithmetic:
        return Formula(self._global if self.layer.is_global else self._windowed)

    def _windowed(self, windows: Windows) -> Any:
        mean = self.centred(windows) * reciprocal(windows.divisor)
        return ties_even(mean + f32(self.layer.zero_point))

    def _global(self, windows: Windows) -> Any:
        height, width = (1, *self.layer.kernel)[-2:]  # 1-D runs as a single row
        return ties_even(f32(wrap(windows.total)) * (reciprocal(height) / f32(width)))


class ChannelsLastAverage(_QuantizedAverage):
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
        if is_in_vector and not self.layer.is_global:
            return ties_even(centred * multiplier) + zero_point
        # The others pass the multiplier on as a scale, so that it is inverted twice.
        multiplier = reciprocal(reciprocal(multiplier))
        if is_in_vector:
            return ties_even(fma(centred, multiplier, zero_point))
        return ties_even(centred * multiplier + f32(zero_point))


class Global3dAverage(_QuantizedAverage):
    def defects(self) -> Problems:
        yield defects.not_modelled(self.runtime, "a quantized 3-D global average")
