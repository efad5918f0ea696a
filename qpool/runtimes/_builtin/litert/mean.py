"""The builtin MEAN and REDUCE_MAX over spatial axes, which converters emit for global pools."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    Exact,
    Formula,
    KernelPath,
    Layer,
    Problem,
    Problems,
    Runtime,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, fixed_point, shift_ties_away, shift_ties_up, wrap

from .pool import fits, ignored_quantization

_VECTOR_CHANNELS = 16
_LARGEST_RATIO = 2.0**126  # float32 has no ratio far beyond; keeps the exponent within a byte
_WORD_BITS = 32
_OVERFLOW_HINT = "Pool in two steps, or choose an output scale nearer the input's."


class Rescaler(NamedTuple):
    """Multiplies by `multiplier * 2 ** (exponent - 31)`, in integers."""

    multiplier: int
    exponent: int

    @classmethod
    def of(cls, ratio: float) -> Rescaler:
        multiplier, exponent = fixed_point(min(ratio, _LARGEST_RATIO))
        return cls(multiplier, exponent) if exponent >= -31 else cls(0, 0)

    def divided_by(self, elements: int) -> Rescaler:
        """Moves as many bits as it can into the multiplier first, to keep its precision."""
        bits = min(elements.bit_length() - 1, 31 + self.exponent, 32)
        return Rescaler((self.multiplier << bits) // elements, self.exponent - bits)

    @property
    def left_shift(self) -> int:
        return max(self.exponent, 0)

    def apply(self, values: Any) -> Any:
        """Rounds twice: the high half of the product, and then the right shift."""
        # x86 takes a scalar shift's count modulo the word's size.
        shift = self.left_shift % _WORD_BITS
        high = self._high_half(values << shift if shift else values)
        return shift_ties_away(high, max(-self.exponent, 0))

    def apply_to_vector(self, values: Any) -> Any:
        """As `apply`, but the second rounding sends ties up, and a long shift leaves 0."""
        high = self._high_half(wrap(values) << min(self.left_shift, _WORD_BITS))
        return shift_ties_up(high, max(-self.exponent, 0))

    def _high_half(self, values: Any) -> Any:
        return shift_ties_up(wrap(values) * self.multiplier, 31)


@lru_cache(maxsize=64)  # it takes as long as the rest of a small layer's formula
def _mean_rescaler(ratio: float, elements: int) -> Rescaler:
    return Rescaler.of(ratio).divided_by(elements)


def int16_is_symmetric(runtime: Runtime, layer: Layer) -> Problems:
    """Check what every builtin reduction asks of int16."""
    if layer.dtype == "int16" and (layer.zero_point or layer.out_zero_point):
        yield Problem(
            "zero-point-range",
            f"the int16 zero points are {layer.zero_point} and {layer.out_zero_point}",
            f"{runtime.name} needs both to be 0: calibrate with symmetric=True.",
        )


class Mean(KernelPath):
    """The generic kernel. It takes the zero point off the sum, and then rescales."""

    def dtypes(self) -> tuple[str, ...]:
        return ("uint8", "int8", "int16", "int32", "float32")

    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from checks.dtype_among(layer, self.dtypes(), f"{runtime.name}'s mean")
        yield from checks.feature_unused(runtime, layer, "activation", "a mean")
        yield from self.zero_point_refusals()

    def zero_point_refusals(self) -> Problems:
        return int16_is_symmetric(self.runtime, self.layer)

    def defects(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from defects.empty_windows(layer, f"{runtime.name} writes NaN or 0")
        if layer.dst.dtype != layer.dtype:
            what = f"a mean from {layer.dtype} to {layer.dst.dtype}"
            yield defects.garbage(runtime, what, "Convert in a separate operator.")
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
        if self.can_overflow():
            problem = defects.wrapping_sum(self.runtime, self.layer, _OVERFLOW_HINT)
            yield replace(problem, imitated=self.is_overflow_known())

    def can_overflow(self) -> bool:
        """Whether some sum leaves int32, once it is shifted left or the bias is added."""
        rescaler = self.rescaler()
        shifted = [total << rescaler.left_shift for total in self.extreme_sums()]
        if not fits(*shifted):
            return True
        outputs = rescaler.apply(np.array(self.extreme_sums())) + self.bias()
        return not fits(*outputs.tolist())

    def is_overflow_known(self) -> bool:
        """C leaves a shift by a whole word to the processor, and only x86's was worked out."""
        if self.layer.scale / self.layer.out_scale >= _LARGEST_RATIO:
            return False
        return self.runtime.processor == "x86-64" or self.is_defined_in_c()

    def is_defined_in_c(self) -> bool:
        return self.rescaler().left_shift < _WORD_BITS

    def extreme_sums(self) -> list[int]:
        """The least and the greatest value that is rescaled."""
        limits, elements = np.iinfo(self.layer.dtype), self.layer.kernel_cells
        return [(cell - self.centre()) * elements for cell in (limits.min, limits.max)]

    def centre(self) -> int:
        """What is taken off each element before the rescaling."""
        return self.layer.zero_point

    def bias(self) -> int:
        """What is added after the rescaling."""
        return self.layer.out_zero_point

    def rescaler(self) -> Rescaler:
        """For `scale / (cells * out_scale)`."""
        layer = self.layer
        return _mean_rescaler(layer.scale / layer.out_scale, max(layer.kernel_cells, 1))

    def never_falls(self) -> bool:
        layer = self.layer
        is_plain = layer.kernel_cells > 0 and layer.scale > 0 and layer.out_scale > 0
        return is_plain and not self.can_overflow()

    def arithmetic(self) -> Arithmetic:
        return Formula(self._output, never_falls=self.never_falls())

    def _output(self, windows: Windows) -> Any:
        centre, bias = self.centre(), self.bias()
        centred = windows.total - windows.cells * centre if centre else windows.total
        outputs = self.rescaler().apply(centred)  # which fit int32
        return wrap(outputs + bias) if bias else outputs


