"""Reads a case's axes and windows. It shares nothing with qpool, which the cases are to check."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from corpus import Case

# The layouts, by the number of spatial axes.
CHANNELS_LAST = {1: "NWC", 2: "NHWC", 3: "NDHWC"}
CHANNELS_FIRST = {1: "NCW", 2: "NCHW", 3: "NCDHW"}


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def span_of(kernel: int, dilation: int) -> int:
    """The distance that a dilated window covers."""
    return (kernel - 1) * dilation + 1


def arrange(layout: str, batch: int, channels: int, sizes: Sequence[int]) -> list[int]:
    """A shape, in the order of `layout`."""
    return [batch, *sizes, channels] if layout.endswith("C") else [batch, channels, *sizes]


def is_integer(case: Case) -> bool:
    return np.dtype(case["dtype"]).kind in "iu"


def channels_last(case: Case) -> bool:
    return case["layout"].endswith("C")


def spatial_axes(case: Case) -> list[int]:
    return [axis for axis, letter in enumerate(case["layout"]) if letter not in "NC"]


def spatial(case: Case) -> list[int]:
    """The input's sizes along the pooled axes."""
    return [case["shape"][axis] for axis in spatial_axes(case)]


def window(case: Case) -> tuple[list[int], list[int], list[int]]:
    """Kernel, stride and dilation with the defaults filled in.

    For adaptive windows, the kernel is the most that one could hold: the whole input.
    """
    kernel = spatial(case) if case["kernel"] in ("global", "adaptive") else case["kernel"]
    return kernel, case["stride"] or kernel, case["dilation"] or [1] * len(kernel)


def has_empty_window(case: Case, result_shape: Sequence[int], before: Sequence[int]) -> bool:
    """Whether some window holds no input cell, given the leading padding of each axis."""
    if math.prod(result_shape) == 0:
        return False
    counts = [result_shape[axis] for axis in spatial_axes(case)]
    axes = zip(spatial(case), counts, before, *window(case), strict=True)
    for size, count, padding, kernel, stride, dilation in axes:
        for output in range(count):
            start = output * stride - padding
            if not any(0 <= start + tap * dilation < size for tap in range(kernel)):
                return True
    return False
