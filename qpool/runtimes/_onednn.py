"""oneDNN 3.13: the pooling primitive, for inference."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from qpool._descriptions.geometry import (
    Axis,
    Ints,
    count_windows,
    last_start,
    standard_shape,
    trunc_div,
)
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Arithmetic, Exact, Formula, OrderedSum, Windows
from qpool._descriptions.status import Problem, warning
from qpool._descriptions.tensor import DTYPES
from qpool.runtimes import _defects, _rules
from qpool.runtimes._numbers import FLOAT32_INTEGERS, f32, inverse, ties_even, wrapped
from qpool.runtimes._rules import Problems
from qpool.runtimes._runtime import Runtime

_LARGEST_INT32_IN_FLOAT32 = 2**31 - 128


class OneDnn(Runtime):
    name = "onednn"
    version = "oneDNN 3.13.4"
    processor = "x86-64 with AVX-512"
    ops = ("max", "avg")
    dtypes = ("uint8", "int8", "int32", "float32")
    lacks = ("activation", "indices", "requantization", "per-channel quantization")
    checks_quantization = False
    mean_kernel = "average"

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        """The caller supplies the size, and oneDNN checks it. This is PyTorch's choice."""
        axis = standard_shape(axis, layer.config)
        if _described_count(layer, axis) == _checked_count(layer, axis):
            return replace(axis, count=_checked_count(layer, axis))
        return replace(axis, count=max(axis.count, 0))

    def refusals(self, layer: Layer) -> Problems:
        yield from _rules.at_least_one(layer, "stride", "dilation")
        if layer.dst.dtype != layer.dtype and layer.dst.dtype.name in set(DTYPES) - {*self.dtypes}:
            hint = f"Choose {_rules.listed(self.dtypes)}."
            yield Problem("dtype-unsupported", f"onednn cannot write {layer.dst.dtype}", hint)
        for axis in layer.axes:
            if min(axis.stride, axis.dilation) < 1:
                continue
            after = _trailing_padding(layer, axis)
            if axis.before < 0 or after < -axis.stride:
                yield _rules.negative_padding(axis)
            if axis.count != _checked_count(layer, axis):
                yield _rules.too_few_outputs(axis)
            if layer.op == "avg" and not layer.config.count_include_pad:
                rule = "an average must not have a window wholly in uncounted padding"
                yield from _rules.padding_at_most(replace(axis, after=after), axis.span - 1, rule)
                if axis.dilation > axis.size:
                    yield Problem(
                        "dilation-too-large",
                        f"the dilation {axis.dilation} exceeds the {axis.name} of {axis.size}",
                        "Use a smaller dilation, or count the padding.",
                    )

    def destination_faults(self, layer: Layer) -> Problems:
        """It writes any layout of the input's rank."""
        is_reordered = len(layer.dst.layout) == len(layer.src.layout)
        faults = _rules.destination_faults(layer)
        return (fault for fault in faults if not (is_reordered and fault.code == "dst-layout"))

    def defects(self, layer: Layer) -> Problems:
        yield from _rules.at_least_one(layer, "kernel")
        yield from _rules.input_not_empty(layer, channels=False)
        if layer.axes[-1].count == 0 and layer.dtype == "float32" and _is_channels_last(layer):
            yield _defects.crash(self, "an output of width 0", "Use a smaller kernel.")
        yield from _defects.empty_output(layer)
        outcome = "onednn writes the lowest value" if layer.op == "max" else "onednn writes 0"
        yield from _defects.as_warnings(_defects.empty_windows(layer, outcome))
        yield from _defects.counted_overhang(self, layer)
        yield from _defects.raw_zero_padding(self, layer)
        if layer.dtype == "int32" and layer.op == "avg" and _runs_jit(layer):
            yield _defects.wrapping_sum(self, layer, "Keep each window's sum within int32.")
        if layer.dtype == "int32" and (layer.op == "avg" or not _runs_jit(layer)):
            yield _defects.float32_integers(self)
        if layer.src.quant and layer.dst.dtype.kind == "f":
            message = "onednn writes the stored integers as floats, and does not dequantize them"
            yield warning("quant-ignored", message, "Dequantize in a step of its own.")
        if layer.is_float and layer.op == "avg" and layer.dst.dtype.kind != "f":
            yield _defects.not_modelled(self, "a float average into integers")

    def divisors(self, layer: Layer, axis: Axis) -> Ints:
        return _rules.whole_kernel(axis) if layer.config.count_include_pad else axis.cells

    def arithmetic(self, layer: Layer) -> Arithmetic:
        if layer.dst.dtype.kind == "f":
            return Exact()
        if layer.op == "avg":
            return Formula(_jit_average) if _runs_jit(layer) else reference_average(layer)
        if layer.dtype != "int32" or _runs_jit(layer):
            return Exact()
        return Formula(lambda w: np.minimum(f32(w.total), f32(_LARGEST_INT32_IN_FLOAT32)))


def reference_average(layer: Layer) -> Arithmetic:
    """Adds in float32, in order, which is the exact sum while that is small."""
    if layer.dtype == "int32" or 255 * _defects.largest_window(layer) > FLOAT32_INTEGERS:
        return OrderedSum()
    return Formula(lambda w: ties_even(f32(w.total) / f32(max(w.divisor, 1))))


def _jit_average(w: Windows) -> Any:
    mean = ties_even(f32(wrapped(w.total)) * inverse(max(w.divisor, 1)))
    return np.where(mean == 2**31, -mean, mean)


def _is_channels_last(layer: Layer) -> bool:
    return layer.channels_last or layer.channels == 1


def _runs_jit(layer: Layer) -> bool:
    return (
        _is_channels_last(layer)
        and layer.dst.dtype == layer.dtype
        and all(
            axis.dilation == 1 and axis.before < axis.kernel and last_start(axis) < axis.size
            for axis in layer.axes
        )
    )


def _trailing_padding(layer: Layer, axis: Axis) -> int:
    """It has no ceil mode: a caller gets that size by moving the padding to the last window."""
    if layer.config.ceil_mode:
        placed = standard_shape(axis, layer.config)
        if placed.count != count_windows(placed, ceil_mode=False):
            return last_start(placed) + axis.span - axis.size
    return axis.after


def _checked_count(layer: Layer, axis: Axis) -> int:
    return trunc_div(replace(axis, after=_trailing_padding(layer, axis)).room, axis.stride) + 1


def _described_count(layer: Layer, axis: Axis) -> int | None:
    sizes = dict(zip(layer.dst.layout, layer.dst.shape, strict=False))
    return sizes.get(axis.name[0].upper())
