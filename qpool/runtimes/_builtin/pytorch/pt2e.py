"""PyTorch 2 export quantization: dequantize, pool in float32, quantize."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    CellFormula,
    Cells,
    Exact,
    Formula,
    Layer,
    Problem,
    Problems,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, reciprocal, sum_in_order, ties_even

from ..float_average import by_total_if_possible
from .adaptive import is_whole_plane
from .float_mean import cascade_channels, mean_range, plane_sum
from .kernels import AtenKernel, x86_cast
from .x86 import Torch

# Within these scales, 16 bits come back from float32 as they were: nothing overflows or underflows.
_LEAST_SAFE_SCALE, _MOST_SAFE_SCALE = 1e-30, 1e30
_FLOAT_LANES = 8


class TorchPt2e(Torch):
    name = "torch-pt2e"
    version = "PyTorch 2.13.0, quantized_decomposed operators"
    processor = "x86-64 with AVX2"
    lacks = ("asymmetric padding", "same padding", "same_lower padding", "activation")

    def choose_path(self, layer: Layer) -> AtenKernel:
        return AtenKernel(self, layer) if layer.is_float else _ThroughFloats(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        yield from super().refusals(layer if layer.is_float else _dequantized(layer))
        if {layer.dtype.name, layer.dst.dtype.name} & {"float16", "float64"}:
            yield from checks.feature_unused(self, layer, "dtype conversion", "float16 or float64")
        if layer.out_scale == 0 and not _is_per_channel(layer.dst.quant):
            message = f"{self.name} divides by the output's scale, which is 0"
            yield Problem("scale-range", message, "Use a positive scale.")

    def defects(self, layer: Layer) -> Problems:
        yield from super().defects(layer)
        if layer.is_float and layer.dst.dtype.kind != "f":
            yield defects.not_modelled(self, "floats into integers")


class _ThroughFloats(AtenKernel):
    """The float kernel, between the two conversions."""

    def defects(self) -> Problems:
        layer = self.layer
        if "int32" in (layer.dtype, layer.dst.dtype):
            # Integers that differ can be equal as floats, and then the first of them wins.
            moves_indices = layer.dtype == "int32" and layer.indices is not None
            yield defects.warning(
                "float32-precision",
                f"{self.runtime.name} takes int32 through float32, which changes values beyond "
                "2**24, and turns an output of 2**31 or more into -2**31",
                "Keep the stored values and each window's total within 2**24 of zero.",
                imitated=not moves_indices,
            )

    def arithmetic(self) -> Arithmetic:
        layer = self.layer
        if layer.dst.dtype.kind == "f":
            return Exact(layer.src.quant)
        is_per_channel = _is_per_channel(layer.src.quant) or _is_per_channel(layer.dst.quant)
        bands = tuple(range(1, layer.channels)) if is_per_channel else ()
        if layer.op == "max":
            is_safe = _LEAST_SAFE_SCALE < layer.scale < _MOST_SAFE_SCALE and not is_per_channel
            keeps_values = is_safe and not layer.requantizes and layer.dtype != "int32"
            return Exact() if keeps_values else Formula(self._maximum, bands)
        if is_whole_plane(layer) and not is_per_channel:
            bands = (cascade_channels(layer),)
        elif layer.is_adaptive and not is_per_channel:
            bands = (self._vector_channels,)
        return by_total_if_possible(self, CellFormula(self._average, bands, self._bounds))

    def _maximum(self, windows: Windows) -> Any:
        real = self._dequantize(windows.channel, windows.total)
        return self._quantize(windows.channel, real)

    def _average(self, cells: Cells) -> Any:
        terms = self._dequantize(cells.channel, cells.values)
        if is_whole_plane(self.layer):
            mean = plane_sum(self.layer, cells.channel, terms) / f32(cells.divisor)
        else:
            divisors = cells.shape if self._divides_in_turn(cells.channel) else (cells.divisor,)
            mean = sum_in_order(terms)
            for divisor in divisors:
                mean = mean / f32(divisor)
        return self._quantize(cells.channel, mean)

    @property
    def _vector_channels(self) -> int:
        """How many of the first channels an adaptive average takes in whole vectors."""
        layer = self.layer
        return layer.channels - layer.channels % _FLOAT_LANES if layer.channels_last else 0

    def _divides_in_turn(self, channel: int) -> bool:
        """Whether a sum is divided by one of its window's sizes after another."""
        is_windowed = self.layer.is_adaptive and not is_whole_plane(self.layer)
        return is_windowed and channel >= self._vector_channels

    def _bounds(self, windows: Windows) -> tuple[Any, Any]:
        layer = _in_channel(self.layer, windows.channel)
        quantize = partial(self._quantize, windows.channel)
        divisions = len(layer.axes) if self._divides_in_turn(windows.channel) else 1
        return mean_range(layer, windows, quantize, divisions)

    def _dequantize(self, channel: int, values: Any) -> Any:
        layer = _in_channel(self.layer, channel)
        if _is_per_channel(self.layer.src.quant):  # that operator subtracts in integers
            return f32(values - layer.zero_point) * f32(layer.scale)
        return (f32(values) - f32(layer.zero_point)) * f32(layer.scale)

    def _quantize(self, channel: int, real: Any) -> Any:
        layer = _in_channel(self.layer, channel)
        steps = f32(ties_even(real * reciprocal(layer.out_scale)))
        return x86_cast(steps + f32(layer.out_zero_point), layer.dst.dtype)


def _is_per_channel(quant: Any) -> bool:
    return quant is not None and quant.axis is not None


def _dequantized(layer: Layer) -> Layer:
    """The layer that the float kernel is given."""
    return replace(layer, src=replace(layer.src, dtype=np.dtype("float32"), quant=None))


def _in_channel(layer: Layer, channel: int) -> Layer:
    """The layer with one channel's scales and zero points on all its channels."""

    def narrowed(tensor: Any) -> Any:
        quant = tensor.quant
        if not _is_per_channel(quant):
            return tensor
        scale, zero_point = quant.scale[channel], quant.zero_point[channel]
        return replace(tensor, quant=replace(quant, scale=scale, zero_point=zero_point, axis=None))

    return replace(layer, src=narrowed(layer.src), dst=narrowed(layer.dst))
