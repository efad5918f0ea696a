"""The float64 reference a piece at a time, since the whole takes many times the input's memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qpool import reference
from qpool._descriptions.arguments import Array
from qpool._descriptions.geometry import Axis
from qpool._descriptions.layer import Layer
from qpool._descriptions.tensor import QuantParams, TensorInfo, scales_of, zero_points_of
from qpool._running.quantization import dequantize

# A piece's doubles take half the input's memory, unless that would make it too small to pay.
_INPUT_BYTES_PER_ITEM = 16
_FEWEST_ITEMS = 1 << 14


class Piece(NamedTuple):
    """A part of a tensor. Its rows are those of the first spatial axis."""

    images: slice
    rows: slice
    channels: slice

    def of(self, array: Array, layout: str) -> Array:
        index = [slice(None)] * len(layout)
        index[0], index[layout.index("C")] = self.images, self.channels
        if layout != "NC":
            index[_row_axis(layout)] = self.rows
        return array[tuple(index)]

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
    src, config, (first_axis, *other_axes) = layer.src, layer.config, layer.axes
    most_items = max(x.nbytes // _INPUT_BYTES_PER_ITEM, _FEWEST_ITEMS)
    row_cells = math.prod(max(axis.size, axis.count) for axis in other_axes)
    most_rows = most_items // (row_cells * layer.channels)
    image_rows = max(first_axis.size, first_axis.count)
    for images in _slices(layer.batch, most_rows // image_rows):
        if config.pad_value is not None:  # the reference pads whole planes
            for channels in _slices(layer.channels, most_items // (row_cells * image_rows)):
                piece = Piece(images, slice(None), channels)
                yield piece, reference.pool(piece.real_values(x, src), config, layout=src.layout)
            continue
        for outputs in _slices(first_axis.count, first_axis.count * most_rows // image_rows):
            rows, cropped = _cropped(first_axis, outputs)
            axes = dict(zip(itertools.count(_row_axis(src.layout)), [cropped, *other_axes]))
            for channels in _slices(layer.channels, most_items // (row_cells * cropped.size)):
                real = Piece(images, rows, channels).real_values(x, src)
                yield Piece(images, outputs, channels), reference.pool_along(real, axes, config)


def _row_axis(layout: str) -> int:
    return 1 if layout.endswith("C") else 2


def _slices(length: int, longest: int) -> list[slice]:
    step = max(longest, 1)
    return [slice(first, min(first + step, length)) for first in range(0, length, step)]


def _cropped(axis: Axis, outputs: slice) -> tuple[slice, Axis]:
    """The cells that some outputs read, and the axis that has their windows on those cells."""
    count = outputs.stop - outputs.start
    if axis.table:
        windows = axis.table[outputs]
        low, high = windows[0][0], sum(windows[-1])
        table = tuple((first - low, cells) for first, cells in windows)
        return slice(low, high), replace(axis, size=high - low, count=count, table=table)
    start = outputs.start * axis.stride - axis.before
    low, high = max(start, 0), min(start + (count - 1) * axis.stride + axis.span, axis.size)
    after = axis.size + axis.after - high  # the padding ends where it did
    cropped = replace(axis, size=high - low, count=count, before=low - start, after=after)
    return slice(low, high), cropped
