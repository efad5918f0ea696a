"""Between real values and their quantized integers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import Array, as_array, as_dtype, as_instance, as_real_array
from qpool._core.checks import require_sound_quant
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.tensor import FLOAT_DTYPES, INTEGER_DTYPES, QuantParams, dtype_name
from qpool._dispatch.conversions import converted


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
    if dtype_name(dtype) not in INTEGER_DTYPES:
        raise InputValueError(
            f"cannot quantize to {dtype}: choose from {', '.join(INTEGER_DTYPES)}"
        )
    if x.dtype.kind not in "fiu":
        raise InputTypeError(f"x must hold real numbers, not {x.dtype}")
    _check_axis(quant, x.shape)
    return converted(x, quant, dtype)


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
    if dtype_name(dtype) not in FLOAT_DTYPES:
        raise InputValueError(
            f"cannot dequantize to {dtype}: choose from {', '.join(FLOAT_DTYPES)}"
        )
    if q.dtype.kind not in "iu":
        raise InputTypeError(f"q must hold integers, not {q.dtype}")
    _check_axis(quant, q.shape)
    return converted(q, quant, dtype)


def _check_axis(quant: QuantParams, shape: tuple[int, ...]) -> None:
    axis = as_instance(quant, QuantParams, "quant").axis
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise InputValueError(f"quant has axis {axis}, and the tensor's shape is {shape}")


def broadcast_zero_points(
    quant: QuantParams, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Array:
    """The checked zero points, shaped to broadcast against a tensor."""
    _check_axis(quant, shape)
    sizes = [1] * len(shape)
    if quant.axis is not None:
        sizes[quant.axis] = shape[quant.axis]
    require_sound_quant(quant, dtype, channels=math.prod(sizes))
    return np.array(quant.zero_point, np.float64).reshape(sizes)
