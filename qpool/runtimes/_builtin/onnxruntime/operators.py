"""The operators that ONNX Runtime pools with."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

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
from qpool.runtimes.rounding import f32, ties_even, wrap

_EIGHT_BITS = ("uint8", "int8")
_FLOATS = ("float16", "float32")


class UnquantizedOperator(KernelPath):
    """ONNX's own pools, which see no scales, and com.microsoft's NhwcMaxPool."""

    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from checks.feature_unused(runtime, layer, "requantization", f"a {layer.op}")
        yield from self._layout_and_dtype_refusals()
        if layer.is_global:
            yield from checks.feature_unused(runtime, layer, "indices", "a global max")
        yield from checks.input_not_empty(layer)
        if isinstance(layer.config.padding, str) and self._is_plain_float_max():
            hint = "Use 'valid': with this stride, 'same' needs no padding."
            for axis in layer.axes:
                if axis.is_well_formed and min(axis.before, axis.after) < 0:
                    yield replace(checks.negative_padding(axis), hint=hint)

    def _layout_and_dtype_refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        is_windowed_max = layer.op == "max" and not layer.is_global
        if layer.channels_last and is_windowed_max and not layer.indices:
            yield from checks.dtype_among(layer, _EIGHT_BITS, "NhwcMaxPool")
        elif layer.channels_last:
            yield checks.cannot_express(
                runtime,
                "this layer with the channels last",
                "Put the channels first. Only quantized averages and 8-bit windowed maxima "
                "without indices may have them last.",
            )
        elif not is_windowed_max:
            kind = "a global max" if layer.op == "max" else f"an unquantized {layer.op}"
            yield from checks.dtype_among(layer, _FLOATS, f"in {runtime.name}, {kind}")

    def _is_plain_float_max(self) -> bool:
        """Whether it goes to the vector library, which checks the padding once more."""
        layer = self.layer
        is_dense = all(axis.dilation == 1 for axis in layer.axes)
        return layer.op == "max" and layer.dtype in _FLOATS and is_dense and not layer.indices

    def arithmetic(self) -> Arithmetic:
        return Exact()


class QLinearAverage(KernelPath):
    """com.microsoft's QLinearAveragePool, which dequantizes each cell and adds floats."""

    def refusals(self) -> Problems:
        layer = self.layer
        if layer.is_float:  # wider integers are refused for every operator
            yield from checks.dtype_among(layer, _EIGHT_BITS, "QLinearAveragePool")
        yield from checks.feature_unused(self.runtime, layer, "dilation", "a quantized average")
        yield from checks.input_not_empty(layer, channels=not layer.is_global)

    def defects(self) -> Problems:
        if self.layer.channels_last and any(axis.count == 0 for axis in self.layer.axes):
            yield defects.crash(self.runtime, "an output size of 0", "Use a smaller kernel.")

    def divisors(self, axis: Axis) -> Any:
        return axis.taps if self.layer.config.count_include_pad else axis.cells

    def arithmetic(self) -> Arithmetic:
        layer = self.layer
        return OrderedSum(layer.scale, layer.zero_point, layer.out_scale, layer.out_zero_point)


class QLinearWholeImage(QLinearAverage):
    """QLinearGlobalAveragePool, which adds integers. It also runs a kernel of the input's size."""

    def refusals(self) -> Problems:
        yield from super().refusals()
        cells, multiplier = self.layer.kernel_cells, self._multiplier()
        if cells > 0 and not (2**-32 <= multiplier < 256 and cells < 2**24):
            yield Problem(
                "scale-ratio",
                f"scale / (out_scale * {cells} cells) is {multiplier:.3g}; {self.runtime.name} "
                "needs it in [2**-32, 256), and under 2**24 cells",
                "Choose an output scale nearer the input's, or pool in two steps.",
            )

    def arithmetic(self) -> Arithmetic:
        return Formula(self._output)

    def _output(self, windows: Windows) -> Any:
        centred = f32(wrap(windows.total - windows.cells * self.layer.zero_point))
        return ties_even(centred * self._multiplier()) + self.layer.out_zero_point

    def _multiplier(self) -> Any:
        layer = self.layer
        with np.errstate(all="ignore"):
            return f32(layer.scale) / (f32(layer.out_scale) * f32(layer.kernel_cells))
