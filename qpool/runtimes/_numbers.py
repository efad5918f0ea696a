"""The steps that runtimes' formulas are made of. NumPy keeps float32 operands in float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from qpool._descriptions.arguments import Array

# Up to here, float32 holds every integer, so the order of a sum cannot matter.
FLOAT32_INTEGERS = 2**24


def f32(value: Any) -> Any:
    return np.asarray(value, np.float32)[()]


def inverse(value: Any) -> Any:
    return f32(1) / f32(value)


def ties_even(values: Any) -> Any:
    """Like `ties_away`, this returns float64, in which adding a zero point is exact."""
    return np.rint(np.asarray(values, np.float64))


def ties_away(values: Any) -> Any:
    values = np.asarray(values, np.float64)
    return np.trunc(values + np.copysign(0.5, values))


def wrapped(values: Any, dtype: Any = np.int32) -> Array:
    """The low bits of whole numbers, read as `dtype`."""
    return np.asarray(values).astype(np.int64).astype(dtype).astype(np.int64)
