"""Seeded inputs that are made to bring out the differences between runtimes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.geometry import ceil_div
from qpool._core.layer import LayerSpec
from qpool._core.tensor import channels_last, scales_of, value_range, zero_points_of
from qpool._execution.chain import Chain

MAX_MADE_ELEMENTS = 2**26
_AIMED_WINDOWS = 2048  # in one image; each is filled by a step of a Python loop
# Added to the sum that lies on a tie, so that cases fall on it and on both sides of it.
_TIE_OFFSETS = (0, 0, -0.5, 0.5, -1, 1)
_DRAWN_AT_ONCE = 2**15  # elements, whose doubles stay in the cache
_STRIPES = 17  # widths, along each axis
_FLOAT_LIMITS = (-100, 100)  # so that no runtime's sum overflows
# A sample ends at the first of these that it reaches.
_SAMPLED_OUTPUTS = 2**14
_SAMPLED_INPUTS = 2**21
_SAMPLED_IMAGES = 256


class TooLargeError(InputValueError):
    """An input that qpool would have to make is past its limit."""


def blank_input(spec: LayerSpec) -> Array:
    """One image of real zeros."""
    src = spec.src
    if None in src.shape[1:]:
        raise InputValueError(f"an input needs every size but the batch, not {src.shape}")
    shape = [1, *(size or 0 for size in src.shape[1:])]
    if math.prod(shape) > MAX_MADE_ELEMENTS:
        raise TooLargeError(f"qpool makes no image of over {MAX_MADE_ELEMENTS:,} elements")
    x = np.empty(shape, src.dtype)
    channels_last(x, src.layout)[...] = zero_points_of(src.quant)
    return x


def probes(target: Chain, rng: Generator) -> Iterator[tuple[str, Array]]:
    """Single images, each with what it aims at. It never ends."""
    low, high = input_limits(target)
    layout, blank = target.spec.src.layout, blank_input(target.spec)
    yield "ties", _ties(target, rng)
    yield "lowest", np.full_like(blank, low)
    yield "highest", np.full_like(blank, high)
    for name, edge, inside in (("high borders", high, low), ("low borders", low, high)):
        x = np.full_like(blank, edge)
        channels_last(x, layout)[0][(slice(1, -1),) * len(target.axes)] = inside
        yield name, x
    yield "real zero", blank
    yield "both limits", np.where(rng.random(blank.shape) < 0.5, low, high).astype(blank.dtype)
    while True:
        yield "random", _uniform(rng, low, high, blank)
        yield "ties", _ties(target, rng)
        yield "typical", typical_input(target, rng)
        yield "ties", _ties(target, rng)


def typical_input(target: Chain, rng: Generator) -> Array:
    """Noise about a level for each channel, with the levels spread over the output's range."""
    low, high = input_limits(target)
    x = blank_input(target.spec)
    pixels = channels_last(x, target.spec.src.layout)
    least, most = low, high
    if target.spec.is_integer:
        ends = _stored_input(target, np.array(value_range(target.layer.dst.dtype))[:, None])
        least, most = np.clip(ends, low, high)
    levels = rng.uniform(least, most, pixels.shape[-1])
    reach, rows = np.minimum(levels - least, most - levels), pixels[0]
    step = max(_DRAWN_AT_ONCE * len(rows) // max(rows.size, 1), 1)
    for first in range(0, len(rows), step):
        part = rows[first : first + step]
        values = rng.random(part.shape)  # scaled as `uniform(-1, 1)` does, in half its time
        values *= 2
        values -= 1
        values *= reach
        values += levels
        part[...] = values if x.dtype.kind == "f" else np.rint(values, out=values)
    return x


def typical_inputs(target: Chain) -> Iterator[Array]:
    """A seeded sample of typical images, with enough outputs to count shares on."""
    rng = np.random.default_rng(0)
    inputs = max(target.layer.channels * target.layer.plane_cells, 1)
    outputs = max(target.layer.channels * math.prod(target.counts), 1)
    images = min(ceil_div(_SAMPLED_INPUTS, inputs), ceil_div(_SAMPLED_OUTPUTS, outputs))
    return (typical_input(target, rng) for _ in range(min(images, _SAMPLED_IMAGES)))


def level_windows(sums: Array, elements: int) -> Array:
    """For each sum, a row of elements that differ by at most 1, the larger ones first."""
    whole, rest = np.divmod(sums[:, None], max(elements, 1))
    return np.asarray(whole + (np.arange(elements) < rest))


def windows_with_sums(rng: Generator, sums: Array, elements: int, low: int, high: int) -> Array:
    """For each sum, a random row of elements within the limits."""
    windows = level_windows(sums, elements)
    half = elements // 2
    for _ in range(2):  # move random amounts between elements, shuffle, and do so again
        givers, takers = windows[:, :half], windows[:, elements - half :]
        moved = rng.integers(0, np.minimum(givers - low, high - takers) + 1)
        givers -= moved
        takers += moved
        windows = rng.permuted(windows, axis=1)
    return np.asarray(windows)


def striped_windows(shape: tuple[int, ...], low: int, high: int) -> Array:
    """Rows of windows that are bright on one side, on which a mean along one axis can saturate."""
    stripes = min(max(_SAMPLED_INPUTS // math.prod(shape), 3), _STRIPES)
    windows = [
        np.where(np.indices(shape)[axis] < width, high, low).ravel()
        for axis, size in enumerate(shape)
        for width in np.unique(np.linspace(0, size, stripes).round())
    ]
    return np.array(windows)


def two_element_windows(
    rng: Generator, sums: Array, elements: int, rest: int, limits: tuple[int, int]
) -> Array:
    """For each sum, a random row in which all but two elements are `rest`. It must be in reach."""
    low, high = limits
    pairs = sums - (elements - 2) * rest
    windows = np.full((len(sums), elements), rest)
    least, most = np.maximum(low, pairs - high), np.minimum(high, pairs - low)
    windows[:, 0] = rng.integers(least, most, endpoint=True)
    windows[:, 1] = pairs - windows[:, 0]
    return rng.permuted(windows, axis=1)


def input_limits(target: Chain) -> tuple[int, int]:
    """The least and the greatest value that a made input holds."""
    return _FLOAT_LIMITS if target.layer.is_float else value_range(target.layer.dtype)


def _uniform(rng: Generator, low: int, high: int, like: Array) -> Array:
    if like.dtype.kind == "f":
        return rng.uniform(low, high, like.shape).astype(like.dtype)
    return rng.integers(low, high, like.shape, like.dtype, endpoint=True)


def _stored_input(target: Chain, outputs: Array) -> Array:
    """The stored input with the real value of these stored outputs, channels last."""
    quant, out_quant = target.layer.src.quant, target.layer.dst.quant
    real = (outputs - zero_points_of(out_quant)) * scales_of(out_quant)
    return np.asarray(real / scales_of(quant) + zero_points_of(quant))


def _ties(target: Chain, rng: Generator) -> Array:
    """Sums on and beside the halves between outputs. For other ops, elements that tie."""
    low, high = input_limits(target)
    x, layer = typical_input(target, rng), target.layer
    if not target.spec.is_integer or layer.op not in ("avg", "sum"):
        pixels = channels_last(x, target.spec.src.layout)
        pixels[...] = rng.integers(low, high, layer.channels) + rng.integers(0, 2, pixels.shape)
        return x
    zero_points = np.array(zero_points_of(layer.src.quant))
    step = np.divide(scales_of(layer.dst.quant), scales_of(layer.src.quant))
    for position in _separate_positions(target, rng):
        window = target.window(position)
        elements = window.view(x, target.spec.src.layout)
        unit = step * max(window.divisor, 1)  # one output LSB, as a change of the sum
        centre = window.cells * zero_points  # the sum of real zeros
        sums = elements.reshape(-1, layer.channels).sum(axis=0, dtype=np.int64)
        halves = centre + (np.floor((sums - centre) / unit) + 0.5) * unit
        sums = np.rint(halves + rng.choice(_TIE_OFFSETS, layer.channels))
        sums = np.clip(sums, window.cells * low, window.cells * high).astype(np.int64)
        elements[...] = windows_with_sums(rng, sums, window.cells, low, high).T.reshape(
            elements.shape
        )
    return x


def _separate_positions(target: Chain, rng: Generator) -> Iterator[tuple[int, ...]]:
    """Output positions whose windows do not overlap. If they are many, those near the ends."""
    most = int(_AIMED_WINDOWS ** (1 / len(target.axes))) // 2
    lattices = []
    for axis in target.axes:
        if axis.is_regular:
            gap = max(ceil_div(axis.span, max(axis.stride, 1)), 1)
        else:  # the windows are `size / count` apart
            gap = max(ceil_div(axis.span * axis.count, axis.size), 1)
        outputs = range(rng.integers(max(min(gap, axis.count), 1)), axis.count, gap)
        lattices.append(sorted({*outputs[:most], *outputs[-most:]}))
    return itertools.product(*lattices)