class EightBitMean(Mean):
    """The kernel for 8-bit images with keep_dims. The zero point is an offset, rounded alone."""

    def rescaling_defects(self) -> Problems:
        yield from defects.rounded_offset(
            self.runtime,
            self.layer,
            self.offset(),
            stored_for=lambda layer: EightBitMean(self.runtime, layer).offset(),
        )
        yield from super().rescaling_defects()

    def can_overflow(self) -> bool:
        return not fits(self._zero_point_in_steps()) or super().can_overflow()

    def is_defined_in_c(self) -> bool:
        return fits(self._zero_point_in_steps()) and super().is_defined_in_c()

    def centre(self) -> int:
        return 0

    def bias(self) -> int:
        return self.layer.out_zero_point - self.offset()

    def rescaler(self) -> Rescaler:
        layer, elements = self.layer, max(self.layer.kernel_cells, 1)
        with np.errstate(all="ignore"):
            return Rescaler.of(float(f32(layer.scale) / (f32(elements) * f32(layer.out_scale))))

    def arithmetic(self) -> Arithmetic:
        return Formula(
            self._output, bands=(self._end_of_vectors(),), never_falls=self.never_falls()
        )

    def _output(self, windows: Windows) -> Any:
        if windows.channel < self._end_of_vectors():
            return wrap(self.rescaler().apply_to_vector(windows.total) + self.bias())
        return super()._output(windows)

    def _end_of_vectors(self) -> int:
        return self.layer.channels - self.layer.channels % _VECTOR_CHANNELS

    def _zero_point_in_steps(self) -> float:
        layer = self.layer
        with np.errstate(all="ignore"):
            return float(f32(layer.zero_point) * f32(layer.scale) / f32(layer.out_scale))

    def offset(self) -> int:
        """The input's zero point, in whole output LSBs."""
        steps = self._zero_point_in_steps()
        if not fits(steps):
            return -(2**31)  # what x86 makes of a float that no int32 holds
        return int(f32(steps) + f32(0.5 if steps > 0 else -0.5))


class Int32Mean(Mean):
    """A plain integer division."""

    def integer_defects(self) -> Problems:
        how = "truncates an int32 mean toward 0, and ignores its quantization"
        yield defects.biased_mean(self.runtime, how, "Use float32.")

    def arithmetic(self) -> Arithmetic:
        return Formula(_truncated_mean)


def _truncated_mean(windows: Windows) -> Any:
    return np.sign(windows.total) * (np.abs(windows.total) // max(windows.divisor, 1))


def is_reduce_max(layer: Layer) -> bool:
    """Whether the layer is a global max that MAX_POOL_2D cannot give the shape of."""
    is_image_to_image = layer.config.keep_dims and len(layer.axes) == 2
    return layer.op == "max" and layer.is_global and not is_image_to_image


class ReduceMax(KernelPath):
    """The builtin kernel. It compares the two quantizations, but for int32."""

    def dtypes(self) -> tuple[str, ...]:
        return ("uint8", "int8", "int16", "int32", "float32")

    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from checks.dtype_among(layer, self.dtypes(), f"{runtime.name}'s REDUCE_MAX")
        yield from checks.feature_unused(runtime, layer, "dtype conversion")
        yield from int16_is_symmetric(runtime, layer)
        if layer.requantizes and self.compares_quantization():
            yield cannot_requantize(self, "REDUCE_MAX")

    def compares_quantization(self) -> bool:
        return self.layer.dtype != "int32"

    def defects(self) -> Problems:
        yield from defects.empty_windows(self.layer, "the result is undefined")
        if self.layer.requantizes:
            yield ignored_quantization(self.runtime, self.layer)

    def arithmetic(self) -> Arithmetic:
        return Exact()


def cannot_requantize(path: KernelPath, operator: str) -> Problem:
    layer = path.layer
    return checks.cannot_express(
        path.runtime,
        f"requantization (from {layer.src.quant} to {layer.dst.quant}) for {operator}",
        "Give the output the input's scale and zero point, and requantize in a separate operator.",
    )
