"""Faults that no runtime can look past: in the shape of a request, and in its quantization."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from qpool._descriptions import limits
from qpool._descriptions.config import PoolConfig, activation_bounds
from qpool._descriptions.layer import Layer, output_shape
from qpool._descriptions.status import Problem
from qpool._descriptions.tensor import (
    DTYPES,
    INTEGER_DTYPES,
    POOLED_LAYOUTS,
    TensorInfo,
    scales_of,
    value_range,
    zero_points_of,
)

Problems = Iterator[Problem]


def structure_faults(src: TensorInfo, config: PoolConfig) -> Problems:
    """Faults that leave the windows undefined, so that no shape rule can be asked."""
    yield from _shape_faults(src)
    rank = len(src.layout) - 2
    for option in ("kernel", "stride", "dilation", "padding"):
        value = getattr(config, option)
        if isinstance(value, tuple) and len(value) != rank and rank:
            yield _rank_mismatch(option, value, src.layout)
        most = limits.MAX_PADDING if option == "padding" else limits.MAX_WINDOW_OPTION
        if any(abs(number) > most for number in _numbers(value)):
            yield too_large(f"the {option} is {_brief(value)}", most)
    if config.kernel != "global" and not config.keep_dims:
        yield Problem(
            "needs-global",
            f"keep_dims=False drops the spatial axes, and the kernel is {_brief(config.kernel)}",
            "Use kernel='global', or keep the axes.",
        )


def option_faults(config: PoolConfig) -> Problems:
    if config.op == "mean" and config.kernel != "global":
        yield Problem(
            "needs-global",
            f"'mean' reduces whole axes, and the kernel is {_brief(config.kernel)}",
            "Use kernel='global', or the op 'avg'.",
        )
    is_shaped = any(_numbers(config.padding)) or set(_numbers(config.dilation)) != {1}
    if config.kernel == "global" and is_shaped:
        yield Problem(
            "global-with-options",
            f"a global window has padding {_brief(config.padding)} and dilation "
            f"{_brief(config.dilation)}",
            "Leave both out, or give the kernel's size.",
        )
    low, high = activation_bounds(config)
    if not low <= high or low == math.inf or high == -math.inf:
        yield Problem(
            "activation-bounds",
            f"the activation's bounds are {(low, high)}",
            "Give (low, high) with low <= high; use an infinity for an open end.",
        )


def too_large(what: str, limit: int) -> Problem:
    return Problem("too-large", f"{what}, past qpool's limit of {limit:,}", "Check the value.")


def size_faults(layer: Layer) -> Problems:
    """Limits that show once the shape rule has placed the windows."""
    for axis in layer.axes:
        beyond = (axis.count - 1) * axis.stride + axis.span - axis.before - axis.size
        padding = max(axis.before, axis.after, beyond - axis.span)
        if padding > limits.MAX_PADDING + (layer.config.ceil_mode and axis.stride):
            yield too_large(f"the {axis.name} is padded by {padding:,}", limits.MAX_PADDING)
    elements = math.prod(max(size, 1) for size in output_shape(layer))
    if elements > limits.MAX_ELEMENTS:
        yield too_large(f"the output has {elements:,} elements", limits.MAX_ELEMENTS)
    is_wide = layer.dtype == ("int16" if layer.op in ("l2", "rms") else "int32")
    most = (
        limits.MAX_WIDE_WINDOW_CELLS if is_wide and layer.op != "max" else limits.MAX_WINDOW_CELLS
    )
    if abs(layer.kernel_cells) > most:
        yield too_large(f"a window of {layer.dtype} has {layer.kernel_cells:,} cells", most)


def dtype_faults(src: TensorInfo, dst: TensorInfo) -> Problems:
    for role, dtype in {"input": src.dtype, "output": dst.dtype}.items():
        if dtype.name not in DTYPES and (role == "input" or dtype != src.dtype):
            yield Problem(
                "dtype-unsupported",
                f"the {role}'s dtype is {dtype}",
                f"Use one of {', '.join(DTYPES)}; for an array, x.astype(...).",
            )


def quant_faults(tensor: TensorInfo, role: str, channels: int | None) -> Problems:
    quant = tensor.quant
    if quant is None:
        return
    if tensor.dtype.kind == "f":
        yield Problem(
            "quant-on-float",
            f"the {role} is {tensor.dtype} and has quantization parameters",
            "Only integers are quantized: drop the scale, or use an integer dtype.",
        )
    scales, zero_points = scales_of(quant), zero_points_of(quant)
    if bad_scales := [scale for scale in scales if not 0 < scale < math.inf]:
        yield Problem(
            "scale-range",
            f"the {role}'s scale is {bad_scales[0]} in float32",
            "A scale must be positive and finite in float32: from 1.4e-45 to 3.4e38.",
        )
    if tensor.dtype.name in INTEGER_DTYPES:
        low, high = value_range(tensor.dtype)
        if strays := [zero for zero in zero_points if not low <= zero <= high]:
            yield Problem(
                "zero-point-range",
                f"the {role}'s zero point {_brief(strays[0])} does not fit {tensor.dtype}",
                f"Use one from {low} to {high}. To move from uint8 to int8, subtract 128 from "
                "the data and the zero point.",
            )
    if quant.axis is None:
        return
    axis = tensor.layout.index("C")
    if quant.axis not in (axis, axis - len(tensor.layout)):
        yield Problem(
            "quant-axis",
            f"the {role} is quantized along axis {quant.axis}, and {tensor.layout} has its "
            f"channels on axis {axis}",
            "Only the channel axis can have parameters of its own.",
        )
    if len(scales) != len(zero_points) or channels not in (None, len(scales)) or not scales:
        yield Problem(
            "quant-length",
            f"the {role} has {len(scales)} scales and {len(zero_points)} zero points for "
            f"{channels} channels",
            "Give one of each per channel.",
        )


def _shape_faults(src: TensorInfo) -> Problems:
    if src.layout not in POOLED_LAYOUTS or len(src.shape) != len(src.layout):
        fitting = [layout for layout in POOLED_LAYOUTS if len(layout) == len(src.shape)]
        hints = [f"Name the data's layout: {' or '.join(fitting)}."] if fitting else []
        if len(src.shape) == len(src.layout) - 1:
            hints.insert(0, f"For a single {src.layout[1:]} sample, add a batch axis: x[None].")
        yield Problem(
            "layout-rank",
            f"shape {_brief(src.shape)} has {len(src.shape)} axes, and the layout is {src.layout}",
            " ".join(hints) or "Pooling takes a batch, channels and 1 to 3 spatial axes.",
        )
    known = [size for size in src.shape if size is not None]
    if min(known, default=0) < 0:
        yield Problem(
            "shape-negative",
            f"the input's shape is {_brief(src.shape)}",
            "Use None for a size that is not known.",
        )
    elif math.prod(max(size, 1) for size in known) > limits.MAX_ELEMENTS:
        yield too_large(
            f"the input's shape {_brief(src.shape)} has too many elements", limits.MAX_ELEMENTS
        )


def _rank_mismatch(option: str, value: tuple[Any, ...], layout: str) -> Problem:
    rank = len(layout) - 2
    hint = f"Give one value, or {rank} of them."
    if option == "padding" and len(value) == 2 * rank and len(_numbers(value)) == len(value):
        pairs = tuple(zip(value[:rank], value[rank:], strict=True))
        hint = f"Give (before, after) per axis. If this is ONNX's flat order, use {_brief(pairs)}."
    return Problem(
        "option-rank",
        f"the {option} {_brief(value)} has {len(value)} entries, and {layout} has {rank} "
        "spatial axes",
        hint,
    )


def _numbers(value: object) -> list[int]:
    if isinstance(value, tuple):
        return [number for entry in value for number in _numbers(entry)]
    return [value] if isinstance(value, int) else []


def _brief(value: object) -> str:
    """Python refuses to print integers of thousands of digits."""
    is_huge = any(abs(number) > 10**40 for number in _numbers(value))
    return "(over 40 digits)" if is_huge else str(value)
