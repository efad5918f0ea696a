"""Versions 25.02 and 52.6, which run most NHWC layers on assembly kernels."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Literal

from qpool.runtimes import Formula, KernelPath, Layer, Problems, Windows, checks, defects
from qpool.runtimes.rounding import reciprocal, shift_ties_up

from .common import AclPath, AclRuntime, NchwPath
from .float16 import drifting_sum, nan_for_zeros
from .pool3d import Pool3d
from .requantizer import Requantizer, by_channel_blocks

# The assembly path's multipliers for 1 / n, in [2**30, 2**31). Other sizes take float32's 1 / n.
_MULTIPLIERS = {3: 0x55555556, 5: 0x66666666, 6: 0x55555556, 7: 0x49249249, 9: 0x71C71C72}


class Acl2502(AclRuntime):
    name = "acl-25.02"
    version = "Arm Compute Library 25.02"
    dtypes = ("uint8", "int8", "float16", "float32")
    pool_layouts = ("NHWC", "NCHW", "NDHWC")

    def pool_path(self, layer: Layer) -> KernelPath:
        if len(layer.axes) == 3:
            return Pool3d(self, layer)
        if self._suits_assembly(layer):
            return self.assembly_path(layer)
        return _Nhwc(self, layer) if layer.channels_last else _Nchw(self, layer)

    def assembly_path(self, layer: Layer) -> KernelPath:
        return Assembly(self, layer)

    def assembly_takes_quantization(self, layer: Layer) -> bool:
        counts_padding = layer.config.count_include_pad and layer.is_padded
        return not (layer.requantizes or (layer.dtype == "uint8" and counts_padding))

    def assembly_takes_empty_output(self, layer: Layer) -> bool:
        """Whether it lets an output size below 1 through, when no output is described."""
        return True

    def destination_faults(self, layer: Layer) -> Problems:
        return () if self._suits_assembly(layer) else checks.destination_matches(layer)

    def _suits_assembly(self, layer: Layer) -> bool:
        """It compares the output's shape with the inferred one, and never its layout."""
        is_plain = layer.src.layout == "NHWC" and layer.config.op in ("max", "avg")
        if not is_plain or layer.indices or _counts_padding_alone(layer):
            return False
        shape = layer.output_shape()
        if len(shape) == 4 and min(shape[1:3]) < 1:
            if all(size is None for size in layer.dst.shape):  # no such output can be described
                undescribed = replace(layer, dst=replace(layer.dst, quant=layer.src.quant))
                return self._takes_values(undescribed) and self.assembly_takes_empty_output(layer)
            _, height, width, _ = shape
            # Setting a width of 0 clears the library's shape, and the height is set after it.
            shape = (1, height, 1, 1) if width == 0 and height > 0 else ()
        return self._takes_values(layer) and not list(checks.shape_matches(layer, shape))

    def _takes_values(self, layer: Layer) -> bool:
        return layer.is_float or self.assembly_takes_quantization(layer)


class Acl526(Acl2502):
    version = "Arm Compute Library 52.6.0"

    def assembly_takes_empty_output(self, layer: Layer) -> bool:
        height, width = (axis.count for axis in layer.axes)
        are_negative = max(height, width) < 0
        return min(height, width) == 0 or height == 0 or (are_negative and layer.batch > 1)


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
        layer = self.layer
        if layer.op == "rms" and layer.channels_last:
            yield nan_for_zeros(self.runtime)
        elif layer.op != "max":
            yield from drifting_sum(self.runtime, layer.kernel_cells)


class Assembly(_Path):
    """NHWC with one quantization on both sides. An average is all in integers."""

    # For 1x1 windows, which it copies wherever they lie, and for tiles of 2x2 outputs.
    has_special_kernels = True

    def refusals(self) -> Problems:
        return ()  # validate() accepts these layers outright

    def defects(self) -> Problems:
        return list(self._unchecked_faults()) or super().defects()

    def _unchecked_faults(self) -> Problems:
        layer = self.layer
        copies = self.has_special_kernels and layer.kernel_cells == 1
        yield from checks.at_least_one(layer, "kernel", "stride")
        yield from checks.outputs_at_least(layer, 1)
        for axis in layer.axes:
            if not axis.is_well_formed:
                continue
            last_start = axis.last_start - (self._runs_tiles and axis.count % 2 == 0)
            if axis.count > 0 and last_start > axis.size:
                what = f"a window that starts past the end of the {axis.name}"
                hint = "Turn ceil_mode off, or pad less at the end. Either drops that output."
                yield defects.crash(self.runtime, what, hint)
            elif axis.before > axis.kernel + self._runs_tiles or (copies and not axis.cells.all()):
                outcome = f"{self.runtime.name} returns other elements' values there"
                yield checks.empty_window(axis, outcome)

    @property
    def _runs_tiles(self) -> bool:
        layer = self.layer
        side = 2 if layer.op == "max" else 3 if layer.is_float else None
        is_dense = all(axis.kernel == side and axis.stride == 1 for axis in layer.axes)
        return self.has_special_kernels and is_dense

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
        is_half_max = layer.dtype == "float16" and layer.op == "max"
        return "zero" if is_half_max and self._runs_tiles else "skip"

    def formula(self) -> Formula:
        return Formula(self._average, never_falls=True)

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
    def formula(self) -> Formula:
        return by_channel_blocks(self.layer)


class _Nchw(_Path, NchwPath):
    def requantize_unrolled(self, pooled: Any) -> Any:
        requantizer = Requantizer.of(self.layer)
        if self.layer.kernel == (3, 3) and self.layer.axes[1].stride == 2:
            return requantizer.offset_first(pooled)
        return requantizer.offset_last(pooled)


def _counts_padding_alone(layer: Layer) -> bool:
    """Whether padding counts, and is long enough to hold a whole window."""
    return (
        layer.config.count_include_pad
        and 0 not in layer.kernel
        and any(axis.kernel <= max(axis.before, axis.after) for axis in layer.axes)
    )
