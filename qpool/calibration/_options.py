"""The options that every way of calibrating shares."""

from __future__ import annotations

from numpy.typing import DTypeLike

from qpool._core.arguments import as_float, as_name
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool.calibration._grids import Codes
from qpool.calibration._methods import METHODS


@in_standard_floats
def check_options(
    dtype: DTypeLike = "int8",
    *,
    method: str = "minmax",
    symmetric: bool = False,
    percentile: float = 99.99,
) -> None:
    """Raise the `InputError` that `Observer.quant_params` would, before any data is read.

    Parameters
    ----------
    dtype : {"int8", "uint8", "int16"}, default "int8"
        The quantized dtype.
    method : str, default "minmax"
        One of `METHODS`.
    symmetric : bool, default False
        Whether to put real zero in the middle of the codes.
    percentile : float, default 99.99
        Over 50, and at most 100.

    Examples
    --------
    >>> try:
    ...     qpool.calibration.check_options("uint8", percentile=0.999)
    ... except qpool.InputError as error:
    ...     print(error)
    percentile must be over 50 and at most 100, as 99.99 is, not 0.999
    """
    parse_options(dtype, method, symmetric, percentile)


def parse_options(
    dtype: DTypeLike, method: str, symmetric: bool, percentile: float, power_of_two: bool = False
) -> tuple[Codes, str, float]:
    """The dtype's codes, the method's name as `METHODS` spells it, and the percentile."""
    percentile = as_float(percentile, "percentile")
    if not 50 < percentile <= 100:
        raise InputValueError(
            f"percentile must be over 50 and at most 100, as 99.99 is, not {percentile}"
        )
    codes = Codes.of(dtype, symmetric, power_of_two)
    return codes, as_name(method, METHODS, "method"), percentile
