"""The TOSA reference model: version 1.0 graphs, checked at level 8K."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Axis,
    Formula,
    KernelPath,
    Layer,
    Problem,
    Problems,
    Runtime,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import shift_ties_up, wrap

from .litert.mean import Rescaler
from .litert.quantize import scalar_quantize

_LEVEL_LIMIT = 8192  # of a kernel and of a stride
_RECIPROCAL_BITS = 30


class Tosa(Runtime):
    name = "tosa"
    version = "TOSA 1.0, reference model of tosa-tools 2026.11.0"
    processor = "x86-64"
    measured_on = "a real processor"
    ops = ("max", "avg")
    dtypes = ("int8", "int16", "float16", "float32")
    layouts = ("NHWC",)
    lacks = (
        *("dilation", "ceil_mode", "count_include_pad", "activation", "indices"),
        *("per-channel quantization", "dtype conversion"),
    )
    operator_names = MappingProxyType(
        {"max": "MAX_POOL2D", "avg": "AVG_POOL2D", "mean": "REDUCE_SUM and RESCALE"}
        | {"pad": "PAD", "requantize": "RESCALE", "clamp": "CLAMP"}
    )
    checks_quantization = False

    def choose_path(self, layer: Layer) -> KernelPath:
        if layer.config.op == "mean":
            return _Mean(self, layer)
        return _Average(self, layer) if layer.op == "avg" else _Max(self, layer)

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        return scalar_quantize(layer, values)

    def refusals(self, layer: Layer) -> Problems:
        yield from checks.at_least_one(layer, "kernel", "stride")
        yield from checks.padding_not_negative(layer)
        yield from checks.input_not_empty(layer)
        if layer.batch == 0:
            yield Problem("input-empty", "the batch is 0", "Give one image or more.")
        yield from checks.outputs_at_least(layer, 1)
        if layer.config.op != "mean" and layer.rescales and layer.dst.dtype.kind != "f":
            what = f"another output scale (from {layer.src.quant} to {layer.dst.quant})"
            hint = "Give the output the input's scale, and rescale in a separate operator."
            yield checks.cannot_express(self, what, hint)
        for axis in layer.axes:
            if axis.is_well_formed:
                yield from _window_refusals(axis)
        yield from self.choose_path(layer).refusals()


def _window_refusals(axis: Axis) -> Problems:
    yield from checks.padding_at_most(axis, axis.kernel - 1, "TOSA needs less than the kernel")
    if max(axis.kernel, axis.stride) > _LEVEL_LIMIT:
        yield Problem(
            "level-exceeded",
            f"along the {axis.name} the kernel is {axis.kernel} and the stride {axis.stride}, and "
            f"level 8K allows {_LEVEL_LIMIT} of each",
            "Pool in two steps.",
        )
    leftover = axis.room % axis.stride
    if axis.room > 0 and leftover:
        yield Problem(
            "cells-left-over",
            f"windows of {axis.kernel} with a stride of {axis.stride} stop {leftover} short of the "
            f"end of a {axis.name} of {axis.size}, padded by {(axis.before, axis.after)}, and TOSA "
            "needs them to end flush",
            f"Take {leftover} off the end: from the padding first, and then by slicing the input.",
        )


class _Max(KernelPath):
    """MAX_POOL2D, which takes no zero points."""

    def refusals(self) -> Problems:
        if not self.layer.rescales:  # which is refused already
            yield from checks.feature_unused(self.runtime, self.layer, "requantization", "a max")


class _Mean(KernelPath):
    """Arm's converter writes a MEAN as exact sums, and a RESCALE that rounds twice."""

    def defects(self) -> Problems:
        if not self.layer.is_float and (self.layer.dtype != "int8" or not self.layer.src.quant):
            yield defects.not_modelled(self.runtime, "a mean of other integers than quantized int8")

    def arithmetic(self) -> Arithmetic:
        return Formula(self._output)

    def _output(self, windows: Windows) -> Any:
        layer = self.layer
        rescaler = Rescaler.of(layer.scale / layer.out_scale).divided_by(windows.cells)
        return (
            rescaler.apply(windows.total - windows.cells * layer.zero_point) + layer.out_zero_point
        )


class _Average(KernelPath):
    """AVG_POOL2D takes the zero point off the sum, and multiplies by a fixed-point reciprocal."""

    def refusals(self) -> Problems:
        layer = self.layer
        if layer.dtype == "int16" and (layer.zero_point or layer.out_zero_point):
            yield Problem(
                "zero-point-range",
                f"the int16 zero points are {layer.zero_point} and {layer.out_zero_point}",
                "An average in TOSA needs both to be 0: calibrate with symmetric=True.",
            )

    def defects(self) -> Problems:
        layer = self.layer
        if not layer.is_float and self._can_wrap():
            yield defects.wrapping_sum(self.runtime, layer, "Pool in two steps.")

    def _can_wrap(self) -> bool:
        layer = self.layer
        limits = np.iinfo(layer.dtype)
        extremes = (np.array([limits.min, limits.max]) - layer.zero_point) * layer.largest_window
        return bool((wrap(extremes) != extremes).any())

    def divisors(self, axis: Axis) -> Any:
        return axis.cells

    def arithmetic(self) -> Arithmetic:
        return Formula(self._output, never_falls=not self._can_wrap())

    def _output(self, windows: Windows) -> Any:
        centred = wrap(windows.total - windows.cells * self.layer.zero_point)
        bits = (windows.divisor - 1).bit_length()
        # The added 1 makes it slightly too large, which takes ties away from real zero.
        multiplier = ((2**_RECIPROCAL_BITS + 1) << bits) // windows.divisor
        average = shift_ties_up(centred * multiplier, _RECIPROCAL_BITS + bits)
        return average + self.layer.out_zero_point
