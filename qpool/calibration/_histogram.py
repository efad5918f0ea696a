"""Counts of values, in bins that float32's own bits define.

A bin's edges do not depend on the data, so no count is ever split, and the order of the values
cannot matter. Per tensor, the bins cover all of float32. Per channel, they cover 62 octaves below
each sign's extreme, and smaller values count as zero.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from qpool import _counting
from qpool._descriptions.arguments import Array
from qpool._descriptions.errors import InputValueError

MAX_CHANNELS = 2**16
_CHUNK = 1 << 16
_INFINITY = 0x7F800000


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back, since half a batch's counts would skew every later result."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


class Histogram:
    """Arrays are indexed [channel, sign], with the positive side first. Magnitudes are bits."""

    def __init__(self, channels: int, per_channel: bool) -> None:
        if not 0 < channels <= MAX_CHANNELS:
            raise InputValueError(
                f"calibration takes 1 to {MAX_CHANNELS:,} channels, not {channels:,}"
            )
        self.per_channel = per_channel
        mantissa_bits, octaves = (6, 62) if per_channel else (10, 255)
        self.shift = 23 - mantissa_bits
        self.total = 0  # values in each channel, with the zeros and the padding
        self.extents = np.zeros((channels, 2), np.int32)
        self.paddings = np.zeros(channels, np.int64)  # float32's lowest value, counted apart
        self.counts = np.zeros((channels, 2, octaves << mantissa_bits), np.int64)

    def add(self, values: Array, name: str) -> None:
        """`values` has its channels last. Nothing changes unless all are finite."""
        extents, paddings = self.extents.copy(), self.paddings.copy()
        for bits, channel in self._chunks(values):
            _counting.measure(bits, channel, extents, paddings)
        if (largest := extents.max()) >= _INFINITY:
            what = (
                "NaN" if largest > _INFINITY else "an infinity, or a value beyond float32's range"
            )
            raise InputValueError(f"{name} holds {what}")
        with _uninterrupted():
            self._widen(extents)
            self.total, self.paddings = self.total + values.size // len(extents), paddings
            floors = self.floors(extents)
            for bits, channel in self._chunks(values):
                _counting.count(bits, channel, self.shift, floors, self.counts)

    @_uninterrupted()
    def merge(self, other: Histogram) -> None:
        self._widen(np.maximum(self.extents, other.extents))
        self.total, self.paddings = self.total + other.total, self.paddings + other.paddings
        lags = self.floors(self.extents) - other.floors(other.extents)
        for side, lag in np.ndenumerate(lags):
            kept = other.counts[side][lag:]
            self.counts[side][: len(kept)] += kept

    def floors(self, extents: Array) -> Array:
        """The number of the last bin that counts as zero."""
        return np.asarray(np.maximum((extents >> self.shift) - self.counts.shape[2], 0), np.int32)

    def state(self) -> dict[str, Any]:
        places = np.flatnonzero(self.counts)
        return {
            "total": np.int64(self.total),
            "extents": self.extents,
            "paddings": self.paddings,
            "places": places,
            "counts": self.counts.ravel()[places],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], per_channel: bool) -> Histogram:
        self = cls(len(state["extents"]), per_channel)
        self.total = int(state["total"])
        for name in ("extents", "paddings"):
            np.copyto(getattr(self, name), state[name].reshape(getattr(self, name).shape), "equiv")
        places, counts = state["places"], state["counts"]
        self.counts.ravel()[places] = counts
        sides, bins = np.divmod(places, self.counts.shape[2])
        tops = (self.extents >> self.shift) - self.floors(self.extents)
        numbers = (places, counts, self.extents, self.paddings)
        if (
            min(self.total - 1, *(array.min(initial=0) for array in numbers)) < 0
            or self.extents.max() >= _INFINITY
            or (bins >= tops.ravel()[sides]).any()
            or (self.counts.sum(axis=(1, 2)) + self.paddings > self.total).any()
        ):
            raise InputValueError("its counts contradict each other")
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Most bins are empty, and Dask sends histograms between workers."""
        return self.from_state, (self.state(), self.per_channel)

    def _widen(self, extents: Array) -> None:
        moves = self.floors(extents) - self.floors(self.extents)
        for side in zip(*np.nonzero(moves * (self.extents > 0)), strict=True):
            kept = self.counts[side][moves[side] :]
            self.counts[side][: len(kept)] = kept
            self.counts[side][len(kept) :] = 0
        self.extents = extents

    def _chunks(self, values: Array) -> Iterator[tuple[Array, int]]:
        chunks = np.nditer(  # type: ignore[call-overload]  # NumPy's stub lacks "contig"
            values,
            ["external_loop", "buffered", "zerosize_ok"],
            [["readonly", "contig", "aligned"]],
            [np.float32],
            order="C" if self.per_channel else "K",
            casting="same_kind",
            buffersize=_CHUNK,
        )
        done = 0
        for chunk in map(np.asarray, chunks):
            yield chunk.view(np.int32), done % len(self.extents)
            done += len(chunk)
