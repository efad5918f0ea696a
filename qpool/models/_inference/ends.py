"""Moves values between a model's tensors and the arrays that a pooling layer takes and gives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.tensor import QuantParams
from qpool._execution.quantization import dequantize
from qpool.models._inference.network import Key, Network
from qpool.models._inference.stages import Cutter
from qpool.models._node import PoolingNode
from qpool.models._onnx.surroundings import Surroundings

_SIGN_BIT_16 = np.uint16(0x8000)


def reachable_ends(node: PoolingNode, network: Network, cutter: Cutter) -> tuple[Key, Key] | str:
    """The tensors that a node reads and writes, or else why data cannot be followed to it."""
    if node.problem:
        return "it could not be read"
    around = node.details
    if isinstance(around, Surroundings) and any(
        end and end.is_merged for end in (around.before, around.after)
    ):
        return "ONNX Runtime merges its QDQ pairs, and no tensor holds the integers"
    ends = network.ends_of(node)
    if ends is None:
        return "it is in a subgraph or a function"
    return ends if cutter.varies(ends[0]) else "it does not depend on the model's inputs"


def as_source(tensor: Array, node: PoolingNode) -> Array:
    """A node's input tensor, in the shape and the dtype of its `src`.

    They differ where the reader looked past a reshape, or past a float step for the quantization.
    """
    assert node.src
    wanted = node.src.shape
    fits = len(wanted) == tensor.ndim and all(
        size in (None, seen) for size, seen in zip(wanted[1:], tensor.shape[1:], strict=True)
    )
    if not fits:
        sizes = [size for size in wanted[1:] if size is not None]
        if len(sizes) == len(wanted) - 1 and tensor.size % math.prod(sizes) == 0:
            tensor = tensor.reshape(-1, *sizes)
        elif len(sizes) == len(wanted) - 2 and tensor.size % math.prod(sizes) == 0:
            tensor = tensor.reshape(wanted[0] or 1, *(size or -1 for size in wanted[1:]))
        else:
            raise InputValueError(
                f"the input of {node.name!r} has shape {tensor.shape} when the model runs, and "
                f"{wanted} by the file"
            )
    return stored_as(tensor, node.src.dtype, node.src.quant)


def stored_as(values: Array, dtype: np.dtype[Any], quant: QuantParams | None) -> Array:
    """The same real values in another dtype. `quant` belongs to the side that has integers."""
    if values.dtype == dtype:
        return values
    if {values.dtype.name, dtype.name} == {"uint16", "int16"}:  # as int16 they are 32768 lower
        return np.asarray(values.view(np.uint16) ^ _SIGN_BIT_16).view(dtype)
    if quant is None or values.dtype.kind == dtype.kind:
        return values.astype(dtype)
    if dtype.kind == "f":
        return dequantize(values, quant, dtype=dtype)
    # As QuantizeLinear does it, in float32.
    along_axis = [1] * values.ndim
    if quant.axis is not None:
        along_axis[quant.axis] = -1
    scale = np.array(quant.scale, np.float32).reshape(along_axis)
    steps = np.rint(values / scale) + np.reshape(quant.zero_point, along_axis)
    limits = np.iinfo(dtype)
    return np.asarray(np.clip(np.nan_to_num(steps), limits.min, limits.max), dtype)
