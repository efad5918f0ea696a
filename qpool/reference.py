"""Pooling in float64 and plain NumPy, short enough to check by eye."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from typing import Any

import numpy as np

from qpool._core.arguments import Array, as_instance, as_name, as_real_array
from qpool._core.checks import mean_faults, option_faults, quant_faults, structure_faults
from qpool._core.config import PoolConfig, activation_bounds
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.geometry import Axis, requested_axes
from qpool._core.status import Status, ValidationError
from qpool._core.tensor import (
    POOLED_LAYOUTS,
    QuantParams,
    TensorInfo,
    scales_of,
    spatial_axes,
    zero_points_of,
)

__all__ = ["pool"]


@in_standard_floats
def pool(
    x: Any, config: PoolConfig, *, layout: str = "NHWC", quant: QuantParams | None = None
) -> Array:
    """Pool real values in float64, with the windows and divisors of the runtime "exact".

    It shares no arithmetic with the kernels, so it serves to check them.

    Parameters
    ----------
    x : array_like
        Real values, or with `quant` stored integers, with their axes in the order of `layout`.
    config : PoolConfig
        The operation and its window.
    layout : {"NWC", "NHWC", "NDHWC", "NCW", "NCHW", "NCDHW"}, default "NHWC"
        The order of the axes: N is the batch, C the channels, and D, H and W are pooled.
    quant : QuantParams, optional
        The scale and the zero point with which `x` is dequantized first.

    Returns
    -------
    ndarray of float64
        The output, in the input's layout.

    Examples
    --------
    >>> x = np.array([2, 3, 2, 3]).reshape(1, 2, 2, 1)
    >>> qpool.reference.pool(x, qpool.PoolConfig("avg", 2)).item()
    2.5
    """
    x, layout = as_real_array(x), as_name(layout, POOLED_LAYOUTS, "layout")
    axes = _placed_axes(x, as_instance(config, PoolConfig, "config"), layout)
    if quant is not None:
        x = _dequantized(x, TensorInfo(x.shape, x.dtype, layout, quant))
    if config.pad_value is not None:
        sides = {position: (axis.before, axis.after) for position, axis in axes.items()}
        widths = [sides.get(position, (0, 0)) for position in range(x.ndim)]
        padded = np.pad(x.astype(np.float64), widths, constant_values=config.pad_value)
        return pool(padded, replace(config, padding=0, pad_value=None), layout=layout)
    return pool_along(x, axes, config)


def _dequantized(x: Array, src: TensorInfo) -> Array:
    axis = src.layout.index("C")
    if faults := tuple(quant_faults(src, "input", x.shape[axis])):
        raise ValidationError(Status(faults, accepted=False))
    stored = np.moveaxis(x, axis, -1).astype(np.float64)
    return np.moveaxis((stored - zero_points_of(src.quant)) * scales_of(src.quant), -1, axis)


def pool_along(x: Array, axes: dict[int, Axis], config: PoolConfig) -> Array:
    """For qpool's own use: `pool`, with the windows given by their axis's position in `x`."""
    takes_root = config.op in ("l2", "rms")
    with np.errstate(all="ignore"):
        y = np.square(x, dtype=np.float64) if takes_root else np.asarray(x, np.float64)
        # Every reduction here is separable, and so is the divisor: one axis is pooled at a time.
        for position, axis in axes.items():
            pooled = _pool_first_axis(np.moveaxis(y, position, 0), axis, config)
            y = np.moveaxis(pooled, 0, position)
        if config.divisor_override:
            y = y / config.divisor_override
        y = np.sqrt(y) if takes_root else y
    if config.activation:
        y = np.clip(y, *activation_bounds(config))
    return np.ascontiguousarray(y if config.keep_dims else y.squeeze(tuple(axes)))


def _pool_first_axis(x: Array, axis: Axis, config: PoolConfig) -> Array:
    y = np.empty_like(x, shape=(axis.count, *x.shape[1:]))
    divides = config.op in ("avg", "mean", "rms") and not config.divisor_override
    # The windows that lie wholly inside are pooled a tap at a time, if that takes fewer steps.
    starts = range(-axis.before, axis.count * axis.stride - axis.before, axis.stride)
    first, end = bisect_left(starts, 0), bisect_left(starts, axis.size - axis.span + 1)
    if axis.table or end - first < axis.kernel:
        first = end = 0
    else:
        whole, combine = y[first:end], np.maximum if config.op == "max" else np.add
        whole[...] = -np.inf if config.op == "max" else 0
        for tap in range(0, axis.span, axis.dilation):
            combine(whole, x[starts[first] + tap :: axis.stride][: len(whole)], out=whole)
        if divides:
            whole /= axis.kernel
    for output in (*range(first), *range(end, axis.count)):
        start, span = starts[output], axis.span
        if axis.table:
            start, span = axis.table[output]
        taps = range(start, start + span, axis.dilation)
        inside = _within(taps, 0, axis.size)
        if not inside:
            raise InputValueError(f"along the {axis.name}, window {output} holds no input element")
        window = x[inside.start : inside.stop : inside.step]
        y[output] = window.max(axis=0) if config.op == "max" else window.sum(axis=0)
        if divides:
            padded = _within(taps, -axis.before, axis.size + axis.after)
            y[output] /= len(padded if config.count_include_pad else inside)
    return y


def _within(taps: range, low: int, high: int) -> range:
    """The taps at `low` or after, and before `high`."""
    return taps[bisect_left(taps, low) : bisect_left(taps, high)]


def _placed_axes(x: Array, config: PoolConfig, layout: str) -> dict[int, Axis]:
    """The spatial axes with their windows placed, by their position in `x`."""
    if x.dtype.kind not in "fiu":
        raise InputTypeError(f"x must hold real numbers, not {x.dtype}")
    src = TensorInfo(x.shape, x.dtype, layout)
    faults = [*structure_faults(src, config), *option_faults(config)] or [*mean_faults(src, config)]
    if faults:
        raise ValidationError(Status(tuple(faults), accepted=False))
    positions = spatial_axes(layout)
    axes = requested_axes(config, tuple(x.shape[position] for position in positions))
    for axis in axes:
        is_positive = min(axis.size, axis.kernel, axis.stride, axis.dilation) >= 1
        if not is_positive or min(axis.before, axis.after) < 0:
            raise InputValueError(
                f"{config} on shape {x.shape} has a size or step below 1, or negative padding"
            )
    axes = tuple(axis.with_standard_shape(config) for axis in axes)
    if config.pad_value is None and any(axis.count < 1 for axis in axes):
        raise InputValueError(f"the window of {config} does not fit shape {x.shape}")
    return dict(zip(positions, axes, strict=True))
