"""The quantized SUM, MUL and DIV of which a mean can be made, as measured on x86-64.

`kernels` is "builtin", "xnnpack" or "micro".
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qpool.models import Step
from qpool.runtimes import Layer, Runtime, Windows
from qpool.runtimes.rounding import f32, shift_ties_away, shift_ties_up, ties_away, ties_even

from .mean import Rescaler

_QUANTIZED_DTYPES = ("int8", "uint8", "int16")
_XNNPACK_MUL_RATIOS = (2.0**-16, 2.0**8)
_SAFE_MAGNITUDE = 2**30  # well within int32, with a zero point added
# DIV finds a reciprocal by Newton's method from the line 48/17 - 32/17 * x, with 29 fraction bits.
_ONE = 2**29
_START, _SLOPE = round(48 / 17 * _ONE), round(-32 / 17 * _ONE)
_NEWTON_STEPS = 3


def is_modelled(runtime: Runtime, kernels: str, step: Step, cells: int) -> bool:
    """Whether the operator is quantized, and its scales are far from overflowing anything."""
    quants = [step.quant, step.out_quant]
    if not step.reduced:
        quants.append(step.operator.constant_quant)
    is_quantized = all(quant and quant.axis is None and _scale(quant) > 0 for quant in quants)
    if runtime.processor != "x86-64" or not is_quantized:
        return False
    if step.dtype.name not in _QUANTIZED_DTYPES or step.out_dtype != step.dtype:
        return False
    if step.dtype == "int16" and any(quant and quant.zero_point for quant in quants):
        return False
    low, high = np.iinfo(step.dtype).min, np.iinfo(step.dtype).max
    ratio = float(_ratio(step))
    if not 0 < ratio < math.inf:
        return False
    if step.reduced:
        return (high - low) * cells * max(2 * ratio, 1) < _SAFE_MAGNITUDE
    if step.operator.kind == "divide":
        # The quotient is shifted right, by at most 31 bits, whatever the dividend's length.
        exponent = Rescaler.of(ratio).exponent - _constant(step).bit_length() + 1
        return _constant(step) > 0 and 0 <= exponent <= 31 - (high - low).bit_length()
    if _is_delegated(kernels, step.dtype):
        return _XNNPACK_MUL_RATIOS[0] <= ratio < _XNNPACK_MUL_RATIOS[1]
    return max(-low, high) * abs(_constant(step)) * max(2 * ratio, 1) < _SAFE_MAGNITUDE


def summed(kernels: str, layer: Layer, windows: Windows) -> Any:
    """SUM's output for each window sum, before it saturates."""
    elements, ratio = layer.kernel_cells, f32(layer.scale) / f32(layer.out_scale)
    centred = windows.total - elements * layer.zero_point
    if kernels == "micro":
        return Rescaler.of(layer.scale / layer.out_scale).apply(centred) + layer.out_zero_point
    if _is_delegated(kernels, layer.dtype):
        offset = f32(-elements * layer.zero_point) * ratio + f32(layer.out_zero_point)
        return ties_even(f32(windows.total) * ratio + offset)
    if not layer.requantizes:
        return centred + layer.out_zero_point
    offset = f32(-layer.zero_point) * ratio * f32(elements)
    return ties_away(f32(windows.total) * ratio + offset) + layer.out_zero_point


def scaled(kernels: str, step: Step, layer: Layer, values: Any) -> list[Any]:
    """MUL's or DIV's result for each value, before it saturates."""
    centred = values - layer.zero_point
    if step.operator.kind == "divide":
        steps = _divided(centred, _constant(step), Rescaler.of(float(_ratio(step))))
    elif _is_delegated(kernels, step.dtype):
        steps = ties_even(f32(centred * _constant(step)) * _ratio(step))
    else:
        in_float64 = layer.scale * _scale(step.operator.constant_quant) / layer.out_scale
        steps = Rescaler.of(in_float64).apply(centred * _constant(step))
    return [steps + layer.out_zero_point]


def _is_delegated(kernels: str, dtype: np.dtype[Any]) -> bool:
    return kernels == "xnnpack" and dtype.itemsize == 1


def _scale(quant: Any) -> float:
    return float(quant.scale) if quant else 1.0


def _constant(step: Step) -> int:
    quant: Any = step.operator.constant_quant
    return int((step.operator.constant or 0) - quant.zero_point)


def _ratio(step: Step) -> Any:
    """What a quotient is scaled by, in float64, or a sum or XNNPACK's product, in float32."""
    scale, constant, out_scale = map(
        _scale, (step.quant, step.operator.constant_quant, step.out_quant)
    )
    if step.operator.kind == "divide":
        return scale / (constant * out_scale)
    with np.errstate(all="ignore"):
        return f32(scale) * f32(constant) / f32(out_scale)


def _divided(dividends: Any, divisor: int, rescaler: Rescaler) -> Any:
    """Each dividend is shifted left as far as it goes, and multiplied by the reciprocal."""
    _, lengths = np.frexp(np.where(dividends < 0, -dividends - 1, dividends))
    outputs = np.empty_like(dividends)
    for length in np.unique(lengths).tolist():
        chosen, headroom = lengths == length, 31 - length
        quotient = _high_half(dividends[chosen] << headroom, _reciprocal(divisor))
        right_shift = headroom + divisor.bit_length() - 1 - rescaler.exponent
        outputs[chosen] = shift_ties_away(_high_half(quotient, rescaler.multiplier), right_shift)
    return outputs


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
