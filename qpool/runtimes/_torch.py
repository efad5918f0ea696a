"""PyTorch 2.13 on the CPU, with the x86 engine for quantized tensors.

With `quant`, uint8, int8 and int32 are quint8, qint8 and qint32. A channels-last layout is the
tensor's memory order. A global average is adaptive_avg_pool, and a global max one window.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from qpool._descriptions.geometry import Axis, trunc_div
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Arithmetic, Exact, Formula, Windows
from qpool._descriptions.status import Problem
from qpool.runtimes import _defects, _rules
from qpool.runtimes._features import lacked
from qpool.runtimes._numbers import f32, inverse, ties_even, wrapped
from qpool.runtimes._rules import Problems
from qpool.runtimes._runtime import Runtime


class Torch(Runtime):
    name = "torch"
    version = "PyTorch 2.13.0, x86 engine"
    processor = "x86-64 with AVX-512"
    ops = ("max", "avg")
    lacks = (
        *("asymmetric padding", "same padding", "same_lower padding", "activation"),
        *("requantization", "per-channel quantization", "dtype conversion"),
    )
    checks_quantization = False
    mean_kernel = "average"
    _window_lanes = 16
    _global_lanes = 8

    def refusals(self, layer: Layer) -> Problems:
        yield from self._dtype_refusals(layer)
        yield from _rules.indices_need_max(layer)
        if layer.op == "avg":
            yield from lacked(self, layer, "dilation", of="an average")
        if layer.op == "avg" and layer.is_global:
            if not layer.is_float:
                yield from _rules.input_not_empty(layer)
            return
        yield from _rules.padding_not_negative(layer)
        for axis in layer.axes:
            yield from _rules.padding_at_most(
                axis, self._most_padding(layer, axis), "half is the most"
            )
        if self._checks_little(layer):
            if any(axis.stride == 0 for axis in layer.axes):
                yield from _rules.at_least_one(layer, "stride")
            yield from (_rules.too_few_outputs(axis) for axis in layer.axes if axis.count < 0)
            return
        yield from _rules.at_least_one(layer, "kernel", "stride", "dilation")
        yield from _rules.input_not_empty(layer)
        yield from _rules.outputs_at_least(layer, 1)
        if layer.op == "avg" and len(layer.axes) == 3:
            yield from (_rules.kernel_too_large(a) for a in layer.axes if a.kernel > a.size)

    def _dtype_refusals(self, layer: Layer) -> Problems:
        floats = ("float16", "float32", "float64")
        if layer.src.quant:
            yield from _rules.dtype_among(layer, ("uint8", "int8", "int32"), "a quantized tensor")
            yield from lacked(self, layer, "indices", of="a quantized tensor")
        elif layer.op == "avg" and len(layer.axes) == 3 and not layer.is_global:
            yield from _rules.dtype_among(layer, floats[1:], "without quant, torch's 3-D average")
        elif layer.op == "avg":
            yield from _rules.dtype_among(layer, floats, "without quant, torch's average")
        elif len(layer.axes) == 1 and not layer.indices:
            yield from _rules.dtype_among(layer, floats, "without quant or indices, a 1-D max")
        elif layer.dtype.kind in "iu" and len(layer.axes) > 1 and layer.channels_last:
            cells, most = _plane(layer), 2 ** (8 * layer.dtype.itemsize - 1) - 1
            if cells > most:
                yield Problem(
                    "plane-too-large",
                    f"torch's channels-last max of plain {layer.dtype} takes planes of at most "
                    f"{most} cells, not {cells}",
                    "Give quant, such as QuantParams(1, 0), or put the channels first.",
                )

    def _most_padding(self, layer: Layer, axis: Axis) -> int:
        return trunc_div(axis.kernel, 2)

    def _checks_little(self, layer: Layer) -> bool:
        return layer.op == "avg" and layer.src.quant is not None

    def defects(self, layer: Layer) -> Problems:
        if any(axis.stride < 0 for axis in layer.axes):
            yield from _rules.at_least_one(layer, "stride")
        yield from _defects.empty_output(layer)
        yield from _defects.empty_windows(layer, f"{self.name} returns garbage")
        if layer.op != "avg" or layer.is_float:
            return
        if layer.is_global and len(layer.axes) == 3:
            yield _defects.not_modelled(self, "a quantized 3-D global average")
        elif layer.dtype == "int32":
            yield _defects.wrapping_sum(self, layer, "Keep each window's sum within int32.")
            yield _defects.float32_integers(self)

    def arithmetic(self, layer: Layer) -> Arithmetic:
        if layer.op == "max" or (layer.is_global and len(layer.axes) == 3):
            return Exact(layer.src.quant, layer.src.quant)
        if not (
            layer.channels_last or len(layer.axes) == 3 or 1 in (layer.channels, _plane(layer))
        ):
            return Formula(partial(_channels_first, layer))
        lanes = self._global_lanes if layer.is_global else self._window_lanes
        in_vectors = layer.channels // lanes * lanes if layer.dtype.itemsize == 1 else 0
        return Formula(partial(_channels_last, layer, in_vectors), (in_vectors,))


class TorchAvx2(Torch):
    name = "torch-avx2"
    processor = "x86-64 with AVX2"
    _window_lanes = 8


def centred(layer: Layer, w: Windows) -> Any:
    return f32(wrapped(w.total - w.cells * layer.zero_point))


def _channels_first(layer: Layer, w: Windows) -> Any:
    if layer.is_global:
        height, width = (1, *layer.kernel)[-2:]
        return ties_even(f32(wrapped(w.total)) * (inverse(height) / f32(width)))
    return ties_even(centred(layer, w) * inverse(w.divisor) + f32(layer.zero_point))


def _channels_last(layer: Layer, in_vectors: int, w: Windows) -> Any:
    total, zero_point, reciprocal = centred(layer, w), layer.zero_point, inverse(w.divisor)
    if w.channel < in_vectors and not layer.is_global:
        return ties_even(total * reciprocal) + zero_point
    reciprocal = inverse(inverse(reciprocal))
    if w.channel < in_vectors:  # a fused multiply-add: float64 holds the product exactly
        return ties_even(f32(total.astype(np.float64) * float(reciprocal) + zero_point))
    return ties_even(total * reciprocal + f32(zero_point))


def _plane(layer: Layer) -> int:
    return math.prod(axis.size for axis in layer.axes)
