"""Between real values and their quantized integers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpool._descriptions.arguments import Array, as_array, as_dtype, as_instance, as_real_array
from qpool._descriptions.checks import quant_faults
from qpool._descriptions.errors import InputTypeError, InputValueError
from qpool._descriptions.floats import in_standard_floats
from qpool._descriptions.status import Status, ValidationError
from qpool._descriptions.tensor import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    QuantParams,
    TensorInfo,
    value_range,
)


@in_standard_floats
def quantize(x: Any, quant: QuantParams, dtype: DTypeLike) -> Array:
    """Turn real values into the integers that stand for them.

    `x / scale` is rounded once, with ties to even. Then the zero point is added, and the result
    saturates at the limits of `dtype`.

    Parameters
    ----------
    x : array_like
        Real values of any shape, bfloat16 too. Infinities saturate, and NaN is refused.
    quant : QuantParams
        The scale and zero point, for the whole array or along one axis.
    dtype : {"uint8", "int8", "int16", "int32"}
        The result's dtype.

    Returns
    -------
    ndarray
        Of the shape of `x`.

    Examples
    --------
    >>> qpool.quantize([0.0, 0.25, 0.75, 500.0], qpool.QuantParams(0.5, 10), "uint8").tolist()
    [10, 10, 12, 255]
    """
    x, dtype = as_real_array(x), as_dtype(dtype)
    if dtype.name not in INTEGER_DTYPES:
        raise InputValueError(
            f"cannot quantize to {dtype}: choose from {', '.join(INTEGER_DTYPES)}"
        )
    if x.dtype.kind not in "fiu":
        raise InputTypeError(f"x must hold real numbers, not {x.dtype}")
    scale, zero_point = broadcast_parameters(quant, x.shape, dtype)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        quotient = np.asarray(np.divide(x, scale, dtype=np.float64))
        levels = np.asarray(np.rint(quotient))
        if np.isnan(levels).any():
            raise InputValueError("x holds NaN, which no integer stands for")
        if dtype == np.int32:
            _settle_halves(x, scale, quotient, levels)
    levels += zero_point
    return np.asarray(np.clip(levels, *value_range(dtype), out=levels), dtype)


def _settle_halves(x: Array, scale: Array, quotient: Array, levels: Array) -> None:
    """Mend the `levels` whose quotient is a half only because the division rounded it.

    That takes a quotient in the range of int32. The division's remainder is exact, and decides.
    """
    on_half = np.abs(quotient - levels) == 0.5
    values = x[on_half]
    scales = np.broadcast_to(scale, x.shape)[on_half]
    remainders = np.fmod(np.abs(values, dtype=np.float64), scales)
    # +1 where the true quotient is above the half, -1 where it is below, and 0 on a true tie.
    side = np.sign(2 * remainders - scales) * np.sign(values)
    levels[on_half] = np.rint(quotient[on_half] + side / 4)  # a quarter tips it, and no further


@in_standard_floats
def dequantize(q: Any, quant: QuantParams, *, dtype: DTypeLike = "float32") -> Array:
    """Turn stored integers into the real values that they stand for.

    `scale * (q - zero_point)` is computed in float64, and then rounded to `dtype`.

    Parameters
    ----------
    q : array_like
        Integers of any shape.
    quant : QuantParams
        The scale and zero point, for the whole array or along one axis.
    dtype : {"float16", "float32", "float64"}, default "float32"
        The result's dtype.

    Returns
    -------
    ndarray
        Of the shape of `q`.

    Examples
    --------
    >>> qpool.dequantize(np.array([0, 10, 13], np.uint8), qpool.QuantParams(0.5, 10)).tolist()
    [-5.0, 0.0, 1.5]
    """
    q, dtype = as_array(q, "q"), as_dtype(dtype)
    if dtype.name not in FLOAT_DTYPES:
        raise InputValueError(
            f"cannot dequantize to {dtype}: choose from {', '.join(FLOAT_DTYPES)}"
        )
    if q.dtype.kind not in "iu":
        raise InputTypeError(f"q must hold integers, not {q.dtype}")
    scale, zero_point = broadcast_parameters(quant, q.shape, q.dtype)
    with np.errstate(over="ignore", under="ignore"):
        return np.asarray(np.subtract(q, zero_point, dtype=np.float64) * scale, dtype)


def broadcast_parameters(
    quant: QuantParams, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    """The checked scales and zero points, shaped to broadcast against a tensor."""
    axis = as_instance(quant, QuantParams, "quant").axis
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise InputValueError(f"quant has axis {axis}, and the tensor's shape is {shape}")
    channels = 1 if axis is None else shape[axis]
    # The checks want a layout, so they get a stand-in with the same channels and dtype.
    along_last = QuantParams(quant.scale, quant.zero_point, axis=-1)
    stand_in = TensorInfo((1, channels), dtype, "NC", along_last)
    if faults := tuple(quant_faults(stand_in, "tensor", channels)):
        raise ValidationError(Status(faults, accepted=False))
    scale, zero_point = np.array(quant.scale), np.array(quant.zero_point, np.float64)
    if axis is None:
        return scale, zero_point
    sizes = [1] * len(shape)
    sizes[axis] = channels
    return scale.reshape(sizes), zero_point.reshape(sizes)
