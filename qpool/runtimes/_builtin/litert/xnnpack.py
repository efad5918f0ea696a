"""LiteRT 2.4 as it runs by default: the XNNPACK delegate, and the builtin kernels for the rest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Axis,
    Formula,
    KernelPath,
    Layer,
    Problems,
    Runtime,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, reciprocal, ties_even, wrap

from .builtin import LiteRt
from .mean import Mean, ReduceMax, is_reduce_max
from .pool import Pool, fits, misreads_rows
from .quantize import delegated_quantize

MultiplyAdd = Callable[[Any, Any, Any], Any]


class LiteRtXnnpack(LiteRt):
    name = "tflite-xnnpack"
    version = "LiteRT 2.4.1, default XNNPACK delegate"
    runs_models_as = "tflite-xnnpack"
    kernels = "xnnpack"

    def multiply_add(self, factor: Any, other_factor: Any, addend: Any) -> Any:
        """The step that some builds fuse. This one rounds the product, and then the sum."""
        return f32(factor) * f32(other_factor) + f32(addend)

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        """A delegated 'valid' window that does not fit still gives one output."""
        if _is_delegated(layer) and layer.config.padding != "same":
            return replace(axis, count=max(axis.room, 0) // axis.stride + 1)
        return super().shape(layer, axis)

    def choose_path(self, layer: Layer) -> KernelPath:
        if is_reduce_max(layer) and layer.config.activation is None:
            return _ReduceMax(self, layer)
        if not _is_delegated(layer):
            return super().choose_path(layer)
        if layer.config.op == "mean":
            return _DelegatedMean(self, layer, self.multiply_add)
        if layer.kernel == (1, 1) and layer.config.activation is not None:
            return _Clamp(self, layer, self.multiply_add)
        return _DelegatedPool(self, layer)

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        return delegated_quantize(layer, values)


def _is_delegated(layer: Layer) -> bool:
    is_quantized = layer.dtype.itemsize == 1 and layer.src.quant is not None
    if layer.config.op == "mean":
        return is_quantized or layer.dtype in ("float16", "float32")
    if layer.op == "max":
        takes_dtype = is_quantized or layer.dtype == "float32"
    else:
        takes_dtype = layer.op == "avg" and layer.dtype in ("float16", "float32")
    if layer.is_global:
        return takes_dtype and 0 not in layer.kernel
    return takes_dtype and all(1 <= axis.stride <= axis.kernel for axis in layer.axes)


class _Delegated(Pool):
    """What the delegate does alike for every pooling operator that it takes."""

    def dtypes(self) -> tuple[str, ...]:
        return (*super().dtypes(), "float16") if self.layer.op == "avg" else super().dtypes()

    def bound_defects(self) -> Problems:
        return ()

    def stored_bound(self, bound: float, scale: float, zero_point: int) -> float:
        with np.errstate(over="ignore"):
            return float(ties_even(f32(bound) / f32(scale) + f32(zero_point)))


class _DelegatedPool(_Delegated):
    """A float pool, or an 8-bit max. Every integer average is left to the builtin kernel."""

    def refusals(self) -> Problems:
        yield from super().refusals()
        yield from checks.input_not_empty(self.layer)
        yield from checks.feature_unused(self.runtime, self.layer, "requantization", "a max")

    def defects(self) -> Problems:
        yield from super().defects()
        yield from defects.counted_overhang(self.runtime, self.layer)
        is_padded_average = self.layer.op == "avg" and self.layer.config.padding == "same"
        if is_padded_average and misreads_rows(rows := self.layer.axes[0]):
            what = f"a 'same' average of {rows.kernel} rows over only {rows.size}"
            yield defects.garbage(self.runtime, what, "Use a kernel no taller than the input.")

    def divisors(self, axis: Axis) -> Any:
        return axis.cells if self.layer.config.padding == "same" else axis.taps


class _Clamp(_Delegated):
    """A window of one element is handed over as its activation alone, which does requantize."""

    def __init__(self, runtime: Runtime, layer: Layer, multiply_add: MultiplyAdd) -> None:
        super().__init__(runtime, layer)
        self._multiply_add = multiply_add

    def requantization_defects(self) -> Problems:
        return ()

    def arithmetic(self) -> Arithmetic:
        return Formula(self._requantized) if self.layer.requantizes else super().arithmetic()

    def _requantized(self, windows: Windows) -> Any:
        layer = self.layer
        real = f32(windows.total - layer.zero_point) * f32(layer.scale)
        steps = self._multiply_add(real, reciprocal(layer.out_scale), layer.out_zero_point)
        return ties_even(steps)


class _ReduceMax(ReduceMax):
    """The delegate takes floats and quantized bytes, and does not look at their scales."""

    def dtypes(self) -> tuple[str, ...]:
        return (*super().dtypes(), "float16")

    def compares_quantization(self) -> bool:
        layer = self.layer
        is_delegated = layer.dtype.itemsize == 1 and bool(layer.src.quant and layer.dst.quant)
        return super().compares_quantization() and not is_delegated


class _DelegatedMean(Mean):
    """Adds integers, and rescales the sum in float32."""

    def __init__(self, runtime: Runtime, layer: Layer, multiply_add: MultiplyAdd) -> None:
        super().__init__(runtime, layer)
        self._multiply_add = multiply_add

    def dtypes(self) -> tuple[str, ...]:
        return (*super().dtypes(), "float16")

    def can_overflow(self) -> bool:
        return not fits(*self.extreme_sums())

    def is_overflow_known(self) -> bool:
        return True

    def centre(self) -> int:
        return 0

    def _output(self, windows: Windows) -> Any:
        layer = self.layer
        ratio = f32(layer.scale) / f32(layer.out_scale) * reciprocal(windows.divisor)
        zero_sum = windows.cells * layer.zero_point
        offset = self._multiply_add(-zero_sum, ratio, layer.out_zero_point)
        return ties_even(self._multiply_add(wrap(windows.total), ratio, offset))
