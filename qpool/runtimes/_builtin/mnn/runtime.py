"""MNN 3.6 on x86 and Arm: its shape rule, its checks, and its choice of kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Axis,
    FloatPool,
    KernelPath,
    Layer,
    Problems,
    Runtime,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, reciprocal, ties_away

from .kernels import EightBitKernel, FloatKernel, least_overlap
from .pool_operator import accepts, as_operator, flops, output_sizes


class Mnn(Runtime):
    name = "mnn"
    version = "MNN 3.6.1"
    processor = "x86-64"
    measured_on = "a real processor"
    device_groups = ("x86",)
    ops = ("max", "avg")
    own_nan_ops = ("max",)
    dtypes = ("uint8", "int8", "int32", "float32")
    layouts = ("NHWC", "NCHW", "NWC", "NCW")
    lacks = (
        *("same_lower padding", "dilation", "activation"),
        *("per-channel quantization", "dtype conversion"),
    )
    mean_kernel = "average"
    index_dtype = "int32"
    checks_quantization = False

    eight_bit_kernel: type[KernelPath] = EightBitKernel
    float_kernel: type[KernelPath] = FloatKernel
    traps_division_by_zero = True

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        height, width = output_sizes(*as_operator(layer))
        axis = replace(axis, count=height if axis.name == layer.axes[0].name else width)
        if _stays_in_8_bits(layer):
            axis = replace(axis, kernel=min(axis.kernel, axis.size))
        return axis.padded_as(layer.config.padding)

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        """Int8ToFloat, and then FloatToInt8, which adds a half and truncates."""
        if {layer.dtype.name, layer.dst.dtype.name} != {"int8"}:
            return []
        real = f32(values - layer.zero_point) * f32(layer.scale)
        scaled = real * reciprocal(layer.out_scale) + f32(layer.out_zero_point)
        return [np.trunc(scaled + np.copysign(f32(0.5), scaled))]

    def lowest_known_float(self, layer: Layer) -> float | None:
        return -(2.0**24) if layer.op == "max" else super().lowest_known_float(layer)

    def choose_path(self, layer: Layer) -> KernelPath:
        kernel = self.eight_bit_kernel if _stays_in_8_bits(layer) else self.float_kernel
        return kernel(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        yield from checks.at_least_one(layer, "kernel")
        yield from checks.padding_not_negative(layer)
        yield from checks.input_not_empty(layer)
        yield from checks.indices_need_max(layer)
        if layer.indices:
            yield from checks.dtype_among(layer, ["float32"], f"{self.name}'s max with indices")
        if layer.requantizes and layer.dtype != "int8":
            yield checks.cannot_express(self, f"requantization of {layer.dtype}", "Use int8.")
        crashes_first = self.traps_division_by_zero and _divides_by_zero(layer)
        if not crashes_first and not accepts(*as_operator(layer)):
            yield from checks.at_least_one(layer, "stride")

    def defects(self, layer: Layer) -> Problems:
        if _divides_by_zero(layer):
            if self.traps_division_by_zero:
                yield defects.crash(self, "a stride of 0", "Use a stride of 1 or more.")
            else:  # it pools the first window alone
                yield from checks.at_least_one(layer, "stride")
            return
        # With a negative stride it at times returns memory that it never wrote.
        yield from defects.as_warnings(checks.at_least_one(layer, "stride"), imitated=False)
        yield from super().defects(layer)

    def count_operations(self, layer: Layer) -> int:
        pool, sizes = as_operator(layer)
        return flops(pool, layer.batch, layer.channels, sizes)


def _stays_in_8_bits(layer: Layer) -> bool:
    return layer.dtype.itemsize == 1 and not layer.requantizes


def _divides_by_zero(layer: Layer) -> bool:
    pool, _ = as_operator(layer)
    return pool.pad_type == "CAFFE" and 0 in pool.stride


class _EightBitKernel(EightBitKernel):
    """It reads every byte as int8."""

    int8_offset = 0

    def reads_bytes_as(self) -> np.dtype[Any]:
        return np.dtype("int8")

    def missed_input(self, axis: Axis) -> Problems:
        if least_overlap(axis) <= 0:  # that output is never written
            what = f"an 8-bit window that misses the input along the {axis.name}"
            yield defects.garbage(self.runtime, what, "Use less padding, or turn ceil_mode off.")


class _FloatKernel(FloatKernel):
    def round(self, levels: Any) -> Any:
        return ties_away(levels)

    def average(self) -> Arithmetic:
        return FloatPool(divide="weigh-fused", quantize="reciprocal-away")


class MnnArm(Mnn):
    name = "mnn-arm"
    processor = "Arm Neoverse N1"
    measured_on = "qemu emulating a Neoverse N1"
    device_groups = ("arm",)

    eight_bit_kernel = _EightBitKernel
    float_kernel = _FloatKernel
    traps_division_by_zero = False
