"""The input grows by elements of one value, and is then pooled with no padding."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from qpool._core.arguments import Array
from qpool._core.geometry import Axis
from qpool._core.tensor import TensorInfo, scales_of, value_range, zero_points_of


@dataclass(frozen=True)
class Padding:
    """Adds elements to both ends of each spatial axis of `src`."""

    src: TensorInfo
    widths: tuple[tuple[int, int], ...]  # (before, after) along each spatial axis
    value: float  # real

    @property
    def stored_values(self) -> Array:
        """The value as the input stores it: one for each channel, or a single one."""
        dtype, quant = self.src.dtype, self.src.quant
        if dtype.kind == "f":
            with np.errstate(over="ignore", under="ignore"):
                return np.array([self.value]).astype(dtype)
        low, high = value_range(dtype)
        if math.isinf(self.value):
            return np.array([low if self.value < 0 else high], dtype)
        stored = [
            round(Fraction(self.value) / Fraction(scale)) + zero_point
            for scale, zero_point in zip(scales_of(quant), zero_points_of(quant), strict=True)
        ]
        return np.array([min(max(value, low), high) for value in stored], dtype)

    @property
    def dst(self) -> TensorInfo:
        src = self.src
        shape = [
            None if size is None else size + before + after
            for size, (before, after) in zip(src.shape, self.widths_of_all_axes, strict=True)
        ]
        return TensorInfo(shape, src.dtype, src.layout, src.quant)

    def run(self, x: Array) -> Array:
        widths = list(zip(x.shape, self.widths_of_all_axes, strict=True))
        padded = np.empty([before + size + after for size, (before, after) in widths], x.dtype)
        np.moveaxis(padded, self.src.layout.index("C"), -1)[...] = self.stored_values
        padded[tuple(slice(before, before + size) for size, (before, _) in widths)] = x
        return padded

    def on_its_input(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        """Windows that were placed on the step's output, with its elements as their padding."""
        return tuple(
            replace(
                axis,
                size=axis.size - before - after,
                before=axis.before + before,
                after=axis.after + after,
            )
            for axis, (before, after) in zip(axes, self.widths, strict=True)
        )

    @property
    def widths_of_all_axes(self) -> list[tuple[int, int]]:
        spatial = iter(self.widths)
        return [(0, 0) if letter in "NC" else next(spatial) for letter in self.src.layout]
