"""The output stages of the vector loops, as data. `_native/stages.h` has a struct for each.

A stage turns a window's sum into an output. The 8-bit stages give *codes*, which run from 0 to
255 whether the dtype is uint8 or int8; their totals are sums of codes, and so start at 0. For
those that are fitted, `_native/steps.pyx` repeats the loop's arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qpool._core.arguments import Array


@dataclass(frozen=True)
class IdentityStage:
    """output = total, for a max that keeps its quantization."""

    kind: ClassVar[str] = "identity"


@dataclass(frozen=True)
class DivideStage:
    """output = total / divisor, for floats, int16 and int32."""

    kind: ClassVar[str] = "divide"
    divisor: int
    in_float32: bool = False  # as `mean_in_float32` does it, for int32 alone


@dataclass(frozen=True)
class MultiplyHighStage:
    """code = ((total + bias) * multiplier) >> 16, in 16-bit lanes."""

    kind: ClassVar[str] = "multiply-high"
    bias: int
    multiplier: int


@dataclass(frozen=True)
class MultiplyHighEvenStage:
    """As `MultiplyHighStage`, with 1 more bias where a first quotient is odd: ties go to even."""

    kind: ClassVar[str] = "multiply-high-even"
    bias: int
    multiplier: int
    parity_bias: int


@dataclass(frozen=True)
class FixedLineStage:
    """code = (t * whole + ((t * fraction) >> 16) + bias) % 2**16 >> 8, in 16-bit lanes.

    There t = clamp(total, lowest, highest) + offset. The slope has 24 bits of fraction, and the
    bias only 8: the offset supplies the rest.
    """

    kind: ClassVar[str] = "fixed-line"
    whole: int
    fraction: int
    offset: int
    bias: int
    lowest: int
    highest: int


@dataclass(frozen=True)
class FloatLineStage:
    """code = nearest_even((total - centre) * slope + bias) + zero_point, in float32."""

    kind: ClassVar[str] = "float-line"
    centre: np.float32
    slope: np.float32
    bias: np.float32
    zero_point: int


@dataclass(frozen=True)
class DoubleLineStage:
    """code = nearest_even((total - centre) * numerator / denominator + bias) + zero_point.

    It is computed in float64.
    """

    kind: ClassVar[str] = "double-line"
    centre: float
    numerator: float
    denominator: float
    bias: float
    zero_point: int


@dataclass(frozen=True)
class LookupStage:
    """code = codes[bands[channel], total]. Both arrays are uint8."""

    kind: ClassVar[str] = "lookup"
    codes: Array
    bands: Array


@dataclass(frozen=True)
class ThresholdStage:
    """code = the last one for which thresholds[bands[channel], code] <= total, in float64."""

    kind: ClassVar[str] = "threshold"
    thresholds: Array
    bands: Array


@dataclass(frozen=True)
class OrderedStage:
    """A plan's `OrderedSum` for one size of window, with every step in float32.

    total = sum((x - zero_point) * scale * weight * fused_weight), with the last product fused;
    output = round(total / divisor / out_scale + out_zero_point) + last_zero_point.
    """

    kind: ClassVar[str] = "ordered"
    zero_point: int
    scale: np.float32
    weight: np.float32
    divisor: np.float32
    out_scale: np.float32
    out_zero_point: np.float32
    fused_weight: np.float32
    last_zero_point: int
    half: np.float32  # what `ties_away` adds before it truncates
    divisor_is_reciprocal: bool  # to multiply by
    scale_is_reciprocal: bool
    ties_away: bool


FittedStage = (
    MultiplyHighStage | MultiplyHighEvenStage | FixedLineStage | FloatLineStage | DoubleLineStage
)
Stage = IdentityStage | DivideStage | FittedStage | LookupStage | ThresholdStage | OrderedStage
