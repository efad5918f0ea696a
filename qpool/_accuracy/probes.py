"""Seeded inputs that are made to bring out the differences between runtimes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from qpool._accuracy.job import channels_last
from qpool._accuracy.port import Port
from qpool._descriptions.arguments import Array
from qpool._descriptions.geometry import ceil_div
from qpool._descriptions.tensor import scales_of, value_range, zero_points_of

_AIMED_WINDOWS = 2048
_FLOAT_LIMITS = (-100, 100)  # so that no runtime's sum overflows


def probes(port: Port, rng: Generator) -> Iterator[tuple[str, Array]]:
    """Single images, each with what it aims at. It never ends."""
    low, high = _limits(port)
    layout, blank = port.job.src.layout, port.job.blank_input()
    yield "ties", _ties(port, rng)
    yield "lowest", np.full_like(blank, low)
    yield "highest", np.full_like(blank, high)
    for name, edge, inside in (("high borders", high, low), ("low borders", low, high)):
        x = np.full_like(blank, edge)
        channels_last(x, layout)[0][(slice(1, -1),) * len(port.axes)] = inside
        yield name, x
    yield "real zero", blank
    yield "both limits", np.where(rng.random(blank.shape) < 0.5, low, high).astype(blank.dtype)
    while True:
        yield "random", _between(rng, low, high, blank)
        yield "ties", _ties(port, rng)
        yield "typical", typical_input(port, rng)
        yield "ties", _ties(port, rng)


def typical_input(port: Port, rng: Generator) -> Array:
    """Noise about a level for each channel, with the levels spread over the output's range."""
    low, high = _limits(port)
    x = port.job.blank_input()
    pixels = channels_last(x, port.job.src.layout)
    least, most = low, high
    if port.job.is_integer:
        ends = _stored_input(port, np.array(value_range(port.layer.dst.dtype))[:, None])
        least, most = np.clip(ends, low, high)
    levels = rng.uniform(least, most, pixels.shape[-1])
    noise = np.minimum(levels - least, most - levels) * rng.uniform(-1, 1, pixels.shape)
    pixels[...] = levels + noise if x.dtype.kind == "f" else np.rint(levels + noise)
    return x


def windows_with_sums(rng: Generator, sums: Array, cells: int, low: int, high: int) -> Array:
    """For each sum, a random row of cells within the limits."""
    whole, rest = np.divmod(sums[:, None], max(cells, 1))
    windows = whole + (np.arange(cells) < rest)
    half = cells // 2
    for _ in range(2):
        givers, takers = windows[:, :half], windows[:, cells - half :]
        moved = rng.integers(0, np.minimum(givers - low, high - takers) + 1)
        givers -= moved
        takers += moved
        windows = rng.permuted(windows, axis=1)
    return np.asarray(windows)


def _limits(port: Port) -> tuple[int, int]:
    return _FLOAT_LIMITS if port.layer.is_float else value_range(port.layer.dtype)


def _between(rng: Generator, low: int, high: int, like: Array) -> Array:
    if like.dtype.kind == "f":
        return rng.uniform(low, high, like.shape).astype(like.dtype)
    return rng.integers(low, high, like.shape, like.dtype, endpoint=True)


def _stored_input(port: Port, outputs: Array) -> Array:
    """The stored input with the real value of these stored outputs, channels last."""
    quant, out_quant = port.layer.src.quant, port.layer.dst.quant
    real = (outputs - zero_points_of(out_quant)) * scales_of(out_quant)
    return np.asarray(real / scales_of(quant) + zero_points_of(quant))


def _ties(port: Port, rng: Generator) -> Array:
    """Sums on and beside the halves between outputs. For other ops, cells that tie."""
    low, high = _limits(port)
    x, layer = typical_input(port, rng), port.layer
    if not port.job.is_integer or layer.op not in ("avg", "sum"):
        pixels = channels_last(x, port.job.src.layout)
        pixels[...] = rng.integers(low, high, layer.channels) + rng.integers(0, 2, pixels.shape)
        return x
    zero_points = np.array(zero_points_of(layer.src.quant))
    step = np.divide(scales_of(layer.dst.quant), scales_of(layer.src.quant))
    for position in _apart(port, rng):
        window = port.window(position)
        cells = window.view(x, port.job.src.layout)
        unit, centre = step * max(window.divisor, 1), window.cells * zero_points
        sums = cells.reshape(-1, layer.channels).sum(axis=0, dtype=np.int64)
        halves = centre + (np.floor((sums - centre) / unit) + 0.5) * unit
        sums = np.rint(halves + rng.choice([0, 0, -0.5, 0.5, -1, 1], layer.channels))
        sums = np.clip(sums, window.cells * low, window.cells * high).astype(np.int64)
        cells[...] = windows_with_sums(rng, sums, window.cells, low, high).T.reshape(cells.shape)
    return x


def _apart(port: Port, rng: Generator) -> Iterator[tuple[int, ...]]:
    """Output positions whose windows do not overlap. If they are many, those near the ends."""
    most = int(_AIMED_WINDOWS ** (1 / len(port.axes))) // 2
    lattices = []
    for axis in port.axes:
        gap = max(ceil_div(axis.span, max(axis.stride, 1)), 1)
        outputs = range(rng.integers(max(min(gap, axis.count), 1)), axis.count, gap)
        lattices.append(sorted({*outputs[:most], *outputs[-most:]}))
    return itertools.product(*lattices)
