"""The partial inverse of a max pool."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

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
    request = (y.shape, y.dtype, indices.shape, indices.dtype, layout, quant)
    # Only what is checked by its type and cannot change is remembered.
    is_plain = type(shape) is tuple and {*map(type, shape)} == {int} and type(layout) is str
    if is_plain and (quant is None or type(quant) is QuantParams):
        plan = _cached_plan(shape, *request)
    else:
        plan = _plan(shape, *request)

    positions = indices.astype(np.int64, copy=False)
    if y.size and positions.view(np.uint64).max() >= plan.cells:  # as a negative one is, unsigned
        raise InputValueError(
            f"indices run from {indices.min()} to {indices.max()}, "
            f"and a plane has {plan.cells} elements"
        )
    x = np.zeros(plan.shape, plan.dtype)
    if plan.zero_points is not None:
        x[...] = plan.zero_points
    if y.size:
        places = positions.reshape(plan.merged) * plan.step
        places += plan.channel_starts
        if len(x) > 1:
            places += np.arange(0, x.size, x.size // len(x)).reshape(-1, 1, 1)
        x.ravel()[places.ravel()] = y.ravel()
    return x


class _Plan(NamedTuple):
    """Where an index points in the flattened result."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    zero_points: Array | None
    cells: int  # of a plane
    merged: tuple[int, int, int]  # the shape of `y` with its spatial axes as one
    step: int  # from one position of a plane to the next
    channel_starts: Array  # within an image


def _plan(
    shape: Sequence[int],
    pooled: tuple[int, ...],
    dtype: np.dtype[Any],
    index_shape: tuple[int, ...],
    index_dtype: np.dtype[Any],
    layout: str,
    quant: QuantParams | None,
) -> _Plan:
    target = TensorInfo(shape, dtype, layout, quant)
    shape = tuple(as_int(size, "each size in shape") for size in target.shape)
    _check_target(target)
    if index_dtype.kind not in "iu":
        raise InputTypeError(f"indices must be integers, not {index_dtype}")
    if index_shape != pooled:
        raise InputValueError(f"indices have shape {index_shape}, and y has {pooled}")
    axis = target.layout.index("C")
    batch, channels = shape[0], shape[axis]
    keeps_dims = len(pooled) == len(shape)  # a global pool may have dropped its spatial axes
    if ((pooled[0], pooled[axis]) if keeps_dims else pooled) != (batch, channels):
        raise InputValueError(f"y's shape {pooled} and {shape} differ in batch, channels or rank")

    zero_points = None
    if quant:
        zero_points = broadcast_zero_points(quant, shape, target.dtype).astype(target.dtype)
    cells = math.prod(shape[each] for each in spatial_axes(target.layout))
    starts = np.arange(channels if batch else 0)
    if target.layout in CHANNELS_FIRST:
        merged, step, starts = (batch, channels, -1), 1, starts[:, None] * cells
    else:
        merged, step = (batch, -1, channels), channels
    return _Plan(shape, target.dtype, zero_points, cells, merged, step, starts)


_cached_plan = lru_cache(maxsize=32)(_plan)


def _check_target(target: TensorInfo) -> None:
    """The result must be a tensor that a max pool could have read."""
    faults = list(checks.structure_faults(target, PoolConfig("max", 1)))
    if not faults:
        channels = target.shape[target.layout.index("C")]
        faults += checks.dtype_faults(target, target)
        faults += checks.quant_faults(target, "tensor", channels)
    if faults:
        raise ValidationError(Status(tuple(faults), accepted=False))
