"""LiteRT 2.4's builtin kernels, on one thread, with no delegate."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from qpool.models import PoolingNode
from qpool.runtimes import Axis, KernelPath, Layer, Lowering, Problems, Runtime
from qpool.runtimes.rounding import trunc_div

from .graphs import lower_node
from .mean import EightBitMean, Int32Mean, Mean, ReduceMax, is_reduce_max
from .pool import Pool
from .quantize import builtin_quantize


class LiteRt(Runtime):
    name = "tflite"
    version = "LiteRT 2.4.1, builtin kernels"
    processor = "x86-64"
    measured_on = "a real processor"
    device_groups = ("x86",)
    formats = ("tflite",)
    runs_models_as = "tflite"
    ops = ("max", "avg", "rms")
    layouts = ("NWC", "NHWC", "NDHWC")
    lacks = (
        *("explicit padding", "same_lower padding", "dilation", "ceil_mode", "count_include_pad"),
        *("indices", "per-channel quantization"),
    )
    checks_quantization = False
    kernels = "builtin"

    def lower(self, node: PoolingNode) -> list[Lowering]:
        return [lower_node(self, self.kernels, node)]

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        """A size that makes no sense becomes 0, and the width's takes the height with it."""
        placed, width = _placed(layer, axis), _placed(layer, layer.axes[-1])
        if any(each.kernel < 1 or each.count < 0 for each in (placed, width)):
            return replace(placed, count=0)
        return placed

    def choose_path(self, layer: Layer) -> KernelPath:
        if is_reduce_max(layer) and layer.config.activation is None:
            return ReduceMax(self, layer)
        if layer.config.op != "mean":
            return Pool(self, layer)
        if layer.dtype == "int32":
            return Int32Mean(self, layer)
        if layer.dtype.itemsize == 1 and layer.config.keep_dims and _reduces_an_image(layer):
            return EightBitMean(self, layer)
        return Mean(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        return self.choose_path(layer).refusals()

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        return builtin_quantize(layer, values)


def _reduces_an_image(layer: Layer) -> bool:
    """Whether a mean is over axes 1 and 2 of four. A kernel of 1 names no axis."""
    return len(layer.axes) == 2 and (layer.is_global or 1 not in layer.kernel)


def _placed(layer: Layer, axis: Axis) -> Axis:
    if axis.stride == 0:
        return axis
    axis = axis.padded_as(layer.config.padding)
    room = axis.size - 1 if layer.config.padding == "same" else axis.room
    return replace(axis, count=trunc_div(room + axis.stride, axis.stride))
