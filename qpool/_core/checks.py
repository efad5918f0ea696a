"""Faults that no runtime can look past: in the shape of a request, and in its quantization."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qpool._core.config import PoolConfig, activation_bounds
from qpool._core.geometry import requested_axes
from qpool._core.layer import Layer
from qpool._core.status import Problem, Status, ValidationError
from qpool._core.tensor import (
    DTYPES,
    INTEGER_DTYPES,
    POOLED_LAYOUTS,
    QuantParams,
    TensorInfo,
    dtype_name,
    scales_of,
    spatial_axes,
    value_range,
    zero_points_of,
)

MAX_ELEMENTS = 2**48  # of the input, and of the output
MAX_WINDOW_OPTION = 2**31 - 1  # a kernel size, stride or dilation
_MAX_DIVISOR = 2**31 - 1  # PyTorch's quantized kernels hold it in an int32
MAX_PADDING = 2**20  # on one side
MAX_OUTPUT_SIZE = 2**20  # along one axis of an adaptive pool, whose windows are listed one by one
MAX_WINDOW_ELEMENTS = 2**40  # the product of the kernel's sizes
MAX_WIDE_WINDOW_ELEMENTS = 2**31  # for sums of int32, and sums of squares of int16
MAX_THREADS = 256  # a request for more gets this many


Problems = Iterator[Problem]

# Python refuses to print an integer of thousands of digits, and nobody would read it.
_MOST_DIGITS_SHOWN = 40


def structure_faults(src: TensorInfo, config: PoolConfig) -> Problems:
    """Faults that leave the windows undefined, so that no shape rule can be asked."""
    yield from _shape_faults(src)
    rank = len(spatial_axes(src.layout))
    for option in ("kernel", "stride", "dilation", "padding"):
        value = getattr(config, option)
        if rank > 0 and isinstance(value, tuple) and len(value) != rank:
            yield _rank_mismatch(option, value, src.layout)
        most = MAX_PADDING if option == "padding" else MAX_WINDOW_OPTION
        if any(abs(number) > most for number in _numbers(value)):
            yield too_large(f"the {option} is {_brief(value)}", most)
    yield from _output_size_faults(config, src.layout)
    if config.kernel != "global" and not config.keep_dims:
        yield Problem(
            "needs-global",
            f"keep_dims=False drops the spatial axes, and the kernel is {_brief(config.kernel)}",
            "Use kernel='global', or keep the axes.",
        )


def _output_size_faults(config: PoolConfig, layout: str) -> Problems:
    output_size, rank = config.output_size, len(spatial_axes(layout))
    if output_size is None:
        if config.kernel == "adaptive":
            hint = "Give one, such as output_size=7; in a sequence, None keeps an axis."
            yield Problem("output-size-missing", "an adaptive kernel has no output_size", hint)
        return
    if config.kernel != "adaptive":
        yield Problem(
            "needs-adaptive",
            f"the output_size is {_brief(output_size)}, and the kernel is {_brief(config.kernel)}",
            "Use kernel='adaptive', or leave output_size out.",
        )
        return
    if rank > 0 and isinstance(output_size, tuple) and len(output_size) != rank:
        yield _rank_mismatch("output_size", output_size, layout)
    sizes = _numbers(output_size) if isinstance(output_size, tuple) else [output_size] * rank
    what = f"the output_size is {_brief(output_size)}"
    if min(sizes, default=0) < 0:
        yield Problem("output-size-negative", what, "Use 1 or more; None keeps an axis.")
    elif max(sizes, default=0) > MAX_OUTPUT_SIZE:
        yield too_large(what, MAX_OUTPUT_SIZE)
    elif len(sizes) == rank and math.prod(sizes) > MAX_ELEMENTS:
        yield too_large(f"{what}, which has {math.prod(sizes):,} elements", MAX_ELEMENTS)


def option_faults(config: PoolConfig) -> Problems:
    """Options that contradict each other, whatever the input."""
    is_padded = any(elements != 0 for elements in _numbers(config.padding))
    is_dilated = set(_numbers(config.dilation)) != {1}
    if config.kernel == "global" and (is_padded or is_dilated):
        yield Problem(
            "global-with-options",
            f"a global window has padding {_brief(config.padding)} and dilation "
            f"{_brief(config.dilation)}",
            "Leave both out, or give the kernel's size.",
        )
    if config.kernel == "adaptive":
        is_given = {
            "stride": config.stride is not None,
            "padding": is_padded or config.padding in ("same", "same_lower"),
            "dilation": is_dilated,
            "ceil_mode": config.ceil_mode,
            "pad_value": config.pad_value is not None,
        }
        if given := [f"{o}={_brief(getattr(config, o))}" for o in is_given if is_given[o]]:
            yield Problem(
                "adaptive-with-options",
                f"output_size alone places adaptive windows, and the layer has {', '.join(given)}",
                "Leave that out, or give the kernel's size in place of 'adaptive'.",
            )
    if (divisor := config.divisor_override) is not None:
        if config.op != "avg" or isinstance(config.kernel, str):
            yield Problem(
                "divisor-needs-average",
                f"divisor_override is for the op 'avg' with a kernel of a given size, and the "
                f"layer is {config.op!r} with the kernel {_brief(config.kernel)}",
                "Leave it out, or use 'avg' and give the kernel's size.",
            )
        if not 1 <= divisor <= _MAX_DIVISOR:
            yield Problem(
                "divisor-range",
                f"divisor_override is {_brief(divisor)}",
                f"Use 1 to {_MAX_DIVISOR:,}, or leave it out.",
            )
    low, high = activation_bounds(config)
    is_ordered = low <= high  # false for NaN too
    if not is_ordered or low == math.inf or high == -math.inf:
        yield Problem(
            "activation-bounds",
            f"the activation's bounds are {(low, high)}",
            "Give (low, high) with low <= high; use an infinity for an open end.",
        )


def mean_faults(src: TensorInfo, config: PoolConfig) -> Problems:
    """A mean must reduce each axis whole, or leave it as it is. The structure must be sound."""
    if config.op != "mean" or config.kernel == "global":
        return
    sizes = tuple(src.shape[axis] or 0 for axis in spatial_axes(src.layout))
    axes = requested_axes(config, sizes)
    is_whole = all(a.kernel == a.size or (a.kernel, a.stride) == (1, 1) for a in axes)
    is_plain = all((a.before, a.after, a.dilation) == (0, 0, 1) for a in axes)
    is_adaptive = config.kernel == "adaptive"
    if is_adaptive or not is_whole or not is_plain or config.padding in ("same", "same_lower"):
        yield Problem(
            "needs-global",
            f"'mean' reduces whole axes with no padding, and the kernel is {_brief(config.kernel)}",
            "Use kernel='global', or 1 or the input's size along each axis, or the op 'avg'.",
        )


def too_large(what: str, limit: int) -> Problem:
    """The problem of a request past one of `limits`."""
    return Problem("too-large", f"{what}, past qpool's limit of {limit:,}", "Check the value.")


def size_faults(layer: Layer) -> Problems:
    """Limits that show once the shape rule has placed the windows."""
    for axis in layer.axes:
        # Windows that start past the input's end need padding, whether it was asked for or not.
        padding = max(axis.before, axis.after, axis.last_start - axis.size)
        ceil_mode_reach = axis.stride if layer.config.ceil_mode else 0
        if padding > MAX_PADDING + ceil_mode_reach:
            yield too_large(f"the {axis.name} is padded by {padding:,}", MAX_PADDING)
    elements = math.prod(max(size, 1) for size in layer.output_shape())
    if elements > MAX_ELEMENTS:
        yield too_large(f"the output has {elements:,} elements", MAX_ELEMENTS)
    most = MAX_WIDE_WINDOW_ELEMENTS if _adds_32_bit_terms(layer) else MAX_WINDOW_ELEMENTS
    if abs(layer.kernel_cells) > most:
        yield too_large(f"a window of {layer.dtype} has {layer.kernel_cells:,} elements", most)


def _adds_32_bit_terms(layer: Layer) -> bool:
    if layer.op == "max":
        return False
    if layer.op in ("l2", "rms"):
        return layer.dtype == "int16"  # whose squares have 32 bits
    return layer.dtype == "int32"


def dtype_faults(src: TensorInfo, dst: TensorInfo) -> Problems:
    """Dtypes that qpool has no kernel for. One that both tensors have is reported once."""
    dtypes = {"input": src.dtype}
    if dst.dtype != src.dtype:
        dtypes["output"] = dst.dtype
    for role, dtype in dtypes.items():
        if dtype_name(dtype) not in DTYPES:
            yield Problem(
                "dtype-unsupported",
                f"the {role}'s dtype is {dtype}",
                f"Use one of {', '.join(DTYPES)}; for an array, x.astype(...).",
            )


def quant_faults(tensor: TensorInfo, role: str, channels: int | None) -> Problems:
    """Faults in a tensor's scales and zero points. `role` names the tensor in the messages."""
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
    if dtype_name(tensor.dtype) in INTEGER_DTYPES:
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
    suits_channels = channels is None or len(scales) == channels
    if not scales or len(scales) != len(zero_points) or not suits_channels:
        yield Problem(
            "quant-length",
            f"the {role} has {len(scales)} scales and {len(zero_points)} zero points for "
            f"{channels} channels",
            "Give one of each per channel.",
        )


