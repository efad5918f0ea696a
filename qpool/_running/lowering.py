"""Turns a valid layer into a plan."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from qpool._descriptions.arguments import Array
from qpool._descriptions.config import activation_bounds
from qpool._descriptions.errors import InputTypeError, InputValueError
from qpool._descriptions.geometry import Axis, Ints, covers_input, has_borders
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import (
    Arithmetic,
    Exact,
    Formula,
    Outside,
    Plan,
    Reduction,
)
from qpool._descriptions.tensor import QuantParams, scales_of, value_range, zero_points_of
from qpool.runtimes import Runtime

_REDUCTIONS: dict[str, Reduction] = {"max": "max", "l2": "squares", "rms": "squares"}


def plan_for(layer: Layer, runtime: Runtime) -> Plan:
    axes = layer.axes
    divisors = tuple(divisors_along(layer, runtime, axis) for axis in axes)
    if all(map(covers_input, axes)):  # one window, which is one contiguous run of pixels
        cells = math.prod(axis.size for axis in axes)
        axes = (Axis("plane", cells, cells, count=1),)
        divisors = (np.prod(divisors, axis=0),)
    dtype = runtime._compared_as(layer)
    plan = Plan(
        reduction=_REDUCTIONS.get(layer.op, "sum"),
        dtype=dtype,
        out_dtype=layer.dst.dtype if dtype == layer.dtype else dtype,
        channels=layer.channels,
        channels_last=layer.channels_last or layer.channels == 1,
        axes=axes,
        divisors=divisors,
        arithmetic=Exact(None, layer.dst.quant) if layer.is_float else runtime.arithmetic(layer),
        bounds=stored_bounds(layer, runtime),
        outside=_outside(layer, runtime),
        numbering=runtime.numbering(layer) if layer.indices else None,
    )
    _check_arithmetic(plan, runtime)
    return replace(plan, arithmetic=_simplest(plan))


def divisors_along(layer: Layer, runtime: Runtime, axis: Axis) -> Ints:
    if layer.op not in ("avg", "rms"):
        return np.ones_like(axis.cells)
    divisors = np.asarray(runtime.divisors(layer, axis), np.int64)
    return np.maximum(np.broadcast_to(divisors, axis.cells.shape), 0)


def _check_arithmetic(plan: Plan, runtime: Runtime) -> None:
    arithmetic = plan.arithmetic
    if not isinstance(arithmetic, Arithmetic):
        raise InputTypeError(f"{runtime.name}'s arithmetic must be Exact, Formula or OrderedSum")
    if isinstance(arithmetic, Exact):
        quants = (arithmetic.quant, arithmetic.out_quant)
        fits = all(len(scales_of(quant)) in (1, plan.channels) for quant in quants)
    elif isinstance(arithmetic, Formula):
        fits = plan.out_dtype.kind != "f" and plan.reduction != "squares"
    else:
        fits = plan.out_dtype.kind != "f" and plan.reduction == "sum"
    if not fits:
        raise InputValueError(f"{runtime.name}'s arithmetic does not suit this layer: {arithmetic}")


def _simplest(plan: Plan) -> Arithmetic:
    """Drops the parameters that cancel, which opens faster kernels to the plan."""
    if not isinstance(plan.arithmetic, Exact):
        return plan.arithmetic
    quants = (plan.arithmetic.quant, plan.arithmetic.out_quant)
    scales = [_collapsed(scales_of(quant)) for quant in quants]
    zero_points = [_collapsed(zero_points_of(quant)) for quant in quants]
    if scales[0] == scales[1]:
        scales = [1.0, 1.0]
        # A max only picks, and in a mean of input cells a zero point matters only by its parity.
        is_mean = all(cells == divisor for sizes in plan.window_sizes for cells, divisor in sizes)
        is_even = not (np.array(zero_points[0]) % 2).any() or plan.max_divisor == 1
        cancels = plan.reduction == "max" or (plan.reduction == "sum" and is_mean and is_even)
        if zero_points[0] == zero_points[1] and cancels:
            zero_points = [0, 0]
    pairs = zip(scales, zero_points, strict=True)
    return Exact(*(None if pair == (1.0, 0) else QuantParams(*pair, axis=-1) for pair in pairs))


def _collapsed(values: tuple[Any, ...]) -> Any:
    return values[0] if len(set(values)) == 1 else values


def _outside(layer: Layer, runtime: Runtime) -> Outside:
    outside = runtime._outside(layer) if layer.op == "max" else "skip"
    # An edge cell is already in every dense window that reaches past it, unless that is empty.
    is_dense = all(axis.dilation == 1 and axis.cells.all() for axis in layer.axes)
    if not any(map(has_borders, layer.axes)) or (outside == "edge" and is_dense):
        return "skip"
    return outside


def stored_bounds(layer: Layer, runtime: Runtime) -> tuple[Array, Array] | None:
    """Rounding keeps order, so clamping the stored value is clamping the real one."""
    if layer.config.activation is None:
        return None
    dtype, quant = layer.dst.dtype, layer.dst.quant
    if dtype.kind == "f":
        with np.errstate(over="ignore", under="ignore"):
            low, high = np.array(activation_bounds(layer.config)).astype(dtype).astype(np.float64)
        return np.array([low]), np.array([high])
    least, most = value_range(dtype)
    ends = []
    for bound in activation_bounds(layer.config):
        stored = [
            runtime._clamp(layer, bound, *pair) if math.isfinite(bound) else bound
            for pair in zip(scales_of(quant), zero_points_of(quant), strict=True)
        ]
        clipped = tuple(min(max(value, least), most) for value in stored)
        ends.append(np.array(_collapsed(clipped), np.float64, ndmin=1))
    return None if (ends[0] == least).all() and (ends[1] == most).all() else (ends[0], ends[1])
