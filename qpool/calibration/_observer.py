"""Quantization parameters from a stream of batches."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qpool._core.arguments import Array, as_bool, as_instance, as_int, as_name
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.tensor import QuantParams
from qpool._io.writing import StrPath
from qpool.calibration._distribution import Distribution, drops_padding
from qpool.calibration._extremes import plain_ranges
from qpool.calibration._grids import Codes, Grid
from qpool.calibration._histogram import Histogram
from qpool.calibration._methods import choose, parse_options
from qpool.calibration._observer_file import ObserverState, read_observer, write_observer
from qpool.calibration._squared_error import decibels, error_of
from qpool.calibration._streams import as_batch, as_real_values, summarize

# A stray value is warned of if it lies within this many times the chosen range's width.
_STRAY_REACH = 2
# The method "entropy" is warned of if it loses this much to "minmax": more than a bit.
_FAR_WORSE_DB = 6
NAN_POLICIES = ("raise", "omit")


class Observer:
    """Collects batches of values in fixed memory, to choose their scale and zero point.

    The same values give identical parameters, however they are ordered, batched or merged.

    Parameters
    ----------
    axis : int, optional
        Calibrate each channel along this axis apart. By default, the tensor is one whole.
    power_of_two : bool, default False
        Make each scale a power of two, unless `quant_params` is told otherwise.
    nan_policy : {"raise", "omit"}, default "raise"
        Whether NaN is an error, or is left out. A masked array's masked values are always left out.

    Examples
    --------
    >>> observer = qpool.calibration.Observer()
    >>> for batch in ([0.0, 20.0], [127.5, 3.0]):
    ...     _ = observer.update(batch)
    >>> observer.count, observer.quant_params("uint8")
    (4, QuantParams(0.5, 0))
    >>> observer.save("state.npz")
    >>> qpool.calibration.Observer.load("state.npz").merge(observer).count
    8
    """

    def __init__(
        self, *, axis: int | None = None, power_of_two: bool = False, nan_policy: str = "raise"
    ) -> None:
        self._axis = None if axis is None else as_int(axis, "axis")
        self._power_of_two = as_bool(power_of_two, "power_of_two")
        self._omits_nan = as_name(nan_policy, NAN_POLICIES, "nan_policy") == "omit"
        self._histogram: Histogram | None = None
        self._batches = 0

    @property
    def axis(self) -> int | None:
        """The channel axis, or None if the tensor is calibrated as a whole."""
        return self._axis

    @property
    def count(self) -> int:
        """How many values it has counted; per channel, how many in the one that has the most."""
        return int(self._histogram.kept.max()) if self._histogram else 0

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return f"<Observer axis={self.axis} count={self.count}>"

    @in_standard_floats
    def update(self, batch: Any, *, name: str | None = None) -> Self:
        """Add a batch of values.

        Parameters
        ----------
        batch : array_like
            Real numbers. If one is infinite, beyond float32's range, or a NaN that is not to be
            omitted, an `InputError` is raised and the observer stays as it was.
        name : str, optional
            What an error calls the batch. By default "batch 0", "batch 1" and so on.

        Returns
        -------
        Observer
            This observer.
        """
        name = name or f"batch {self._batches}"
        omit_nan = self._omits_nan
        if isinstance(batch, np.ma.MaskedArray):
            batch, omit_nan = _masked_as_nan(batch, name, allow_nan=omit_nan), True
        values, channels = as_real_values(batch, name), 1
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
                histogram.add(values, name, omit_nan)
            self._histogram = histogram
        self._batches += 1
        return self

    @in_standard_floats
    def merge(self, other: Observer) -> Self:
        """Add all that another observer has seen.

        Parameters
        ----------
        other : Observer
            One with the same axis and number of channels. It is left as it is.

        Returns
        -------
        Observer
            This observer.
        """
        if as_instance(other, Observer, "other").axis != self.axis:
            raise InputValueError(
                f"cannot merge observers of axis {self.axis} and axis {other.axis}"
            )
        if other._histogram:
            self._histogram = self._histogram_for(other._histogram.channels, "the other observer")
            self._histogram.merge(other._histogram)
        self._batches += other._batches
        return self

    @in_standard_floats
    def quant_params(
        self,
        dtype: DTypeLike = "int8",
        *,
        method: str = "minmax",
        symmetric: bool = False,
        percentile: float = 99.99,
        power_of_two: bool | None = None,
        quant_range: Sequence[int] | None = None,
    ) -> QuantParams:
        """Choose a scale and a zero point for the values seen so far.

        Parameters
        ----------
        dtype : {"int8", "uint8", "int16", "uint16"}, default "int8"
            The quantized dtype.
        method : {"minmax", "percentile", "entropy", "mse"}, default "minmax"
            Cover the whole range, clip a share at each end, keep the distribution's shape, or
            leave the least squared error.
        symmetric : bool, default False
            Put real zero in the middle of the codes: at 0, or at 128 in uint8.
        percentile : float, default 99.99
            The method "percentile" clips `100 - percentile` percent of the values at each end.
        power_of_two : bool, optional
            Make each scale a power of two: the finest that holds the method's range, or for "mse"
            the one of least error. By default, as the observer was made.
        quant_range : (int, int), optional
            The lowest and the highest code to use, such as (0, 127). By default, all of `dtype`.

        Returns
        -------
        QuantParams
            Per channel, if the observer has an axis. Real zero is always exact.
        """
        if power_of_two is None:
            power_of_two = self._power_of_two
        codes, method, percentile = parse_options(
            dtype, method, symmetric, percentile, power_of_two, quant_range
        )
        return self._choose(codes, method, percentile, is_used=True)

    def _choose(self, codes: Codes, method: str, percentile: float, is_used: bool) -> QuantParams:
        """A method's parameters. Their quality is warned of only if they are to be used."""
        grids, strays = [], []
        for data in self._distributions():
            grid = choose(method, data, codes, percentile)
            grids.append(grid)
            stray = data.stray()
            if stray is not None and abs(stray) < _STRAY_REACH * codes.steps * grid.scale:
                strays.append(stray)
        self._warn_of_padding(strays)
        if method == "entropy" and is_used:
            self._warn_if_far_worse(grids, codes)
        return _as_params(grids, codes, self.axis)

    @in_standard_floats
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

    @in_standard_floats
    def save(self, path: StrPath) -> None:
        """Write the observer to a `qpool-observer` file, from which `load` resumes.

        Parameters
        ----------
        path : str or path-like
            The file to write. If writing is interrupted, an older file there stays whole.
        """
        state = ObserverState(
            self._axis, self._batches, self._histogram, self._omits_nan, self._power_of_two
        )
        write_observer(path, state)

    @classmethod
    @in_standard_floats
    def load(cls, path: StrPath) -> Self:
        """Read an observer that `save` wrote.

        Parameters
        ----------
        path : str or path-like
            A `qpool-observer` file. A damaged one raises an `InputError`.

        Returns
        -------
        Observer
        """
        state = read_observer(path)
        nan_policy = "omit" if state.omits_nan else "raise"
        observer = cls(axis=state.axis, power_of_two=state.power_of_two, nan_policy=nan_policy)
        observer._batches, observer._histogram = state.batches, state.histogram
        return observer

    def _histogram_for(self, channels: int, name: str) -> Histogram:
        """The histogram, or a new one, which must have as many channels as `name` has."""
        histogram = self._histogram or Histogram(channels, self.axis is not None)
        if channels != histogram.channels:
            raise InputValueError(
                f"{name} has {channels} channels on axis {self.axis}, and earlier data had "
                f"{histogram.channels}"
            )
        return histogram

    def _distributions(self) -> Iterator[Distribution]:
        """Each channel's values, one channel at a time."""
        histogram = self._histogram
        if histogram is None:
            raise InputValueError(f"there is no data to calibrate on: {self._why_empty()}")
        if not histogram.kept.all():
            where = "" if self.axis is None else f" of channel {histogram.kept.argmin()}"
            raise InputValueError(
                f"there is no data to calibrate on: every value{where} is NaN or masked"
            )
        return (Distribution.of(histogram, channel) for channel in range(histogram.channels))

    def _why_empty(self) -> str:
        if self._batches == 0:
            return "no batch was given"
        if self._batches == 1:
            return "batch 0 is empty"
        return f"batches 0 to {self._batches - 1} are all empty"

    def _warn_of_padding(self, strays: list[float]) -> None:
        if self._histogram and drops_padding(self._histogram, slice(None)).any():
            message = "float32's lowest value is taken to be padding, and left out of the range"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        if strays:
            message = (
                f"the value {strays[0]:g} lies far beyond all others, and leaves them little or "
                "no precision. If it is padding or a mask, remove it from the data"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=5)

    def _warn_if_far_worse(self, grids: list[Grid], codes: Codes) -> None:
        error = of_minmax = power = 0.0
        for grid, data in zip(grids, self._distributions(), strict=True):
            error += error_of(grid, data, codes)
            of_minmax += error_of(codes.covering(data.low, data.high), data, codes)
            power += data.power
        got, possible = decibels(power, error), decibels(power, of_minmax)
        if got < possible - _FAR_WORSE_DB:
            message = (
                f"the method entropy leaves an SQNR of {got:.1f} dB, and minmax {possible:.1f} dB. "
                "If the rare large values matter, as in a softmax's output, use mse or minmax"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=5)


