"""The one error bound for float32 sums of dequantized integers, and a float32 mean of int32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.arithmetic import Windows
from qpool._core.floats import in_standard_floats
from qpool._core.tensor import value_range

ROUNDOFF = 2.0**-24  # the relative error of one operation
_EXACT_INTEGERS = 2**24  # float32 holds every integer up to this
_UNDERFLOW_ERROR = 2.0**-126  # of a term, even if subnormals are flushed
# The bound holds while nothing overflows, and its higher-order terms fit in the margin.
_SAFE_MAGNITUDE, _SAFE_ELEMENTS, _MARGIN = 1e38, 2**20, 1.1


def sum_bounds(
    dtype: np.dtype[Any], scale: float, zero_point: int, windows: Windows, extra_roundings: int = 0
) -> tuple[Array, Array]:
    """Bound the float32 sum of `(x - zero_point) * scale` over each window, in any order."""
    elements, (lowest, highest) = windows.cells, value_range(dtype)
    below, above = zero_point - lowest, highest - zero_point
    largest = max(below, above)
    if elements * largest * scale >= _SAFE_MAGNITUDE or elements > _SAFE_ELEMENTS:
        unbounded = np.full(windows.total.shape, np.inf, np.float32)
        return -unbounded, unbounded
    centred = windows.total - elements * zero_point
    real = centred * scale
    numerator, _ = scale.as_integer_ratio()
    odd_part = numerator // (numerator & -numerator or 1)
    if not extra_roundings and odd_part * elements * largest <= _EXACT_INTEGERS:
        return (real.astype(np.float32),) * 2  # every partial sum is a float32
    # The sum of the terms' magnitudes, which terms of both signs make larger than the sum.
    sizes = np.minimum(centred + 2 * elements * below, 2 * elements * above - centred)
    sizes = np.minimum(sizes, elements * largest)
    # In any order, the k-th smallest partial sum has at most k + 1 terms.
    additions = np.minimum(elements - 1, elements + 0.5 - sizes / (2 * largest))
    roundings = additions + 2 + extra_roundings  # each term is rounded, and so is the bound
    error = _MARGIN * ROUNDOFF * scale * roundings * sizes + elements * _UNDERFLOW_ERROR
    return (real - error).astype(np.float32), (real + error).astype(np.float32)


def is_power_of_two(factor: float) -> bool:
    """Whether scaling by a factor rounds nothing."""
    return math.frexp(factor)[0] == 0.5


@in_standard_floats
def mean_in_float32(windows: Windows) -> Any:
    """Average as x86 vector code does: add in int32, and multiply by a float32 reciprocal.

    The sum wraps, ties go to even, and a mean of 2**31 becomes -2**31. `Formula(mean_in_float32)`
    runs on the vector loops even for int32, which has too many sums to fit a formula to.

    Parameters
    ----------
    windows : Windows
        The sums, and their divisor.

    Examples
    --------
    >>> from qpool.runtimes import Windows, rounding
    >>> rounding.mean_in_float32(Windows(np.array([10, 2**26 + 4]), 4, 4, 0)).tolist()
    [2.0, 16777216.0]
    """
    reciprocal = np.float32(1) / np.float32(max(windows.divisor, 1))
    wrapped = np.asarray(windows.total).astype(np.int64, copy=False).astype(np.int32)
    mean = np.rint(wrapped.astype(np.float32) * reciprocal, dtype=np.float64)
    return np.where(mean == 2**31, -mean, mean)
