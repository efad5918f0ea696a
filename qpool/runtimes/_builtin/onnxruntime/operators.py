"""The operators that ONNX Runtime pools with."""

from __future__ import annotations

from dataclasses import replace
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
    OrderedSum,
    Problem,
    Problems,
    Runtime,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, ties_even, wrap

_EIGHT_BITS = ("uint8", "int8")
_FLOATS = ("float16", "float32")
_BEYOND_INT32 = 2.0**31
_ROUNDING_MARGIN = 1.001  # for the rounding errors of a float32 sum
_QUANTIZED_DTYPES = ("uint8", "int8", "int16")
_REDUCED_DTYPES = ("int32", "float16", "float32", "float64")


def cropping_refusals(layer: Layer) -> Problems:
    """A plain max of floats goes to the vector library, which checks the padding once more."""
    is_dense = all(axis.dilation == 1 for axis in layer.axes)
    is_plain_max = layer.op == "max" and is_dense and not layer.indices
    if not is_plain_max or not isinstance(layer.config.padding, str):
        return
    hint = "Use 'valid': with this stride, 'same' needs no padding."
    for axis in layer.axes:
        if axis.is_well_formed and min(axis.before, axis.after) < 0:
            yield replace(checks.negative_padding(axis), hint=hint)


class OnnxOperator(KernelPath):
    """What holds for ONNX's own pools, whatever they are given."""

    def refusals(self) -> Problems:
        if self.layer.is_global:
            yield from checks.feature_unused(self.runtime, self.layer, "indices", "a global max")
        yield from checks.input_not_empty(self.layer)


class UnquantizedOperator(OnnxOperator):
    """ONNX's own pools, which see no scales, and com.microsoft's NhwcMaxPool."""

    checks_padding_again = True

    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from checks.feature_unused(runtime, layer, "requantization", f"a {layer.op}")
        if "dtype conversion" not in runtime.lacks:
            yield from checks.feature_unused(runtime, layer, "dtype conversion")
        yield from self._layout_and_dtype_refusals()
        yield from super().refusals()
        if layer.dtype in _FLOATS and self.checks_padding_again:
            yield from cropping_refusals(layer)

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
        elif layer.dtype == "int16" and "int16" in runtime.dtypes:
            yield from checks.dtype_among(layer, (*_EIGHT_BITS, *_FLOATS, "float64"), "MaxPool")

    def arithmetic(self) -> Arithmetic:
        return Exact()


class QLinearAverage(KernelPath):
    """com.microsoft's QLinearAveragePool, which dequantizes each element and adds floats."""

    def refusals(self) -> Problems:
        layer = self.layer
        if layer.is_float:  # wider integers are refused for every operator
            yield from checks.dtype_among(layer, _EIGHT_BITS, "QLinearAveragePool")
        yield from checks.feature_unused(self.runtime, layer, "dilation", "a quantized average")
        yield from checks.input_not_empty(layer, channels=not layer.is_global)

    def defects(self) -> Problems:
        if FloatPool().can_overflow(self.layer):
            yield defects.extreme_scales(self.runtime, self.layer)

    def divisors(self, axis: Axis) -> Any:
        return axis.taps if self.layer.config.count_include_pad else axis.cells

    def arithmetic(self) -> Arithmetic:
        layer = self.layer
        return OrderedSum(layer.scale, layer.zero_point, layer.out_scale, layer.out_zero_point)


class X86QLinearAverage(QLinearAverage):
    """The same source on x86, where a division by 0 traps and a conversion does not saturate."""

    def defects(self) -> Problems:
        yield from super().defects()
        layer = self.layer
        if layer.channels_last and any(axis.count == 0 for axis in layer.axes):
            yield defects.crash(self.runtime, "an output size of 0", "Use a smaller kernel.")
        if self._can_overflow():
            yield defects.warning(
                "result-overflows",
                f"with scales of {layer.scale:.3g} and {layer.out_scale:.3g}, an average can be "
                f"beyond int32, and {self.runtime.name} then writes the lowest value",
                "Choose scales that are nearer to each other, and to 1.",
            )

    def arithmetic(self) -> Arithmetic:
        if not self._can_overflow():
            return super().arithmetic()
        return FloatPool(quantize=_quantized_on_x86)

    def _can_overflow(self) -> bool:
        """Whether some window's result can be beyond int32, or not finite."""
        layer = self.layer
        highest = (np.iinfo(layer.dtype).max - layer.zero_point) * layer.scale * _ROUNDING_MARGIN
        return FloatPool().can_overflow(layer) or highest / layer.out_scale >= _BEYOND_INT32


