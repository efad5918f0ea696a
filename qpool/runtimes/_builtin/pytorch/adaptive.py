"""What PyTorch's adaptive pools check, and where their quantized kernels put the windows."""

from __future__ import annotations

from typing import Any

import numpy as np

from qpool.runtimes import Axis, Layer, Problem, Problems, Runtime, checks, defects
from qpool.runtimes.rounding import f32

FLOATS = ("float16", "float32", "float64")
QUANTIZED = ("uint8", "int8", "int32")
_EXACT_IN_FLOAT32 = 2**24  # every whole number up to this
_MOST_WINDOWS_PLACED = 2**20  # only an axis that is kept can have more
_SMALLER_AXIS = "Keep an axis's size times its output size within 2**24, or pool floats."


def is_adaptive_operator(layer: Layer) -> bool:
    """Whether an average is `adaptive_avg_poolNd`, as a global one is too."""
    return layer.is_global or layer.is_adaptive


def is_whole_plane(layer: Layer) -> bool:
    """Whether an average is `adaptive_avg_poolNd(x, 1)`, which may run as a `mean`."""
    return layer.is_global or (layer.is_adaptive and all(axis.count == 1 for axis in layer.axes))


def runs_as_mean(layer: Layer) -> bool:
    """Whether it is an average that runs as a `mean`, which takes any empty axis."""
    has_mean = not layer.src.quant or len(layer.axes) == 3
    return layer.op == "avg" and is_whole_plane(layer) and has_mean


def adaptive_refusals(runtime: Runtime, layer: Layer) -> Problems:
    yield from checks.indices_need_max(layer)
    is_mean = runs_as_mean(layer)
    is_lax = layer.op == "avg" and not layer.src.quant and len(layer.axes) < 3 and not is_mean
    if not is_mean:
        yield from checks.input_not_empty(layer, channels=not is_lax)
    if layer.src.quant and layer.op == "max":
        yield checks.needs_plain_pool(runtime, layer, "a quantized adaptive max")
    elif layer.src.quant:
        yield from checks.dtype_among(layer, QUANTIZED, "a quantized tensor")
    elif layer.has_outputs or not is_lax:  # an empty output is returned before this check
        yield from checks.dtype_among(layer, FLOATS, "without quant, torch's adaptive pool")


def with_float32_ends(axis: Axis) -> Axis:
    """The windows that the quantized kernels read, unless they reach outside the input."""
    if not _may_round(axis) or axis.count > _MOST_WINDOWS_PLACED:
        return axis
    starts, ends = _float32_ends(axis)
    is_placeable = ends[-1] <= axis.size and _moved_windows(axis).size > 0
    return axis.with_windows(starts, ends) if is_placeable else axis


def float32_end_defects(runtime: Runtime, layer: Layer, product_bits: int) -> Problems:
    """`product_bits` is the width of the integer in which an output's number meets the size."""
    for axis in filter(_may_round, layer.axes):
        what = f"a {axis.name} of {axis.size} to {axis.count}"
        if axis.size * axis.count >= 2 ** (product_bits - 1):
            message = f"from {what}, {runtime.name} overflows int32 and reads outside its input"
            yield Problem("garbage", message, _SMALLER_AXIS)
        elif axis.count > _MOST_WINDOWS_PLACED:
            yield defects.not_modelled(runtime, f"the ends of the windows from {what}")
        elif _float32_ends(axis)[1][-1] > axis.size:
            message = f"from {what}, {runtime.name}'s last window ends past the input's edge"
            yield Problem("garbage", message, _SMALLER_AXIS)
        elif (moved := _moved_windows(axis)).size:
            yield defects.warning(
                "window-ends-rounded",
                f"{runtime.name} finds each window's ends in float32, which moves {moved.size} "
                f"of them from {what}; the first is output {moved[0]}",
                _SMALLER_AXIS,
            )


def _may_round(axis: Axis) -> bool:
    return axis.size * axis.count > _EXACT_IN_FLOAT32


def _float32_ends(axis: Axis) -> tuple[Any, Any]:
    cuts = f32(np.arange(axis.count + 1) * axis.size) / f32(axis.count)
    return np.floor(cuts[:-1]).astype(np.int64), np.ceil(cuts[1:]).astype(np.int64)


def _moved_windows(axis: Axis) -> Any:
    """The outputs whose windows have other ends than exact arithmetic gives them."""
    cuts, rests = np.divmod(np.arange(axis.count + 1) * axis.size, axis.count)
    rounded_up = np.where(rests > 0, cuts + 1, cuts)
    starts, ends = _float32_ends(axis)
    return np.flatnonzero((starts != cuts[:-1]) | (ends != rounded_up[1:]))
