"""The kernels that OpenVINO's CPU plugin pools with."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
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
from qpool.runtimes.rounding import f32, reciprocal, ties_away, ties_even

from ..float_average import FloatAverage, can_overflow_float32, dequantized, extreme_scales
from .requantizer import Requantizer


class Pool(KernelPath):
    """What every kernel shares. By itself, it is a pool of floats."""

    def divisors(self, axis: Axis) -> Any:
        counts_padding = self.layer.config.count_include_pad and self.layer.is_padded
        return axis.taps if counts_padding else axis.cells


class UnmodelledPool(Pool):
    """A layer that runs, and whose rounding has not been worked out."""

    def __init__(self, runtime: Runtime, layer: Layer, kind: str) -> None:
        super().__init__(runtime, layer)
        self._kind = kind

    def defects(self) -> Problems:
        hint = "Check its outputs on the real runtime: they can be many steps from these."
        yield replace(defects.not_modelled(self.runtime, self._kind), hint=hint)


class DequantizedPool(Pool):
    """A pool of real values, with the quantization left as steps before and after it."""

    def defects(self) -> Problems:
        if can_overflow_float32(self.layer) or not self._requantizer.is_finite:
            yield extreme_scales(self.runtime, self.layer)

    def arithmetic(self) -> Arithmetic:
        if self.layer.op == "max":
            return Formula(self._maximum)
        average = FloatAverage(self, self._requantizer.apart)
        return average.of_totals() or average.of_cells()

    @cached_property
    def _requantizer(self) -> Requantizer:
        return Requantizer(self.layer, unit=1)

    def _maximum(self, windows: Windows) -> Any:
        if windows.cells == 0:  # the lowest float
            return np.full_like(windows.total, self._requantizer.lowest)
        return self._requantizer.apart(dequantized(self.layer, windows.total))


class IntegerPool(Pool):
    """A pool of the stored integers, with the input's scale moved behind it."""

    @cached_property
    def requantizer(self) -> Requantizer:
        return Requantizer(self.layer, unit=self.layer.scale)

    def defects(self) -> Problems:
        yield from defects.raw_zero_padding(self.runtime, self.layer)
        loses_steps = self.layer.op == "avg" and not self.requantizer.resolves_steps
        if loses_steps or not self.requantizer.is_finite:
            yield extreme_scales(self.runtime, self.layer)

    def arithmetic(self) -> Arithmetic:
        return Formula(self.output)

    def output(self, windows: Windows) -> Any:
        raise NotImplementedError


class IntegerMax(IntegerPool):
    def output(self, windows: Windows) -> Any:
        return self.requantizer.apart(f32(windows.total - self.layer.zero_point))


class ConvertingGlobalMax(IntegerMax):
    """It stores the maximum in the output's dtype, and only then requantizes."""

    def defects(self) -> Problems:
        yield from super().defects()
        yield defects.warning(
            "max-saturated",
            f"{self.runtime.name} clips a global max to the range of {self.layer.dst.dtype} "
            "before it requantizes",
            "Give the output the input's dtype, and convert in a step of its own.",
        )

    def output(self, windows: Windows) -> Any:
        limits = np.iinfo(self.layer.dst.dtype)
        return super().output(replace(windows, total=windows.total.clip(limits.min, limits.max)))


class GlobalAverage(IntegerPool):
    def output(self, windows: Windows) -> Any:
        mean = f32(windows.total) / f32(windows.divisor)
        return ties_even(self.requantizer.steps_with_fma(mean)) + self.requantizer.lowest


class VectorAverage(IntegerPool):
    """oneDNN's AVX2 kernel."""

    def output(self, windows: Windows) -> Any:
        mean = f32(windows.total) * reciprocal(windows.divisor)
        return ties_even(self.requantizer.steps_with_fma(mean)) + self.requantizer.lowest


class NarrowVectorAverage(IntegerPool):
    """The kernel for tensors too small for that one, which has no fused multiply-add."""

    def output(self, windows: Windows) -> Any:
        mean = f32(windows.total) * reciprocal(windows.divisor)
        return ties_even(self.requantizer.steps(mean)) + self.requantizer.lowest


class ReferenceAverage(IntegerPool):
    """oneDNN's plain loop, for what no vector kernel takes. It requantizes its result once more."""

    def refusals(self) -> Problems:
        kind = "an average of so few outputs, or with so much padding"
        return checks.feature_unused(self.runtime, self.layer, "dtype conversion", kind)

    def defects(self) -> Problems:
        yield from super().defects()
        if self.layer.requantizes:
            yield defects.warning(
                "requantized-twice",
                f"with a batch of {self.layer.batch}, {self.runtime.name} gives this average to "
                "its reference kernel, which applies the change of quantization twice",
                "Keep the input's quantization, or have 16 outputs or more and less padding than "
                "the kernel.",
            )

    def output(self, windows: Windows) -> Any:
        requantizer = self.requantizer
        mean = f32(windows.total) / f32(windows.divisor)
        once = ties_away(requantizer.steps(mean)) + requantizer.lowest
        round_again = ties_away if self.layer.dst.dtype == "int8" else ties_even
        return round_again(requantizer.steps(f32(once))) + requantizer.lowest
