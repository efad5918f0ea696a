"""Checks that many libraries make, for a runtime's `refusals`.

One that is named for a condition, such as `input_not_empty`, yields an error for each breach of it
and nothing for a sound layer. One that is named for a fault, such as `empty_window`, returns that
error, and leaves the condition to you.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

from qpool._core.errors import InputValueError
from qpool._core.geometry import Axis, distinct_outputs
from qpool._core.layer import Layer, output_layout
from qpool._core.plain_pools import plain_pool_hint
from qpool._core.status import Problem, Problems
from qpool._core.tensor import DTYPES, TensorInfo, dtype_name
from qpool._core.text import alternatives
from qpool.runtimes import _features
from qpool.runtimes._features import PAD_STEP


class _Named(Protocol):
    """A runtime, of which a check needs only the name."""

    name: str


__all__ = [
    "at_least_one",
    "cannot_express",
    "destination_matches",
    "dtype_among",
    "empty_window",
    "feature_unused",
    "indices_need_max",
    "input_not_empty",
    "kernel_too_large",
    "layout_matches",
    "needs_plain_pool",
    "negative_padding",
    "outputs_at_least",
    "padding_at_most",
    "padding_not_negative",
    "shape_matches",
    "standard_refusals",
    "too_few_outputs",
    "windows_hold_cells",
]


def standard_refusals(layer: Layer) -> Problems:
    """Make all the checks of `exact`, after which every window is well defined.

    Parameters
    ----------
    layer : Layer
        The layer to look at.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 5))
    >>> [problem.code for problem in checks.standard_refusals(layer)]
    ['output-empty', 'output-empty']
    """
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


def at_least_one(layer: Layer, *options: str) -> Problems:
    """Check that options of the window are 1 or more on every axis. A global window passes.

    Parameters
    ----------
    layer : Layer
        The layer to look at.
    *options : {"kernel", "stride", "dilation"}
        Which to check.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2, stride=0))
    >>> [problem.code for problem in checks.at_least_one(layer, "kernel", "stride")]
    ['stride-not-positive']
    """
    if layer.is_global:
        return
    for option in options:
        values = tuple(getattr(axis, option) for axis in layer.axes)
        if min(values) < 1:
            yield Problem(
                f"{option}-not-positive",
                f"the {option} is {values}",
                f"Use a {option} of 1 or more on every axis.",
            )


def padding_not_negative(layer: Layer) -> Problems:
    """Check that padding which was given as numbers is 0 or more.

    Parameters
    ----------
    layer : Layer
        The layer to look at.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2, padding=(-1, 0)))
    >>> [problem.code for problem in checks.padding_not_negative(layer)]
    ['padding-negative']
    """
    if isinstance(layer.config.padding, str):
        return
    for axis in layer.axes:
        if min(axis.before, axis.after) < 0:
            yield negative_padding(axis)


def padding_at_most(axis: Axis, most: int, rule: str) -> Problems:
    """Check that neither side of an axis has too much padding.

    Parameters
    ----------
    axis : Axis
        One of a layer's axes.
    most : int
        The most that a side may have. No padding at all always passes.
    rule : str
        The limit in words, to end the message.

    Examples
    --------
    >>> from qpool.runtimes import Axis, checks
    >>> axis = Axis("width", size=8, kernel=3, before=2)
    >>> [problem.code for problem in checks.padding_at_most(axis, 1, "half is the most")]
    ['padding-too-large']
    """
    most = max(most, 0)
    if max(axis.before, axis.after) > most:
        yield Problem(
            "padding-too-large",
            f"the {axis.name} is padded by {(axis.before, axis.after)} for a kernel of "
            f"{axis.kernel}, and {rule}",
            f"Pad by at most {most}, or {PAD_STEP}.",
        )


def input_not_empty(layer: Layer, *, channels: bool = True) -> Problems:
    """Check that no axis of the input but the batch has size 0.

    Parameters
    ----------
    layer : Layer
        The layer to look at.
    channels : bool, default True
        If False, an input with no channels passes too.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 0), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2))
    >>> [problem.code for problem in checks.input_not_empty(layer)]
    ['input-empty']
    """
    if layer.plane_cells == 0 or (channels and layer.channels == 0):
        message = f"the input's shape is {layer.src.shape}"
        yield Problem("input-empty", message, "Only the batch may be 0.")


def outputs_at_least(layer: Layer, least: int) -> Problems:
    """Check that each well-formed axis has enough outputs.

    Parameters
    ----------
    layer : Layer
        The layer to look at.
    least : int
        1, or 0 for a library that takes an empty output.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", (5, 2)))
    >>> [problem.code for problem in checks.outputs_at_least(layer, 1)]
    ['output-empty']
    """
    for axis in layer.axes:
        if axis.count < least and axis.is_well_formed:
            yield too_few_outputs(axis)


def windows_hold_cells(layer: Layer) -> Problems:
    """Check that along each well-formed axis, every window holds an element of the input.

    Parameters
    ----------
    layer : Layer
        The layer to look at.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("max", 2, padding=(2, 0)))
    >>> [problem.code for problem in checks.windows_hold_cells(layer)]
    ['window-empty']
    """
    for axis in layer.axes:
        if axis.is_well_formed and not axis.cells.all():
            yield empty_window(axis)


def indices_need_max(layer: Layer) -> Problems:
    """Check that indices are asked of a max only.

    Parameters
    ----------
    layer : Layer
        The layer to look at.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2))
    >>> from dataclasses import replace
    >>> layer = replace(layer, indices=qpool.TensorInfo((1, 2, 2, 1), "int64"))
    >>> [problem.code for problem in checks.indices_need_max(layer)]
    ['indices-op']
    """
    if layer.indices and layer.op != "max":
        message = f"indices were asked of {layer.config.op!r}"
        yield Problem("indices-op", message, "Only 'max' has indices.")


def dtype_among(layer: Layer, dtypes: Collection[str], who: str) -> Problems:
    """Check that the input has one of some dtypes.

    Parameters
    ----------
    layer : Layer
        The layer to look at.
    dtypes : collection of str
        Those that pass.
    who : str
        The runtime or the kernel, to start the message.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2))
    >>> print(*checks.dtype_among(layer, ["float32"], "its average"))
    error [dtype-unsupported]: its average does not take int8. Convert the input to float32.
    """
    is_known = dtype_name(layer.dtype) in DTYPES  # any other is refused for every runtime already
    if is_known and dtype_name(layer.dtype) not in dtypes:
        yield Problem(
            "dtype-unsupported",
            f"{who} does not take {layer.dtype}",
            f"Convert the input to {alternatives(dtypes)}.",
        )


def feature_unused(runtime: _Named, layer: Layer, feature: str, kind: str = "") -> Problems:
    """Check that the layer does without a feature.

    Use it where only some kinds of layer lack the feature. If all do, list it in `Runtime.lacks`.

    Parameters
    ----------
    runtime : Runtime
        Gives the message its name.
    layer : Layer
        The layer to look at.
    feature : str
        One of `qpool.runtimes.FEATURES`.
    kind : str, optional
        The kind of layer that lacks it, such as "an average".

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2, dilation=2))
    >>> [problem] = checks.feature_unused(qpool.runtimes.Runtime(), layer, "dilation", "an average")
    >>> problem.message
    'custom cannot express dilation (2) for an average'
    """
    if feature not in _features.BY_NAME:
        raise InputValueError(
            f"{runtime.name} lacks {feature!r}, which is not among {_features.FEATURES}"
        )
    is_used, hint, values = _features.BY_NAME[feature]
    if is_used(layer):
        what = feature + values.format(layer=layer)
        yield cannot_express(runtime, f"{what} for {kind}" if kind else what, hint)


def destination_matches(layer: Layer, role: str = "dst") -> Problems:
    """Check that an output was described with the layout and the shape that the layer gives.

    Parameters
    ----------
    layer : Layer
        The layer to look at.
    role : {"dst", "indices"}, default "dst"
        Which of the layer's outputs to look at.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2))
    >>> from dataclasses import replace
    >>> layer = replace(layer, dst=qpool.TensorInfo((1, 3, 3, 1), "int8"))
    >>> [problem.code for problem in checks.destination_matches(layer)]
    ['dst-shape']
    """
    yield from layout_matches(layer, role)
    if all(axis.count >= 0 and axis.stride for axis in layer.axes):  # else it has no shape
        described = _output(layer, role).layout
        is_reordered = layer.config.keep_dims and len(described) == len(layer.src.layout)
        yield from shape_matches(
            layer, layer.output_shape(described if is_reordered else None), role
        )


def layout_matches(layer: Layer, role: str = "dst") -> Problems:
    """Check that an output was described with the layout that the layer gives.

    Parameters
    ----------
    layer : Layer
        The layer to look at.
    role : {"dst", "indices"}, default "dst"
        Which of the layer's outputs to look at.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2))
    >>> from dataclasses import replace
    >>> layer = replace(layer, dst=qpool.TensorInfo((1, 1, 2, 2), "int8", "NCHW"))
    >>> [problem.code for problem in checks.layout_matches(layer)]
    ['dst-layout']
    """
    tensor, expected = _output(layer, role), output_layout(layer.src, layer.config)
    # A 2-D tensor that was left with the default layout can only be NC.
    if tensor.layout != expected and not (expected == "NC" and len(tensor.shape) == 2):
        yield Problem(
            f"{role}-layout",
            f"{role} is {tensor.layout}, and the layer gives {expected}",
            f"Describe it as {expected}, and transpose afterwards.",
        )


def shape_matches(layer: Layer, expected: tuple[int | None, ...], role: str = "dst") -> Problems:
    """Check that an output was described with some shape. None, on either side, matches any size.

    Parameters
    ----------
    layer : Layer
        The layer to look at.
    expected : tuple of int or None
        The shape.
    role : {"dst", "indices"}, default "dst"
        Which of the layer's outputs to look at.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2))
    >>> from dataclasses import replace
    >>> layer = replace(layer, dst=qpool.TensorInfo((1, 3, 3, 1), "int8"))
    >>> [problem.code for problem in checks.shape_matches(layer, (None, 2, 2, None))]
    ['dst-shape']
    """
    described = _output(layer, role).shape
    matches = len(described) == len(expected) and all(
        size is None or wanted is None or size == wanted
        for size, wanted in zip(described, expected, strict=True)
    )
    if not matches:
        yield Problem(
            f"{role}-shape",
            f"{role} has shape {described}, and the layer gives {expected}",
            "Use the shape from qpool.output_info(), or None for a size to infer.",
        )


def cannot_express(runtime: _Named, what: str, hint: str) -> Problem:
    """Make the error for something that the library's interface has no way to ask for.

    Parameters
    ----------
    runtime : Runtime
        Gives the message its name.
    what : str
        The thing.
    hint : str
        What to change, as a sentence.

    Examples
    --------
    >>> from qpool.runtimes import Runtime, checks
    >>> print(checks.cannot_express(Runtime(), "a 3-D max", "Pool each plane."))
    error [not-expressible]: custom cannot express a 3-D max. Pool each plane.
    """
    return Problem("not-expressible", f"{runtime.name} cannot express {what}", hint)


def needs_plain_pool(runtime: _Named, layer: Layer, what: str) -> Problem:
    """Make the error for an adaptive layer that the library has no kernel for.

    Its hint gives the plain pool with the same windows, or says what to do where there is none.

    Parameters
    ----------
    runtime : Runtime
        Gives the message its name.
    layer : Layer
        An adaptive one.
    what : str
        The kind of layer.

    Examples
    --------
    >>> from qpool.runtimes import Layer, Runtime, checks
    >>> config = qpool.PoolConfig("max", "adaptive", output_size=6)
    >>> layer = Layer.of(qpool.TensorInfo((1, 13, 13, 8), "int8"), config)
    >>> checks.needs_plain_pool(Runtime(), layer, "an adaptive max").hint
    "Use PoolConfig('max', 3, stride=2), which has the same windows, or convert."
    """
    return cannot_express(runtime, what, plain_pool_hint(layer, layer.src))


def negative_padding(axis: Axis) -> Problem:
    """Make the error for padding below 0.

    Parameters
    ----------
    axis : Axis
        One of a layer's axes.

    Examples
    --------
    >>> from qpool.runtimes import Axis, checks
    >>> checks.negative_padding(Axis("width", size=8, kernel=3, before=-1)).message
    'the width is padded by (-1, 0)'
    """
    message = f"the {axis.name} is padded by {(axis.before, axis.after)}"
    return Problem("padding-negative", message, "To crop, slice the input.")


def kernel_too_large(axis: Axis) -> Problem:
    """Make the error for a kernel that is longer than the library allows for the input.

    Parameters
    ----------
    axis : Axis
        One of a layer's axes.

    Examples
    --------
    >>> from qpool.runtimes import Axis, checks
    >>> checks.kernel_too_large(Axis("width", size=2, kernel=3)).message
    'the kernel of 3 is too long for a width of 2, padded by (0, 0)'
    """
    return Problem(
        "kernel-too-large",
        f"the kernel of {axis.kernel} is too long for a {axis.name} of {axis.size}, padded by "
        f"{(axis.before, axis.after)}",
        f"Use a smaller kernel, or {PAD_STEP}.",
    )


def too_few_outputs(axis: Axis) -> Problem:
    """Make the error for an axis whose output size is too small.

    Parameters
    ----------
    axis : Axis
        One of a layer's axes.

    Examples
    --------
    >>> from qpool.runtimes import Axis, checks
    >>> checks.too_few_outputs(Axis("width", size=2, kernel=3)).message
    'a window of 3 on a width of 2, padded by (0, 0), gives an output size of 0'
    """
    if not axis.is_regular:
        message = f"the output_size is {axis.count} along the {axis.name}"
        return Problem("output-empty", message, "Use 1 or more; None keeps an axis.")
    return Problem(
        "output-empty",
        f"a window of {axis.span} on a {axis.name} of {axis.size}, padded by "
        f"{(axis.before, axis.after)}, gives an output size of {axis.count}",
        "Use a smaller kernel or more padding, and check that the layout fits the data.",
    )


def empty_window(axis: Axis, outcome: str = "") -> Problem:
    """Make the error for a window that holds no input element. It names the first such window.

    Parameters
    ----------
    axis : Axis
        One of a layer's axes.
    outcome : str, optional
        What the library does there, to end the message.

    Examples
    --------
    >>> from qpool.runtimes import Axis, checks
    >>> checks.empty_window(Axis("width", size=4, kernel=2, before=2, count=5)).code
    'window-empty'
    """
    output = distinct_outputs(axis)[axis.cells.argmin()]
    message = (
        f"along the {axis.name}, the window of output {output} holds no input element (size "
        f"{axis.size}, kernel {axis.kernel}, stride {axis.stride}, dilation {axis.dilation}, "
        f"padding {(axis.before, axis.after)})"
    )
    return Problem(
        "window-empty",
        f"{message}: {outcome}" if outcome else message,
        "Use less padding or dilation, or turn ceil_mode off.",
    )


def _output(layer: Layer, role: str) -> TensorInfo:
    tensor = {"dst": layer.dst, "indices": layer.indices}.get(role)
    if tensor is None:
        raise InputValueError(f"the layer has no output {role!r}")
    return tensor
