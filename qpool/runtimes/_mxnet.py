"""MXNet 1.9: Pooling for floats, and contrib.quantized_pooling for 8 bits."""

from __future__ import annotations

from dataclasses import replace

from qpool._descriptions.geometry import (
    Axis,
    Ints,
    ceil_div,
    count_windows,
    last_start,
    pad_as_named,
)
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Arithmetic, Exact
from qpool._descriptions.status import warning
from qpool.runtimes import _defects, _rules
from qpool.runtimes._features import cannot_express
from qpool.runtimes._onednn import reference_average
from qpool.runtimes._rules import Problems
from qpool.runtimes._runtime import Runtime


class MxNet(Runtime):
    name = "mxnet"
    version = "MXNet 1.9.1, with oneDNN 2.4.4"
    processor = "x86-64"
    ops = ("max", "avg", "sum", "l2")
    dtypes = ("uint8", "int8", "float16", "float32", "float64")
    lacks = (
        *("asymmetric padding", "same_lower padding", "dilation", "activation", "indices"),
        *("requantization", "per-channel quantization", "dtype conversion"),
    )
    prefers_channels_last = False
    checks_quantization = False
    mean_kernel = "average"

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        """Its `same` adds no padding: the last windows just run off the end."""
        if _is_same(layer) and layer.is_float:
            return replace(axis, count=ceil_div(axis.size, axis.stride))
        return replace(axis, count=count_windows(axis, layer.config.ceil_mode or _is_same(layer)))

    def refusals(self, layer: Layer) -> Problems:
        yield from _rules.at_least_one(layer, "kernel", "stride")
        yield from _rules.padding_not_negative(layer)
        yield from _rules.input_not_empty(layer)
        if layer.dtype.itemsize == 1 and layer.op not in ("max", "avg"):
            yield cannot_express(self, f"a quantized {layer.op!r}", "Dequantize the input.")
        if layer.dtype.itemsize == 1 and layer.src.layout not in ("NCHW", "NCDHW"):
            hint = "Transpose or reshape the input to NCHW or NCDHW."
            yield cannot_express(self, f"quantized pooling in {layer.src.layout}", hint)
        if _is_same(layer) and layer.is_float and len(layer.axes) > 1:
            yield cannot_express(self, "same padding beyond 1-D", "Spell the padding out.")
        for axis in filter(_rules.is_well_formed, layer.axes):
            if axis.room < 0:
                yield _rules.kernel_too_large(axis)
        if all(map(_rules.is_well_formed, layer.axes)) and _runs_library(layer):
            yield from self._library_refusals(layer)

    def _library_refusals(self, layer: Layer) -> Problems:
        excludes_padding = layer.op == "avg" and not layer.config.count_include_pad
        is_unchecked = len(layer.axes) == 3 and not (layer.axes[0].before or layer.axes[2].before)
        for axis in layer.axes:
            if _is_same(layer) and axis.count != count_windows(axis, ceil_mode=False):
                what = f"same padding whose windows run off the {axis.name}, for {layer.dtype}"
                yield cannot_express(self, what, "Spell the padding out, or use ceil_mode.")
            if excludes_padding or not is_unchecked:
                yield from _rules.padding_at_most(axis, axis.kernel - 1, "mxnet needs less")
            if excludes_padding and axis.count > 0 and last_start(axis) >= axis.size:
                yield _rules.empty_window(axis)

    def defects(self, layer: Layer) -> Problems:
        outcome = "mxnet writes the lowest value" if layer.op == "max" else "mxnet writes 0 or NaN"
        yield from _defects.as_warnings(_defects.empty_windows(layer, outcome))
        yield from _defects.counted_overhang(self, layer)
        yield from _defects.raw_zero_padding(self, layer)
        if _is_same(layer) and any(pad_as_named(axis, "same").before for axis in layer.axes):
            yield warning(
                "same-differs",
                "mxnet's 'same' starts its first window at 0, where other runtimes pad in front",
                "Spell the padding out.",
            )

    def divisors(self, layer: Layer, axis: Axis) -> Ints:
        if layer.config.count_include_pad and _runs_library(layer):
            return _rules.whole_kernel(axis)
        return super().divisors(layer, axis)

    def arithmetic(self, layer: Layer) -> Arithmetic:
        return reference_average(layer) if layer.op == "avg" else Exact()


def _is_same(layer: Layer) -> bool:
    return layer.config.padding == "same" and not layer.is_global


def _runs_library(layer: Layer) -> bool:
    """Whether the bundled oneDNN takes the layer. All else runs on MXNet's own loops."""
    if layer.dtype.itemsize == 1:
        return True
    if layer.dtype != "float32" or layer.channels_last or layer.op not in ("max", "avg"):
        return False
    rounds_up = layer.config.ceil_mode or _is_same(layer)
    return layer.op == "max" or not (rounds_up and any(a.room % a.stride for a in layer.axes))
