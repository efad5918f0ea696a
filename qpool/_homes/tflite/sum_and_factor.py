"""The quantized SUM, MUL and DIV with which a mean can be spelled, as measured on x86-64."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qpool._core.tensor import scales_of, value_range, zero_points_of
from qpool._homes.tflite.named import has_xnnpack, is_micro, is_x86
from qpool._homes.tflite.operators import Operation
from qpool.runtimes import Runtime, Windows
from qpool.runtimes._builtin.litert.mean import Rescaler
from qpool.runtimes.rounding import f32, shift_ties_away, shift_ties_up, ties_away, ties_even

_QUANTIZED_DTYPES = ("int8", "uint8", "int16")
_XNNPACK_MUL_RATIOS = (2.0**-16, 2.0**8)
_SAFE_MAGNITUDE = 2**30  # well within int32, with a zero point added
# DIV finds a reciprocal by Newton's method from the line 48/17 - 32/17 * x, with 29 fraction bits.
_ONE = 2**29
_START, _SLOPE = round(48 / 17 * _ONE), round(-32 / 17 * _ONE)
_NEWTON_STEPS = 3


def is_modelled(runtime: Runtime, operation: Operation) -> bool:
    """Whether the operator is quantized, and its scales are far from overflowing anything."""
    layer, step = operation.layer, operation.step
    quants = [layer.src.quant, layer.dst.quant]
    if step.operator != "SUM":
        quants.append(step.constant_quant)
    if not is_x86(runtime) or not all(quant and scales_of(quant)[0] > 0 for quant in quants):
        return False
    if layer.dtype.name not in _QUANTIZED_DTYPES or layer.dst.dtype != layer.dtype:
        return False
    if layer.dtype == "int16" and any(zero_points_of(quant)[0] for quant in quants):
        return False
    low, high = value_range(layer.dtype)
    ratio = float(_ratio(operation))
    if not 0 < ratio < math.inf:
        return False
    if step.operator == "SUM":
        return (high - low) * operation.cells * max(2 * ratio, 1) < _SAFE_MAGNITUDE
    if step.operator == "DIV":
        # The quotient is shifted right, by at most 31 bits, whatever the dividend's length.
        exponent = Rescaler.of(ratio).exponent - _constant(operation).bit_length() + 1
        return _constant(operation) > 0 and 0 <= exponent <= 31 - (high - low).bit_length()
    if _is_delegated(runtime, operation):
        return _XNNPACK_MUL_RATIOS[0] <= ratio < _XNNPACK_MUL_RATIOS[1]
    return max(-low, high) * abs(_constant(operation)) * max(2 * ratio, 1) < _SAFE_MAGNITUDE


def function_of(runtime: Runtime, operation: Operation) -> Callable[[Windows], Any]:
    """The outputs for each total, before they saturate. A factor's total is its input."""
    function = {"SUM": _sum, "MUL": _multiply, "DIV": _divide}[operation.operator]
    return partial(function, runtime, operation)


def _is_delegated(runtime: Runtime, operation: Operation) -> bool:
    return has_xnnpack(runtime) and operation.layer.dtype.itemsize == 1


def _constant(operation: Operation) -> int:
    return int(operation.step.constant) - zero_points_of(operation.step.constant_quant)[0]


def _ratio(operation: Operation) -> Any:
    """What a quotient is scaled by, in float64, or a sum or XNNPACK's product, in float32."""
    layer, constant_scale = operation.layer, scales_of(operation.step.constant_quant)[0]
    if operation.operator == "DIV":
        return layer.scale / (constant_scale * layer.out_scale)
    with np.errstate(all="ignore"):
        return f32(layer.scale) * f32(constant_scale) / f32(layer.out_scale)


def _sum(runtime: Runtime, operation: Operation, windows: Windows) -> Any:
    layer, cells, ratio = operation.layer, operation.cells, _ratio(operation)
    centred = windows.total - cells * layer.zero_point
    if is_micro(runtime):
        return Rescaler.of(layer.scale / layer.out_scale).apply(centred) + layer.out_zero_point
    if _is_delegated(runtime, operation):
        offset = f32(-cells * layer.zero_point) * ratio + f32(layer.out_zero_point)
        return ties_even(f32(windows.total) * ratio + offset)
    if not layer.requantizes:
        return centred + layer.out_zero_point
    offset = f32(-layer.zero_point) * ratio * f32(cells)
    return ties_away(f32(windows.total) * ratio + offset) + layer.out_zero_point


def _multiply(runtime: Runtime, operation: Operation, windows: Windows) -> Any:
    layer = operation.layer
    product = (windows.total - layer.zero_point) * _constant(operation)
    if _is_delegated(runtime, operation):
        return ties_even(f32(product) * _ratio(operation)) + layer.out_zero_point
    in_float64 = layer.scale * scales_of(operation.step.constant_quant)[0] / layer.out_scale
    return Rescaler.of(in_float64).apply(product) + layer.out_zero_point


def _divide(runtime: Runtime, operation: Operation, windows: Windows) -> Any:
    """Each dividend is shifted left as far as it goes, and multiplied by the reciprocal."""
    layer, divisor = operation.layer, _constant(operation)
    rescaler = Rescaler.of(float(_ratio(operation)))
    dividends = windows.total - layer.zero_point
    _, lengths = np.frexp(np.where(dividends < 0, -dividends - 1, dividends))
    outputs = np.empty_like(dividends)
    for length in np.unique(lengths).tolist():
        chosen, headroom = lengths == length, 31 - length
        quotient = _high_half(dividends[chosen] << headroom, _reciprocal(divisor))
        right_shift = headroom + divisor.bit_length() - 1 - rescaler.exponent
        outputs[chosen] = shift_ties_away(_high_half(quotient, rescaler.multiplier), right_shift)
    return outputs + layer.out_zero_point


def _reciprocal(divisor: int) -> int:
    """`1 / m` with 31 fraction bits, where m is the divisor shifted into [1, 2)."""
    half = divisor << (31 - divisor.bit_length())
    estimate = _START + _high_half(half, _SLOPE)
    for _ in range(_NEWTON_STEPS):
        error = _ONE - _high_half(half, estimate)
        estimate += _high_half(estimate, error) << 2
    return int(min(estimate << 1, 2**31 - 1))


def _high_half(factor: Any, other_factor: int) -> Any:
    return shift_ties_up(factor * other_factor, 31)
