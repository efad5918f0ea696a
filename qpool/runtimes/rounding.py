"""The steps that libraries' arithmetic is made of, for a runtime's `Formula`.

Each takes a number or an array. NumPy keeps float32 operands in float32, so after `f32`, each `*`,
`/` and `+` rounds as a C program's does.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qpool._core.arithmetic import Windows
from qpool._core.float_sums import mean_in_float32, sum_bounds
from qpool._core.floats import in_standard_floats
from qpool._core.geometry import ceil_div, trunc_div
from qpool._core.layer import Layer

__all__ = [
    "ceil_div",
    "divide_ties_away",
    "f32",
    "fixed_point",
    "float_sum_range",
    "fma",
    "mean_in_float32",
    "reciprocal",
    "shift_ties_away",
    "shift_ties_up",
    "sum_in_order",
    "ties_away",
    "ties_even",
    "trunc_div",
    "wrap",
]

_BITS_BELOW_A_TIE = 2**28 - 1  # are 0 in a float64 that lies halfway between two float32s


@in_standard_floats
def f32(values: ArrayLike) -> Any:
    """Round to float32.

    Parameters
    ----------
    values : array_like

    Examples
    --------
    >>> float(qpool.runtimes.rounding.f32(2**24 + 1))
    16777216.0
    """
    return np.asarray(values, np.float32)[()]


@in_standard_floats
def reciprocal(values: ArrayLike) -> Any:
    """Give `1 / values`, computed in float32.

    Parameters
    ----------
    values : array_like

    Examples
    --------
    >>> float(qpool.runtimes.rounding.reciprocal(3))
    0.3333333432674408
    """
    return f32(1) / f32(values)


@in_standard_floats
def fma(factor: ArrayLike, other_factor: ArrayLike, addend: ArrayLike) -> Any:
    """Give `factor * other_factor + addend` in float32, rounded once, as a fused multiply-add does.

    Parameters
    ----------
    factor, other_factor, addend : array_like
        Each is rounded to float32 first.

    Examples
    --------
    >>> from qpool.runtimes.rounding import f32, fma, reciprocal
    >>> float(f32(3) * reciprocal(3) - f32(1)), float(fma(3, reciprocal(3), -1))
    (0.0, 2.9802322387695312e-08)
    """
    product = np.multiply(f32(factor), f32(other_factor), dtype=np.float64)  # exact
    term = np.asarray(f32(addend), np.float64)
    total = np.asarray(product + term)
    rounded = f32(total)
    with np.errstate(invalid="ignore"):
        is_inexact = (total - product != term) | (total - term != product)
    if not np.count_nonzero(is_inexact):
        return rounded
    may_be_tie = ((total.view(np.int64) & _BITS_BELOW_A_TIE) == 0) & (rounded != total)
    if not may_be_tie.any():
        return rounded
    # Rounding to float64 and then to float32 could round twice the same way.
    product, term = np.broadcast_arrays(product, term)
    total[may_be_tie] = _sum_made_odd(product[may_be_tie], term[may_be_tie])
    return f32(total)


def _sum_made_odd(product: Any, term: Any) -> Any:
    """A float64 sum that is odd if it is inexact, which keeps it off float32's ties."""
    total = product + term
    term_kept = total - product  # the error comes from Knuth's two-sum
    error = (product - (total - term_kept)) + (term - term_kept)
    must_move = (np.abs(error) > 0) & (total.view(np.int64) % 2 == 0)
    return np.where(must_move, np.nextafter(total, np.copysign(np.inf, error)), total)


@in_standard_floats
def ties_even(values: ArrayLike) -> Any:
    """Round to the nearest whole number, with halves to the even one.

    The result is float64, in which adding a zero point is exact.

    Parameters
    ----------
    values : array_like

    Examples
    --------
    >>> qpool.runtimes.rounding.ties_even([-2.5, 1.5, 2.5]).tolist()
    [-2.0, 2.0, 2.0]
    """
    return np.rint(np.asarray(values, np.float64))


@in_standard_floats
def ties_away(values: ArrayLike) -> Any:
    """Round float32 values to the nearest whole number, with halves away from zero.

    The result is float64, in which adding a zero point is exact.

    Parameters
    ----------
    values : array_like

    Examples
    --------
    >>> qpool.runtimes.rounding.ties_away([-2.5, 1.5, 2.5]).tolist()
    [-3.0, 2.0, 3.0]
    """
    wide = np.asarray(values, np.float64)
    return np.trunc(wide + np.copysign(0.5, wide))


