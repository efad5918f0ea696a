"""The four ways to choose a grid for a distribution."""

from __future__ import annotations

from qpool.calibration._distribution import Distribution
from qpool.calibration._entropy import least_divergence
from qpool.calibration._grids import Codes, Grid
from qpool.calibration._squared_error import least_error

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
