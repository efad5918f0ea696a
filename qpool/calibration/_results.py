"""Every method's result on the same data, and the calibration file that holds them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from qpool._descriptions.arguments import as_instance, as_name
from qpool._descriptions.tensor import QuantParams, scales_of, zero_points_of
from qpool._files.documents import opened_document
from qpool._files.writing import StrPath
from qpool.calibration._grids import Codes, Grid
from qpool.calibration._methods import METHODS, error_of
from qpool.calibration._observer import Observer
from qpool.calibration._pooling import decibels

_FORMAT, _VERSION = "qpool-calibration", 1


@dataclass(frozen=True)
class Result:
    quant: QuantParams
    low: float  # the range that it can hold; per channel, the widest
    high: float
    sqnr_db: float
    clipped: float  # the share of values that lie over half a step outside it


def score(observer: Observer, quant: QuantParams, dtype: str) -> Result:
    """What `quant` costs on the observer's histogram."""
    codes = Codes.of(dtype, symmetric=False)
    pairs = zip(scales_of(quant), zero_points_of(quant), strict=True)
    grids = [Grid(scale, zero_point - codes.lowest) for scale, zero_point in pairs]
    totals = np.zeros(4)
    for data, grid in zip(observer._distributions(), grids, strict=True):
        low, high = codes.ends(grid)
        outside = (data.values < low - grid.scale / 2) | (data.values > high + grid.scale / 2)
        totals += (data.power, error_of(grid, data, codes), data.weights[outside].sum(), data.count)
    power, error, clipped, count = totals.tolist()
    lows, highs = zip(*map(codes.ends, grids), strict=True)
    return Result(quant, min(lows), max(highs), decibels(power, error), clipped / count)


def calibration_document(results: dict[str, Result], **settings: Any) -> dict[str, Any]:
    methods = {
        method: {
            "scale": result.quant.scale,
            "zero_point": result.quant.zero_point,
            "sqnr_db": result.sqnr_db,
            "clipped": result.clipped,
        }
        for method, result in results.items()
    }
    return {"format": _FORMAT, "version": _VERSION, **settings, "methods": methods}


def load_quant_params(path: StrPath, *, method: str | None = None) -> QuantParams:
    """The parameters in a file from `qpool calibrate`: `method`'s, or those that it chose."""
    return read_calibration(path, method)[0]


def read_calibration(path: StrPath, method: str | None = None) -> tuple[QuantParams, str]:
    """The parameters, and the dtype that they are for."""
    with opened_document(path, _FORMAT, _VERSION) as fields:
        method = as_name(fields["method"] if method is None else method, METHODS, "method")
        chosen = as_instance(as_instance(fields["methods"], dict, "methods")[method], dict, method)
        return QuantParams(chosen["scale"], chosen["zero_point"], axis=fields["axis"]), fields[
            "dtype"
        ]
