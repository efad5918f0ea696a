"""Turns a valid layer into a plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from qpool._core.arguments import Array, as_name
from qpool._core.arithmetic import CellFormula, Exact, Formula, PlannedArithmetic, Windows
from qpool._core.errors import InputTypeError, InputValueError, NotModelledError
from qpool._core.geometry import Axis, Ints, covers_input, distinct_outputs, per_output
from qpool._core.layer import Layer
from qpool._core.plan import Outside, Plan, Reduction
from qpool._core.tensor import (
    QuantParams,
    dtype_name,
    scales_of,
    value_range,
    zero_points_of,
)
from qpool._dispatch.fitting import window_sizes_of
from qpool.runtimes import KernelPath, Runtime
from qpool.runtimes._float_pool import FloatPool, FloatPoolOnLayer

_REDUCTIONS: dict[str, Reduction] = {
    "max": "max",
    "avg": "sum",
    "sum": "sum",
    "l2": "squares",
    "rms": "squares",
}
_MOST_FORMULAS_TRIED = 1024  # sizes of window, times bands of channels


def plan_for(layer: Layer, runtime: Runtime) -> Plan:
    """Ask the runtime all that a kernel needs to know of a layer that it has found valid."""
    require_known_bytes(runtime)
    path = runtime.choose_path(layer)
    axes = layer.axes
    divisors = tuple(divisors_along(layer, runtime, axis) for axis in axes)
    arithmetic = Exact(None, layer.dst.quant) if layer.is_float else runtime.arithmetic(layer)
    bounds = stored_bounds(layer, runtime)
    if isinstance(arithmetic, FloatPool):
        floats = FloatPoolOnLayer.of(arithmetic, layer)
        arithmetic = floats.planned(_window_sizes(axes, divisors))
        if layer.config.activation is not None:  # its bounds are quantized like any other float
            bounds = _unless_idle(floats.stored_bounds(), layer)
    if layer.is_adaptive:
        along_axes = zip(axes, divisors, strict=True)
        axes, divisors = zip(
            *(_regular_if_any(*each, arithmetic) for each in along_axes), strict=True
        )
    folded_shape: tuple[int, ...] = ()
    # One window is one contiguous run of pixels. Only a function of the elements needs its shape.
    if all(map(covers_input, axes)) and not isinstance(arithmetic, CellFormula):
        folded_shape = tuple(axis.size for axis in axes)
        axes = (Axis("plane", layer.plane_cells, layer.plane_cells, count=1),)
        divisors = (reduce(np.multiply, divisors),)
    dtype = _bytes_read_as(path)
    plan = Plan(
        reduction=_REDUCTIONS[layer.op],
        dtype=dtype,
        out_dtype=layer.dst.dtype if dtype == layer.dtype else dtype,
        channels=layer.channels,
        channels_last=layer.channels_last or layer.channels == 1,
        axes=axes,
        divisors=divisors,
        arithmetic=arithmetic,
        bounds=bounds,
        outside=_outside_taps(path),
        numbering=runtime.numbering(layer) if layer.indices else None,
        folded_shape=folded_shape,
    )
    _check_arithmetic(plan, runtime)
    simplest = _simplest_arithmetic(plan)
    return plan if simplest is arithmetic else replace(plan, arithmetic=simplest)


def _window_sizes(axes: tuple[Axis, ...], divisors: tuple[Ints, ...]) -> Iterator[tuple[int, int]]:
    """Each combination of a window's elements and its divisor, the largest first."""
    along_axes = (
        sorted(set(zip(a.cells.tolist(), d.tolist(), strict=True)), reverse=True)
        for a, d in zip(axes, divisors, strict=True)
    )
    for sizes in itertools.product(*along_axes):
        elements, divisor = map(math.prod, zip(*sizes, strict=True))
        yield elements, divisor


