"""An 8-bit output as a step function of the window's total.

Here, as in the vector loops, int8 is moved to 0..255: totals start at 0, and so do the codes.
"""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from qpool._descriptions.arguments import Array
from qpool._descriptions.arithmetic import Exact, Windows
from qpool._descriptions.geometry import Ints
from qpool._descriptions.plan import Plan
from qpool._descriptions.tensor import scales_of, value_range, zero_points_of
from qpool._kernels import CODES


class WindowSize(NamedTuple):
    """All that an output stage may depend on. What the plan's arithmetic ignores is left blank."""

    cells: int
    divisor: int
    shape: tuple[int, ...] = ()
    is_whole: bool = False


@dataclass(frozen=True)
class StepFunction:
    """A rising function from the totals `0..top` to codes."""

    thresholds: Ints  # for each code, the least total that gives it or more; top + 1 if none does
    top: int

    def at(self, totals: Ints) -> Ints:
        return np.searchsorted(self.thresholds, totals, side="right") - 1

    def corners(self) -> Ints:
        """Both sides of every step. Two rising functions that agree on these agree everywhere."""
        sides = np.concatenate([self.thresholds - 1, self.thresholds, [self.top]])
        return np.unique(np.clip(sides, 0, self.top))


def step_function(plan: Plan, size: WindowSize, channel: int) -> StepFunction | None:
    """The plan's output for such windows, or None if it ever falls as the total rises."""
    cells, divisor = size.cells, size.divisor
    low, high = plan.total_range(cells)
    lowest_code = value_range(plan.out_dtype)[0]
    if isinstance(plan.arithmetic, Exact):
        terms = 1 if plan.reduction == "max" else cells
        totals = _exact_thresholds(plan.arithmetic, terms, max(divisor, 1), lowest_code)
        shifted = [min(max(total - low, 0), high - low + 1) for total in totals]
        return StepFunction(np.array([0, *shifted], np.int64), high - low)
    windows = Windows(np.arange(low, high + 1), cells, divisor, channel, size.shape)
    outputs: Array = plan.apply_formula(windows)
    if (outputs[1:] < outputs[:-1]).any():
        return None
    codes = np.arange(lowest_code, lowest_code + CODES).astype(plan.out_dtype)
    return StepFunction(np.searchsorted(outputs, codes).astype(np.int64), high - low)


def _exact_thresholds(exact: Exact, terms: int, divisor: int, lowest_code: int) -> list[int]:
    """For each output but the lowest, the least total of stored integers that rounds to it."""
    step = Fraction(scales_of(exact.out_quant)[0]) * divisor / Fraction(scales_of(exact.quant)[0])
    numerator, denominator = step.numerator, 2 * step.denominator
    centre = terms * zero_points_of(exact.quant)[0]
    first = lowest_code + 1 - zero_points_of(exact.out_quant)[0]
    thresholds = []
    for level in range(first, first + CODES - 1):
        # The tie between level - 1 and level belongs to the even one.
        whole, rest = divmod((2 * level - 1) * numerator, denominator)
        takes_the_tie = rest == 0 and level % 2 == 0
        thresholds.append(centre + whole if takes_the_tie else centre + whole + 1)
    return thresholds
