"""Between real values and their quantized integers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpool._descriptions.arguments import Array, as_array, as_dtype, as_instance
from qpool._descriptions.checks import quant_faults
from qpool._descriptions.errors import InputTypeError, InputValueError
from qpool._descriptions.status import Status
from qpool._descriptions.tensor import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    QuantParams,
    TensorInfo,
    value_range,
)


def quantize(x: Any, quant: QuantParams, dtype: DTypeLike) -> Array:
    """`x / scale` rounded once with ties to even, plus the zero point, saturated to `dtype`."""
    x, dtype = as_array(x), as_dtype(dtype)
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
        if dtype.itemsize == 4:
            # A quotient this large can round onto a half. The remainder is exact, and decides.
            doubtful = np.abs(quotient - levels) == 0.5
            scales = np.broadcast_to(scale, x.shape)[doubtful]
            side = np.sign(2 * np.fmod(np.abs(x[doubtful], dtype=np.float64), scales) - scales)
            levels[doubtful] = np.rint(quotient[doubtful] + 0.25 * side * np.sign(x[doubtful]))
    levels += zero_point
    return np.asarray(np.clip(levels, *value_range(dtype), out=levels), dtype)


def dequantize(q: Any, quant: QuantParams, *, dtype: DTypeLike = "float32") -> Array:
    """`scale * (q - zero_point)`, computed in float64."""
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
    as_last = QuantParams(quant.scale, quant.zero_point, axis=-1)
    faults = tuple(
        quant_faults(TensorInfo((1, channels), dtype, "NC", as_last), "tensor", channels)
    )
    Status(faults, not faults).raise_if_invalid()
    sizes = () if axis is None else (channels, *[1] * (len(shape) - 1 - axis % len(shape)))
    return np.reshape(quant.scale, sizes), np.array(quant.zero_point, np.float64).reshape(sizes)
