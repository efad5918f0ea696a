"""NEReduceMean, which averages one axis after another, the outermost first."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from qpool.runtimes import (
    Arithmetic,
    CellFormula,
    Cells,
    Formula,
    KernelPath,
    Layer,
    Problems,
    Reduce,
    Runtime,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, fma, ties_even

from .float16 import drifting_sum

_BLOCK = 16  # elements of the last axis that the vector loop takes at once

# The vector loop, the scalar one after it, and the one that reduces the last axis itself.
Loop = Literal["body", "tail", "innermost"]


class Mean(KernelPath):
    """The first step goes to the output's quantization, and every step rounds and saturates."""

    def refusals(self) -> Problems:
        if self.layer.indices:
            yield from checks.indices_need_max(self.layer)

    def defects(self) -> Problems:
        layer, name = self.layer, self.runtime.name
        if layer.dtype == "float16":
            yield from drifting_sum(self.runtime, max(layer.kernel))
        if not layer.is_float and self._clips_early():
            first, *_, last = (layer.axes[number].name for number in self._reduced)
            yield defects.warning(
                "step-saturates",
                f"{name} clips the mean along the {first} to the output's range, before it "
                f"averages along the {last}",
                "Use a global average pool in place of the mean.",
            )

    def reductions(self) -> list[Reduce]:
        """One for each axis, unless the loop that runs depends on the place along the width."""
        layer = self.layer
        if layer.is_float or len(self._reduced) == 1 or self._depends_on_column():
            return []
        steps = []
        for number in self._reduced:
            kernel = tuple(size if at == number else 1 for at, size in enumerate(layer.kernel))
            config = replace(layer.config, op="avg", kernel=kernel, stride=None, keep_dims=True)
            if number == self._reduced[-1] and layer.is_global:
                config = replace(layer.config, op="avg")
            path = partial(_Step, self.runtime, whole=self, number=number)
            steps.append(Reduce(config, layer.dst.dtype, layer.dst.quant, path=path))
        return steps

    def arithmetic(self) -> Arithmetic:
        if len(self._reduced) == 1 and not self._depends_on_column():
            return self.formula(self._reduced[0])
        return CellFormula(self._of_cells, bands=self._bands)

    def formula(self, number: int) -> Formula:
        """The step along one axis."""
        return Formula(
            lambda w: self._averaged(w.total, number, self._loop(number, w.channel)), self._bands
        )

    @property
    def _reduced(self) -> list[int]:
        axes = enumerate(self.layer.axes)
        return [at for at, axis in axes if axis.kernel > 1 or self.layer.is_global] or [0]

    @property
    def _body_end(self) -> int:
        layer = self.layer
        return (layer.channels if layer.channels_last else layer.axes[-1].size) // _BLOCK * _BLOCK

    @property
    def _bands(self) -> tuple[int, ...]:
        return (self._body_end,) if self.layer.channels_last else ()

    def _loop(self, number: int, channel: int = 0, column: int = 0) -> Loop:
        if self.layer.channels_last:
            return "body" if channel < self._body_end else "tail"
        if number == len(self.layer.axes) - 1:
            return "innermost"
        return "body" if column < self._body_end else "tail"

    def _averaged(self, totals: Any, number: int, loop: Loop) -> Any:
        layer, is_first = self.layer, number == self._reduced[0]
        out_scale, out_zero_point = f32(layer.out_scale), f32(layer.out_zero_point)
        scale, zero_point = f32(layer.scale), f32(layer.zero_point)
        if not is_first:
            scale, zero_point = out_scale, out_zero_point
        factor = scale / (out_scale * f32(layer.kernel[number]))
        offset = out_zero_point - scale * zero_point / out_scale
        if loop == "body":
            return ties_even(f32(totals) * factor + offset)
        fused = fma(f32(totals), factor, offset)
        if loop == "tail":
            return ties_even(fused)
        return np.copysign(np.trunc(np.abs(fused) + f32(0.5)), fused)

    def _depends_on_column(self) -> bool:
        """Whether, with the channels first, the two loops along the width can differ."""
        layer, limits = self.layer, np.iinfo(self.layer.dtype)
        if layer.channels_last or self._body_end in (0, layer.axes[-1].size):
            return False
        for number in set(self._reduced) - {len(layer.axes) - 1}:
            size = layer.kernel[number]
            totals = np.arange(limits.min * size, limits.max * size + 1)
            body, tail = (self._averaged(totals, number, loop) for loop in ("body", "tail"))
            if (body != tail).any():
                return True
        return False

    def _of_cells(self, cells: Cells) -> Any:
        values, limits = cells.values.reshape(-1, *cells.shape), np.iinfo(self.layer.dtype)
        for number in self._reduced:
            totals = values.sum(axis=1 + number, keepdims=True)
            means = self._averaged(totals, number, self._loop(number, cells.channel))
            if not self.layer.channels_last:
                tail = np.s_[..., self._body_end :]
                loop = self._loop(number, column=self._body_end)
                means[tail] = self._averaged(totals[tail], number, loop)
            values = means.clip(limits.min, limits.max).astype(np.int64)
        return values.ravel()

    def _clips_early(self) -> bool:
        layer, limits = self.layer, np.iinfo(self.layer.dtype)
        first, *later = self._reduced
        if all(layer.kernel[number] == 1 for number in later):
            return False
        ends = np.array([limits.min, limits.max]) * layer.kernel[first]
        with np.errstate(all="ignore"):
            low, high = self._averaged(ends, first, "body")
        return bool(low < limits.min or high > limits.max)


class _Step(KernelPath):
    """The pass along one axis, as an average."""

    def __init__(self, runtime: Runtime, layer: Layer, whole: Mean, number: int) -> None:
        super().__init__(runtime, layer)
        self._formula = whole.formula(number)

    def arithmetic(self) -> Formula:
        return self._formula
