"""Tensors without their data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import (
    Array,
    T,
    as_dtype,
    as_float,
    as_instance,
    as_int,
    as_name,
    is_sequence,
)
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.floats import in_standard_floats

CHANNELS_LAST = ("NWC", "NHWC", "NDHWC")
CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW")
POOLED_LAYOUTS = CHANNELS_LAST + CHANNELS_FIRST
_LAYOUTS = (*POOLED_LAYOUTS, "NC")
INTEGER_DTYPES = ("uint8", "int8", "int16", "int32")
FLOAT_DTYPES = ("float16", "float32", "float64")
DTYPES = INTEGER_DTYPES + FLOAT_DTYPES


@dataclass(frozen=True, init=False, repr=False)
class QuantParams:
    """What stored integers stand for: `real = scale * (stored - zero_point)`.

    It is frozen and hashable, and each parameter is also an attribute. Per channel, `scale` and
    `zero_point` are both tuples. A value that cannot work, such as a scale of 0, is taken, and
    `validate` reports it.

    Parameters
    ----------
    scale : float or sequence of float
        The real size of one LSB. It is rounded to float32, as a model file would store it.
    zero_point : int or sequence of int, default 0
        The stored value that stands for real 0.
    axis : int, optional
        The tensor's channel axis, when there is a scale or a zero point for each channel. If only
        one of the two is a sequence, the other is repeated.

    Examples
    --------
    >>> qpool.dequantize([10, 13], qpool.QuantParams(0.5, zero_point=10)).tolist()
    [0.0, 1.5]
    >>> qpool.QuantParams([0.5, 0.25], axis=-1)
    QuantParams((0.5, 0.25), (0, 0), axis=-1)
    """

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None

    @in_standard_floats
    def __init__(
        self,
        scale: float | Sequence[float] | np.floating[Any] | Array,
        zero_point: int | Sequence[int] | np.integer[Any] | Array = 0,
        *,
        axis: int | None = None,
    ) -> None:
        with np.errstate(over="ignore", under="ignore"):
            scales = tuple(float(np.float32(as_float(s, "scale"))) for s in _entries(scale))
        zero_points = tuple(as_int(z, "zero_point") for z in _entries(zero_point))
        axis = None if axis is None else as_int(axis, "axis")
        is_per_channel = axis is not None and (is_sequence(scale) or is_sequence(zero_point))
        if is_per_channel:
            vars(self).update(
                scale=scales if is_sequence(scale) else scales * len(zero_points),
                zero_point=zero_points if is_sequence(zero_point) else zero_points * len(scales),
                axis=axis,
            )
        elif len(scales) == len(zero_points) == 1:
            vars(self).update(scale=scales[0], zero_point=zero_points[0], axis=None)
        else:
            raise InputValueError("per-channel parameters need an axis, such as axis=-1 for NHWC")

    @in_standard_floats
    def __repr__(self) -> str:
        # str() of a float32 is the shortest text that reads back as the same scale.
        scales = tuple(float(str(np.float32(scale))) for scale in scales_of(self))
        if self.axis is None:
            return f"QuantParams({scales[0]}, {self.zero_point})"
        return f"QuantParams({scales}, {self.zero_point}, axis={self.axis})"


@dataclass(frozen=True, init=False, repr=False)
class TensorInfo:
    """A tensor without its data. It is frozen and hashable.

    Each parameter is also an attribute.

    Parameters
    ----------
    shape : sequence of int or None
        The size of each axis, in the order of `layout`. None is a size that is not known.
    dtype : dtype_like
        A NumPy dtype or its name. Those of Arm Compute Library are taken too, such as "QASYMM8",
        "QASYMM8_SIGNED", "QSYMM16", "S32" and "F32".
    layout : {"NWC", "NHWC", "NDHWC", "NCW", "NCHW", "NCDHW", "NC"}, default "NHWC"
        The order of the axes: N is the batch, C the channels, and D, H and W are spatial. "NC" is
        the output of a global pool with `keep_dims=False`.
    quant : QuantParams, optional
        What its integers stand for. Without it they stand for themselves.

    Examples
    --------
    >>> src = qpool.TensorInfo((None, 7, 7, 64), "int8", quant=qpool.QuantParams(0.1, -128))
    >>> qpool.output_info(src, qpool.PoolConfig("avg", "global"))
    TensorInfo((None, 1, 1, 64), 'int8', 'NHWC', QuantParams(0.1, -128))
    """

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
    layout: str
    quant: QuantParams | None

    def __init__(
        self,
        shape: Sequence[int | None],
        dtype: DTypeLike,
        layout: str = "NHWC",
        quant: QuantParams | None = None,
    ) -> None:
        if not is_sequence(shape):
            raise InputTypeError(f"shape must be a tuple of integers, not {shape!r}")
        vars(self).update(
            shape=tuple([None if n is None else as_int(n, "each dimension") for n in shape]),
            dtype=as_dtype(dtype),
            layout=as_name(layout, _LAYOUTS, "layout"),
            quant=None if quant is None else as_instance(quant, QuantParams, "quant"),
        )

    def __repr__(self) -> str:
        quant = f", {self.quant!r}" if self.quant else ""
        return f"TensorInfo({self.shape}, {self.dtype.name!r}, {self.layout!r}{quant})"


def _entries(value: Any) -> Sequence[Any]:
    """The values of a sequence, or the one value that is not."""
    return tuple(value) if is_sequence(value) else (value,)


def _as_tuple(value: T | tuple[T, ...]) -> tuple[T, ...]:
    return value if isinstance(value, tuple) else (value,)


def scales_of(quant: QuantParams | None) -> tuple[float, ...]:
    """One scale per channel, or a single one. Unquantized values have scale 1."""
    return _as_tuple(quant.scale) if quant else (1.0,)


def zero_points_of(quant: QuantParams | None) -> tuple[int, ...]:
    """One zero point per channel, or a single one. Unquantized values have zero point 0."""
    return _as_tuple(quant.zero_point) if quant else (0,)


@lru_cache
def spatial_axes(layout: str) -> tuple[int, ...]:
    """The positions of the axes that are pooled: all but the batch and the channels."""
    return tuple(axis for axis, letter in enumerate(layout) if letter not in "NC")


@lru_cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which NumPy takes microseconds to spell out each time."""
    return dtype.name


