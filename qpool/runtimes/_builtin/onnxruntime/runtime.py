"""ONNX Runtime 1.32: its shape rule, its checks, and which operator a layer stands for."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal

from qpool.models import PoolingNode
from qpool.runtimes import (
    Axis,
    FloatPool,
    KernelPath,
    Layer,
    Lowering,
    Numbering,
    Problems,
    Runtime,
    checks,
    defects,
)
from qpool.runtimes.rounding import ceil_div, f32, ties_even, trunc_div

from .graphs import NodeOnSession
from .operators import (
    Float16Operator,
    FloatOperators,
    QLinearAverage,
    QLinearWholeImage,
    UnquantizedOperator,
    X86QLinearAverage,
)


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    version = "ONNX Runtime 1.32.0"
    measured_versions = "1.26 to 1.32"
    processor = "x86-64"
    measured_on = "a real processor"
    device_groups: Collection[str] = ("x86",)
    formats = ("onnx",)
    runs_models_as = "onnxruntime"
    ops: Collection[str] = ("max", "avg", "l2")
    dtypes: Collection[str] = ("uint8", "int8", "float16", "float32", "float64")
    lacks: Collection[str] = ("activation", "per-channel quantization", "dtype conversion")
    mean_kernel: Literal["own", "average", "none"] = "average"
    checks_quantization = False
    prefers_channels_last = False
    own_nan_ops = ("max",)
    operator_names = MappingProxyType(
        {"max": "MaxPool", "avg": "AveragePool", "l2": "LpPool", "sum": "ReduceSum", "pad": "Pad"}
        | {"requantize": "DequantizeLinear and QuantizeLinear", "clamp": "Clip"}
    )
    windowed_average: type[QLinearAverage] = X86QLinearAverage
    session = "x86"

    def lower(self, node: PoolingNode) -> list[Lowering]:
        return NodeOnSession(self, node, self.session).lowerings()

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        if layer.config.padding in ("same", "same_lower"):
            axis = _auto_padded(axis, is_lower=layer.config.padding == "same_lower")
        axis = _counted(axis, layer.config.ceil_mode)
        if axis.after < 0 and axis.overhangs and self._averages_floats(layer):
            # AveragePool stops where the padding ends, even if that is within the input.
            return replace(axis, size=axis.size + axis.after, after=0)
        return axis

    def _averages_floats(self, layer: Layer) -> bool:
        """Whether ONNX's own AveragePool runs the layer."""
        return layer.op == "avg" and not isinstance(self.choose_path(layer), QLinearAverage)

    def choose_path(self, layer: Layer) -> KernelPath:
        if layer.op != "avg" or layer.src.quant is None:
            return UnquantizedOperator(self, layer)
        if not layer.is_padded and all(axis.kernel == axis.size for axis in layer.axes):
            return QLinearWholeImage(self, layer)
        return self.windowed_average(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        yield from self.choose_path(layer).refusals()
        yield from checks.at_least_one(layer, "kernel", "stride", "dilation")
        yield from checks.padding_not_negative(layer)
        yield from checks.outputs_at_least(layer, 0)
        yield from checks.indices_need_max(layer)
        for axis in layer.axes:
            if axis.is_well_formed and not isinstance(layer.config.padding, str):
                yield from checks.padding_at_most(axis, axis.kernel - 1, f"{self.name} needs less")

    def defects(self, layer: Layer) -> Problems:
        yield from super().defects(layer)
        yield from defects.empty_output(layer)
        yield from defects.empty_windows(layer, f"{self.name} returns garbage")
        yield from defects.counted_overhang(self, layer)
        if layer.config.padding in ("same", "same_lower"):
            yield from self._same_padding_defects(layer)

    def _same_padding_defects(self, layer: Layer) -> Problems:
        padding = layer.config.padding
        for asked in layer.requested_axes:
            own, usual = _auto_padded(asked, padding == "same_lower"), asked.padded_as(padding)
            if own.before != usual.before or own.after < usual.after:
                yield defects.warning(
                    "same-differs",
                    f"{self.name} pads the {asked.name} by {(own.before, own.after)} for "
                    f"{padding!r}, and other runtimes by {(usual.before, usual.after)}",
                    "Give the padding in numbers.",
                )

    def numbering(self, layer: Layer) -> Numbering:
        """An index is an offset into the whole input, channels first."""
        return Numbering(
            per_image=layer.channels * layer.plane_cells, per_channel=layer.plane_cells
        )

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        """DequantizeLinear, and then QuantizeLinear."""
        real = f32(values - layer.zero_point) * f32(layer.scale)
        return [ties_even(real / f32(layer.out_scale)) + layer.out_zero_point]


class OnnxRuntimeArm(OnnxRuntime):
    name = "onnxruntime-arm"
    measured_versions = ""
    processor = "Arm Neoverse N1"
    measured_on = "qemu emulating a Neoverse N1"
    device_groups = ("arm",)
    runs_models_as = "onnxruntime-arm"
    windowed_average = QLinearAverage
    session = "arm"

    def choose_path(self, layer: Layer) -> KernelPath:
        if layer.dtype == "float16" and layer.op != "l2" and layer.src.quant is None:
            return Float16Operator(self, layer)
        return super().choose_path(layer)

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        if max(layer.dtype.itemsize, layer.dst.dtype.itemsize) > 1:  # which was not measured
            return []
        return super().requantize(layer, values)


class OnnxRuntimeQdq(OnnxRuntime):
    name = runs_models_as = "onnxruntime-qdq"
    version = "ONNX Runtime 1.32.0, graph optimisation off"
    dtypes = ("uint8", "int8", "int16", "float16", "float32", "float64")
    layouts = ("NCW", "NCHW", "NCDHW")
    lacks = ("activation",)
    session = "unoptimized"

    def lower(self, node: PoolingNode) -> list[Lowering]:
        return NodeOnSession(self, node, self.session, super().choose_path).lowerings()

    def choose_path(self, layer: Layer) -> KernelPath:
        if layer.src.quant is None:
            return UnquantizedOperator(self, layer)
        return FloatOperators(
            self, layer, FloatPool("four-lanes" if layer.is_global else "row-major")
        )


def _auto_padded(axis: Axis, is_lower: bool) -> Axis:
    """The usual 'same', but it ignores the dilation, and goes below 0, which crops the input."""
    total = (ceil_div(axis.size, axis.stride) - 1) * axis.stride + axis.kernel - axis.size
    before = trunc_div(total + 1 if is_lower else total, 2)
    return replace(axis, before=before, after=total - before)


def _counted(axis: Axis, ceil_mode: bool) -> Axis:
    if not ceil_mode:
        return replace(axis, count=trunc_div(axis.room, axis.stride) + 1)
    axis = replace(axis, count=ceil_div(axis.room, axis.stride) + 1)
    return replace(axis, count=axis.count - 1) if axis.last_start >= axis.size else axis