def _quantized_on_x86(real: Any, scale: Any, zero_point: int) -> Any:
    result = ties_even(real / scale + f32(zero_point))
    return np.where(result < _BEYOND_INT32, result, -_BEYOND_INT32)


class QLinearWholeImage(QLinearAverage):
    """QLinearGlobalAveragePool, which adds integers. It also runs a kernel of the input's size."""

    def refusals(self) -> Problems:
        yield from super().refusals()
        cells, multiplier = self.layer.kernel_cells, self._multiplier()
        if cells > 0 and not (2**-32 <= multiplier < 256 and cells < 2**24):
            yield Problem(
                "scale-ratio",
                f"scale / (out_scale * {cells} elements) is {multiplier:.3g}; {self.runtime.name} "
                "needs it in [2**-32, 256), and under 2**24 elements",
                "Choose an output scale nearer the input's, or pool in two steps.",
            )

    def defects(self) -> Problems:
        return ()

    def arithmetic(self) -> Arithmetic:
        can_wrap = self.layer.kernel_cells >= 2**23  # elements of 8 bits, in a sum of 32
        return Formula(self._output, never_falls=bool(self._multiplier() > 0) and not can_wrap)

    def _output(self, windows: Windows) -> Any:
        centred = f32(wrap(windows.total - windows.cells * self.layer.zero_point))
        return ties_even(centred * self._multiplier()) + self.layer.out_zero_point

    def _multiplier(self) -> Any:
        layer = self.layer
        with np.errstate(all="ignore"):
            return f32(layer.scale) / (f32(layer.out_scale) * f32(layer.kernel_cells))


class Float16Operator(UnquantizedOperator):
    """The max and the average that compute in float16 itself."""

    checks_padding_again = False

    def defects(self) -> Problems:
        name, layer = self.runtime.name, self.layer
        if layer.indices:
            yield defects.warning(
                "indices-missing",
                f"{name} accepts a float16 max with indices, and returns none",
                "Use float32.",
                imitated=False,
            )
        if layer.op == "avg" and layer.largest_window > 1:
            yield defects.warning(
                "float16-sum",
                f"{name} adds {layer.largest_window} elements in float16, where the sum loses "
                "precision, and overflows beyond 65504",
                "Use float32.",
                imitated=False,
            )

    def divisors(self, axis: Axis) -> Any:
        config = self.layer.config
        if config.count_include_pad and not config.ceil_mode:
            return axis.taps
        return super().divisors(axis)


class FloatOperators(OnnxOperator):
    """DequantizeLinear, float operators and QuantizeLinear, left apart."""

    def __init__(self, runtime: Runtime, layer: Layer, pool: FloatPool) -> None:
        super().__init__(runtime, layer)
        self._pool = pool

    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from checks.dtype_among(layer, _QUANTIZED_DTYPES, "QuantizeLinear")
        if layer.dst.dtype.name not in _QUANTIZED_DTYPES:
            yield from checks.feature_unused(runtime, layer, "dtype conversion")
        yield from super().refusals()
        yield from cropping_refusals(layer)

    def defects(self) -> Problems:
        if self.layer.op == "l2":
            yield defects.not_modelled(self.runtime, "a quantized l2")
        elif self._pool.can_overflow(self.layer):
            yield defects.extreme_scales(self.runtime, self.layer)
        elif self._pool.precision == "float16" and self._pool.is_maximum_open(self.layer):
            yield defects.not_modelled(self.runtime, "a max with float16 scales")

    def arithmetic(self) -> Arithmetic:
        return super().arithmetic() if self.layer.op == "l2" else self._pool


class Reduction(KernelPath):
    """A Reduce operator on a tensor as it is stored, with no scales."""

    def refusals(self) -> Problems:
        dtypes = (*_EIGHT_BITS, *_REDUCED_DTYPES) if self.layer.op == "max" else _REDUCED_DTYPES
        kind = f"in {self.runtime.name}, a Reduce operator's {self.layer.config.op}"
        return checks.dtype_among(self.layer, dtypes, kind)

    def arithmetic(self) -> Arithmetic:
        return Formula(_mean_toward_zero) if self.layer.op == "avg" else Exact()


def _mean_toward_zero(windows: Windows) -> Any:
    return np.sign(windows.total) * (abs(windows.total) // windows.divisor)
