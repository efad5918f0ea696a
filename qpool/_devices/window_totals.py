"""A device's outputs, each with what its window held."""

from __future__ import annotations

import functools
from dataclasses import dataclass, fields, replace

import numpy as np

from qpool import reference
from qpool._core.arguments import Array
from qpool._core.geometry import Ints, per_output
from qpool._core.tensor import channels_last, scales_of, zero_points_of
from qpool._execution.chain import Chain

# With fewer sums that different windows share, agreement may be chance.
_ENOUGH_SHARED_SUMS = 8


@dataclass(frozen=True)
class Windows:
    """Flat arrays of float64, with one entry for each output."""

    cells: Array  # the taps on the input
    padded: Array  # the taps on the input or on its padding
    taps: Array  # all of the kernel's
    scale: Array
    zero_point: Array
    out_scale: Array
    out_zero_point: Array
    total: Array  # of the stored values; for a max, the largest
    squares: Array  # their sum, which tells apart most windows of one sum
    output: Array

    def __len__(self) -> int:
        return len(self.output)

    def take(self, chosen: Array | slice) -> Windows:
        return Windows(*(getattr(self, each.name)[chosen] for each in fields(self)))

    def starts_of_sums(self) -> Array:
        """Whether each window differs from the one before in its sum, size or parameters."""
        return _starts_of_runs(self.sum_key())

    def sum_key(self) -> list[Array]:
        """All that an output depends on, if it is a function of the sum."""
        parameters = [self.scale, self.zero_point, self.out_scale, self.out_zero_point]
        return [self.cells, self.padded, *parameters, self.total]


def windows_of(exact: Chain, x: Array, y: Array) -> Windows:
    """The windows of `x` with their outputs `y`, sorted by sum and then by output."""
    spec = exact.spec
    layout, quant, out_quant = spec.src.layout, spec.src.quant, exact.layer.dst.quant
    summing = replace(
        spec.config, op="sum", activation=None, count_include_pad=False, keep_dims=True
    )
    totalling = replace(summing, op="max") if spec.config.op == "max" else summing
    total = channels_last(reference.pool(x, totalling, layout=layout), layout)
    squares = reference.pool(np.square(x, dtype=np.float64), summing, layout=layout)

    def per_window(along_each_axis: list[Ints]) -> Array:
        spread = map(per_output, exact.axes, along_each_axis)
        return functools.reduce(np.multiply.outer, spread)[..., np.newaxis]

    columns = (
        per_window([axis.cells for axis in exact.axes]),
        per_window([axis.taps_within(-axis.before, axis.size + axis.after) for axis in exact.axes]),
        per_window([axis.taps for axis in exact.axes]),
        scales_of(quant),
        zero_points_of(quant),
        scales_of(out_quant),
        zero_points_of(out_quant),
        total,
        channels_last(squares, layout),
        channels_last(y, exact.out_layout).reshape(total.shape),
    )
    windows = Windows(
        *(np.broadcast_to(np.asarray(each, np.float64), total.shape).ravel() for each in columns)
    )
    keys = [*windows.sum_key(), windows.output]
    return windows.take(np.lexsort(keys[::-1]))  # its last key sorts first


def is_function_of_sum(windows: Windows) -> bool | None:
    """Whether like windows of one sum always give one output. None if too few share a sum."""
    repeats_sum = ~windows.starts_of_sums()
    if (repeats_sum & _starts_of_runs([windows.output])).any():
        return False
    holds_other_elements = repeats_sum & _starts_of_runs([windows.squares])
    return True if np.count_nonzero(holds_other_elements) >= _ENOUGH_SHARED_SUMS else None


def without_repeats(windows: Windows) -> Windows:
    """One window for each pair of a sum and an output."""
    return windows.take(_starts_of_runs([*windows.sum_key(), windows.output]))


def _starts_of_runs(columns: list[Array]) -> Array:
    starts = np.zeros(len(columns[0]), bool)
    starts[0] = True
    for column in columns:
        starts[1:] |= column[1:] != column[:-1]
    return starts
