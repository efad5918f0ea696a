"""OpenVINO 2026.5: its shape rule, its checks, and which kernel runs a layer."""

from __future__ import annotations

import math
from dataclasses import replace

from qpool.models import PoolingNode
from qpool.runtimes import (
    Axis,
    KernelPath,
    Layer,
    Lowering,
    Numbering,
    Problem,
    Problems,
    Runtime,
    checks,
    defects,
)

from . import kernels
from .graphs import lowerings

_QUANTIZED_DTYPES = ("uint8", "int8", "int16")
# The fewest bytes that each vector kernel takes: one vector's.
_VECTOR_BYTES, _NARROW_VECTOR_BYTES = 32, 16


class OpenVino(Runtime):
    name = "openvino"
    version = "OpenVINO 2026.5.1, CPU plugin"
    processor = "x86-64 with AVX2"
    measured_on = "a real processor"
    device_groups = ("x86",)
    formats = ("onnx", "tflite")
    ops = ("max", "avg", "l2")
    own_nan_ops = ("max",)
    layouts = ("NCW", "NCHW", "NCDHW")
    lacks = ("activation",)
    mean_kernel = "average"
    checks_quantization = False
    prefers_channels_last = False

    def lower(self, node: PoolingNode) -> list[Lowering]:
        return lowerings(self, node)

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        if layer.op == "avg":
            return super().shape(layer, axis)
        axis = axis.padded_as(layer.config.padding)
        return replace(axis, count=axis.count_windows(layer.config.ceil_mode))

    def choose_path(self, layer: Layer) -> KernelPath:
        if layer.is_float:
            return kernels.Pool(self, layer)
        if kind := _unmodelled_kind(layer):
            return kernels.UnmodelledPool(self, layer, kind)
        if _is_dequantized(layer):
            return kernels.DequantizedPool(self, layer)
        converts_at_once = layer.dst.dtype != layer.dtype and layer.zero_point == 0
        if layer.op == "max" and layer.is_global and converts_at_once:
            return kernels.ConvertingGlobalMax(self, layer)
        if layer.op == "max":
            return kernels.IntegerMax(self, layer)
        if layer.is_global:
            return kernels.GlobalAverage(self, layer)
        if _has_wide_padding(layer):
            return kernels.ReferenceAverage(self, layer)
        size = layer.batch * _image_size(layer)
        if size >= _VECTOR_BYTES:
            return kernels.VectorAverage(self, layer)
        if size >= _NARROW_VECTOR_BYTES:
            return kernels.NarrowVectorAverage(self, layer)
        return kernels.ReferenceAverage(self, layer)

    def depends_on_batch(self, layer: Layer) -> bool:
        if _has_wide_padding(layer):
            return False
        one_image = self.choose_path(replace(layer, batch=1))
        return isinstance(one_image, kernels.NarrowVectorAverage | kernels.ReferenceAverage)

    def refusals(self, layer: Layer) -> Problems:
        yield from self.choose_path(layer).refusals()
        if layer.src.quant:
            yield from checks.dtype_among(layer, _QUANTIZED_DTYPES, "QuantizeLinear")
        else:
            yield from checks.feature_unused(self, layer, "requantization", "an unquantized input")
        if layer.src.quant is None or layer.dst.dtype.name not in _QUANTIZED_DTYPES:
            yield from checks.feature_unused(self, layer, "dtype conversion")
        yield from checks.at_least_one(layer, "kernel", "stride", "dilation")
        yield from checks.padding_not_negative(layer)
        yield from checks.indices_need_max(layer)
        if layer.is_global:
            yield from checks.feature_unused(self, layer, "indices", "a global max")
        yield from checks.input_not_empty(layer)
        if layer.batch == 0:
            yield Problem("input-empty", "the batch is 0", "Pool at least one image.")
        for axis in layer.axes:
            if axis.is_well_formed:
                yield from self._axis_refusals(layer, axis)

    def _axis_refusals(self, layer: Layer, axis: Axis) -> Problems:
        if axis.room < 0:
            yield checks.kernel_too_large(axis)
        if layer.op == "avg" and not layer.config.count_include_pad:
            rule = f"{self.name} needs less, or count_include_pad"
            yield from checks.padding_at_most(axis, axis.span - 1, rule)

    def defects(self, layer: Layer) -> Problems:
        yield from super().defects(layer)
        yield from defects.counted_overhang(self, layer)
        if layer.op == "l2" and not layer.is_padded and any(a.overhangs for a in layer.axes):
            yield defects.warning(
                "l2-inflated",
                f"{self.name} scales up the l2 of a last window that hangs past the input, as if "
                "it were full",
                "Turn ceil_mode off, and pad at the end instead.",
                imitated=False,
            )
        if layer.dtype in ("int32", "float64"):
            yield defects.warning(
                "float32-precision",
                f"{self.name} takes {layer.dtype} through float32, which keeps only 24 bits",
                "Use values that float32 holds.",
                imitated=False,
            )
        if layer.op == "max":
            outcome = f"{self.name} writes the lowest value there"
            empty = defects.empty_windows(layer, outcome)
            # For floats that is the lowest finite value, and qpool writes -inf.
            yield from defects.as_warnings(empty, imitated=not layer.is_float)
        elif not (layer.config.count_include_pad and layer.is_padded):
            yield from defects.empty_windows(layer, f"{self.name} divides by 0")

    def numbering(self, layer: Layer) -> Numbering:
        """An index is an offset into the whole input."""
        return Numbering(
            per_image=layer.channels * layer.plane_cells, per_channel=layer.plane_cells
        )


def _unmodelled_kind(layer: Layer) -> str | None:
    """What to call an integer layer whose rounding has not been worked out."""
    if layer.src.quant is None:
        return "unquantized integers"
    if layer.op == "l2":
        return "a quantized l2"
    if "int16" in (layer.dtype, layer.dst.dtype):
        return "int16"
    if any(quant and quant.axis is not None for quant in (layer.src.quant, layer.dst.quant)):
        return "a layer with per-channel quantization"
    return None


def _is_dequantized(layer: Layer) -> bool:
    """Whether the transformations that move a pool onto integers pass it over."""
    if layer.indices or any(axis.dilation > 1 for axis in layer.axes):
        return True
    return layer.op == "avg" and layer.config.ceil_mode and not layer.is_global


def _has_wide_padding(layer: Layer) -> bool:
    """Whether some padding could hold a whole window, which no vector kernel takes."""
    return any(max(axis.before, axis.after) >= axis.kernel for axis in layer.axes)


def _image_size(layer: Layer) -> int:
    """What each image adds to the size by which oneDNN chooses an average's kernel."""
    return layer.channels * math.prod(min(axis.size, axis.count) for axis in layer.axes)
