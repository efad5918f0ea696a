"""Version 20.08, as Debian builds it: without float16."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from qpool.runtimes import Axis, Formula, KernelPath, Layer, Problems, Windows, checks, defects
from qpool.runtimes.rounding import f32, reciprocal

from .common import AclPath, AclRuntime, NchwPath
from .requantizer import Requantizer


class Acl2008(AclRuntime):
    name = "acl-20.08"
    version = "Arm Compute Library 20.08, Debian's build"
    dtypes = ("uint8", "int8", "float32")

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        axis = super().shape(layer, axis)
        return replace(axis, count=max(axis.count, 1))

    def pool_path(self, layer: Layer) -> KernelPath:
        return _Nhwc(self, layer) if layer.channels_last else _Nchw(self, layer)

    def mean_path(self, layer: Layer) -> KernelPath:
        return _Mean(self, layer)

    def destination_faults(self, layer: Layer) -> Problems:
        """It compares the layout, the height and the width, and not the batch or the channels."""
        if layer.config.op == "mean":
            yield from checks.destination_matches(layer)
        yield from checks.layout_matches(layer)
        has_shape = all(axis.stride for axis in layer.axes)
        if has_shape and len(layer.dst.layout) == len(layer.src.layout):
            layout = layer.dst.layout if layer.config.keep_dims else "NC"
            sizes = zip(layout, layer.output_shape(layout), strict=True)
            plane = tuple(None if letter in "NC" else size for letter, size in sizes)
            yield from checks.shape_matches(layer, plane)

    def defects(self, layer: Layer) -> Problems:
        yield from checks.destination_matches(layer)  # what its own check let through
        yield from super().defects(layer)


class _Mean(KernelPath):
    def refusals(self) -> Problems:
        layer = self.layer
        if layer.requantizes:
            hint = "Give the output the input's quantization, and requantize afterwards."
            yield checks.cannot_express(self.runtime, "a mean that requantizes", hint)
        if not layer.config.keep_dims and layer.batch == layer.axes[0].size == 1:
            yield checks.cannot_express(self.runtime, "dropping a height of 1", "Keep the axes.")

    def defects(self) -> Problems:
        if not self.layer.is_float:
            yield defects.not_modelled(self.runtime, "a quantized mean")


class _Nhwc(AclPath):
    def defects(self) -> Problems:
        layer = self.layer
        yield from super().defects()
        if layer.dtype == "int8" and layer.op == "avg" and not layer.requantizes:
            how = "adds 0.5 and truncates, which pulls negative int8 averages up by one"
            yield defects.biased_mean(self.runtime, how, "Use uint8, or a later version.")

    def formula(self) -> Formula:
        return Formula(self._requantized if self.layer.requantizes else _truncated_average)

    def _requantized(self, windows: Windows) -> Any:
        return Requantizer.of(self.layer, windows.divisor).offset_first(windows.total)


class _Nchw(NchwPath):
    @property
    def outside_value(self) -> int:
        return self.layer.zero_point if self.layer.config.count_include_pad else 0

    def outside_taps(self) -> Literal["edge"]:
        return "edge"

    def defects(self) -> Problems:
        layer = self.layer
        yield from super().defects()
        if layer.axes[1].overhangs and not self.is_unrolled:
            what = "an NCHW window that reads past the right padding, into the next row"
            yield defects.garbage(self.runtime, what, "Use NHWC, or pad so that the windows fit.")
        elif layer.op == "avg" and self.outside_value and any(a.overhangs for a in layer.axes):
            yield defects.warning(
                "overhang-counted",
                f"where an NCHW window hangs past the padding, {self.runtime.name} adds the zero "
                "point for elements that it does not count, and the average can wrap around",
                "Pad so that the windows fit, or train with count_include_pad off.",
            )


def _truncated_average(windows: Windows) -> Any:
    return np.trunc(f32(windows.total) * reciprocal(windows.divisor) + f32(0.5))
