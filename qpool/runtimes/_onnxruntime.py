"""ONNX Runtime 1.32 on the CPU.

A quantized average is com.microsoft's QLinear(Global)AveragePool, which is also what a QDQ model
runs with default optimisation. A channels-last max is its NhwcMaxPool. The rest are ONNX's own.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from qpool._descriptions.geometry import Axis, Ints, ceil_div, last_start, pad_as_named, trunc_div
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Arithmetic, Exact, Formula, Numbering, OrderedSum, Windows
from qpool._descriptions.status import Problem, warning
from qpool.runtimes import _defects, _rules
from qpool.runtimes._features import cannot_express, lacked
from qpool.runtimes._numbers import f32, ties_even, wrapped
from qpool.runtimes._rules import Problems
from qpool.runtimes._runtime import Runtime


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    version = "ONNX Runtime 1.32.0"
    processor = "x86-64"
    ops = ("max", "avg", "l2")
    dtypes = ("uint8", "int8", "float16", "float32", "float64")
    lacks = ("activation", "per-channel quantization", "dtype conversion")
    checks_quantization = False
    mean_kernel = "average"
    prefers_channels_last = False

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        if layer.config.padding in ("same", "same_lower"):  # no dilation here, and no floor of 0
            total = (ceil_div(axis.size, axis.stride) - 1) * axis.stride + axis.kernel - axis.size
            before = trunc_div(total + (layer.config.padding == "same_lower"), 2)
            axis = replace(axis, before=before, after=total - before)
        if not layer.config.ceil_mode:
            return replace(axis, count=trunc_div(axis.room, axis.stride) + 1)
        axis = replace(axis, count=ceil_div(axis.room, axis.stride) + 1)
        return replace(axis, count=axis.count - (last_start(axis) >= axis.size))

    def refusals(self, layer: Layer) -> Problems:
        yield from self._operator_refusals(layer)
        yield from _rules.at_least_one(layer, "kernel", "stride", "dilation")
        yield from _rules.padding_not_negative(layer)
        yield from _rules.input_not_empty(
            layer, channels=not (_is_qlinear(layer) and layer.is_global)
        )
        yield from _rules.outputs_at_least(layer, 0)
        yield from _rules.indices_need_max(layer)
        is_plain_float_max = (
            layer.op == "max"
            and layer.dtype in ("float16", "float32")
            and not layer.indices
            and all(axis.dilation == 1 for axis in layer.axes)
        )
        for axis in filter(_rules.is_well_formed, layer.axes):
            if not isinstance(layer.config.padding, str):
                yield from _rules.padding_at_most(axis, axis.kernel - 1, "onnxruntime needs less")
            elif is_plain_float_max and min(axis.before, axis.after) < 0:
                hint = "Use 'valid': with this stride, 'same' needs no padding."
                yield replace(_rules.negative_padding(axis), hint=hint)
        cells = layer.kernel_cells if _is_whole_image(layer) else 0
        if cells > 0 and not (2**-32 <= _multiplier(layer) < 256 and cells < 2**24):
            yield Problem(
                "scale-ratio",
                f"scale / (out_scale * {cells} cells) is {_multiplier(layer):.3g}; onnxruntime "
                "needs it in [2**-32, 256), and under 2**24 cells",
                "Choose an output scale nearer the input's, or pool in two steps.",
            )

    def _operator_refusals(self, layer: Layer) -> Problems:
        if _is_qlinear(layer):
            if layer.is_float:  # wider integers are refused for every operator
                yield from _rules.dtype_among(layer, ("uint8", "int8"), "QLinearAveragePool")
            yield from lacked(self, layer, "dilation", of="a quantized average")
            return
        yield from lacked(self, layer, "requantization", of=f"a {layer.op}")
        if layer.channels_last and layer.op == "max" and not (layer.indices or layer.is_global):
            yield from _rules.dtype_among(layer, ("uint8", "int8"), "NhwcMaxPool")
        elif layer.channels_last:
            what = "this layer with the channels last"
            hint = "Put the channels first. Only quantized averages and 8-bit windowed maxima "
            yield cannot_express(self, what, hint + "without indices may have them last.")
        elif layer.op != "max" or layer.is_global:
            who = "a global max" if layer.op == "max" else f"an unquantized {layer.op}"
            yield from _rules.dtype_among(layer, ("float16", "float32"), f"in onnxruntime, {who}")
        if layer.is_global:
            yield from lacked(self, layer, "indices", of="a global max")

    def defects(self, layer: Layer) -> Problems:
        if _is_qlinear(layer) and layer.channels_last and not all(a.count for a in layer.axes):
            yield _defects.crash(self, "an output size of 0", "Use a smaller kernel.")
        yield from _defects.empty_output(layer)
        yield from _defects.empty_windows(layer, "onnxruntime returns garbage")
        yield from _defects.counted_overhang(self, layer)
        for axis in layer.axes:
            usual = pad_as_named(axis, layer.config.padding)
            if axis.before != usual.before or axis.after < usual.after:
                yield warning(
                    "same-differs",
                    f"onnxruntime pads the {axis.name} by {(axis.before, axis.after)} for "
                    f"{layer.config.padding!r}, and other runtimes by "
                    f"{(usual.before, usual.after)}",
                    "Spell the padding out.",
                )

    def divisors(self, layer: Layer, axis: Axis) -> Ints:
        if layer.config.count_include_pad and _is_qlinear(layer):
            return _rules.whole_kernel(axis)
        return super().divisors(layer, axis)

    def arithmetic(self, layer: Layer) -> Arithmetic:
        if layer.op == "max":
            return Exact()
        if not _is_whole_image(layer):
            return OrderedSum(layer.scale, layer.zero_point, layer.out_scale, layer.out_zero_point)

        def whole_image(w: Windows) -> Any:
            centred = f32(wrapped(w.total - w.cells * layer.zero_point))
            return ties_even(centred * _multiplier(layer)) + layer.out_zero_point

        return Formula(whole_image)

    def numbering(self, layer: Layer) -> Numbering:
        """Offsets into the whole input."""
        plane = math.prod(axis.size for axis in layer.axes)
        return Numbering(per_image=layer.channels * plane, per_channel=plane)


def _is_qlinear(layer: Layer) -> bool:
    return layer.op == "avg" and layer.src.quant is not None


def _is_whole_image(layer: Layer) -> bool:
    return (
        _is_qlinear(layer) and not layer.is_padded and all(a.kernel == a.size for a in layer.axes)
    )


def _multiplier(layer: Layer) -> Any:
    with np.errstate(all="ignore"):
        return f32(layer.scale) / (f32(layer.out_scale) * f32(layer.kernel_cells))
