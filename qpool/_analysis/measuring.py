"""How far outputs lie from `exact`'s and from the float64 reference.

The reference is made a piece at a time, since the whole takes many times the input's memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from qpool import reference
from qpool._analysis.differences import Sqnr, log_power, steps_between
from qpool._core.arguments import Array
from qpool._core.config import PoolConfig
from qpool._core.geometry import Axis, covers_input
from qpool._core.layer import Layer
from qpool._core.tensor import (
    QuantParams,
    TensorInfo,
    scales_of,
    spatial_axes,
    zero_points_of,
)
from qpool._execution.quantization import dequantize

# A piece's doubles take an eighth of the input's memory, unless that is too little to pay.
_INPUT_BYTES_PER_ITEM = 64
_FEWEST_ITEMS = 1 << 14


class Piece(NamedTuple):
    """A part of a tensor."""

    images: slice
    spatial: tuple[slice, ...]
    channels: slice

    def of(self, array: Array, layout: str) -> Array:
        spatial, others = iter(self.spatial), {"N": self.images, "C": self.channels}
        return array[tuple(others.get(letter) or next(spatial) for letter in layout)]

    def real_values(self, array: Array, tensor: TensorInfo) -> Array:
        quant = tensor.quant
        if quant and quant.axis is not None:
            scales, zero_points = scales_of(quant), zero_points_of(quant)
            quant = QuantParams(scales[self.channels], zero_points[self.channels], axis=quant.axis)
        return real_values(self.of(array, tensor.layout), quant)


def real_values(stored: Array, quant: QuantParams | None) -> Array:
    return dequantize(stored, quant, dtype="float64") if quant else stored.astype(np.float64)


def reference_in_pieces(x: Array, layer: Layer) -> Iterator[tuple[Piece, Array]]:
    """Pieces that make up the output of a layer of `exact`, each with its reference values."""
    if not layer.has_outputs:
        return
    most_items = max(x.nbytes // _INPUT_BYTES_PER_ITEM, _FEWEST_ITEMS)
    axes = layer.axes
    if layer.config.pad_value is not None:  # then the padding is made of elements like any other
        axes = tuple(replace(a, size=a.before + a.size + a.after, before=0, after=0) for a in axes)
    is_one_large_window = all(map(covers_input, axes)) and _items(axes) > most_items
    for piece in _pieces(layer.batch, axes, layer.channels, most_items):
        if is_one_large_window:
            yield piece, _pool_plane(x, layer, piece, axes, most_items)
            continue
        elements, cropped = zip(*map(_cropped, axes, piece.spatial), strict=True)
        real = _real_elements(x, layer, piece._replace(spatial=elements))
        by_position = dict(zip(spatial_axes(layer.src.layout), cropped, strict=True))
        yield piece, reference.pool_along(real, by_position, layer.config)


def _pieces(batch: int, axes: Sequence[Axis], channels: int, most_items: int) -> Iterator[Piece]:
    """Cuts an output until a piece reads few enough items, or its windows allow no less."""
    images_at_once = most_items // max(_items(axes) * channels, 1)
    parts = list(axes)
    while _items(parts) * channels > most_items:
        # Where windows overlap, a cut that saves little would have most elements read again.
        halves = {number: _first_half(part) for number, part in enumerate(parts)}
        worth_cutting = [n for n in halves if _items([halves[n]]) <= 0.75 * _items([parts[n]])]
        if not worth_cutting:
            break
        longest = max(worth_cutting, key=lambda number: parts[number].count)
        parts[longest] = halves[longest]
    spatial = [_slices(axis.count, part.count) for axis, part in zip(axes, parts, strict=True)]
    groups = _slices(channels, most_items // _items(parts))
    for images, group, *places in itertools.product(
        _slices(batch, images_at_once), groups, *spatial
    ):
        yield Piece(images, tuple(places), group)


def _items(axes: Sequence[Axis]) -> int:
    """How many items one channel has, before pooling or after it."""
    return math.prod(max(axis.size, axis.count) for axis in axes)


def _first_half(axis: Axis) -> Axis:
    """The first half of the outputs, with about as many elements as any such half reads."""
    count = (axis.count + 1) // 2
    if axis.table:
        return _cropped(axis, slice(0, count))[1]
    return replace(axis, count=count, size=min((count - 1) * axis.stride + axis.span, axis.size))


def _real_elements(x: Array, layer: Layer, piece: Piece) -> Array:
    """A piece of the input as real values. With a `pad_value`, it is of the padded input."""
    if layer.config.pad_value is None:
        return piece.real_values(x, layer.src)
    inside, widths = [], [(0, 0)] * x.ndim
    positions = spatial_axes(layer.src.layout)
    for position, axis, elements in zip(positions, layer.axes, piece.spatial, strict=True):
        low, high = elements.start - axis.before, elements.stop - axis.before
        inside.append(slice(max(low, 0), max(high, 0)))
        widths[position] = (min(high, 0) - min(low, 0), max(high - max(low, axis.size), 0))
    real = piece._replace(spatial=tuple(inside)).real_values(x, layer.src)
    return np.pad(real, widths, constant_values=layer.config.pad_value)


def _pool_plane(
    x: Array, layer: Layer, piece: Piece, axes: Sequence[Axis], most_items: int
) -> Array:
    """The output for one channel of one image, whose only window is too large for a piece."""
    layout, op = layer.src.layout, layer.op
    without_division = PoolConfig({"avg": "sum", "rms": "l2"}.get(op, op), "global")
    element_by_element = [Axis(axis.name, axis.size, 1, count=axis.size) for axis in axes]
    partials = [
        reference.pool(
            _real_elements(x, layer, piece._replace(spatial=part.spatial)),
            without_division,
            layout=layout,
        ).item()
        for part in _pieces(1, element_by_element, 1, most_items)
    ]
    whole = reference.pool(np.reshape(partials, (1, -1, 1)), without_division, layout="NWC")
    divisor = layer.config.divisor_override or _items(axes)
    whole /= {"avg": divisor, "rms": math.sqrt(divisor)}.get(op, 1)
    if layer.config.activation:
        whole = np.clip(whole, *layer.activation_bounds)
    return whole.reshape((1,) * len(layer.dst.layout))


def _slices(length: int, longest: int) -> list[slice]:
    step = max(longest, 1)
    return [slice(first, min(first + step, length)) for first in range(0, length, step)]


def _cropped(axis: Axis, outputs: slice) -> tuple[slice, Axis]:
    """The elements that some outputs read, and the axis that has their windows on those."""
    count = outputs.stop - outputs.start
    if axis.table:
        windows = axis.table[outputs]
        low, high = windows[0][0], sum(windows[-1])
        table = tuple((first - low, elements) for first, elements in windows)
        return slice(low, high), replace(axis, size=high - low, count=count, table=table)
    start = outputs.start * axis.stride - axis.before
    low, high = max(start, 0), min(start + (count - 1) * axis.stride + axis.span, axis.size)
    after = axis.size + axis.after - high  # the padding ends where it did
    cropped = replace(axis, size=high - low, count=count, before=low - start, after=after)
    return slice(low, high), cropped


@dataclass
class Distance:
    """One output's figures."""

    differing: int = 0
    largest: float = 0  # of the differences from `exact`, in LSBs
    total: float = 0  # of the finite ones
    sqnr: Sqnr = field(default_factory=Sqnr)  # over the outputs whose reference is finite

    def add(self, steps: Array, errors: Array, log_signal: float) -> None:
        self.differing += int(np.count_nonzero(steps))
        self.largest = max(self.largest, float(np.abs(steps).max(initial=0)))
        self.total += float(steps[np.isfinite(steps)].sum())
        self.sqnr.add(Sqnr(log_signal, log_power(errors)))


def distances_of(
    outputs: dict[str, Array], wanted: Array, x: Array, layer: Layer
) -> dict[str, Distance]:
    """Measure outputs for `x` against `wanted`, which `exact` gives for the layer."""
    # Most runtimes share their output with another, and only the first is measured.
    first_alike = {
        name: next(other for other in outputs if outputs[other] is y) for name, y in outputs.items()
    }
    distances = {name: Distance() for name in first_alike.values()}
    layout = layer.dst.layout
    with np.errstate(all="ignore"):
        for piece, real in reference_in_pieces(x, layer):
            is_finite = np.isfinite(real)
            finite = real[is_finite]
            log_signal = log_power(finite)
            for name, distance in distances.items():
                steps = steps_between(piece.of(outputs[name], layout), piece.of(wanted, layout))
                errors = piece.real_values(outputs[name], layer.dst)[is_finite] - finite
                distance.add(steps, errors, log_signal)
    return {name: distances[first] for name, first in first_alike.items()}
