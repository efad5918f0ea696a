"""The four ways to choose a grid for a distribution."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import Array, as_float, as_name
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool.calibration._distribution import Distribution
from qpool.calibration._grids import Codes, Grid
from qpool.calibration._squared_error import least_error

_BINS = 2048
# The magnitudes to clip at, as shares of the largest: from 1 down to 1/8, in steps of 1/64.
_CLIPPING_SHARES = np.linspace(1, 1 / 8, 57)
# A bin that holds only clipped values would otherwise make the divergence infinite.
_LEAST_MODEL_COUNT = 0.5


def least_divergence(data: Distribution, codes: Codes) -> Grid:
    """Try clipping at each of a list of magnitudes, and keep the least KL divergence.

    Zeros take no part: they are always exact, and their spike would outweigh all else.
    """
    if codes.steps >= _BINS:  # a level for every bin: nothing to gain
        return codes.covering(data.low, data.high)
    weights = np.where(data.values == 0, 0.0, data.weights)
    counts, edges = np.histogram(data.values, _BINS, (data.low, data.high), weights=weights)
    centres = (edges[1:] + edges[:-1]) / 2
    limits = max(-data.low, data.high) * _CLIPPING_SHARES
    grids = [codes.covering(max(data.low, -limit), min(data.high, limit)) for limit in limits]
    return min(
        grids, key=lambda grid: _divergence(counts, centres / grid.scale + grid.below, codes)
    )


def _divergence(counts: Array, positions: Array, codes: Codes) -> float:
    """KL(real || model), for bins whose centres lie `positions` steps above the lowest code.

    `real` is the histogram with its clipped values piled on the ends. `model` spreads the values
    that round to each level evenly over that level's occupied bins.
    """
    first, end = positions.searchsorted([-0.5, codes.steps + 0.5])
    kept = counts[first:end]
    levels = (positions[first:end] + 0.5).astype(np.intp)
    real = kept.copy()
    real[0] += counts[:first].sum()
    real[-1] += counts[end:].sum()
    occupied = real > 0
    values_per_level = np.bincount(levels, kept)
    bins_per_level = np.bincount(levels[occupied], minlength=len(values_per_level))
    spread = values_per_level / np.maximum(bins_per_level, 1)
    # It is not scaled up to make good what was clipped, or clipping to one bin would cost nothing.
    model = np.maximum(spread[levels[occupied]], _LEAST_MODEL_COUNT)
    return float(real[occupied] @ np.log(real[occupied] / model))


METHODS = ("minmax", "percentile", "entropy", "mse")


def choose(method: str, data: Distribution, codes: Codes, percentile: float) -> Grid:
    """The grid that one of `METHODS` picks."""
    is_all_zero = data.low == data.high
    if method == "minmax" or is_all_zero:
        return codes.covering(data.low, data.high)
    if method == "percentile":
        return _within_percentile(data, codes, percentile)
    if method == "entropy":
        return least_divergence(data, codes)
    return least_error(data, codes)


def _within_percentile(data: Distribution, codes: Codes, percentile: float) -> Grid:
    low, high = data.quantile(1 - percentile / 100), data.quantile(percentile / 100)
    if low < 0 or high > 0:
        return codes.covering(low, high)
    return codes.covering(data.low, data.high)  # nearly all values are zero: no range is left


@in_standard_floats
def check_options(
    dtype: DTypeLike = "int8",
    *,
    method: str = "minmax",
    symmetric: bool = False,
    percentile: float = 99.99,
    quant_range: Sequence[int] | None = None,
) -> None:
    """Raise the `InputError` that `Observer.quant_params` would, before any data is read.

    Parameters
    ----------
    dtype : {"int8", "uint8", "int16", "uint16"}, default "int8"
        The quantized dtype.
    method : str, default "minmax"
        One of `METHODS`.
    symmetric : bool, default False
        Whether to put real zero in the middle of the codes.
    percentile : float, default 99.99
        Over 50, and at most 100.
    quant_range : (int, int), optional
        The lowest and the highest code to use, such as (0, 127). By default, all of `dtype`.

    Examples
    --------
    >>> try:
    ...     qpool.calibration.check_options("uint8", percentile=0.999)
    ... except qpool.InputError as error:
    ...     print(error)
    percentile must be over 50 and at most 100, as 99.99 is, not 0.999
    """
    parse_options(dtype, method, symmetric, percentile, False, quant_range)


def parse_options(
    dtype: DTypeLike,
    method: str,
    symmetric: bool,
    percentile: float,
    power_of_two: bool,
    quant_range: Sequence[int] | None,
) -> tuple[Codes, str, float]:
    """The dtype's codes, the method's name as `METHODS` spells it, and the percentile."""
    percentile = as_float(percentile, "percentile")
    if not 50 < percentile <= 100:
        raise InputValueError(
            f"percentile must be over 50 and at most 100, as 99.99 is, not {percentile}"
        )
    codes = Codes.of(dtype, symmetric, power_of_two, quant_range)
    return codes, as_name(method, METHODS, "method"), percentile
