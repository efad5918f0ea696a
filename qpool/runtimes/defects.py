"""Things that several libraries accept and then get wrong, for a runtime's `defects`.

One that takes a layer and yields problems yields none for a layer that is spared. The others
return a problem, and leave the condition to you.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from qpool._core import status
from qpool._core.layer import Layer
from qpool._core.offsets import whole_offset_scales
from qpool._core.status import Problem, Problems
from qpool._core.tensor import QuantParams, TensorInfo
from qpool.runtimes import checks

if TYPE_CHECKING:
    from qpool.runtimes._runtime import Runtime

__all__ = [
    "as_warnings",
    "biased_mean",
    "counted_overhang",
    "crash",
    "divides_otherwise",
    "empty_output",
    "empty_windows",
    "extreme_scales",
    "float32_integers",
    "garbage",
    "not_modelled",
    "raw_zero_padding",
    "rounded_offset",
    "warning",
    "wrapping_sum",
]

_FLOAT32_NOISE = 0.01  # in output LSBs: a shift below this is no fault


def warning(code: str, message: str, hint: str, *, imitated: bool = True) -> Problem:
    """Make a warning: the layer runs, and its result is wrong, always or for some data.

    Parameters
    ----------
    code : str
        Names the kind of fault.
    message : str
        What goes wrong, with no full stop.
    hint : str
        What to change, as a sentence.
    imitated : bool, default True
        Whether the runtime's `arithmetic` and `divisors` reproduce the fault. If not, its bytes
        count as unknown for the layer.

    Examples
    --------
    >>> print(qpool.runtimes.defects.warning("npu-drift", "long sums drift", "Pool in two steps."))
    warning [npu-drift]: long sums drift. Pool in two steps.
    """
    return Problem(code, message, hint, "warning", imitated=imitated)


def as_warnings(problems: Problems, *, imitated: bool = True) -> Problems:
    """Turn errors into warnings, for a library that runs what others refuse.

    Parameters
    ----------
    problems : iterable of Problem
        Such as those of a function in `checks`.
    imitated : bool, default True
        Whether the runtime's `arithmetic` and `divisors` reproduce the fault. If not, its bytes
        count as unknown for the layer.

    Examples
    --------
    >>> from qpool.runtimes import Layer, checks, defects
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", (5, 2)))
    >>> [problem.severity for problem in defects.as_warnings(checks.outputs_at_least(layer, 1))]
    ['warning']
    """
    return (replace(problem, severity="warning", imitated=imitated) for problem in problems)


def crash(runtime: Runtime, what: str, hint: str) -> Problem:
    """Make the error for a layer that passes the library's check, and then kills the process.

    Parameters
    ----------
    runtime : Runtime
        Gives the message its name.
    what : str
        The kind of layer.
    hint : str
        What to change, as a sentence.

    Examples
    --------
    >>> from qpool.runtimes import Runtime, defects
    >>> defects.crash(Runtime(), "a stride of 0", "Use 1 or more.").message
    'custom accepts a stride of 0, and then crashes'
    """
    return Problem("crash", f"{runtime.name} accepts {what}, and then crashes", hint)


def garbage(runtime: Runtime, what: str, hint: str) -> Problem:
    """Make the error for a layer that passes the library's check, and gives meaningless values.

    Parameters
    ----------
    runtime : Runtime
        Gives the message its name.
    what : str
        The kind of layer.
    hint : str
        What to change, as a sentence.

    Examples
    --------
    >>> from qpool.runtimes import Runtime, defects
    >>> defects.garbage(Runtime(), "int32", "Use float32.").message
    'custom accepts int32, and returns garbage'
    """
    return Problem("garbage", f"{runtime.name} accepts {what}, and returns garbage", hint)


def not_modelled(runtime: Runtime, what: str) -> Problem:
    """Make the warning for a layer whose rounding has not been worked out.

    Pooling such a layer raises `NotModelledError`.

    Parameters
    ----------
    runtime : Runtime
        Gives the message its name.
    what : str
        The kind of layer.

    Examples
    --------
    >>> from qpool.runtimes import Runtime, defects
    >>> defects.not_modelled(Runtime(), "a 3-D average").imitated
    False
    """
    return status.not_modelled(runtime.name, what)


def empty_output(layer: Layer) -> Problems:
    """Warn of each axis that has no outputs, for a library that returns an empty tensor.

    Parameters
    ----------
    layer : Layer
        The layer to look at.

    Examples
    --------
    >>> from qpool.runtimes import Layer, defects
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", (5, 2)))
    >>> [problem.code for problem in defects.empty_output(layer)]
    ['output-empty']
    """
    return as_warnings(checks.too_few_outputs(axis) for axis in layer.axes if axis.count < 1)


def empty_windows(layer: Layer, outcome: str) -> Problems:
    """Give an error for each axis with a window that holds no input element.

    Unlike `checks.windows_hold_cells`, it also sees a kernel or a size below 1. Pass the result to
    `as_warnings` if the library writes a repeatable value there.

    Parameters
    ----------
    layer : Layer
        The layer to look at.
    outcome : str
        What the library does there, to end the message.

    Examples
    --------
    >>> from qpool.runtimes import Layer, defects
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("max", 2, padding=(2, 0)))
    >>> [problem.code for problem in defects.empty_windows(layer, "it writes 0")]
    ['window-empty']
    """
    if not layer.has_outputs:
        return
    for axis in layer.axes:
        if np.count_nonzero(axis.cells) < len(axis.cells):
            yield checks.empty_window(axis, outcome)


def divides_otherwise(runtime: Runtime, layer: Layer) -> bool:
    """Tell whether some average of input elements has another divisor than was asked for.

    Parameters
    ----------
    runtime : Runtime
        Gives the divisors.
    layer : Layer
        The layer to look at.

    Examples
    --------
    >>> from qpool.runtimes import Layer, Runtime, defects
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 3, padding=1))
    >>> class WholeKernel(Runtime):
    ...     def divisors(self, layer, axis):
    ...         return axis.kernel
    >>> defects.divides_otherwise(WholeKernel(), layer)
    True
    """
    if layer.op not in ("avg", "rms"):
        return False
    for axis in layer.axes:
        differs = np.not_equal(runtime.divisors(layer, axis), layer.standard_divisors(axis))
        if differs[axis.cells > 0].any():
            return True
    return False


def counted_overhang(runtime: Runtime, layer: Layer) -> Problems:
    """Warn where a runtime that divides by the whole kernel counts taps past the padding.

    Parameters
    ----------
    runtime : Runtime
        Gives the divisors, and the message its name.
    layer : Layer
        The layer to look at.

    Examples
    --------
    >>> from qpool.runtimes import Layer, Runtime, defects
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 3, ceil_mode=True))
    >>> class WholeKernel(Runtime):
    ...     def divisors(self, layer, axis):
    ...         return axis.kernel
    >>> [problem.code for problem in defects.counted_overhang(WholeKernel(), layer)]
    ['overhang-counted']
    """
    if not divides_otherwise(runtime, layer):
        return
    hint = "Pad so that the windows fit."
    if layer.config.count_include_pad:
        hint = "Pad so that the windows fit, or train with count_include_pad off."
    yield warning(
        "overhang-counted",
        f"{runtime.name} divides by the whole kernel where the last window hangs past the "
        "padding, which shrinks those averages",
        hint,
    )


def raw_zero_padding(runtime: Runtime, layer: Layer) -> Problems:
    """Warn where counted padding adds a stored 0, and real zero is stored as something else.

    Parameters
    ----------
    runtime : Runtime
        Gives the divisors, and the message its name.
    layer : Layer
        The layer to look at.

    Examples
    --------
    >>> from qpool.runtimes import Layer, Runtime, defects
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8", quant=qpool.QuantParams(0.1, -128))
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 3, padding=1, count_include_pad=True))
    >>> [problem.code for problem in defects.raw_zero_padding(Runtime(), layer)]
    ['padding-raw-zero']
    """
    if layer.op != "avg" or layer.zero_point == 0:
        return
    if any(np.count_nonzero(runtime.divisors(layer, axis) != axis.cells) for axis in layer.axes):
        yield warning(
            "padding-raw-zero",
            f"{runtime.name} counts padding as a stored 0, and real zero is stored as "
            f"{layer.zero_point}: averages at the borders are off by up to that many LSBs",
            "Pad with the zero point in a separate operator.",
        )


def wrapping_sum(runtime: Runtime, layer: Layer, hint: str) -> Problem:
    """Make the warning for a sum that can overflow its 32 bits.

    Parameters
    ----------
    runtime : Runtime
        Gives the message its name.
    layer : Layer
        Gives the message its dtype and its window's size.
    hint : str
        What to change, as a sentence.

    Examples
    --------
    >>> from qpool.runtimes import Layer, Runtime, defects
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int32")
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2))
    >>> defects.wrapping_sum(Runtime(), layer, "Use smaller values.").code
    'sum-wraps'
    """
    return warning(
        "sum-wraps",
        f"{runtime.name} holds the sum of {layer.largest_window} {layer.dtype} elements in 32 "
        "bits, and large values wrap around",
        hint,
    )


def extreme_scales(runtime: Runtime, layer: Layer) -> Problem:
    """Make the warning for scales that float32 cannot work with, as `FloatPool.can_overflow` finds.

    Parameters
    ----------
    runtime : Runtime
        Gives the message its name.
    layer : Layer
        Gives the scales.
    """
    return warning(
        "scale-extreme",
        f"with scales of {layer.scale:.3g} and {layer.out_scale:.3g}, {runtime.name}'s float32 "
        "arithmetic can overflow, or lose whole LSBs",
        "Choose scales that are nearer to each other, and to 1.",
        imitated=False,
    )


def float32_integers(runtime: Runtime) -> Problem:
    """Make the warning for wide integers that pass through float32.

    Parameters
    ----------
    runtime : Runtime
        Gives the message its name.

    Examples
    --------
    >>> from qpool.runtimes import Runtime, defects
    >>> defects.float32_integers(Runtime()).code
    'float32-precision'
    """
    return warning(
        "float32-precision",
        f"{runtime.name} takes these integers through float32, which changes values and sums "
        "beyond 2**24",
        "Keep each window's sum within 2**24 of zero.",
    )


def biased_mean(runtime: Runtime, how: str, hint: str) -> Problem:
    """Make the warning for averages that err to one side, as truncated ones do.

    Parameters
    ----------
    runtime : Runtime
        Gives the message its name.
    how : str
        What the library does, to follow its name.
    hint : str
        What to change, as a sentence.

    Examples
    --------
    >>> from qpool.runtimes import Runtime, defects
    >>> print(defects.biased_mean(Runtime(), "rounds averages down", "Use float32."))
    warning [mean-biased]: custom rounds averages down. Use float32.
    """
    return warning("mean-biased", f"{runtime.name} {how}", hint)


def rounded_offset(
    runtime: Runtime,
    layer: Layer,
    stored: float,
    *,
    stored_for: Callable[[Layer], float] | None = None,
) -> Problems:
    """Warn where the input's zero point is rounded to output LSBs, which shifts every output.

    Parameters
    ----------
    runtime : Runtime
        Gives the message its name.
    layer : Layer
        The layer to look at.
    stored : float
        The whole number that the library uses for `zero_point * scale / out_scale`.
    stored_for : callable, optional
        Gives that number for any layer, by the library's own arithmetic. With it, the hint names
        an output scale within 2% that it shows to have no shift, if there is one.

    Examples
    --------
    >>> from qpool.runtimes import Layer, Runtime, defects
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "int8", quant=qpool.QuantParams(0.1, -128))
    >>> layer = Layer.of(src, qpool.PoolConfig("avg", 2), qpool.QuantParams(0.3))
    >>> [problem.code for problem in defects.rounded_offset(Runtime(), layer, -42)]
    ['offset-rounded']
    """
    shift = _shift(layer, stored)
    if abs(shift) < _FLOAT32_NOISE:
        return
    hint = "Measure whether it matters, with qpool audit --inputs."
    if stored_for and (scale := _scale_without_shift(layer, stored_for)):
        hint = f"An output scale of {scale!s} has no such shift. Use every digit."
    yield warning(
        "offset-rounded",
        f"{runtime.name} converts the input's zero point {layer.zero_point} to a whole number "
        f"of output LSBs, which shifts every output by {shift:+.2f} LSB before rounding",
        hint,
    )


def _shift(layer: Layer, stored: float) -> float:
    return layer.zero_point * layer.scale / layer.out_scale - stored


def _scale_without_shift(layer: Layer, stored_for: Callable[[Layer], float]) -> np.float32 | None:
    """A scale that only nearly makes the offset whole can be truncated a whole LSB off."""
    dst = layer.dst
    for scale in whole_offset_scales(layer.zero_point, layer.scale, layer.out_scale):
        quant = QuantParams(scale, layer.out_zero_point)
        adjusted = replace(layer, dst=TensorInfo(dst.shape, dst.dtype, dst.layout, quant))
        if abs(_shift(adjusted, stored_for(adjusted))) < _FLOAT32_NOISE:
            return np.float32(scale)
    return None
