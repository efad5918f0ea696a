"""TensorFlow Lite for Microcontrollers, with its reference kernels."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from qpool.runtimes import (
    Arithmetic,
    Axis,
    Exact,
    KernelPath,
    Layer,
    Problem,
    Problems,
    Runtime,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32

from .builtin import LiteRt
from .mean import Mean, cannot_requantize, is_reduce_max
from .pool import Pool, activation_is_fusable, is_an_image
from .quantize import scalar_quantize

_LETTERS = {"height": "H", "width": "W"}


def natural_shape(layer: Layer, axis: Axis) -> Axis:
    """The windows that a converter would count: none, if they make no sense or do not fit."""
    if min(axis.kernel, axis.stride) < 1:
        return replace(axis, count=0)
    placed = axis.with_standard_shape(layer.config)
    return replace(placed, count=max(placed.count, 0))


def trusted_shape(layer: Layer, axis: Axis) -> Axis:
    """As many windows as the output was described with. The padding is the natural shape's."""
    placed, stored = natural_shape(layer, axis), stored_size(layer, axis)
    if stored is None or min(axis.kernel, axis.stride) < 1:
        return placed
    return replace(placed, count=max(stored, 0))


def stored_size(layer: Layer, axis: Axis) -> int | None:
    """The size that the output was described with along an axis, if any."""
    sizes = dict(zip(layer.dst.layout, layer.dst.shape, strict=False))
    return sizes.get(_LETTERS.get(axis.name, ""))


def trusted_shape_defects(runtime: Runtime, layer: Layer) -> Problems:
    """What goes wrong when nothing checks the window or the described output."""
    malformed = list(checks.at_least_one(layer, "kernel", "stride"))
    if malformed:
        yield from malformed
        return
    yield from checks.destination_matches(layer)  # another batch, or other channels
    outcome = f"{runtime.name} leaves it unwritten, or writes the lowest value"
    yield from defects.empty_windows(layer, outcome)
    if layer.is_global:
        return
    for axis, requested in zip(layer.axes, layer.requested_axes, strict=True):
        natural = natural_shape(layer, requested).count
        if axis.count != natural:
            yield defects.warning(
                "shape-trusted",
                f"{runtime.name} computes {axis.count} outputs along the {axis.name}, as dst "
                f"says, where the layer gives {natural}",
                "Use the shape from qpool.output_info().",
            )


_DTYPES = ("int8", "int16", "float32")
_SCALE_TOLERANCE = 1e-6  # absolute, however small the scales are


class LiteRtMicro(LiteRt):
    name = "tflite-micro"
    version = "tflite-micro 0.dev20261023182759, reference kernels"
    measured_versions = ""
    measured_on = "a real x86-64 processor, not a microcontroller"
    device_groups = ("micro",)
    runs_models_as = ""
    dtypes = _DTYPES
    kernels = "micro"

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        if layer.config.op in ("rms", "mean"):
            return natural_shape(layer, axis)
        return trusted_shape(layer, axis)

    def choose_path(self, layer: Layer) -> KernelPath:
        if layer.config.op == "mean":
            return _Mean(self, layer)
        if is_reduce_max(layer):
            return _ReduceMax(self, layer)
        return _L2Pool(self, layer) if layer.op == "rms" else _Pool(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        if layer.batch == 0 or layer.channels == 0 or 0 in layer.dst.shape:
            yield Problem(
                "output-empty",
                f"{self.name} takes an output with a size of 0 for a dynamic tensor",
                "Make every size of the input and the output 1 or more.",
            )
        yield from super().refusals(layer)

    def destination_faults(self, layer: Layer) -> Problems:
        return checks.layout_matches(layer)

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        return scalar_quantize(layer, values)


class _Pool(Pool):
    """AVERAGE_POOL_2D and MAX_POOL_2D, which take the model's output shape on trust."""

    def refusals(self) -> Problems:
        layer = self.layer
        yield from is_an_image(self.runtime, layer)
        yield from activation_is_fusable(self.runtime, layer)
        if any(stored_size(layer, axis) is None for axis in layer.axes):
            yield from _has_windows(layer)
        scale_gap, zero_point_gap = _quantization_gaps(layer)
        if not layer.is_float and (scale_gap > _SCALE_TOLERANCE or zero_point_gap):
            yield cannot_requantize(self, "a pool")

    def defects(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from trusted_shape_defects(runtime, layer)
        if layer.dst.dtype == layer.dtype:
            yield from self.value_defects()
        else:
            what = f"a pool from {layer.dtype} to {layer.dst.dtype}"
            yield defects.garbage(runtime, what, "Convert in a separate operator.")


class _L2Pool(Pool):
    """L2_POOL_2D works its shape out, and writes it into the room of the stored one."""

    def refusals(self) -> Problems:
        yield from super().refusals()
        yield from _has_windows(self.layer)

    def defects(self) -> Problems:
        stored = self.layer.dst.shape
        sizes = [size for size in stored if size is not None]
        if len(sizes) == len(stored) and math.prod(sizes) < math.prod(self.layer.output_shape()):
            return checks.destination_matches(self.layer)
        return ()


class _Mean(Mean):
    """LiteRT's generic kernel, with or without keep_dims."""

    def zero_point_refusals(self) -> Problems:
        return ()

    def defects(self) -> Problems:
        yield from checks.destination_matches(self.layer)
        yield from super().defects()


class _ReduceMax(KernelPath):
    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        if layer.dtype == "int16":
            yield Problem(
                "dtype-unsupported",
                f"{runtime.name}'s REDUCE_MAX does not take int16",
                "Set keep_dims, which makes it a MAX_POOL_2D, and reshape afterwards.",
            )
        yield from checks.feature_unused(runtime, layer, "dtype conversion")
        yield from checks.feature_unused(runtime, layer, "activation", "REDUCE_MAX")
        if not layer.is_float and any(_quantization_gaps(layer)):
            yield cannot_requantize(self, "REDUCE_MAX")

    def defects(self) -> Problems:
        yield from checks.destination_matches(self.layer)
        yield from defects.empty_windows(self.layer, "the result is undefined")

    def arithmetic(self) -> Arithmetic:
        return Exact()


def _has_windows(layer: Layer) -> Problems:
    """Check for all that makes a pool's natural output empty."""
    yield from checks.at_least_one(layer, "kernel", "stride")
    yield from checks.input_not_empty(layer, channels=False)
    yield from checks.outputs_at_least(layer, 1)


def _quantization_gaps(layer: Layer) -> tuple[float, int]:
    """How far apart the scales and the zero points are. No quantization is a scale of 0."""
    scale = layer.scale if layer.src.quant else 0
    out_scale = layer.out_scale if layer.dst.quant else 0
    scale_gap = float(f32(abs(scale - out_scale)))
    return scale_gap, abs(layer.zero_point - layer.out_zero_point)