def _regular_if_any(axis: Axis, divisors: Ints, arithmetic: PlannedArithmetic) -> tuple[Axis, Ints]:
    """An adaptive axis and its divisors as a plain pool's, which opens faster loops to the plan."""
    regular = None if axis.is_regular else axis.as_regular()
    # The other kinds of arithmetic may treat a window that reaches into padding in another way.
    if regular is None or (regular.has_borders and not isinstance(arithmetic, Exact | Formula)):
        return axis, divisors
    distinct = divisors[distinct_outputs(regular)]
    has_same_divisors = np.array_equal(per_output(regular, distinct), divisors)
    return (regular, distinct) if has_same_divisors else (axis, divisors)


def require_known_bytes(runtime: Runtime) -> None:
    """Raise for a runtime that gives verdicts only."""
    if not runtime.verdicts_only:
        return
    message = f"qpool knows {runtime.name}'s verdicts and shapes only, and not its bytes"
    if runtime.likely_bytes:
        message += f": the best guess for them is {runtime.likely_bytes}"
    raise NotModelledError(message)


def divisors_along(layer: Layer, runtime: Runtime, axis: Axis) -> Ints:
    """The divisor of each distinct window along one axis: 1 for an op that does not divide."""
    if layer.op not in ("avg", "rms"):
        return np.ones(len(axis.cells), np.int64)
    divisors = np.asarray(runtime.divisors(layer, axis), np.int64)
    if divisors.shape not in ((), (1,), axis.cells.shape):
        raise InputValueError(
            f"{runtime.name} gives divisors of shape {divisors.shape}, and the {axis.name} has "
            f"{len(axis.cells)} distinct windows: give one for each of axis.starts, or one for all"
        )
    return np.maximum(divisors, np.zeros(len(axis.cells), np.int64))


def stored_bounds(layer: Layer, runtime: Runtime) -> tuple[Array, Array] | None:
    """The activation's bounds as stored outputs, or None if it clamps nothing.

    Rounding keeps order, so clamping the stored value is clamping the real one.
    """
    if layer.config.activation is None:
        return None
    dtype = layer.dst.dtype
    if dtype.kind == "f":
        with np.errstate(over="ignore", under="ignore"):
            low, high = np.array(layer.activation_bounds).astype(dtype).astype(np.float64)
        return np.array([low]), np.array([high])
    path = runtime.choose_path(layer)
    lows, highs = (_stored_bound(path, bound) for bound in layer.activation_bounds)
    return _unless_idle((lows, highs), layer)


def _unless_idle(bounds: tuple[Array, Array], layer: Layer) -> tuple[Array, Array] | None:
    least, most = value_range(layer.dst.dtype)
    return None if (bounds[0] == least).all() and (bounds[1] == most).all() else bounds


def _stored_bound(path: KernelPath, bound: float) -> Array:
    """One value for each channel, or a single one if they are all the same."""
    quant = path.layer.dst.quant
    least, most = value_range(path.layer.dst.dtype)
    stored = [
        path.stored_bound(bound, scale, zero_point) if math.isfinite(bound) else bound
        for scale, zero_point in zip(scales_of(quant), zero_points_of(quant), strict=True)
    ]
    saturated = tuple(min(max(value, least), most) for value in stored)
    return np.array(_one_if_alike(saturated), np.float64, ndmin=1)


def _bytes_read_as(path: KernelPath) -> np.dtype[Any]:
    layer, dtype = path.layer, np.dtype(path.reads_bytes_as())
    swaps_sign = {dtype_name(dtype), dtype_name(layer.dtype)} == {"uint8", "int8"}
    if dtype != layer.dtype and not (swaps_sign and layer.dst.dtype == layer.dtype):
        raise InputValueError(
            f"{path.runtime.name} reads {layer.dtype} as {dtype}, and only uint8 and int8 can "
            "stand for each other, in a layer that keeps its dtype"
        )
    return dtype