def divide_ties_away(values: Any, divisor: int) -> Any:
    """Divide whole numbers, to nearest, with halves away from zero.

    Parameters
    ----------
    values : int or array of int64
    divisor : int
        1 or more.

    Examples
    --------
    >>> qpool.runtimes.rounding.divide_ties_away(np.array([-10, 9, 10]), 4).tolist()
    [-3, 2, 3]
    """
    return np.sign(values) * ((np.abs(values) + divisor // 2) // divisor)


def shift_ties_up(values: Any, bits: int) -> Any:
    """Divide whole numbers by `2**bits`, to nearest, with halves toward +inf.

    Parameters
    ----------
    values : int or array of int64
    bits : int
        0 or more.

    Examples
    --------
    >>> qpool.runtimes.rounding.shift_ties_up(np.array([-10, 9, 10]), 2).tolist()
    [-2, 2, 3]
    """
    half = (1 << bits) // 2
    return (values + half) >> bits


def shift_ties_away(values: Any, bits: int) -> Any:
    """Divide whole numbers by `2**bits`, to nearest, with halves away from zero.

    Parameters
    ----------
    values : int or array of int64
    bits : int
        0 or more.

    Examples
    --------
    >>> qpool.runtimes.rounding.shift_ties_away(np.array([-10, 9, 10]), 2).tolist()
    [-3, 2, 3]
    """
    return np.sign(values) * shift_ties_up(np.abs(values), bits)


def wrap(values: ArrayLike, dtype: DTypeLike = np.int32) -> Any:
    """Keep the low bits of whole numbers, as an accumulator that overflows does.

    The result is int64.

    Parameters
    ----------
    values : array_like
    dtype : dtype_like, default int32
        The accumulator's.

    Examples
    --------
    >>> qpool.runtimes.rounding.wrap([127, 184], "int8").tolist()
    [127, -72]
    """
    return np.asarray(values).astype(np.int64, copy=False).astype(dtype).astype(np.int64)


@in_standard_floats
def fixed_point(ratio: float) -> tuple[int, int]:
    """Write a ratio as `multiplier * 2 ** (exponent - 31)`, as integer kernels hold their scales.

    It returns `(multiplier, exponent)`. The multiplier lies in `[2**30, 2**31)`, and is rounded to
    nearest with halves up.

    Parameters
    ----------
    ratio : float
        Positive and finite.

    Examples
    --------
    >>> qpool.runtimes.rounding.fixed_point(0.25) == (2**30, -1)
    True
    """
    fraction, exponent = math.frexp(ratio)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    return (2**30, exponent + 1) if multiplier == 2**31 else (multiplier, exponent)


@in_standard_floats
def sum_in_order(terms: ArrayLike) -> Any:
    """Add along the last axis in float32, from first to last. NumPy's own `sum` uses another order.

    Parameters
    ----------
    terms : array_like

    Examples
    --------
    >>> qpool.runtimes.rounding.sum_in_order([[2**24, 1, 1], [1, 1, 2**24]]).tolist()
    [16777216.0, 16777218.0]
    """
    if isinstance(terms, np.ndarray) and terms.dtype == object:  # qpool is tracing the additions
        return np.add.reduce(terms, axis=-1, initial=0)
    floats = np.asarray(terms, np.float32)
    if floats.shape[-1] ** 2 > floats.size > 0:  # a few long rows, too slow for a Python loop
        return floats.cumsum(axis=-1, dtype=np.float32)[..., -1]
    total = np.zeros(floats.shape[:-1], np.float32)
    for column in np.moveaxis(floats, -1, 0):
        total += column
    return total


def float_sum_range(layer: Layer, windows: Windows, *, extra_roundings: int = 0) -> tuple[Any, Any]:
    """Bound the float32 sum of `(x - zero_point) * scale` over a window, in any order of addition.

    It returns the lower and the upper bound for each sum, as float32. Every later step of an
    average keeps order, so taking both through those steps gives a `CellFormula` its `bounds`.

    Parameters
    ----------
    layer : Layer
        Gives the input's dtype and quantization.
    windows : Windows
        The sums, and the number of elements.
    extra_roundings : int, default 0
        How many more times each term is rounded, as when it is weighed before it is added.

    Examples
    --------
    >>> from qpool.runtimes import Layer, Windows, rounding
    >>> src = qpool.TensorInfo((1, 2, 2, 1), "uint8", quant=qpool.QuantParams(0.1))
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2))
    >>> [low], [high] = rounding.float_sum_range(layer, Windows(np.array([10]), 4, 4, 0))
    >>> bool(0.99999 < low < 1 < high < 1.00001)
    True
    """
    return sum_bounds(layer.dtype, layer.scale, layer.zero_point, windows, extra_roundings)
