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
from typing import Any, NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._native import counting

MAX_CHANNELS = 2**16
# The bits of float32's infinity. A finite magnitude's are less, and a NaN's are more.
INFINITY_BITS = 0x7F800000
_MANTISSA_BITS = 23
_CHUNK_VALUES = 2**16


class _Binning(NamedTuple):
    mantissa_bits: int  # each octave has 2**mantissa_bits bins
    octaves: int


_PER_TENSOR = _Binning(mantissa_bits=10, octaves=255)
_PER_CHANNEL = _Binning(mantissa_bits=6, octaves=62)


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


def _is_nan(bits: Array) -> Array:
    return np.asarray(np.isnan(bits.view(np.float32)))


def _nan_as_zero(bits: Array) -> Array:
    """Zeros fall in no bin, so `Histogram.omitted` alone tells the two apart."""
    return np.where(_is_nan(bits), np.int32(0), bits)


class Histogram:
    """How many values of each channel and sign fall in each bin.

    Arrays are indexed [channel, sign], with the positive side first. A magnitude is held as its
    float32 bits, and `bits >> shift` is its bin's number. A side's *extent* is its largest
    magnitude. Its *floor* is the number of the last bin that counts as zero, so that
    `counts[channel, sign, 0]` is the bin after that.
    """

    def __init__(self, channels: int, per_channel: bool) -> None:
        if not 0 < channels <= MAX_CHANNELS:
            raise InputValueError(
                f"calibration takes 1 to {MAX_CHANNELS:,} channels, not {channels:,}"
            )
        self.per_channel = per_channel
        binning = _PER_CHANNEL if per_channel else _PER_TENSOR
        self.shift = _MANTISSA_BITS - binning.mantissa_bits
        self.total = 0  # values in each channel, with the zeros, the padding and the omitted
        self.omitted = np.zeros(channels, np.int64)  # NaN and masked values
        self.extents = np.zeros((channels, 2), np.int32)
        self.paddings = np.zeros(channels, np.int64)  # float32's lowest value, counted apart
        self.counts = np.zeros((channels, 2, self.bins_per_side(per_channel)), np.int64)

    @staticmethod
    def bins_per_side(per_channel: bool) -> int:
        binning = _PER_CHANNEL if per_channel else _PER_TENSOR
        return binning.octaves << binning.mantissa_bits

    @property
    def channels(self) -> int:
        return len(self.extents)

    @property
    def kept(self) -> Array:
        """How many values of each channel were not omitted."""
        return self.total - self.omitted

    def add(self, values: Array, name: str, omit_nan: bool) -> None:
        """Count `values`, whose channels come last. Nothing changes if one is refused."""
        extents, paddings, omitted = self.extents.copy(), self.paddings.copy(), self.omitted.copy()
        for bits, channel in self._chunks(values):
            if omit_nan:
                places = channel + np.flatnonzero(_is_nan(bits))
                np.add.at(omitted, places % self.channels, 1)
                bits = _nan_as_zero(bits)
            counting.measure(bits, channel, extents, paddings)
        if extents.max() > INFINITY_BITS:
            raise InputValueError(f"{name} holds NaN")
        if extents.max() == INFINITY_BITS:
            raise InputValueError(f"{name} holds an infinity, or a value beyond float32's range")
        with _uninterrupted():
            self._widen(extents)
            self.total += values.size // self.channels
            self.paddings, self.omitted = paddings, omitted
            floors = self.floors(extents)
            for bits, channel in self._chunks(values):
                if omit_nan:
                    bits = _nan_as_zero(bits)
                counting.count(bits, channel, self.shift, floors, self.counts)

    @_uninterrupted()
    def merge(self, other: Histogram) -> None:
        """Add the counts of `other`, dropping those that lie at or below the new floors."""
        self._widen(np.maximum(self.extents, other.extents))
        self.total, self.paddings = self.total + other.total, self.paddings + other.paddings
        self.omitted = self.omitted + other.omitted
        lags = self.floors(self.extents) - other.floors(other.extents)
        for side, lag in np.ndenumerate(lags):
            kept = other.counts[side][lag:]
            self.counts[side][: len(kept)] += kept

    def floors(self, extents: Array) -> Array:
        """For sides with these extents, the number of the last bin that counts as zero."""
        return np.asarray(np.maximum((extents >> self.shift) - self.counts.shape[2], 0), np.int32)

    def state(self) -> dict[str, Any]:
        """All that it holds, as arrays. Only bins with a count are listed, by flat position."""
        places = np.flatnonzero(self.counts)
        return {
            "total": np.int64(self.total),
            "extents": self.extents,
            "paddings": self.paddings,
            "omitted": self.omitted,
            "places": places,
            "counts": self.counts.ravel()[places],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], per_channel: bool) -> Histogram:
        """The inverse of `state`."""
        self = cls(len(state["extents"]), per_channel)
        self.total = int(state["total"])
        self.extents[...] = state["extents"]
        self.paddings[...] = state["paddings"]
        self.omitted[...] = state["omitted"]
        self.counts.ravel()[state["places"]] = state["counts"]
        return self

    def is_consistent(self) -> bool:
        """Whether each side's last occupied bin is its extreme's, and no count passes the total."""
        extreme_bins = (self.extents >> self.shift) - self.floors(self.extents) - 1
        for side, extreme_bin in np.ndenumerate(extreme_bins):
            occupied = np.flatnonzero(self.counts[side])
            if occupied.max(initial=-1) != extreme_bin:
                return False
        # As floats, since absurd counts would wrap round as integers.
        counted = self.counts.sum(axis=(1, 2), dtype=np.float64) + self.paddings
        has_unbinned_extreme = (extreme_bins < 0) & (self.extents > 0)
        return bool((counted + np.count_nonzero(has_unbinned_extreme, axis=1) <= self.kept).all())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the occupied bins, since Dask sends histograms between workers."""
        return self.from_state, (self.state(), self.per_channel)

    def _widen(self, extents: Array) -> None:
        """Take on larger extents, sliding each side's counts down as far as its floor rises."""
        moves = self.floors(extents) - self.floors(self.extents)
        must_slide = (moves > 0) & (self.extents > 0)
        for side in zip(*np.nonzero(must_slide), strict=True):
            kept = self.counts[side][moves[side] :]
            self.counts[side][: len(kept)] = kept
            self.counts[side][len(kept) :] = 0
        self.extents = extents

    def _chunks(self, values: Array) -> Iterator[tuple[Array, int]]:
        """The values as runs of float32 bits, each with the channel of its first value."""
        chunks = np.nditer(  # type: ignore[call-overload]  # NumPy's stub lacks "contig"
            np.atleast_1d(values),  # NumPy 1 leaves the buffer of a 0-d array unfilled
            ["external_loop", "buffered", "zerosize_ok"],
            [["readonly", "contig", "aligned"]],
            [np.float32],
            order="C" if self.per_channel else "K",
            casting="same_kind",
            buffersize=_CHUNK_VALUES,
        )
        done = 0
        for chunk in map(np.asarray, chunks):
            yield chunk.view(np.int32), done % self.channels
            done += len(chunk)