def _outside_taps(path: KernelPath) -> Outside:
    """What a max reads outside the input, or "skip" wherever that gives the same."""
    axes = path.layer.axes
    if path.layer.op != "max" or not any(axis.has_borders for axis in axes):
        return "skip"
    outside = path.outside_taps()
    as_name(outside, ("skip", "edge", "zero"), f"outside_taps of {path.runtime.name}")
    # An edge element is already in every dense window that reaches past it, unless that is empty.
    is_dense = all(axis.dilation == 1 and axis.cells.all() for axis in axes)
    return "skip" if outside == "edge" and is_dense else outside


def _check_arithmetic(plan: Plan, runtime: Runtime) -> None:
    arithmetic = plan.arithmetic
    if not isinstance(arithmetic, PlannedArithmetic):
        raise InputTypeError(
            f"{runtime.name}'s arithmetic must be Exact, Formula, FloatPool, OrderedSum "
            "or CellFormula"
        )
    if isinstance(arithmetic, Exact):
        quants = (arithmetic.quant, arithmetic.out_quant)
        suits = all(len(scales_of(quant)) in (1, plan.channels) for quant in quants)
    elif isinstance(arithmetic, Formula):
        suits = plan.out_dtype.kind != "f" and plan.reduction != "squares"
    else:
        suits = plan.out_dtype.kind != "f" and plan.reduction == "sum"
    if not suits:
        raise InputValueError(f"{runtime.name}'s arithmetic does not suit this layer: {arithmetic}")


def _simplest_arithmetic(plan: Plan) -> PlannedArithmetic:
    """Drop the parameters that cancel, which opens faster kernels to the plan."""
    if not isinstance(plan.arithmetic, Exact):
        return Exact() if _keeps_every_maximum(plan) else plan.arithmetic
    quants = (plan.arithmetic.quant, plan.arithmetic.out_quant)
    scale, out_scale = (_one_if_alike(scales_of(quant)) for quant in quants)
    zero_point, out_zero_point = (_one_if_alike(zero_points_of(quant)) for quant in quants)
    if scale == out_scale:
        scale = out_scale = 1.0
        if zero_point == out_zero_point and _cancels(plan, plan.arithmetic.quant):
            zero_point = out_zero_point = 0
    quant, out_quant = quants
    return Exact(_reduced(quant, scale, zero_point), _reduced(out_quant, out_scale, out_zero_point))


def _keeps_every_maximum(plan: Plan) -> bool:
    """Whether an 8-bit max has a formula that changes no value, as a trip through floats may."""
    is_of_bytes = plan.dtype == plan.out_dtype and plan.dtype.itemsize == 1
    if not (isinstance(plan.arithmetic, Formula) and plan.reduction == "max" and is_of_bytes):
        return False
    if math.prod(map(len, plan.window_sizes)) * len(plan.bands) > _MOST_FORMULAS_TRIED:
        return False
    low, high = plan.sum_range(cells=1)
    values = np.arange(low, high + 1)
    return all(
        np.array_equal(
            plan.apply_formula(Windows(values, size.cells, size.divisor, channel, size.shape)),
            values,
        )
        for size in set(window_sizes_of(plan))
        for channel in plan.bands
    )


def _cancels(plan: Plan, quant: QuantParams | None) -> bool:
    """Whether a zero point that both sides share, at one scale, changes no output."""
    if plan.reduction != "sum":
        return plan.reduction == "max"  # a max only picks
    # In a mean of input elements it matters only by its parity, which says which way a tie goes.
    is_mean = all(elements == divisor for sizes in plan.window_sizes for elements, divisor in sizes)
    is_even = all(each % 2 == 0 for each in zero_points_of(quant))
    return is_mean and (is_even or plan.max_divisor == 1)


def _reduced(quant: QuantParams | None, scale: Any, zero_point: Any) -> QuantParams | None:
    """What is left of `quant`: these parameters, or None if they change nothing."""
    if (scale, zero_point) == (1.0, 0):
        return None
    if quant and quant.axis is None and (scale, zero_point) == (quant.scale, quant.zero_point):
        return quant
    return QuantParams(scale, zero_point, axis=-1)


def _one_if_alike(values: tuple[Any, ...]) -> Any:
    return values[0] if len(set(values)) == 1 else values
