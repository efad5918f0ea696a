"""LiteRT's MEAN over the height and width, which converters emit for a global average."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from qpool._descriptions.arguments import Array
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Formula, Windows
from qpool._descriptions.status import Problem
from qpool._descriptions.tensor import value_range
from qpool.runtimes import _defects, _rules
from qpool.runtimes._features import lacked
from qpool.runtimes._numbers import f32, wrapped
from qpool.runtimes._rules import Problems
from qpool.runtimes._runtime import Runtime


def refusals(runtime: Runtime, layer: Layer, dtypes: Collection[str]) -> Problems:
    yield from _rules.dtype_among(layer, dtypes, f"{runtime.name}'s mean")
    yield from lacked(runtime, layer, "activation", of="a mean")
    if layer.dtype == "int16" and (layer.zero_point or layer.out_zero_point):
        yield Problem(
            "zero-point-range",
            f"the int16 zero points are {layer.zero_point} and {layer.out_zero_point}",
            f"{runtime.name} needs both to be 0: calibrate with symmetric=True.",
        )


def defects(runtime: Runtime, layer: Layer, is_delegated: bool) -> Problems:
    yield from _defects.empty_windows(layer, f"{runtime.name} writes NaN or 0")
    if layer.dst.dtype != layer.dtype:
        what = f"a mean from {layer.dtype} to {layer.dst.dtype}"
        yield _defects.garbage(runtime, what, "Convert in a step of its own.")
    elif layer.dtype == "int32":
        how = "truncates an int32 mean toward 0, and ignores its quantization"
        yield _defects.truncated_mean(runtime, how, "Use float32.")
    elif not layer.is_float and not layer.src.quant:
        what = f"a mean of {layer.dtype} with no scale"
        yield _defects.garbage(runtime, what, "Give quantization, such as QuantParams(1, 0).")
    elif not layer.is_float and not is_delegated and layer.kernel_cells:
        if _has_own_kernel(layer):
            yield from _defects.rounded_offset(runtime, layer, _offset(layer))
        largest = max(map(abs, value_range(layer.dtype))) + abs(layer.zero_point)
        if largest * layer.kernel_cells << max(_multiplier(layer)[1], 0) >= 2**31:
            hint = "Pool in two steps, or choose an output scale nearer the input's."
            yield _defects.wrapping_sum(runtime, layer, hint)


def arithmetic(layer: Layer) -> Formula:
    if layer.dtype == "int32":
        return Formula(lambda w: np.sign(w.total) * (np.abs(w.total) // max(w.divisor, 1)))
    if not _has_own_kernel(layer):
        return Formula(partial(_generic, layer))
    sixteens = layer.channels // 16 * 16
    return Formula(partial(_eight_bits_with_dims, layer, sixteens), (sixteens,))


def _has_own_kernel(layer: Layer) -> bool:
    return layer.dtype.itemsize == 1 and layer.config.keep_dims


def _eight_bits_with_dims(layer: Layer, sixteens: int, w: Windows) -> Any:
    scaled = _rescale(w.total, *_multiplier(layer), ties_up=w.channel < sixteens)
    return wrapped(scaled + (layer.out_zero_point - _offset(layer)))


def _generic(layer: Layer, w: Windows) -> Any:
    centred = w.total - w.cells * layer.zero_point
    return _rescale(centred, *_multiplier(layer), ties_up=False) + layer.out_zero_point


def _offset(layer: Layer) -> int:
    """The input's zero point in output steps, rounded on its own."""
    with np.errstate(all="ignore"):
        steps = f32(layer.zero_point) * f32(layer.scale) / f32(layer.out_scale)
    return int(steps + f32(0.5 if steps > 0 else -0.5)) if abs(steps) < 2**31 else -(2**31)


def _multiplier(layer: Layer) -> tuple[int, int]:
    """`scale / (cells * out_scale)` as `multiplier * 2 ** (exponent - 31)`."""
    cells = max(layer.kernel_cells, 1)
    if _has_own_kernel(layer):
        with np.errstate(all="ignore"):
            return _split(float(f32(layer.scale) / (f32(cells) * f32(layer.out_scale))))
    multiplier, exponent = _split(layer.scale / layer.out_scale)
    bits = min(cells.bit_length() - 1, 31 + exponent, 32)
    return (multiplier << bits) // cells, exponent - bits


def _split(ratio: float) -> tuple[int, int]:
    fraction, exponent = math.frexp(min(ratio, 2.0**30))
    multiplier = math.floor(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    return (multiplier, exponent) if exponent >= -31 else (0, 0)


def _rescale(values: Array, multiplier: int, exponent: int, ties_up: bool) -> Any:
    """Rounds twice: the high half of the product, and then the shift."""
    high = wrapped(values << max(exponent, 0)) * multiplier + 2**30 >> 31
    shift = max(-exponent, 0)
    half = 1 << shift >> 1
    return high + half >> shift if ties_up else np.sign(high) * (np.abs(high) + half >> shift)
