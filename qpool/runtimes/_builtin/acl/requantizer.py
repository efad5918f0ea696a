"""How Arm Compute Library moves a value to the output's scale and zero point."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from qpool.runtimes import Formula, Layer, Windows
from qpool.runtimes.rounding import f32, reciprocal, ties_away, ties_even


class Requantizer(NamedTuple):
    """`value / step + offset`, in the three ways that the library rounds it."""

    step: Any
    offset: float

    @classmethod
    def of(cls, layer: Layer, divisor: int = 1) -> Requantizer:
        """For a window's sum. The input's zero point is truncated to whole output LSBs."""
        with np.errstate(all="ignore"):
            ratio = f32(layer.out_scale) / f32(layer.scale)
            offset = layer.out_zero_point - float(np.trunc(f32(layer.zero_point) / ratio))
            return cls(ratio / reciprocal(divisor), offset)

    def offset_last(self, values: Any) -> Any:
        return ties_even(f32(values) * reciprocal(self.step)) + self.offset

    def offset_first(self, values: Any) -> Any:
        return ties_even(f32(values) * reciprocal(self.step) + f32(self.offset))

    def by_division(self, values: Any) -> Any:
        return ties_away(f32(values) / self.step) + self.offset


def by_channel_blocks(layer: Layer) -> Formula:
    """Requantizes 16 channels at a time, then for a max 8 more, and then one at a time."""
    end_of_sixteens = layer.channels - layer.channels % 16
    end_of_eights = layer.channels - layer.channels % 8

    def requantized(windows: Windows) -> Any:
        requantizer = Requantizer.of(layer, windows.divisor)
        if windows.channel < end_of_sixteens:
            return requantizer.offset_last(windows.total)
        if windows.channel < end_of_eights and layer.op == "max":
            return requantizer.offset_first(windows.total)
        return requantizer.by_division(windows.total)

    never_falls = layer.scale > 0 and layer.out_scale > 0
    return Formula(requantized, bands=(end_of_sixteens, end_of_eights), never_falls=never_falls)


def stored_offset(layer: Layer) -> float:
    """The input's zero point, in whole output LSBs."""
    return layer.out_zero_point - Requantizer.of(layer).offset
