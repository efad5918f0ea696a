"""LiteRT 2.4's Linux aarch64 wheel."""

from __future__ import annotations

from typing import Any

from qpool.runtimes import Layer
from qpool.runtimes.rounding import fma

from .builtin import LiteRt
from .xnnpack import LiteRtXnnpack


class LiteRtArm(LiteRt):
    name = runs_models_as = "tflite-arm"
    measured_versions = ""
    processor = "Arm Neoverse N1"
    measured_on = "qemu emulating a Neoverse N1"
    device_groups = ("arm",)

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        if max(layer.dtype.itemsize, layer.dst.dtype.itemsize) > 1:  # which was not measured
            return []
        return super().requantize(layer, values)


class LiteRtXnnpackArm(LiteRtArm, LiteRtXnnpack):
    name = runs_models_as = "tflite-xnnpack-arm"

    def multiply_add(self, factor: Any, other_factor: Any, addend: Any) -> Any:
        return fma(factor, other_factor, addend)
