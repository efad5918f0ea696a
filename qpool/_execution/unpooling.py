"""The partial inverse of a max pool."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qpool._core import checks
from qpool._core.arguments import Array, as_array, as_int
from qpool._core.config import PoolConfig
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.status import Status, ValidationError
from qpool._core.tensor import CHANNELS_FIRST, QuantParams, TensorInfo, spatial_axes
from qpool._execution.quantization import broadcast_zero_points


@in_standard_floats
def max_unpool(
    y: Any,
    indices: Any,
    shape: Sequence[int],
    *,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
) -> Array:
    """Put each maximum back where a max pool found it, with real zero everywhere else.

    Parameters
    ----------
    y : array_like
        The pool's output.
    indices : array_like of int
        Of the shape of `y`. Each is a row-major position in one channel of one sample, as
        `return_indices=True` gives them for the runtime "exact".
    shape : sequence of int
        The shape of the pool's input.
    layout : {"NWC", "NHWC", "NDHWC", "NCW", "NCHW", "NCDHW"}, default "NHWC"
        The order of the axes: N is the batch, C the channels, and D, H and W are pooled.
    quant : QuantParams, optional
        The quantization of `y`. Its zero point fills the other elements.

    Returns
    -------
    ndarray
        Of shape `shape`, and the dtype of `y`.

    Examples
    --------
    >>> x = np.array([1, 5, 7, 2], np.int8).reshape(1, 4, 1)
    >>> y, indices = qpool.max_pool(x, 2, layout="NWC", return_indices=True)
    >>> qpool.max_unpool(y, indices, x.shape, layout="NWC").ravel().tolist()
    [0, 5, 7, 0]
    """
    y, indices = as_array(y, "y"), as_array(indices, "indices")
    target = TensorInfo(shape, y.dtype, layout, quant)
    shape = tuple(as_int(size, "each size in shape") for size in target.shape)
    _check_target(target)
    _check_pooled(y, indices, shape, target.layout)

    x = np.zeros(shape, target.dtype)
    if quant:
        x[...] = broadcast_zero_points(quant, shape, target.dtype)
    if y.size:
        # With the spatial axes merged into one, an index is a position along that axis.
        if target.layout in CHANNELS_FIRST:
            merged, axis = (shape[0], shape[1], -1), 2
        else:
            merged, axis = (shape[0], -1, shape[-1]), 1
        positions = indices.reshape(merged).astype(np.intp)
        np.put_along_axis(x.reshape(merged), positions, y.reshape(merged), axis)
    return x


def _check_target(target: TensorInfo) -> None:
    """The result must be a tensor that a max pool could have read."""
    faults = list(checks.structure_faults(target, PoolConfig("max", 1)))
    if not faults:
        channels = target.shape[target.layout.index("C")]
        faults += checks.dtype_faults(target, target)
        faults += checks.quant_faults(target, "tensor", channels)
    if faults:
        raise ValidationError(Status(tuple(faults), accepted=False))


def _check_pooled(y: Array, indices: Array, shape: tuple[int, ...], layout: str) -> None:
    """`y` and `indices` must be what a max pool could have made of an input of `shape`."""
    if indices.dtype.kind not in "iu":
        raise InputTypeError(f"indices must be integers, not {indices.dtype}")
    if indices.shape != y.shape:
        raise InputValueError(f"indices have shape {indices.shape}, and y has {y.shape}")
    channel_axis = layout.index("C")
    keeps_dims = y.ndim == len(shape)  # a global pool may have dropped its spatial axes
    batch_and_channels = (y.shape[0], y.shape[channel_axis]) if keeps_dims else y.shape
    if batch_and_channels != (shape[0], shape[channel_axis]):
        raise InputValueError(f"y's shape {y.shape} and {shape} differ in batch, channels or rank")
    cells = math.prod(shape[axis] for axis in spatial_axes(layout))
    if indices.size and not 0 <= indices.min() <= indices.max() < cells:
        raise InputValueError(
            f"indices run from {indices.min()} to {indices.max()}, and a plane has {cells} elements"
        )
