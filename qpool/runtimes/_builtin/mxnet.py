"""MXNet 1.9: Pooling for floats, and contrib.quantized_pooling for 8 bits."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from qpool.runtimes import (
    Arithmetic,
    Axis,
    Exact,
    KernelPath,
    Layer,
    Problems,
    Runtime,
    checks,
    defects,
)
from qpool.runtimes.rounding import ceil_div

from .onednn import reference_average


class MxNet(Runtime):
    name = "mxnet"
    version = "MXNet 1.9.1, with oneDNN 2.4.4"
    processor = "x86-64"
    measured_on = "a real processor"
    device_groups = ("x86",)
    ops = ("max", "avg", "sum", "l2")
    own_nan_ops = ("max",)
    dtypes = ("uint8", "int8", "float16", "float32", "float64")
    lacks = (
        *("asymmetric padding", "same_lower padding", "dilation", "activation", "indices"),
        *("requantization", "per-channel quantization", "dtype conversion"),
    )
    mean_kernel = "average"
    checks_quantization = False
    prefers_channels_last = False

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        """Its `same` adds no padding: the last windows just run off the end."""
        if _is_same(layer) and layer.is_float:
            return replace(axis, count=ceil_div(axis.size, axis.stride))
        return replace(axis, count=axis.count_windows(_rounds_up(layer)))

    def choose_path(self, layer: Layer) -> KernelPath:
        """What the bundled oneDNN declines runs on MXNet's own loops, which follow `exact`."""
        return _OneDnnKernel(self, layer) if _suits_onednn(layer) else KernelPath(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        yield from checks.at_least_one(layer, "kernel", "stride")
        yield from checks.padding_not_negative(layer)
        yield from checks.input_not_empty(layer)
        is_quantized = layer.dtype.itemsize == 1
        if is_quantized and layer.op not in ("max", "avg"):
            yield checks.cannot_express(self, f"a quantized {layer.op!r}", "Dequantize the input.")
        if is_quantized and layer.src.layout not in ("NCHW", "NCDHW"):
            hint = "Transpose or reshape the input to NCHW or NCDHW."
            yield checks.cannot_express(self, f"quantized pooling in {layer.src.layout}", hint)
        if _is_same(layer) and layer.is_float and len(layer.axes) > 1:
            yield checks.cannot_express(self, "same padding beyond 1-D", "Spell the padding out.")
        for axis in layer.axes:
            if axis.is_well_formed and axis.room < 0:
                yield checks.kernel_too_large(axis)
        yield from self.choose_path(layer).refusals()

    def defects(self, layer: Layer) -> Problems:
        written = "the lowest value" if layer.op == "max" else "0 or NaN"
        yield from defects.as_warnings(
            defects.empty_windows(layer, f"{self.name} writes {written}")
        )
        yield from defects.counted_overhang(self, layer)
        yield from defects.raw_zero_padding(self, layer)
        if _is_same(layer) and any(axis.padded_as("same").before for axis in layer.axes):
            yield defects.warning(
                "same-differs",
                f"{self.name}'s 'same' starts its first window at 0, where other runtimes pad in "
                "front",
                "Spell the padding out.",
            )


class _OneDnnKernel(KernelPath):
    """oneDNN's reference kernel, since the channels come first."""

    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        excludes_padding = layer.op == "avg" and not layer.config.count_include_pad
        # In 3-D, MXNet looks at the first and the last axis to see whether anything is padded.
        misses_padding = len(layer.axes) == 3 and not (layer.axes[0].before or layer.axes[2].before)
        for axis in layer.axes:
            if _is_same(layer) and axis.count != axis.count_windows(ceil_mode=False):
                what = f"same padding whose windows run off the {axis.name}, for {layer.dtype}"
                hint = "Spell the padding out, or use ceil_mode."
                yield checks.cannot_express(runtime, what, hint)
            if excludes_padding or not misses_padding:
                rule = f"{runtime.name} needs less"
                yield from checks.padding_at_most(axis, axis.kernel - 1, rule)
            if excludes_padding and axis.count > 0 and axis.last_start >= axis.size:
                yield checks.empty_window(axis)

    def divisors(self, axis: Axis) -> Any:
        return axis.taps if self.layer.config.count_include_pad else axis.cells

    def arithmetic(self) -> Arithmetic:
        return reference_average(self.layer) if self.layer.op == "avg" else Exact()


def _suits_onednn(layer: Layer) -> bool:
    if not all(axis.is_well_formed for axis in layer.axes):
        return False
    if layer.dtype.itemsize == 1:
        return True
    if layer.dtype != "float32" or layer.channels_last or layer.op not in ("max", "avg"):
        return False
    overhangs = _rounds_up(layer) and any(axis.room % axis.stride for axis in layer.axes)
    return layer.op == "max" or not overhangs


def _is_same(layer: Layer) -> bool:
    return layer.config.padding == "same" and not layer.is_global


def _rounds_up(layer: Layer) -> bool:
    return layer.config.ceil_mode or _is_same(layer)
