"""The kernels that OpenVINO's CPU plugin pools with."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Axis,
    FloatPool,
    Formula,
    KernelPath,
    Layer,
    Problems,
    Runtime,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, fma, reciprocal, ties_away, ties_even

_STEPS = 255
_QUARTER_STEP_LIMIT = 2**22  # below this, float32 holds every multiple of a quarter


class Requantizer:
    """The output's range in multiples of `unit`: the input's scale, or 1 for real values.

    The gain is worked out again from the range's ends, so it can be an ulp off even where the
    quantization does not change.
    """

    def __init__(self, layer: Layer, unit: float) -> None:
        self.lowest = int(np.iinfo(layer.dst.dtype).min)
        self._is_symmetric = self.lowest < 0 and layer.out_zero_point == 0
        self._zero_point = f32(layer.zero_point)
        ends = f32([self.lowest, self.lowest + _STEPS]) - f32(layer.out_zero_point)
        with np.errstate(all="ignore"):
            self._low, self._high = f32(layer.out_scale) * ends / f32(unit)
            width = self._high - self._low
            self._gain = f32(_STEPS) / width
            self._shift = -self._low * f32(_STEPS) / width - self._zero_point * self._gain

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self._low, self._high, self._gain, self._shift]).all())

    @property
    def resolves_steps(self) -> bool:
        """Whether float32 still tells output LSBs apart, once the zero point is scaled."""
        return abs(float(self._shift)) < _QUARTER_STEP_LIMIT

    def apart(self, centred: Any) -> Any:
        """The outputs of a step of its own, which gets values without the input's zero point."""
        scaled = np.clip(centred, self._low, self._high) * self._gain
        if self._is_symmetric:
            return ties_even(scaled)
        return ties_even(scaled - self._low * self._gain) + self.lowest

    def steps_with_fma(self, stored: Any) -> Any:
        """The unrounded steps above the lowest output, as a pool's own last stage has them."""
        return fma(self._clipped(stored), self._gain, self._shift)

    def steps(self, stored: Any) -> Any:
        """The same, from a multiplication and an addition."""
        return self._clipped(stored) * self._gain + self._shift

    def _clipped(self, stored: Any) -> Any:
        return np.clip(stored, self._low + self._zero_point, self._high + self._zero_point)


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
        hint = "Check its outputs on the real runtime: they can be many LSBs from these."
        yield replace(defects.not_modelled(self.runtime, self._kind), hint=hint)


class DequantizedPool(Pool):
    """A pool of real values, with the quantization left as steps before and after it."""

    def defects(self) -> Problems:
        if FloatPool().can_overflow(self.layer) or not self._requantizer.is_finite:
            yield defects.extreme_scales(self.runtime, self.layer)

    def arithmetic(self) -> Arithmetic:
        if self.layer.op == "max":
            return Formula(self._maximum)
        return FloatPool(quantize=lambda real, _scale, _zero_point: self._requantizer.apart(real))

    @property
    def _requantizer(self) -> Requantizer:
        return Requantizer(self.layer, unit=1)

    def _maximum(self, windows: Windows) -> Any:
        if windows.cells == 0:  # the lowest float
            return np.full_like(windows.total, self._requantizer.lowest)
        return self._requantizer.apart(
            f32(windows.total - self.layer.zero_point) * f32(self.layer.scale)
        )


class IntegerPool(Pool):
    """A pool of the stored integers, with the input's scale moved behind it."""

    @property
    def requantizer(self) -> Requantizer:
        return Requantizer(self.layer, unit=self.layer.scale)

    def defects(self) -> Problems:
        yield from defects.raw_zero_padding(self.runtime, self.layer)
        loses_steps = self.layer.op == "avg" and not self.requantizer.resolves_steps
        if loses_steps or not self.requantizer.is_finite:
            yield defects.extreme_scales(self.runtime, self.layer)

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
            "Give the output the input's dtype, and convert in a separate operator.",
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
