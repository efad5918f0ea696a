"""Where the windows lie along one spatial axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qpool._core.caching import cached_property
from qpool._core.config import PoolConfig
from qpool._core.errors import InputValueError


class WindowTable(Sequence[tuple[int, int]]):
    """Each output's first element and their number: a tuple of pairs, held in two arrays."""

    def __init__(self, starts: NDArray[np.int64], taps: NDArray[np.int64]) -> None:
        self.starts, self.taps = starts, taps

    @classmethod
    def of(cls, pairs: Sequence[tuple[int, int]]) -> WindowTable:
        if isinstance(pairs, cls):
            return pairs
        starts, taps = np.array(pairs, np.int64).reshape(-1, 2).T
        return cls(starts, taps)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(WindowTable(self.starts[index], self.taps[index]))
        return int(self.starts[index]), int(self.taps[index])

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts.tolist(), self.taps.tolist(), strict=True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, WindowTable):
            return tuple(self) == other
        return np.array_equal(self.starts, other.starts) and np.array_equal(self.taps, other.taps)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))


Ints = NDArray[np.int64]

_AXIS_NAMES = ("depth", "height", "width")


def ceil_div(dividend: Any, divisor: int) -> Any:
    """Divide whole numbers, rounding up.

    Parameters
    ----------
    dividend : int or array of int
    divisor : int

    Examples
    --------
    >>> qpool.runtimes.rounding.ceil_div(7, 2)
    4
    """
    return -(-dividend // divisor)


def trunc_div(dividend: int, divisor: int) -> int:
    """Divide whole numbers as C does, rounding toward zero.

    Parameters
    ----------
    dividend, divisor : int

    Examples
    --------
    >>> qpool.runtimes.rounding.trunc_div(-7, 2)
    -3
    """
    is_negative = (dividend < 0) != (divisor < 0)
    return int(ceil_div(dividend, divisor)) if is_negative else dividend // divisor


@dataclass(frozen=True)
class Axis:
    """The windows along one spatial axis.

    On a *regular* axis, output `i` has its first tap at `i * stride - before`. An adaptive pool
    lists its windows in `table` instead, and each of them counts as distinct.

    The array properties have one entry for each *distinct* window: each one at a border, and a
    single one for all that lie wholly inside. They stay small however long the axis is.

    Parameters
    ----------
    name : str
        "depth", "height" or "width".
    size : int
        The input's length.
    kernel, stride, dilation : int
        The taps in a window, the distance between windows, and the distance between taps.
    before, after : int
        The padding in front of the input, and behind it.
    count : int
        The number of outputs. It is 0 until a runtime's shape rule has counted them.
    table : sequence of (int, int), optional
        Each output's first element and its number of elements, as `with_windows` sets them.
        `kernel` is then the largest of those numbers, there is no padding, and `stride` means
        nothing.

    Examples
    --------
    >>> axis = qpool.runtimes.Axis("width", size=100, kernel=3, before=1, after=1, count=100)
    >>> axis.starts.tolist(), axis.cells.tolist()
    ([-1, 0, 98], [2, 3, 2])
    """

    name: str
    size: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    count: int = 0
    table: Sequence[tuple[int, int]] | None = field(default=None, repr=False)

    @property
    def is_regular(self) -> bool:
        """Whether a kernel, a stride and padding place the windows, and not a table."""
        return self.table is None

    @property
    def span(self) -> int:
        """The length of input that a window stretches over."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def room(self) -> int:
        """How far a window can move within the padded input. Negative if it does not fit."""
        return self.size + self.before + self.after - self.span

    @property
    def is_well_formed(self) -> bool:
        """Whether the size, kernel, stride and dilation are all 1 or more."""
        return min(self.size, self.kernel, self.stride, self.dilation) >= 1

    @property
    def last_start(self) -> int:
        """The position of the last window's first tap."""
        if self.table:
            return self.table[-1][0]
        return (self.count - 1) * self.stride - self.before

    @property
    def has_borders(self) -> bool:
        """Whether some window reaches outside the input."""
        return self.is_regular and len(interior(self)) < self.count

    @property
    def overhangs(self) -> bool:
        """Whether the last window reaches past the padding, as it may in ceil mode."""
        has_last = self.is_regular and self.count > 0
        return has_last and self.last_start + self.span > self.size + self.after

    @cached_property
    def starts(self) -> Ints:
        """The position of each distinct window's first tap."""
        if self.table is not None:
            return WindowTable.of(self.table).starts.copy()
        return distinct_outputs(self) * self.stride - self.before

    @cached_property
    def cells(self) -> Ints:
        """How many taps of each distinct window fall on the input."""
        if self.is_regular and self.size > 0 and covers_input(self):
            return np.array([self.size], np.int64)
        return self.taps_within(0, self.size)

    @property
    def taps(self) -> Ints:
        """How many taps each distinct window has in all: on a regular axis, the kernel for each."""
        if self.table is not None:
            return WindowTable.of(self.table).taps.copy()
        return np.full(len(self.starts), self.kernel, np.int64)

    def taps_within(self, low: int, high: int) -> Ints:
        """Count the taps of each distinct window that fall in `range(low, high)`.

        Parameters
        ----------
        low, high : int
            Positions along the axis. The input lies from 0 to `size`.
        """
        if self.dilation > 1:
            taps = taps_below(self, high) - taps_below(self, low)
        else:
            taps = np.minimum(self.starts + _tap_counts(self), high) - np.maximum(self.starts, low)
        counted: Ints = np.maximum(taps, 0)
        return counted

    def _counted(self, count: int) -> Axis:
        """`replace(self, count=count)`, in half the time."""
        window = (self.kernel, self.stride, self.dilation)
        return Axis(self.name, self.size, *window, self.before, self.after, count, self.table)

    def padded_as(self, padding: object) -> Axis:
        """Work out the padding of "same" and "same_lower", for `ceil(size / stride)` outputs.

        Parameters
        ----------
        padding : object
            A configuration's `padding`. Any other than those two leaves the axis as it is.
        """
        if padding not in ("same", "same_lower"):
            return self
        outputs = ceil_div(self.size, self.stride)
        total = max((outputs - 1) * self.stride + self.span - self.size, 0)
        before = ceil_div(total, 2) if padding == "same_lower" else total // 2
        return replace(self, before=before, after=total - before)

    def count_windows(self, ceil_mode: bool) -> int:
        """Count the outputs by the plain formula, which keeps a last window wherever it starts.

        Parameters
        ----------
        ceil_mode : bool
            Whether a last window may hang past the padding.
        """
        # Not `ceil_div`, which differs for the negative strides that PyTorch lets through.
        room = self.room + self.stride - 1 if ceil_mode else self.room
        return room // self.stride + 1

    def with_standard_shape(self, config: PoolConfig) -> Axis:
        """Apply the shape rule of PyTorch and ONNX, which is that of `exact`.

        Ceil mode drops a last window that would start past the input.

        Parameters
        ----------
        config : PoolConfig
            Gives the padding and the ceil mode.
        """
        if config.kernel == "adaptive":  # its outputs are already counted
            return self
        axis = self.padded_as(config.padding)
        axis = axis._counted(axis.count_windows(config.ceil_mode))
        if config.ceil_mode and axis.last_start >= axis.size:
            return axis._counted(axis.count - 1)
        return axis

    def with_windows(self, starts: ArrayLike, ends: ArrayLike) -> Axis:
        """Give an adaptive pool other windows: output `i` pools `range(starts[i], ends[i])`.

        Parameters
        ----------
        starts, ends : array of int
            One of each for every output. A window must lie within the input, and hold an element.
        """
        firsts, stops = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        if not firsts.shape == stops.shape == (self.count,):
            raise InputValueError(
                f"the {self.name} has {self.count} outputs, and starts and ends of shapes "
                f"{firsts.shape} and {stops.shape}"
            )
        is_sound = (firsts >= 0) & (firsts < stops) & (stops <= self.size)
        if not is_sound.all():
            output = int(np.argmin(is_sound))
            raise InputValueError(
                f"along the {self.name}, window {output} runs from {firsts[output]} to "
                f"{stops[output]}: it must hold an element, and lie within the input's {self.size}"
            )
        return _listed_axis(self.name, self.size, firsts.copy(), stops)

    def as_regular(self) -> Axis | None:
        """Find a regular axis with the same elements in every window, or None if there is none.

        Its padding, if it has any, must not be counted in an average.
        """
        if self.table is None:
            return self
        if not self.table or not self.size:
            return None
        if self.size == 1:  # every window is the one element, so each must reach it through padding
            kernel, stride, padding = self.count, 1, self.count - 1
        elif self.size % self.count <= 1 and self.count <= self.size:
            kernel, stride, padding = ceil_div(self.size, self.count), self.size // self.count, 0
        else:
            stride = ceil_div(self.size, self.count)
            kernel, padding = stride + 1, 1
        starts = np.arange(self.count) * stride - padding
        ends = np.minimum(starts + kernel, self.size)
        has_same_starts = np.array_equal(np.maximum(starts, 0), self.starts)
        if not has_same_starts or not np.array_equal(ends, self.starts + self.cells):
            return None
        return Axis(self.name, self.size, kernel, stride, 1, padding, padding, self.count)


def _listed_axis(name: str, size: int, starts: Ints, ends: Ints) -> Axis:
    table = WindowTable(starts, ends - starts)
    return Axis(name, size, int(table.taps.max(initial=1)), count=len(table), table=table)


def _adaptive_axis(name: str, size: int, count: int | None) -> Axis:
    if count is None:  # it needs no table, so it may be of any length
        return Axis(name, size, kernel=1, count=size)
    # Output i runs from i * size / count, rounded down, to the next one's, rounded up. That product
    # could overflow, so the whole part of size / count is taken out first.
    edges, parts = np.arange(max(count, 0) + 1, dtype=np.int64), max(count, 1)
    whole, rest = edges * (size // parts), edges * (size % parts)
    starts, ends = whole + rest // parts, whole + ceil_div(rest, parts)
    return _listed_axis(name, size, starts[:-1], ends[1:])


def taps_below(axis: Axis, position: int) -> Ints:
    """How many taps of each distinct window lie in front of `position`."""
    taps: Ints = position - axis.starts
    if axis.dilation > 1:
        taps = ceil_div(taps, axis.dilation)
    return np.maximum(np.minimum(taps, _tap_counts(axis)), 0)


def _tap_counts(axis: Axis) -> Ints | int:
    """`axis.taps`, or the one number that they all are."""
    return axis.kernel if axis.table is None else axis.taps


def interior(axis: Axis) -> range:
    """The outputs that share one distinct window: on a regular axis, all that lie wholly inside."""
    count = max(axis.count, 0)
    if axis.stride < 1 or not axis.is_regular:
        return range(count, count)
    first = min(max(ceil_div(axis.before, axis.stride), 0), count)
    end = (axis.size + axis.before - axis.span) // axis.stride + 1
    return range(first, min(max(end, first), count))


def distinct_outputs(axis: Axis) -> Ints:
    """The first output that has each distinct window."""
    inside = interior(axis)
    leading_end = inside.start + 1 if inside else inside.start  # one stands for the interior
    trailing = max(axis.count, 0) - inside.stop
    outputs = np.arange(leading_end + trailing, dtype=np.int64)
    if trailing:
        outputs[leading_end:] += inside.stop - leading_end
    return outputs


def per_output(axis: Axis, values: Ints) -> Ints:
    """Spread one value for each distinct window over all the outputs."""
    return np.repeat(values, np.diff(distinct_outputs(axis), append=axis.count))


def covers_input(axis: Axis) -> bool:
    """Whether there is one window, and it is exactly the input."""
    return axis.count == 1 and axis.before == 0 and axis.kernel == axis.span == axis.size


def requested_axes(config: PoolConfig, sizes: tuple[int, ...]) -> tuple[Axis, ...]:
    """The axes as the configuration states them, before a shape rule counts their outputs."""
    names = _AXIS_NAMES[-len(sizes) :]
    if config.kernel == "global":
        return tuple(Axis(name, size, size) for name, size in zip(names, sizes, strict=True))

    def per_axis(option: Any) -> tuple[Any, ...]:
        return option if isinstance(option, tuple) else (option,) * len(sizes)

    if config.kernel == "adaptive":
        return tuple(map(_adaptive_axis, names, sizes, per_axis(config.output_size)))
    kernels = per_axis(config.kernel)
    strides = kernels if config.stride is None else per_axis(config.stride)
    paddings = per_axis(0 if isinstance(config.padding, str) else config.padding)
    axes = []
    for name, size, kernel, stride, dilation, padding in zip(
        names, sizes, kernels, strides, per_axis(config.dilation), paddings, strict=True
    ):
        before, after = padding if isinstance(padding, tuple) else (padding, padding)
        axes.append(Axis(name, size, kernel, stride, dilation, before, after))
    return tuple(axes)


def has_rank(config: PoolConfig, rank: int) -> bool:
    """Whether every option that is given per axis has `rank` entries."""
    per_axis = (config.kernel, config.stride, config.padding, config.dilation)
    return all(len(each) == rank for each in per_axis if isinstance(each, tuple))
