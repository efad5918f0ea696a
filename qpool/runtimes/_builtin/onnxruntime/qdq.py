"""A float pool between a DequantizeLinear and a QuantizeLinear, which ONNX Runtime leaves apart."""

from __future__ import annotations

from typing import Any

from qpool.runtimes import (
    Arithmetic,
    Exact,
    Formula,
    KernelPath,
    Layer,
    OrderedSum,
    Problems,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, sum_in_order, ties_even

from ..float_average import FloatAverage, can_overflow_float32, dequantized, extreme_scales
from .operators import OnnxOperator, UnquantizedOperator, cropping_refusals
from .runtime import OnnxRuntime

_QUANTIZED_DTYPES = ("uint8", "int8", "int16")
_LANES = 4  # floats in a vector of the global average


class QdqOperators(OnnxOperator):
    """The three operators in a row."""

    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from checks.dtype_among(layer, _QUANTIZED_DTYPES, "QuantizeLinear")
        if layer.dst.dtype.name not in _QUANTIZED_DTYPES:
            yield from checks.feature_unused(runtime, layer, "dtype conversion")
        yield from super().refusals()
        yield from cropping_refusals(layer)

    def defects(self) -> Problems:
        if kind := self._unmodelled_kind():
            yield defects.not_modelled(self.runtime, kind)
        elif can_overflow_float32(self.layer):
            yield extreme_scales(self.runtime, self.layer)

    def arithmetic(self) -> Arithmetic:
        layer = self.layer
        if self._unmodelled_kind():
            return Exact(layer.src.quant, layer.dst.quant)
        if layer.op == "max":
            return Formula(self._maximum)
        add = sum_in_lanes if layer.is_global else sum_in_order
        average = FloatAverage(self, self._quantize, add)
        if formula := average.of_totals():
            return formula
        # OrderedSum adds the output's zero point before it rounds, and QuantizeLinear after.
        if not layer.is_global and layer.out_zero_point == 0:
            return OrderedSum(layer.scale, layer.zero_point, layer.out_scale)
        return average.of_cells()

    def _unmodelled_kind(self) -> str | None:
        layer = self.layer
        if layer.op == "l2":
            return "a quantized l2"
        if any(quant and quant.axis is not None for quant in (layer.src.quant, layer.dst.quant)):
            return "a layer with per-channel quantization"
        return None

    def _maximum(self, windows: Windows) -> Any:
        return self._quantize(dequantized(self.layer, windows.total))

    def _quantize(self, real: Any) -> Any:
        return ties_even(real / f32(self.layer.out_scale)) + self.layer.out_zero_point


def sum_in_lanes(terms: Any) -> Any:
    """Add each row as GlobalAveragePool does: whole vectors, their lanes, and then the rest."""
    windows, cells = terms.shape
    vectors = cells // _LANES
    by_lane = terms[:, : vectors * _LANES].reshape(windows, vectors, _LANES).swapaxes(1, 2)
    first, second, third, fourth = sum_in_order(by_lane).T
    total = (first + third) + (second + fourth)
    for left_over in terms[:, vectors * _LANES :].T:
        total = total + left_over
    return total


class OnnxRuntimeQdq(OnnxRuntime):
    name = "onnxruntime-qdq"
    version = "ONNX Runtime 1.32.0, graph optimisation off"
    dtypes = ("uint8", "int8", "int16", "float16", "float32", "float64")
    layouts = ("NCW", "NCHW", "NCDHW")
    lacks = ("activation",)

    def choose_path(self, layer: Layer) -> KernelPath:
        if layer.src.quant is None:
            return UnquantizedOperator(self, layer)
        return QdqOperators(self, layer)

    def averages_floats(self, layer: Layer) -> bool:
        return layer.op == "avg"