def _as_params(grids: list[Grid], codes: Codes, axis: int | None) -> QuantParams:
    scales = [grid.scale for grid in grids]
    return QuantParams(scales, [codes.lowest + grid.below for grid in grids], axis=axis)


def _masked_as_nan(batch: np.ma.MaskedArray[Any, Any], name: str, allow_nan: bool) -> Array:
    """The batch with NaN for its masked values."""
    values, is_masked = as_real_values(batch.data, name), np.ma.getmaskarray(batch)
    if not allow_nan and np.isnan(values[~is_masked]).any():
        raise InputValueError(f"{name} holds NaN")
    return np.where(is_masked, np.nan, values)


@in_standard_floats
def calibrate(
    batches: Any,
    dtype: DTypeLike = "int8",
    *,
    method: str = "minmax",
    symmetric: bool = False,
    percentile: float = 99.99,
    axis: int | None = None,
    power_of_two: bool = False,
    nan_policy: str = "raise",
    quant_range: Sequence[int] | None = None,
) -> QuantParams:
    """Choose a scale and a zero point from sample values, in one pass and in fixed memory.

    Parameters
    ----------
    batches : iterable of array_like, array, or Dask array
        The real values. A Dask array is observed block by block, on the current cluster.
    dtype : {"int8", "uint8", "int16", "uint16"}, default "int8"
        The quantized dtype.
    method : {"minmax", "percentile", "entropy", "mse"}, default "minmax"
        Cover the whole range, clip a share at each end, keep the distribution's shape, or
        leave the least squared error.
    symmetric : bool, default False
        Put real zero in the middle of the codes: at 0, or at 128 in uint8.
    percentile : float, default 99.99
        The method "percentile" clips `100 - percentile` percent of the values at each end.
    axis : int, optional
        Calibrate each channel along this axis of a batch apart.
    power_of_two : bool, default False
        Make each scale a power of two: the finest that holds the method's range, or for "mse"
        the one of least error.
    nan_policy : {"raise", "omit"}, default "raise"
        Whether NaN is an error, or is left out. A masked array's masked values are always left out.
    quant_range : (int, int), optional
        The lowest and the highest code to use, such as (0, 127). By default, all of `dtype`.

    Returns
    -------
    QuantParams
        What an `Observer` of the same values would choose. Real zero is always exact.

    Examples
    --------
    >>> qpool.calibration.calibrate([[-5.0, 20.0], [122.5, 3.0]], "uint8")
    QuantParams(0.5, 10)
    >>> qpool.calibration.calibrate([[0, 1, 2.54]], "uint8", quant_range=(0, 127))
    QuantParams(0.02, 0)
    """
    # The options are checked before the data is spent.
    codes, method, percentile = parse_options(
        dtype, method, symmetric, percentile, power_of_two, quant_range
    )
    nan_policy = as_name(nan_policy, NAN_POLICIES, "nan_policy")
    whole_axes = () if axis is None else (as_int(axis, "axis"),)
    if whole_axes and method == "minmax" and (ranges := plain_ranges(batches, *whole_axes)):
        return _as_params([codes.covering(low, high) for low, high in ranges], codes, axis)
    observer = summarize(batches, partial(Observer, axis=axis, nan_policy=nan_policy), whole_axes)
    return observer._choose(codes, method, percentile, is_used=True)
