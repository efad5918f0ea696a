"""Where the windows lie along one spatial axis."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpool._descriptions.config import PoolConfig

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
    """The windows along one spatial axis. Output `i` has its first tap at `i * stride - before`.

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
        return (self.count - 1) * self.stride - self.before

    @property
    def has_borders(self) -> bool:
        """Whether some window reaches outside the input."""
        return len(interior(self)) < self.count

    @property
    def overhangs(self) -> bool:
        """Whether the last window reaches past the padding, as it may in ceil mode."""
        return self.count > 0 and self.last_start + self.span > self.size + self.after

    @cached_property
    def starts(self) -> Ints:
        """The position of each distinct window's first tap."""
        return distinct_outputs(self) * self.stride - self.before

    @cached_property
    def cells(self) -> Ints:
        """How many taps of each distinct window fall on the input."""
        return self.taps_within(0, self.size)

    @property
    def taps(self) -> Ints:
        """How many taps each distinct window has in all: the kernel, for each."""
        return np.full_like(self.cells, self.kernel)

    def taps_within(self, low: int, high: int) -> Ints:
        """Count the taps of each distinct window that fall in `range(low, high)`.

        Parameters
        ----------
        low, high : int
            Positions along the axis. The input lies from 0 to `size`.
        """
        taps: Ints = np.maximum(taps_below(self, high) - taps_below(self, low), 0)
        return taps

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
        axis = self.padded_as(config.padding)
        axis = replace(axis, count=axis.count_windows(config.ceil_mode))
        if config.ceil_mode and axis.last_start >= axis.size:
            return replace(axis, count=axis.count - 1)
        return axis


def taps_below(axis: Axis, position: int) -> Ints:
    """How many taps of each distinct window lie in front of `position`."""
    taps: Ints = ceil_div(position - axis.starts, max(axis.dilation, 1))
    return np.minimum(np.maximum(taps, 0), max(axis.kernel, 0))


def interior(axis: Axis) -> range:
    """The outputs whose windows lie wholly inside the input."""
    count = max(axis.count, 0)
    if axis.stride < 1:
        return range(count, count)
    first = min(max(ceil_div(axis.before, axis.stride), 0), count)
    end = (axis.size + axis.before - axis.span) // axis.stride + 1
    return range(first, min(max(end, first), count))


def distinct_outputs(axis: Axis) -> Ints:
    """The first output that has each distinct window."""
    inside = interior(axis)
    leading_end = inside.start + 1 if inside else inside.start  # one stands for the interior
    leading = np.arange(leading_end, dtype=np.int64)
    trailing = np.arange(inside.stop, max(axis.count, 0), dtype=np.int64)
    return np.concatenate([leading, trailing])


def per_output(axis: Axis, values: Ints) -> Ints:
    """Spread one value for each distinct window over all the outputs."""
    return np.repeat(values, np.diff(distinct_outputs(axis), append=axis.count))


def covers_input(axis: Axis) -> bool:
    """Whether there is one window, and it is exactly the input."""
    return axis.count == 1 and axis.before == 0 and axis.kernel == axis.span == axis.size


def requested_axes(config: PoolConfig, sizes: tuple[int, ...]) -> tuple[Axis, ...]:
    """The axes as the configuration spells them, before a shape rule counts their outputs."""
    names = _AXIS_NAMES[-len(sizes) :]
    if config.kernel == "global":
        return tuple(Axis(name, size, size) for name, size in zip(names, sizes, strict=True))

    def per_axis(option: Any) -> tuple[Any, ...]:
        return option if isinstance(option, tuple) else (option,) * len(sizes)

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
