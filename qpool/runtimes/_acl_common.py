"""What Arm Compute Library's NEPoolingLayer does alike in 20.08 and 25.02."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qpool._descriptions.arguments import Array
from qpool._descriptions.geometry import Axis, count_windows, has_borders, pad_as_named
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Formula, Numbering, Windows
from qpool._descriptions.status import Problem, warning
from qpool.runtimes import _defects, _rules
from qpool.runtimes._numbers import f32, inverse, ties_away, ties_even, wrapped
from qpool.runtimes._rules import Problems
from qpool.runtimes._runtime import Runtime


class Requantizer(NamedTuple):
    """`value / step + offset`, in the three ways that the library rounds it."""

    step: Any
    offset: Any

    @classmethod
    def of(cls, layer: Layer, divisor: int = 1) -> Requantizer:
        with np.errstate(all="ignore"):
            ratio = f32(layer.out_scale) / f32(layer.scale)
            offset = layer.out_zero_point - float(np.trunc(f32(layer.zero_point) / ratio))
            return cls(ratio / inverse(divisor), offset)

    def offset_last(self, values: Array) -> Any:
        return ties_even(f32(values) * inverse(self.step)) + self.offset

    def offset_first(self, values: Array) -> Any:
        return ties_even(f32(values) * inverse(self.step) + f32(self.offset))

    def by_division(self, values: Array) -> Any:
        return ties_away(f32(values) / self.step) + self.offset


class AclCommon(Runtime):
    processor = "Arm Neoverse N1"
    ops = ("max", "avg", "rms")
    layouts = ("NHWC", "NCHW")
    lacks = ("dilation", "activation", "per-channel quantization", "dtype conversion")
    index_dtype = "uint32"
    checks_quantization = False
    mean_kernel = "average"

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        axis = pad_as_named(axis, layer.config.padding)
        return replace(axis, count=count_windows(axis, layer.config.ceil_mode))

    def _inexpressible(self, layer: Layer) -> Problems:
        """Its sizes are unsigned."""
        yield from _rules.padding_not_negative(layer)
        yield from _rules.input_not_empty(layer)
        for option in ("kernel", "stride"):
            if any(getattr(axis, option) < 0 for axis in layer.axes):
                yield from _rules.at_least_one(layer, option)

    def _common_refusals(self, layer: Layer) -> Problems:
        yield from _rules.at_least_one(layer, "kernel")
        yield from _rules.indices_need_max(layer)
        if layer.indices:
            yield from _rules.dtype_among(layer, ("float16", "float32"), "a max with indices")
            if layer.kernel != (2, 2):
                message = f"{self.name} gives indices for a 2x2 kernel only, not {layer.kernel}"
                yield Problem("indices-kernel", message, "Use a 2x2 kernel, or no indices.")
        if layer.op == "rms":
            yield from _rules.dtype_among(layer, ("float16", "float32"), f"{self.name}'s rms (L2)")
        counts_padding = layer.op == "avg" and layer.config.count_include_pad and layer.is_padded
        if counts_padding and layer.channels_last and not layer.is_float:
            yield Problem(
                "counted-padding",
                f"{self.name} cannot count padding in this quantized NHWC average",
                "Turn count_include_pad off, or pad with the zero point in a step of its own.",
            )

    def defects(self, layer: Layer) -> Problems:
        if faults := list(_rules.at_least_one(layer, "stride")):
            yield from faults
            return
        if layer.op == "max":
            yield from _defects.as_warnings(_defects.empty_windows(layer, "it has no maximum"))
        else:
            for axis in layer.axes:
                if not self.divisors(layer, axis).all():
                    yield _rules.empty_window(axis, f"{self.name} divides by zero")
        if layer.indices and _loses_indices(layer):
            yield warning(
                "indices-wrong",
                f"{self.name}'s indices can miss the maxima in windows at the borders",
                "Pad in a step of its own, so that every window lies inside the input.",
            )
        if not layer.is_float:
            yield from self._quantized_defects(layer)

    def _quantized_defects(self, layer: Layer) -> Problems:
        is_nchw, width = not layer.channels_last, layer.axes[1]
        if is_nchw and layer.kernel in ((2, 2), (3, 3)) and width.stride > 2 and width.count > 1:
            what = f"a quantized NCHW kernel of {layer.kernel} with a stride of {width.stride}"
            yield _defects.garbage(self, what, "Use NHWC, or a stride of 1 or 2 along the width.")
        if is_nchw and layer.op == "avg" and has_own_nchw_kernel(layer):
            how = "truncates quantized NCHW 2x2 and 3x3 averages toward a stored 0"
            yield _defects.truncated_mean(self, how, "Use NHWC.")
        if is_nchw and layer.op == "avg" and layer.requantizes:
            yield warning(
                "rounded-twice",
                f"{self.name} rounds an NCHW average to the input's scale before it requantizes",
                "Use NHWC, or keep the input's scale and zero point.",
            )
        if layer.requantizes and (not is_nchw or has_own_nchw_kernel(layer)):
            stored = layer.out_zero_point - Requantizer.of(layer).offset
            yield from _defects.rounded_offset(self, layer, stored)

    def numbering(self, layer: Layer) -> Numbering:
        """Offsets into one image, in the tensor's own layout."""
        if layer.channels_last:
            return Numbering("uint32", per_channel=1, per_position=layer.channels)
        return Numbering("uint32", per_channel=math.prod(axis.size for axis in layer.axes))

    def _nchw_formula(
        self, layer: Layer, to_output: Callable[[Requantizer, Array], Array], pads_with: int
    ) -> Formula:
        """Pools to the input's dtype, and then requantizes that."""
        is_special = has_own_nchw_kernel(layer)

        def formula(w: Windows) -> Any:
            pooled = w.total
            if layer.op == "avg":
                total = w.total + pads_with * (layer.kernel_cells - w.cells)
                mean = f32(total) * inverse(w.divisor)
                pooled = wrapped(np.trunc(mean) if is_special else ties_away(mean), layer.dtype)
            if not layer.requantizes:
                return pooled
            if is_special:
                return to_output(Requantizer.of(layer), pooled)
            real = f32(pooled - layer.zero_point) * f32(layer.scale)
            return ties_away(real / f32(layer.out_scale)) + layer.out_zero_point

        return Formula(formula)


def has_own_nchw_kernel(layer: Layer) -> bool:
    if layer.is_float:
        return layer.kernel in ((2, 2), (3, 3), (7, 7))
    return layer.kernel in ((2, 2), (3, 3)) and layer.axes[1].stride < 3


def _loses_indices(layer: Layer) -> bool:
    if layer.channels_last or layer.dtype == "float16":
        return any(map(has_borders, layer.axes))
    return any(axis.before or not axis.cells.all() for axis in layer.axes)
