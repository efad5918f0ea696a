"""The builtin MEAN over the height and width, which converters emit for a global average."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Formula,
    KernelPath,
    Problem,
    Problems,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, fixed_point, shift_ties_away, shift_ties_up, wrap

_VECTOR_CHANNELS = 16
_LARGEST_RATIO = 2.0**30  # keeps the left shift within 32 bits


class Rescaler(NamedTuple):
    """Multiplies by `multiplier * 2 ** (exponent - 31)`, in integers."""

    multiplier: int
    exponent: int

    @classmethod
    def of(cls, ratio: float) -> Rescaler:
        multiplier, exponent = fixed_point(min(ratio, _LARGEST_RATIO))
        return cls(multiplier, exponent) if exponent >= -31 else cls(0, 0)

    def divided_by(self, cells: int) -> Rescaler:
        """Moves as many bits as it can into the multiplier first, to keep its precision."""
        bits = min(cells.bit_length() - 1, 31 + self.exponent, 32)
        return Rescaler((self.multiplier << bits) // cells, self.exponent - bits)

    @property
    def left_shift(self) -> int:
        return max(self.exponent, 0)

    def apply(self, values: Any, shift: Callable[[Any, int], Any] = shift_ties_away) -> Any:
        """Rounds twice: the high half of the product, and then the right shift."""
        high = shift_ties_up(wrap(values << self.left_shift) * self.multiplier, 31)
        return shift(high, max(-self.exponent, 0))


class Mean(KernelPath):
    """The generic kernel. It takes the zero point off the total, and then rescales."""

    def dtypes(self) -> tuple[str, ...]:
        return ("uint8", "int8", "int16", "int32", "float32")

    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from checks.dtype_among(layer, self.dtypes(), f"{runtime.name}'s mean")
        yield from checks.feature_unused(runtime, layer, "activation", "a mean")
        if layer.dtype == "int16" and (layer.zero_point or layer.out_zero_point):
            yield Problem(
                "zero-point-range",
                f"the int16 zero points are {layer.zero_point} and {layer.out_zero_point}",
                f"{runtime.name} needs both to be 0: calibrate with symmetric=True.",
            )

    def defects(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from defects.empty_windows(layer, f"{runtime.name} writes NaN or 0")
        if layer.dst.dtype != layer.dtype:
            what = f"a mean from {layer.dtype} to {layer.dst.dtype}"
            yield defects.garbage(runtime, what, "Convert in a step of its own.")
        elif not layer.is_float:
            yield from self.integer_defects()

    def integer_defects(self) -> Problems:
        if not self.layer.src.quant:
            what = f"a mean of {self.layer.dtype} with no scale"
            hint = "Give quantization, such as QuantParams(1, 0)."
            yield defects.garbage(self.runtime, what, hint)
        elif self.layer.kernel_cells:
            yield from self.rescaling_defects()

    def rescaling_defects(self) -> Problems:
        layer, limits = self.layer, np.iinfo(self.layer.dtype)
        largest_cell = max(-limits.min, limits.max) + abs(layer.zero_point)
        largest_total = largest_cell * layer.kernel_cells
        if (largest_total << self.rescaler().left_shift) >= 2**31:
            hint = "Pool in two steps, or choose an output scale nearer the input's."
            yield defects.wrapping_sum(self.runtime, layer, hint)

    def rescaler(self) -> Rescaler:
        """For `scale / (cells * out_scale)`."""
        layer = self.layer
        return Rescaler.of(layer.scale / layer.out_scale).divided_by(max(layer.kernel_cells, 1))

    def arithmetic(self) -> Arithmetic:
        return Formula(self._output)

    def _output(self, windows: Windows) -> Any:
        centred = windows.total - windows.cells * self.layer.zero_point
        return self.rescaler().apply(centred) + self.layer.out_zero_point


class EightBitMean(Mean):
    """The kernel for 8 bits with keep_dims. The zero point is an offset, rounded on its own."""

    def rescaling_defects(self) -> Problems:
        yield from defects.rounded_offset(self.runtime, self.layer, self._offset())
        yield from super().rescaling_defects()

    def rescaler(self) -> Rescaler:
        layer, cells = self.layer, max(self.layer.kernel_cells, 1)
        with np.errstate(all="ignore"):
            return Rescaler.of(float(f32(layer.scale) / (f32(cells) * f32(layer.out_scale))))

    def arithmetic(self) -> Arithmetic:
        return Formula(self._output, bands=(self._end_of_vectors(),))

    def _output(self, windows: Windows) -> Any:
        is_in_vector = windows.channel < self._end_of_vectors()
        shift = shift_ties_up if is_in_vector else shift_ties_away
        scaled = self.rescaler().apply(windows.total, shift)
        return wrap(scaled + (self.layer.out_zero_point - self._offset()))

    def _end_of_vectors(self) -> int:
        return self.layer.channels - self.layer.channels % _VECTOR_CHANNELS

    def _offset(self) -> int:
        """The input's zero point, in whole output steps."""
        layer = self.layer
        with np.errstate(all="ignore"):
            steps = f32(layer.zero_point) * f32(layer.scale) / f32(layer.out_scale)
        if not abs(steps) < 2**31:
            return -(2**31)  # what x86 makes of a float that no int32 holds
        return int(steps + f32(0.5 if steps > 0 else -0.5))


class Int32Mean(Mean):
    """A plain integer division."""

    def integer_defects(self) -> Problems:
        how = "truncates an int32 mean toward 0, and ignores its quantization"
        yield defects.biased_mean(self.runtime, how, "Use float32.")

    def arithmetic(self) -> Arithmetic:
        return Formula(_truncated_mean)


def _truncated_mean(windows: Windows) -> Any:
    return np.sign(windows.total) * (np.abs(windows.total) // max(windows.divisor, 1))
