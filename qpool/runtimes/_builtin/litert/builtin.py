"""LiteRT 2.4's builtin kernels, on one thread, with no delegate."""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from qpool.models import PoolingNode
from qpool.runtimes import Axis, KernelPath, Layer, LayerSpec, Lowering, Problems, Runtime, defects
from qpool.runtimes.rounding import trunc_div

from .graphs import lower_node
from .mean import EightBitMean, Int32Mean, Mean, ReduceMax, is_reduce_max
from .pool import Pool
from .quantize import builtin_quantize


class LiteRt(Runtime):
    name = "tflite"
    version = "LiteRT 2.4.1, builtin kernels"
    measured_versions = "2.1.6 to 2.4.1"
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
    own_nan_ops = ("max", "avg", "rms")
    global_average = "mean"
    operator_names = MappingProxyType(
        {"max": "MAX_POOL_2D", "avg": "AVERAGE_POOL_2D", "rms": "L2_POOL_2D", "mean": "MEAN"}
        | {"sum": "SUM", "pad": "PADV2", "requantize": "QUANTIZE", "clamp": "RELU"}
    )
    kernels = "builtin"

    def fallback(self, spec: LayerSpec) -> Lowering | None:
        """litert-torch writes some windows as gathers or a general reduction, in float."""
        config = spec.config
        if config.op == "sum" and spec.src.dtype == "float32":
            return Lowering((), notes=["a float sum"])
        is_odd = config.kernel == "adaptive" or len(spec.src.layout) > len("NHWC")
        is_dilated_max = config.op == "max" and np.max(config.dilation) > 1
        if self.kernels == "micro" or config.op not in ("max", "avg") or spec.return_indices:
            return None
        problem = defects.not_modelled(self, "this pool, which has no kernel and is left in float")
        return Lowering((), [problem], ["other operators"]) if is_odd or is_dilated_max else None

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
