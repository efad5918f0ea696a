"""PyTorch 2.13, with the x86 engine for quantized tensors."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, Literal

from qpool.runtimes import (
    Axis,
    Layer,
    LayerSpec,
    Lowering,
    Problem,
    Problems,
    Runtime,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, fma, reciprocal, ties_even

from .adaptive import FLOATS, QUANTIZED, adaptive_refusals, is_adaptive_operator, runs_as_mean
from .kernels import (
    AtenKernel,
    ChannelsFirstAdaptiveAverage,
    ChannelsFirstAverage,
    ChannelsLastAverage,
    ContiguousMean,
    DequantizedMean,
)


class Torch(Runtime):
    name = "torch"
    version = "PyTorch 2.13.0, x86 engine"
    processor = "x86-64 with AVX-512"
    measured_on = "a real processor"
    device_groups: Collection[str] = ("x86",)
    ops = ("max", "avg")
    lacks: Collection[str] = (
        *("asymmetric padding", "same padding", "same_lower padding", "activation"),
        *("requantization", "per-channel quantization", "dtype conversion"),
    )
    mean_kernel: Literal["own", "average", "none"] = "average"
    takes_adaptive = True
    takes_divisor_override = True
    checks_quantization = False

    # How many 8-bit channels a vector holds, in a windowed average, and an adaptive or global one.
    window_lanes = 16
    adaptive_lanes = 8

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        if layer.is_adaptive:
            return self.choose_path(layer).adaptive_windows(axis)
        return super().shape(layer, axis)

    def choose_path(self, layer: Layer) -> AtenKernel:
        if layer.op != "avg" or layer.src.quant is None:
            return AtenKernel(self, layer)
        return self.choose_quantized_average(layer)

    def choose_quantized_average(self, layer: Layer) -> AtenKernel:
        if runs_as_mean(layer):
            if layer.channels_last and not _has_both_orders(layer):
                return DequantizedMean(self, layer)
            return ContiguousMean(self, layer)
        if runs_channels_last(layer):
            lanes = self.adaptive_lanes if is_adaptive_operator(layer) else self.window_lanes
            return ChannelsLastAverage(self, layer, lanes)
        if is_adaptive_operator(layer):
            return ChannelsFirstAdaptiveAverage(self, layer)
        return ChannelsFirstAverage(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        if layer.is_adaptive:
            yield from adaptive_refusals(self, layer)
            return
        yield from self._dtype_refusals(layer)
        yield from checks.indices_need_max(layer)
        if layer.op == "avg":
            yield from checks.feature_unused(self, layer, "dilation", "an average")
        if layer.config.divisor_override and len(layer.axes) == 1:
            hint = "Pool an image of one row."
            yield checks.cannot_express(self, "divisor_override in a 1-D average", hint)
        if layer.op != "avg" or not layer.is_global:
            yield from self.choose_path(layer).refusals()
        elif not runs_as_mean(layer):
            yield from checks.input_not_empty(layer)

    def _dtype_refusals(self, layer: Layer) -> Problems:
        rank = len(layer.axes)
        if layer.src.quant:
            yield from checks.dtype_among(layer, QUANTIZED, "a quantized tensor")
            yield from checks.feature_unused(self, layer, "indices", "a quantized tensor")
        elif layer.op == "avg" and rank == 3 and not layer.is_global:
            who = "without quant, torch's 3-D average"
            yield from checks.dtype_among(layer, ("float32", "float64"), who)
        elif layer.op == "avg":
            yield from checks.dtype_among(layer, FLOATS, "without quant, torch's average")
        elif rank == 1 and not layer.indices:
            yield from checks.dtype_among(layer, FLOATS, "without quant or indices, a 1-D max")
        elif layer.dtype.kind in "iu" and rank > 1 and layer.channels_last:
            # It holds positions in a signed integer as wide as the data.
            most_elements = 2 ** (8 * layer.dtype.itemsize - 1) - 1
            if layer.plane_cells > most_elements:
                yield Problem(
                    "plane-too-large",
                    f"torch's channels-last max of plain {layer.dtype} takes planes of at most "
                    f"{most_elements} elements, not {layer.plane_cells}",
                    "Give quant, such as QuantParams(1, 0), or put the channels first.",
                )

    def defects(self, layer: Layer) -> Problems:
        if any(axis.stride < 0 for axis in layer.axes):
            yield from checks.at_least_one(layer, "stride")
        yield from defects.empty_output(layer)
        yield from defects.empty_windows(layer, f"{self.name} returns garbage")
        yield from super().defects(layer)

    def fallback(self, spec: LayerSpec) -> Lowering | None:
        is_float_sum = spec.config.op == "sum" and spec.src.dtype.kind == "f"
        return Lowering((), notes=["a float sum"]) if is_float_sum else None

    def lowest_known_float(self, layer: Layer) -> float | None:
        """Of several NaNs in a window, its index is that of the last."""
        return -math.inf if layer.indices else None

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        """`dequantize`, and then `quantize_per_tensor`."""
        real = f32(values - layer.zero_point) * f32(layer.scale)
        return [ties_even(fma(real, reciprocal(layer.out_scale), layer.out_zero_point))]


class TorchAvx2(Torch):
    name = "torch-avx2"
    processor = "x86-64 with AVX2"
    window_lanes = 8


def runs_channels_last(layer: Layer) -> bool:
    """Whether a quantized average takes a channels-last kernel, as all of `avg_pool3d` does."""
    is_avg_pool3d = len(layer.axes) == 3 and not is_adaptive_operator(layer)
    return layer.channels_last or is_avg_pool3d or _has_both_orders(layer)


def _has_both_orders(layer: Layer) -> bool:
    """With one channel or one element, the two memory orders are the same."""
    return layer.channels == 1 or layer.plane_cells == 1
