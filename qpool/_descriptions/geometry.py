"""Where the windows lie along one spatial axis."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpool._descriptions.config import PoolConfig

Ints = NDArray[np.int64]


def ceil_div(a: Any, b: int) -> Any:
    return -(-a // b)


def trunc_div(a: int, b: int) -> int:
    """Division as C does it, toward zero."""
    return a // b if (a < 0) == (b < 0) else -(-a // b)


@dataclass(frozen=True)
class Axis:
    """One spatial axis. Output `i` of `count` has its first tap at `i * stride - before`.

    The array properties have one entry per *distinct* window: each one at a border, and a single
    one for all that lie wholly inside. They stay small however long the axis is.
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

    @cached_property
    def starts(self) -> Ints:
        """The position of each distinct window's first tap."""
        return distinct_outputs(self) * self.stride - self.before

    @cached_property
    def cells(self) -> Ints:
        """How many taps of each distinct window fall on the input."""
        return self.taps_within(0, self.size)

    def taps_within(self, low: int, high: int) -> Ints:
        """How many taps of each distinct window fall in `range(low, high)`."""
        taps: Ints = np.maximum(taps_below(self, high) - taps_below(self, low), 0)
        return taps


def taps_below(axis: Axis, position: int) -> Ints:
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
    leading = np.arange(inside.start + bool(inside), dtype=np.int64)
    return np.concatenate([leading, np.arange(inside.stop, max(axis.count, 0), dtype=np.int64)])


def per_output(axis: Axis, values: Ints) -> Ints:
    """Spreads one value per distinct window over all the outputs."""
    return np.repeat(values, np.diff(distinct_outputs(axis), append=axis.count))


def has_borders(axis: Axis) -> bool:
    return len(interior(axis)) < axis.count


def last_start(axis: Axis) -> int:
    return (axis.count - 1) * axis.stride - axis.before


def overhangs(axis: Axis) -> bool:
    """Whether the last window reaches past the padding."""
    return axis.count > 0 and last_start(axis) + axis.span > axis.size + axis.after


def covers_input(axis: Axis) -> bool:
    """Whether there is one window, and it is exactly the input."""
    return (axis.count, axis.before, axis.kernel, axis.span) == (1, 0, axis.size, axis.size)


def requested_axes(config: PoolConfig, sizes: tuple[int, ...]) -> tuple[Axis, ...]:
    """The axes as the configuration spells them, before a shape rule counts their outputs."""
    names = ("depth", "height", "width")[-len(sizes) :]
    if config.kernel == "global":
        return tuple(Axis(name, size, size) for name, size in zip(names, sizes, strict=True))

    def each(value: Any) -> tuple[Any, ...]:
        return value if isinstance(value, tuple) else (value,) * len(sizes)

    kernels = each(config.kernel)
    strides = kernels if config.stride is None else each(config.stride)
    pads = each(0 if isinstance(config.padding, str) else config.padding)
    return tuple(
        Axis(name, size, kernel, stride, dilation, *(pad if isinstance(pad, tuple) else (pad, pad)))
        for name, size, kernel, stride, dilation, pad in zip(
            names, sizes, kernels, strides, each(config.dilation), pads, strict=True
        )
    )


def pad_as_named(axis: Axis, padding: object) -> Axis:
    """Resolves "same" and "same_lower", which give `ceil(size / stride)` outputs."""
    if padding not in ("same", "same_lower"):
        return axis
    total = max((ceil_div(axis.size, axis.stride) - 1) * axis.stride + axis.span - axis.size, 0)
    before = (total + (padding == "same_lower")) // 2
    return replace(axis, before=before, after=total - before)


def count_windows(axis: Axis, ceil_mode: bool) -> int:
    """The plain formula, which keeps a last window wherever it starts."""
    # Not `ceil_div`, which differs for the negative strides that PyTorch lets through.
    room = axis.room + axis.stride - 1 if ceil_mode else axis.room
    return int(room // axis.stride) + 1


def standard_shape(axis: Axis, config: PoolConfig) -> Axis:
    """The shape rule of PyTorch and ONNX."""
    axis = pad_as_named(axis, config.padding)
    axis = replace(axis, count=count_windows(axis, config.ceil_mode))
    if config.ceil_mode and last_start(axis) >= axis.size:
        return replace(axis, count=axis.count - 1)
    return axis