@lru_cache
def value_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype."""
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)


def accumulators(dtype: np.dtype[Any], elements: int, *, is_max: bool) -> range:
    """Every maximum, or every sum, that a window of so many integers can have."""
    low, high = value_range(dtype)
    if is_max:
        return range(low, (high if elements else low) + 1)
    return range(low * elements, high * elements + 1)


def of_channel(quant: QuantParams | None, channel: int) -> tuple[float, int]:
    """One channel's scale and zero point."""
    scales, zero_points = scales_of(quant), zero_points_of(quant)
    return scales[channel % len(scales)], zero_points[channel % len(zero_points)]


def is_per_channel(*quants: QuantParams | None) -> bool:
    """Whether any of some quantizations has an axis."""
    return any(quant is not None and quant.axis is not None for quant in quants)


def with_other_sign(tensor: TensorInfo) -> TensorInfo:
    """The same real values in the signed dtype of an unsigned tensor's width, or the reverse."""
    dtype, quant = _other_sign(tensor.dtype), tensor.quant
    if quant:
        shift = value_range(dtype)[0] - value_range(tensor.dtype)[0]
        quant = QuantParams(quant.scale, np.add(quant.zero_point, shift).tolist(), axis=quant.axis)
    return TensorInfo(tensor.shape, dtype, tensor.layout, quant)


def flip_sign(values: Array) -> Array:
    """Stored values as `with_other_sign` describes them: uint16 as int16 is 32768 lower."""
    dtype = _other_sign(values.dtype)
    shift = value_range(dtype)[0] - value_range(values.dtype)[0]
    return (values.astype(np.int32) + shift).astype(dtype)


def _other_sign(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")


def layout_of_rank(rank: int, is_channels_last: bool) -> str | None:
    """The layout that has a rank, if qpool pools that rank."""
    layouts = CHANNELS_LAST if is_channels_last else CHANNELS_FIRST
    return next((layout for layout in layouts if len(layout) == rank), None)


def channels_last(x: Array, layout: str) -> Array:
    """A view of `x`, as [image, *position, channel]."""
    return np.moveaxis(x, 1, -1) if layout.startswith("NC") else x


def moved_to(tensor: TensorInfo, layout: str) -> TensorInfo:
    """The same tensor in another layout, which may add or drop a leading axis of size 1."""
    sizes = dict(zip(tensor.layout, tensor.shape, strict=True))
    shape = [sizes.get(letter, 1) for letter in layout]
    return TensorInfo(shape, tensor.dtype, layout, on_channels_of(layout, tensor.quant))


def on_channels_of(layout: str, quant: QuantParams | None) -> QuantParams | None:
    """The same parameters, with a per-channel one's axis where a layout has the channels."""
    if quant is None or quant.axis is None:
        return quant
    return QuantParams(quant.scale, quant.zero_point, axis=-1 if layout.endswith("C") else 1)


def along_axis(quant: QuantParams, rank: int) -> tuple[Array, Array]:
    """The scales and the zero points, shaped to broadcast against a tensor of this rank."""
    shape = [1] * rank
    if quant.axis is not None:
        shape[quant.axis] = -1
    return np.reshape(quant.scale, shape), np.reshape(quant.zero_point, shape)


def real_range(dtype: np.dtype[Any], quant: QuantParams | None) -> tuple[float, float]:
    """The least and the greatest real value that an integer tensor holds in its first channel."""
    (scale, zero_point), (low, high) = of_channel(quant, 0), value_range(dtype)
    return (low - zero_point) * scale, (high - zero_point) * scale
