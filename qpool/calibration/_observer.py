"""Quantization parameters from a stream of batches."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qpool._descriptions.arguments import Array, as_instance, as_int
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.tensor import QuantParams
from qpool._files.arrays import reading
from qpool._files.writing import StrPath, replacing
from qpool.calibration._distribution import Distribution, drops_padding
from qpool.calibration._histogram import Histogram
from qpool.calibration._methods import choose
from qpool.calibration._options import parse_options
from qpool.calibration._streams import as_batch, summarize

_FORMAT, _VERSION = "qpool-observer", 1


class Observer:
    """Summarizes values in fixed memory: per tensor, or per channel along `axis`.

    The same values give identical parameters, however they are ordered, batched or merged.
    """

    def __init__(self, *, axis: int | None = None) -> None:
        self._axis = None if axis is None else as_int(axis, "axis")
        self._histogram: Histogram | None = None
        self._batches = 0

    @property
    def axis(self) -> int | None:
        return self._axis

    @property
    def count(self) -> int:
        """How many values it has seen; per channel, how many in each."""
        return self._histogram.total if self._histogram else 0

    def __repr__(self) -> str:
        return f"<Observer axis={self.axis} count={self.count}>"

    def update(self, batch: Any, *, name: str | None = None) -> Self:
        """Add a batch. A bad one raises an error that calls it `name`, and changes nothing."""
        name = name or f"batch {self._batches}"
        values, channels = as_batch(batch, name), 1
        if self.axis is not None:
            if not -values.ndim <= self.axis < values.ndim:
                raise InputValueError(
                    f"{name} has shape {values.shape}, and so no axis {self.axis}"
                )
            values = np.moveaxis(values, self.axis, -1)
            channels = values.shape[-1]
        if values.size:
            histogram = self._histogram_for(channels, name)
            with np.errstate(all="ignore"):
                histogram.add(values, name)
            self._histogram = histogram
        self._batches += 1
        return self

    def merge(self, other: Observer) -> Self:
        """Add all that `other` has seen."""
        if as_instance(other, Observer, "other").axis != self.axis:
            raise InputValueError(
                f"cannot merge observers of axis {self.axis} and axis {other.axis}"
            )
        if other._histogram:
            channels = len(other._histogram.extents)
            self._histogram = self._histogram_for(channels, "the other observer")
            self._histogram.merge(other._histogram)
        self._batches += other._batches
        return self

    def quant_params(
        self,
        dtype: DTypeLike = "int8",
        *,
        method: str = "minmax",
        symmetric: bool = False,
        percentile: float = 99.99,
    ) -> QuantParams:
        """The parameters that `method` chooses: "minmax", "percentile", "entropy" or "mse"."""
        codes, method, percentile = parse_options(dtype, method, symmetric, percentile)
        grids, strays = [], []
        for data in self._distributions():
            grids.append(grid := choose(method, data, codes, percentile))
            if (stray := data.stray()) and abs(stray) < 2 * codes.steps * grid.scale:
                strays.append(stray)
        self._warn_of_padding(strays)
        scales = [grid.scale for grid in grids]
        return QuantParams(scales, [codes.lowest + grid.below for grid in grids], axis=self.axis)

    def histogram(self, edges: ArrayLike) -> Array:
        """Count the values seen between each pair of edges, over all channels together.

        The observer knows a value to 0.1% (per channel, to 1.6%), so one that close to an edge may
        be counted on its other side. Padding that `quant_params` leaves out is left out here too.

        Parameters
        ----------
        edges : array_like
            Two or more finite numbers, in rising order.

        Returns
        -------
        numpy.ndarray
            One count for each bin. Values beyond the edges count in the first or the last bin.

        Examples
        --------
        >>> qpool.calibration.Observer().update([-5.0, 0.5, 1.5, 1.6, 9.0]).histogram([0, 1, 2])
        array([2, 3])
        """
        bounds = as_batch(edges, "edges").astype(np.float64)
        if bounds.ndim != 1 or len(bounds) < 2:
            raise InputValueError(f"edges must list two or more numbers, not shape {bounds.shape}")
        if not np.isfinite(bounds).all() or (np.diff(bounds) < 0).any():
            raise InputValueError("edges must be finite, and in rising order")
        counts = np.zeros(len(bounds) - 1, np.int64)
        for data in self._distributions():
            values = data.values.clip(bounds[0], bounds[-1])
            counts += np.histogram(values, bounds, weights=data.weights.astype(np.int64))[0]
        return counts

    def save(self, path: StrPath) -> None:
        """Write the state to `path`. If that is interrupted, an older file there stays whole."""
        state = self._histogram.state() if self._histogram else {}
        state["axis"] = np.array([] if self.axis is None else [self.axis], np.int64)
        with replacing(path) as file:
            np.savez_compressed(
                file, format=_FORMAT, version=_VERSION, batches=self._batches, **state
            )

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read what `save` wrote."""
        with reading(path, "a saved Observer"), open(path, "rb") as file:
            state = np.lib.npyio.NpzFile(file)
            if "format" not in state or str(state["format"]) != _FORMAT:
                raise InputValueError("it lacks the format's name")
            if (version := int(state["version"])) < 1:
                raise InputValueError(f"it has version {version}")
            if version <= _VERSION:
                self = cls(axis=state["axis"].item() if state["axis"].size else None)
                self._batches = int(state["batches"])
                if set(state) != {"format", "version", "axis", "batches"}:
                    self._histogram = Histogram.from_state(dict(state), self.axis is not None)
                return self
        raise InputValueError(
            f"{path} has format version {version}, from a newer qpool: upgrade qpool"
        )

    def _histogram_for(self, channels: int, name: str) -> Histogram:
        histogram = self._histogram or Histogram(channels, self.axis is not None)
        if channels != len(histogram.extents):
            raise InputValueError(
                f"{name} has {channels} channels on axis {self.axis}, and earlier data had "
                f"{len(histogram.extents)}"
            )
        return histogram

    def _distributions(self) -> Iterator[Distribution]:
        if not (histogram := self._histogram):
            seen = {0: "no batch was given", 1: "batch 0 is empty"}
            cause = seen.get(self._batches, f"batches 0 to {self._batches - 1} are all empty")
            raise InputValueError(f"there is no data to calibrate on: {cause}")
        return (Distribution.of(histogram, channel) for channel in range(len(histogram.extents)))

    def _warn_of_padding(self, strays: list[float]) -> None:
        if self._histogram and drops_padding(self._histogram, slice(None)).any():
            message = "float32's lowest value is taken to be padding, and left out of the range"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        if strays:
            message = (
                f"the value {strays[0]:g} lies far beyond all others, and leaves them little or "
                "no precision. If it is padding or a mask, remove it from the data"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def calibrate(
    batches: Any,
    dtype: DTypeLike = "int8",
    *,
    method: str = "minmax",
    symmetric: bool = False,
    percentile: float = 99.99,
    axis: int | None = None,
) -> QuantParams:
    """`Observer.quant_params` over an iterable of arrays, one array, or a Dask array."""
    parse_options(dtype, method, symmetric, percentile)  # before the data is spent
    whole_axes = () if axis is None else (as_int(axis, "axis"),)
    observer = summarize(batches, partial(Observer, axis=axis), whole_axes)
    return observer.quant_params(dtype, method=method, symmetric=symmetric, percentile=percentile)
