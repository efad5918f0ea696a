"""oneDNN 3.13: the pooling primitive, for inference."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Axis,
    Exact,
    Formula,
    KernelPath,
    Layer,
    OrderedSum,
    Problem,
    Problems,
    Runtime,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, mean_in_float32, ties_even, trunc_div

# Up to here, float32 holds every integer, so the order of a sum cannot matter.
_FLOAT32_INTEGERS = 2**24
_LARGEST_INT32_IN_FLOAT32 = 2**31 - 128
_LARGEST_8_BIT_ELEMENT = 255


class OneDnn(Runtime):
    name = "onednn"
    version = "oneDNN 3.13.4"
    processor = "x86-64 with AVX-512"
    measured_on = "a real processor"
    device_groups = ("x86",)
    ops = ("max", "avg")
    own_nan_ops = ("max",)
    dtypes = ("uint8", "int8", "int32", "float32")
    lacks = ("activation", "indices", "requantization", "per-channel quantization")
    mean_kernel = "average"
    checks_quantization = False

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        """The caller supplies the size: the described one if oneDNN takes it, or else PyTorch's."""
        axis = axis.with_standard_shape(layer.config)
        required = _required_count(layer, axis)
        if _described_count(layer, axis) == required:
            return replace(axis, count=required)
        return replace(axis, count=max(axis.count, 0))

    def choose_path(self, layer: Layer) -> KernelPath:
        return _Jit(self, layer) if _suits_jit(layer) else _Reference(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        yield from checks.at_least_one(layer, "stride", "dilation")
        out_dtype = layer.dst.dtype
        if out_dtype != layer.dtype and out_dtype.name in ("int16", "float16", "float64"):
            hint = "Choose uint8, int8, int32 or float32."
            yield Problem("dtype-unsupported", f"{self.name} cannot write {out_dtype}", hint)
        for axis in layer.axes:
            if axis.stride >= 1 and axis.dilation >= 1:
                yield from _axis_refusals(layer, axis)

    def destination_faults(self, layer: Layer) -> Problems:
        """It writes any layout of the input's rank."""
        has_same_rank = len(layer.dst.layout) == len(layer.src.layout)
        for fault in checks.destination_matches(layer):
            if not (has_same_rank and fault.code == "dst-layout"):
                yield fault

    def defects(self, layer: Layer) -> Problems:
        name = self.name
        yield from checks.at_least_one(layer, "kernel")
        yield from checks.input_not_empty(layer, channels=False)
        if layer.axes[-1].count == 0 and layer.dtype == "float32" and _is_channels_last(layer):
            yield defects.crash(self, "an output of width 0", "Use a smaller kernel.")
        yield from defects.empty_output(layer)
        written = "the lowest value" if layer.op == "max" else "0"
        yield from defects.as_warnings(defects.empty_windows(layer, f"{name} writes {written}"))
        yield from defects.counted_overhang(self, layer)
        yield from defects.raw_zero_padding(self, layer)
        yield from super().defects(layer)

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        """A reorder with scales and zero points. It adds the zero point before it rounds."""
        if layer.dtype.itemsize > 1 or layer.dst.dtype.itemsize > 1:
            return []
        real = f32(values - layer.zero_point) * f32(layer.scale)
        return [ties_even(real * (f32(1) / f32(layer.out_scale)) + f32(layer.out_zero_point))]

    def divisors(self, layer: Layer, axis: Axis) -> Any:
        return axis.taps if layer.config.count_include_pad else axis.cells


class _Jit(KernelPath):
    """Generated vector code. It adds in int32, and multiplies by a float32 reciprocal."""

    def defects(self) -> Problems:
        if self.layer.dtype == "int32" and self.layer.op == "avg":
            hint = "Keep each window's sum within int32."
            yield defects.wrapping_sum(self.runtime, self.layer, hint)
            yield defects.float32_integers(self.runtime)

    def arithmetic(self) -> Arithmetic:
        return Formula(mean_in_float32) if self.layer.op == "avg" else Exact()


class _Reference(KernelPath):
    """The plain loop for all that the others decline. Every value passes through float32."""

    def defects(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        writes_floats = layer.dst.dtype.kind == "f"
        if layer.dtype == "int32":
            yield defects.float32_integers(runtime)
        if layer.src.quant and writes_floats:
            yield defects.warning(
                "quant-ignored",
                f"{runtime.name} writes the stored integers as floats, and does not dequantize "
                "them",
                "Dequantize in a separate operator.",
            )
        if layer.is_float and layer.op == "avg" and not writes_floats:
            yield defects.not_modelled(runtime, "a float average into integers")

    def arithmetic(self) -> Arithmetic:
        layer = self.layer
        if layer.dst.dtype.kind == "f":
            return Exact()
        if layer.op == "avg":
            return reference_average(layer)
        return Formula(_maximum_in_float32) if layer.dtype == "int32" else Exact()


def reference_average(layer: Layer) -> Arithmetic:
    """Adds in float32, in order, which gives the exact sum while that is small."""
    if layer.dtype == "int32" or _LARGEST_8_BIT_ELEMENT * layer.largest_window > _FLOAT32_INTEGERS:
        return OrderedSum()
    return Formula(_divided_in_float32)


def _divided_in_float32(windows: Windows) -> Any:
    return ties_even(f32(windows.total) / f32(max(windows.divisor, 1)))


def _maximum_in_float32(windows: Windows) -> Any:
    return np.minimum(f32(windows.total), f32(_LARGEST_INT32_IN_FLOAT32))


def _is_channels_last(layer: Layer) -> bool:
    return layer.channels_last or layer.channels == 1


def _suits_jit(layer: Layer) -> bool:
    return (
        _is_channels_last(layer)
        and layer.dst.dtype == layer.dtype
        and all(
            axis.dilation == 1 and axis.before < axis.kernel and axis.last_start < axis.size
            for axis in layer.axes
        )
    )


def _axis_refusals(layer: Layer, axis: Axis) -> Problems:
    as_passed = _with_passed_padding(layer, axis)
    if as_passed.before < 0 or as_passed.after < -axis.stride:
        yield checks.negative_padding(axis)
    if axis.count != _required_count(layer, axis):
        yield checks.too_few_outputs(axis)
    if layer.op == "avg" and not layer.config.count_include_pad:
        rule = "an average must not have a window wholly in uncounted padding"
        yield from checks.padding_at_most(as_passed, axis.span - 1, rule)
        if axis.dilation > axis.size:
            yield Problem(
                "dilation-too-large",
                f"the dilation {axis.dilation} exceeds the {axis.name} of {axis.size}",
                "Use a smaller dilation, or count the padding.",
            )


def _with_passed_padding(layer: Layer, axis: Axis) -> Axis:
    """The axis as oneDNN gets it. It has no ceil mode, so a caller pads up to the last window."""
    if layer.config.ceil_mode:
        placed = axis.with_standard_shape(layer.config)
        if placed.count != placed.count_windows(ceil_mode=False):
            return replace(axis, after=placed.last_start + axis.span - axis.size)
    return axis


def _required_count(layer: Layer, axis: Axis) -> int:
    """The only output size that oneDNN's check takes."""
    return trunc_div(_with_passed_padding(layer, axis).room, axis.stride) + 1


def _described_count(layer: Layer, axis: Axis) -> int | None:
    sizes = dict(zip(layer.dst.layout, layer.dst.shape, strict=False))
    return sizes.get(axis.name[0].upper())  # "height" is the layout's H
