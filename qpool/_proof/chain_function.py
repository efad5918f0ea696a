"""An output as a function of its window, where steps stand before or after the pool."""

from __future__ import annotations

import math

import numpy as np

from qpool._converting.runtime_layer import RuntimeLayer
from qpool._converting.windows import OutputWindow
from qpool._core.arguments import Array
from qpool._core.tensor import value_range
from qpool._proof.window_function import WindowFunction


class ChainFunction:
    """A `WindowFunction` of the input's own cells, through a pad, the pool and a requantize."""

    ordered = None  # the float sum's extremes are not followed through the steps

    def __init__(self, target: RuntimeLayer, window: OutputWindow, channel: int) -> None:
        self.plan, self.window = target.plan, window
        self._pool = WindowFunction(target.plan, window.with_its_padding(), channel)
        self._requantize = target.requantize
        self._pad_cells = self._pool.window.cells - window.cells
        self._pad_value = 0
        if target.pad:
            values = target.pad.stored_values.astype(self.plan.dtype)  # as the pool reads them
            self._pad_value = int(values[channel % len(values)])
        self.depends_on_cells = self._pool.depends_on_cells
        self.rule = self._pool.rule, self._requantize
        self.is_exact = self._pool.is_exact
        self.neutral_cell = self._pool.neutral_cell
        self.limits = self._pool.limits
        if self._requantize:
            self.is_exact = self.is_exact and self._requantize.is_exact
            self.limits = value_range(target.layer.dst.dtype)
            if target.bounds_afterwards:
                low, high = target.bounds_afterwards
                self.limits = int(low[0]), int(high[0])

    @property
    def key(self) -> object:
        """Equal for the windows and channels that one chain treats alike."""
        return self._pool.key, self.window.padded, self._pad_value, self.limits

    def of_windows(self, windows: Array) -> Array:
        """The output for each row of cells."""
        pooled = self._pool.of_windows(self._padded(windows))
        if self._requantize is None:
            return pooled
        stored = pooled.astype(np.int64).astype(self._requantize.dtype)
        return np.clip(self._requantize.run(stored).astype(np.int64), *self.limits)

    def bounds(self, totals: Array) -> tuple[Array, Array]:
        """The least and the greatest output for each total of the input's cells."""
        if self.plan.reduction != "max":
            totals = totals + self._pad_cells * self._pad_value
        elif self._pad_cells:
            totals = np.maximum(totals, self._pad_value)
        return self._requantized(*self._pool.bounds(totals))

    def bounds_of_windows(self, windows: Array) -> tuple[Array, Array]:
        """The least and the greatest output that the runtime may give for each row of cells."""
        return self._requantized(*self._pool.bounds_of_windows(self._padded(windows)))

    def _padded(self, windows: Array) -> Array:
        shaped = windows.reshape(len(windows), *map(len, self.window.taps))
        padded = np.pad(shaped, ((0, 0), *self.window.padded), constant_values=self._pad_value)
        return padded.reshape(len(windows), math.prod(padded.shape[1:]))

    def _requantized(self, low: Array, high: Array) -> tuple[Array, Array]:
        if self._requantize is None:
            return low, high
        # A pool that takes uint8 for int8 hands on the same bytes, with their own sign again.
        low, high = (each.astype(np.int64).astype(self._requantize.dtype) for each in (low, high))
        low, high = self._requantize.bounds(low, high)
        low, high = low.astype(np.int64), high.astype(np.int64)
        return low.clip(*self.limits, out=low), high.clip(*self.limits, out=high)


OutputFunction = WindowFunction | ChainFunction


def function_of(target: RuntimeLayer, window: OutputWindow, channel: int) -> OutputFunction:
    """What a target outputs for one size of window, in one channel."""
    if target.pad or target.requantize:
        return ChainFunction(target, window, channel)
    return WindowFunction(target.plan, window, channel)