def require_sound_quant(quant: QuantParams, dtype: np.dtype[Any], channels: int) -> None:
    """Raise for faulty parameters of a tensor that has no layout."""
    # The checks want a layout, so they get a stand-in with the same channels and dtype.
    along_last = QuantParams(quant.scale, quant.zero_point, axis=-1)
    stand_in = TensorInfo((1, channels), dtype, "NC", along_last)
    if faults := tuple(quant_faults(stand_in, "tensor", channels)):
        raise ValidationError(Status(faults, accepted=False))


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
    elif math.prod(max(size, 1) for size in known) > MAX_ELEMENTS:
        yield too_large(
            f"the input's shape {_brief(src.shape)} has too many elements", MAX_ELEMENTS
        )


def _rank_mismatch(option: str, value: tuple[Any, ...], layout: str) -> Problem:
    rank = len(spatial_axes(layout))
    hint = f"Give one value, or {rank} of them."
    is_flat = all(isinstance(entry, int) for entry in value)
    if option == "padding" and is_flat and len(value) == 2 * rank:
        pairs = tuple(zip(value[:rank], value[rank:], strict=True))
        hint = f"Give (before, after) per axis. If this is ONNX's flat order, use {_brief(pairs)}."
    return Problem(
        "option-rank",
        f"the {option} {_brief(value)} has {len(value)} entries, and {layout} has {rank} "
        "spatial axes",
        hint,
    )


def _numbers(value: object) -> list[int]:
    """Every integer in an option's value, however it is nested."""
    if isinstance(value, tuple):
        return [number for entry in value for number in _numbers(entry)]
    return [value] if isinstance(value, int) else []


def _brief(value: object) -> str:
    """An option's value as text for a message."""
    if any(abs(number) > 10**_MOST_DIGITS_SHOWN for number in _numbers(value)):
        return f"(over {_MOST_DIGITS_SHOWN} digits)"
    return str(value)
