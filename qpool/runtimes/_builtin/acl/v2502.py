"""Version 25.02, which runs most NHWC layers on assembly kernels."""

from __future__ import annotations

import math
from typing import Any, Literal

from qpool.runtimes import Formula, KernelPath, Layer, Problems, Windows, checks, defects
from qpool.runtimes.rounding import reciprocal, shift_ties_up

from .common import AclPath, AclRuntime, NchwPath
from .requantizer import Requantizer

# The assembly path's multipliers for 1 / n, in [2**30, 2**31). Other sizes take float32's 1 / n.
_MULTIPLIERS = {3: 0x55555556, 5: 0x66666666, 6: 0x55555556, 7: 0x49249249, 9: 0x71C71C72}
# float16 has 11 bits, so a sum of more elements than this can be off by over 1%.
_SAFE_FLOAT16_ELEMENTS = 49


class Acl(AclRuntime):
    name = "acl"
    version = "Arm Compute Library 25.02"
    dtypes = ("uint8", "int8", "float16", "float32")

    def choose_path(self, layer: Layer) -> KernelPath:
        if _suits_assembly(layer):
            return self.assembly_path(layer)
        return _Nhwc(self, layer) if layer.channels_last else _Nchw(self, layer)

    def assembly_path(self, layer: Layer) -> KernelPath:
        return Assembly(self, layer)

    def destination_faults(self, layer: Layer) -> Problems:
        return () if _suits_assembly(layer) else checks.destination_matches(layer)


class _Path(AclPath):
    """The checks and the faults that this version adds for all its kernels."""

    def refusals(self) -> Problems:
        layer = self.layer
        yield from super().refusals()
        yield from checks.outputs_at_least(layer, 1)
        if not layer.is_float and _counts_padding_alone(layer):
            rule = "a quantized window must not lie wholly in counted padding"
            for axis in layer.axes:
                yield from checks.padding_at_most(axis, axis.kernel - 1, rule)

    def defects(self) -> Problems:
        yield from super().defects()
        if self.layer.dtype == "float16":
            yield from self.float16_defects()
        yield from defects.raw_zero_padding(self.runtime, self.layer)

    def float16_defects(self) -> Problems:
        layer, name = self.layer, self.runtime.name
        if layer.op == "rms" and layer.channels_last:
            message = f"{name}'s float16 NHWC rms can return NaN for a window of zeros"
        elif layer.op != "max" and layer.kernel_cells > _SAFE_FLOAT16_ELEMENTS:
            message = (
                f"{name} adds {layer.kernel_cells} elements in float16, which drifts or overflows"
            )
        else:
            return
        yield defects.warning("float16-sum", message, "Use float32 for this layer.", imitated=False)


class Assembly(_Path):
    """NHWC with one quantization on both sides. An average is all in integers."""

    def refusals(self) -> Problems:
        return ()  # validate() accepts these layers outright

    def defects(self) -> Problems:
        return list(self._unchecked_faults()) or super().defects()

    def _unchecked_faults(self) -> Problems:
        layer = self.layer
        yield from checks.at_least_one(layer, "kernel", "stride")
        yield from checks.outputs_at_least(layer, 1)
        for axis in layer.axes:
            if not axis.is_well_formed:
                continue
            if axis.count > 0 and axis.last_start > axis.size:
                what = f"a window that starts past the end of the {axis.name}"
                hint = "Turn ceil_mode off, or pad less at the end. Either drops that output."
                yield defects.crash(self.runtime, what, hint)
            elif axis.before > axis.kernel or (layer.kernel_cells == 1 and not axis.cells.all()):
                outcome = f"{self.runtime.name} returns other elements' values there"
                yield checks.empty_window(axis, outcome)

    def float16_defects(self) -> Problems:
        if self.outside_taps() == "zero" and any(axis.has_borders for axis in self.layer.axes):
            yield defects.warning(
                "padding-raw-zero",
                f"{self.runtime.name}'s float16 2x2 max takes padding as 0, which beats negative "
                "values",
                "Use float32, or pad with -inf in a separate operator.",
            )
        yield from super().float16_defects()

    def outside_taps(self) -> Literal["zero", "skip"]:
        layer = self.layer
        is_dense_2x2 = all(axis.kernel == 2 and axis.stride == 1 for axis in layer.axes)
        return "zero" if layer.dtype == "float16" and layer.op == "max" and is_dense_2x2 else "skip"

    def formula(self) -> Formula:
        return Formula(self._average)

    def high_half(self, products: Any) -> Any:
        """Drop the 31 bits that the multiplier added."""
        return products >> 31

    def _average(self, windows: Windows) -> Any:
        """Multiplies by a 31-bit reciprocal, and rounds the shift that is left."""
        if windows.divisor == 1:
            return windows.total
        fraction, exponent = math.frexp(reciprocal(windows.divisor))
        multiplier = _MULTIPLIERS.get(windows.divisor, int(fraction * 2**31))
        return shift_ties_up(self.high_half(windows.total * multiplier), -exponent)


class _Nhwc(_Path):
    """Requantizes 16 channels at a time, then for a max 8 more, and then one at a time."""

    def formula(self) -> Formula:
        layer = self.layer
        end_of_sixteens = layer.channels - layer.channels % 16
        end_of_eights = layer.channels - layer.channels % 8

        def requantized(windows: Windows) -> Any:
            requantizer = Requantizer.of(layer, windows.divisor)
            if windows.channel < end_of_sixteens:
                return requantizer.offset_last(windows.total)
            if windows.channel < end_of_eights and layer.op == "max":
                return requantizer.offset_first(windows.total)
            return requantizer.by_division(windows.total)

        return Formula(requantized, bands=(end_of_sixteens, end_of_eights))


class _Nchw(_Path, NchwPath):
    def requantize_unrolled(self, pooled: Any) -> Any:
        requantizer = Requantizer.of(self.layer)
        if self.layer.kernel == (3, 3) and self.layer.axes[1].stride == 2:
            return requantizer.offset_first(pooled)
        return requantizer.offset_last(pooled)


def _suits_assembly(layer: Layer) -> bool:
    counts_padding = layer.config.count_include_pad and layer.is_padded
    return (
        layer.channels_last
        and layer.op in ("max", "avg")
        and not layer.indices
        and not _counts_padding_alone(layer)
        and not (layer.dtype == "uint8" and counts_padding)
        and _assembly_takes_destination(layer)
    )


def _counts_padding_alone(layer: Layer) -> bool:
    """Whether padding counts, and is long enough to hold a whole window."""
    return (
        layer.config.count_include_pad
        and 0 not in layer.kernel
        and any(axis.kernel <= max(axis.before, axis.after) for axis in layer.axes)
    )


def _assembly_takes_destination(layer: Layer) -> bool:
    """Whether it has the input's quantization and the inferred shape, whatever its layout."""
    shape = layer.output_shape()
    if len(shape) == 4 and min(shape[1:3]) < 1:
        if all(size is None for size in layer.dst.shape):
            return True  # no such destination can be described, so none is compared
        _, height, width, _ = shape
        # Setting a width of 0 clears the library's shape, and the height is set after it.
        shape = (1, height, 1, 1) if width == 0 and height > 0 else ()
    return not layer.requantizes and not list(checks.shape_matches(layer, shape))
