"""ONNX Runtime 1.32: its shape rule, its checks, and which operator a layer stands for."""

from __future__ import annotations

from dataclasses import replace

from qpool.runtimes import Axis, KernelPath, Layer, Numbering, Problems, Runtime, checks, defects
from qpool.runtimes.rounding import ceil_div, trunc_div

from .operators import QLinearAverage, QLinearWholeImage, UnquantizedOperator


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    version = "ONNX Runtime 1.32.0"
    processor = "x86-64"
    measured_on = "a real processor"
    device_groups = ("x86",)
    ops = ("max", "avg", "l2")
    dtypes = ("uint8", "int8", "float16", "float32", "float64")
    lacks = ("activation", "per-channel quantization", "dtype conversion")
    mean_kernel = "average"
    checks_quantization = False
    prefers_channels_last = False

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        if layer.config.padding in ("same", "same_lower"):
            axis = _auto_padded(axis, is_lower=layer.config.padding == "same_lower")
        if not layer.config.ceil_mode:
            return replace(axis, count=trunc_div(axis.room, axis.stride) + 1)
        axis = replace(axis, count=ceil_div(axis.room, axis.stride) + 1)
        return replace(axis, count=axis.count - 1) if axis.last_start >= axis.size else axis

    def choose_path(self, layer: Layer) -> KernelPath:
        if layer.op != "avg" or layer.src.quant is None:
            return UnquantizedOperator(self, layer)
        if not layer.is_padded and all(axis.kernel == axis.size for axis in layer.axes):
            return QLinearWholeImage(self, layer)
        return QLinearAverage(self, layer)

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
        for axis in layer.axes:
            usual = axis.padded_as(layer.config.padding)
            if axis.before != usual.before or axis.after < usual.after:
                yield defects.warning(
                    "same-differs",
                    f"{self.name} pads the {axis.name} by {(axis.before, axis.after)} for "
                    f"{layer.config.padding!r}, and other runtimes by "
                    f"{(usual.before, usual.after)}",
                    "Spell the padding out.",
                )

    def numbering(self, layer: Layer) -> Numbering:
        """An index is an offset into the whole input, channels first."""
        return Numbering(
            per_image=layer.channels * layer.plane_cells, per_channel=layer.plane_cells
        )


def _auto_padded(axis: Axis, is_lower: bool) -> Axis:
    """The usual 'same', but it ignores the dilation, and goes below 0, which crops the input."""
    total = (ceil_div(axis.size, axis.stride) - 1) * axis.stride + axis.kernel - axis.size
    before = trunc_div(total + 1 if is_lower else total, 2)
    return replace(axis, before=before, after=total - before)
