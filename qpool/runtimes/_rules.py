"""Rules that several runtimes share. Each yields every fault that it finds."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from qpool._descriptions.geometry import Axis, Ints, distinct_outputs
from qpool._descriptions.layer import Layer, output_layout, output_shape
from qpool._descriptions.status import Problem
from qpool._descriptions.tensor import DTYPES, TensorInfo

Problems = Iterator[Problem]


def listed(names: Iterable[object]) -> str:
    *others, last = map(str, names)
    return f"{', '.join(others)} or {last}" if others else last


def at_least_one(layer: Layer, *options: str) -> Problems:
    """`options` are among kernel, stride and dilation."""
    for option in () if layer.is_global else options:
        values = tuple(getattr(axis, option) for axis in layer.axes)
        if min(values) < 1:
            yield Problem(
                f"{option}-not-positive",
                f"the {option} is {values}",
                f"Use a {option} of 1 or more on every axis.",
            )


def is_well_formed(axis: Axis) -> bool:
    """Whether it makes sense to ask where the axis's windows lie."""
    return min(axis.size, axis.kernel, axis.stride, axis.dilation) >= 1


def whole_kernel(axis: Axis) -> Ints:
    """The divisors of a runtime that always counts every tap."""
    return np.full_like(axis.cells, axis.kernel)


def negative_padding(axis: Axis) -> Problem:
    message = f"the {axis.name} is padded by {(axis.before, axis.after)}"
    return Problem("padding-negative", message, "To crop, slice the input.")


def kernel_too_large(axis: Axis) -> Problem:
    return Problem(
        "kernel-too-large",
        f"the kernel of {axis.kernel} is too long for a {axis.name} of {axis.size}, padded by "
        f"{(axis.before, axis.after)}",
        "Use a smaller kernel, or pad the input in a step of its own.",
    )


def padding_not_negative(layer: Layer) -> Problems:
    for axis in () if isinstance(layer.config.padding, str) else layer.axes:
        if min(axis.before, axis.after) < 0:
            yield negative_padding(axis)


def padding_at_most(axis: Axis, most: int, rule: str) -> Problems:
    if max(axis.before, axis.after) > max(most, 0):
        yield Problem(
            "padding-too-large",
            f"the {axis.name} is padded by {(axis.before, axis.after)} for a kernel of "
            f"{axis.kernel}, and {rule}",
            f"Pad by at most {max(most, 0)}, or pad the input in a step of its own.",
        )


def input_not_empty(layer: Layer, *, channels: bool = True) -> Problems:
    if (channels and not layer.channels) or not all(axis.size for axis in layer.axes):
        yield Problem(
            "input-empty",
            f"the input's shape is {layer.src.shape}",
            "Only the batch may be 0.",
        )


def too_few_outputs(axis: Axis) -> Problem:
    return Problem(
        "output-empty",
        f"a window of {axis.span} on a {axis.name} of {axis.size}, padded by "
        f"{(axis.before, axis.after)}, gives an output size of {axis.count}",
        "Use a smaller kernel or more padding, and check that the layout fits the data.",
    )


def outputs_at_least(layer: Layer, least: int) -> Problems:
    for axis in layer.axes:
        if axis.count < least and is_well_formed(axis):
            yield too_few_outputs(axis)


def empty_window(axis: Axis, outcome: str = "") -> Problem:
    output = distinct_outputs(axis)[axis.cells.argmin()]
    return Problem(
        "window-empty",
        f"along the {axis.name}, the window of output {output} holds no input cell (size "
        f"{axis.size}, kernel {axis.kernel}, stride {axis.stride}, dilation {axis.dilation}, "
        f"padding {(axis.before, axis.after)}){outcome and ': ' + outcome}",
        "Use less padding or dilation, or turn ceil_mode off.",
    )


def windows_hold_cells(layer: Layer, outcome: str = "") -> Problems:
    for axis in layer.axes:
        if is_well_formed(axis) and not axis.cells.all():
            yield empty_window(axis, outcome)


def indices_need_max(layer: Layer) -> Problems:
    if layer.indices and layer.op != "max":
        yield Problem(
            "indices-op",
            f"indices were asked of {layer.config.op!r}",
            "Only 'max' has indices.",
        )


def dtype_among(layer: Layer, dtypes: Collection[str], who: str) -> Problems:
    if layer.dtype.name in DTYPES and layer.dtype.name not in dtypes:  # others fail everywhere
        yield Problem(
            "dtype-unsupported",
            f"{who} does not take {layer.dtype}",
            f"Convert the input to {listed(dtypes)}.",
        )


def standard_refusals(layer: Layer) -> Problems:
    yield from at_least_one(layer, "kernel", "stride", "dilation")
    yield from padding_not_negative(layer)
    yield from input_not_empty(layer, channels=False)
    yield from outputs_at_least(layer, 1)
    yield from windows_hold_cells(layer)
    yield from indices_need_max(layer)
    if layer.op in ("l2", "rms") and layer.dtype == "int32":
        yield Problem(
            "dtype-unsupported",
            f"{layer.op!r} does not take int32, whose squares overflow 64-bit sums",
            "Dequantize to float64, or requantize to int16.",
        )


def has_shape(layer: Layer) -> bool:
    return all(axis.count >= 0 and axis.stride for axis in layer.axes)


def shape_faults(tensor: TensorInfo, role: str, expected: tuple[int | None, ...]) -> Problems:
    if len(tensor.shape) != len(expected) or any(
        None not in sizes and sizes[0] != sizes[1]
        for sizes in zip(tensor.shape, expected, strict=True)
    ):
        yield Problem(
            f"{role}-shape",
            f"{role} has shape {tensor.shape}, and the layer gives {expected}",
            "Use the shape from qpool.output_info(), or None for a size to infer.",
        )


def layout_faults(layer: Layer, tensor: TensorInfo, role: str) -> Problems:
    expected = output_layout(layer.src, layer.config)
    # A 2-D tensor that was left with the default layout can only be NC.
    if tensor.layout != expected and not (expected == "NC" and len(tensor.shape) == 2):
        yield Problem(
            f"{role}-layout",
            f"{role} is {tensor.layout}, and the layer gives {expected}",
            f"Describe it as {expected}, and transpose afterwards.",
        )


def destination_faults(
    layer: Layer, tensor: TensorInfo | None = None, role: str = "dst"
) -> Problems:
    tensor = tensor or layer.dst
    yield from layout_faults(layer, tensor, role)
    if has_shape(layer):
        is_permuted = len(tensor.layout) == len(layer.src.layout) and layer.config.keep_dims
        yield from shape_faults(
            tensor, role, output_shape(layer, tensor.layout if is_permuted else None)
        )
