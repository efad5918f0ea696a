"""The partial inverse of a max pool."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qpool._descriptions import checks
from qpool._descriptions.arguments import Array, as_array, as_int
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.errors import InputTypeError, InputValueError
from qpool._descriptions.status import Status
from qpool._descriptions.tensor import QuantParams, TensorInfo, spatial_axes
from qpool._running.quantization import broadcast_parameters


def max_unpool(
    y: Any,
    indices: Any,
    shape: Sequence[int],
    *,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
) -> Array:
    """A tensor of the pool's input `shape`, with each `y` at its index and real zero elsewhere.

    `indices` are positions within a spatial plane, as `runtime="exact"` numbers them.
    """
    y, indices = as_array(y, "y"), as_array(indices, "indices")
    target = TensorInfo(shape, y.dtype, layout, quant)
    shape = tuple(as_int(size, "each size in shape") for size in target.shape)
    channel_axis = target.layout.index("C")
    faults = tuple(checks.structure_faults(target, PoolConfig("max", 1))) or (
        *checks.dtype_faults(target, target),
        *checks.quant_faults(target, "tensor", shape[channel_axis]),
    )
    Status(faults, not faults).raise_if_invalid()
    if indices.dtype.kind not in "iu":
        raise InputTypeError(f"indices must be integers, not {indices.dtype}")
    if indices.shape != y.shape:
        raise InputValueError(f"indices have shape {indices.shape}, and y has {y.shape}")
    outer = (shape[0], shape[channel_axis])
    if y.shape != outer and (y.ndim != len(shape) or (len(y), y.shape[channel_axis]) != outer):
        raise InputValueError(f"y's shape {y.shape} and {shape} differ in batch, channels or rank")
    cells = math.prod(shape[axis] for axis in spatial_axes(target.layout))
    if indices.size and not 0 <= indices.min() <= indices.max() < cells:
        raise InputValueError(
            f"indices run from {indices.min()} to {indices.max()}, and a plane has {cells} cells"
        )

    x = np.zeros(shape, target.dtype)
    if quant:
        x[...] = broadcast_parameters(quant, shape, target.dtype)[1]
    if y.size:
        flat, axis = ((*outer, -1), 2) if channel_axis == 1 else ((outer[0], -1, outer[1]), 1)
        np.put_along_axis(
            x.reshape(flat), indices.reshape(flat).astype(np.intp), y.reshape(flat), axis
        )
    return x
