"""Every method's result on the same data, and the calibration file that holds them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import Array, as_dtype, as_instance, as_name
from qpool._core.errors import needing
from qpool._core.floats import in_standard_floats
from qpool._core.results import Result, Table, Tabular
from qpool._core.tensor import QuantParams, scales_of, value_range, zero_points_of
from qpool._core.text import percent
from qpool._io.documents import opened_document, write_document
from qpool._io.writing import StrPath
from qpool.calibration._grids import Codes, Grid
from qpool.calibration._methods import METHODS, parse_options
from qpool.calibration._observer import Observer
from qpool.calibration._squared_error import decibels, error_of

if TYPE_CHECKING:
    from qpool._io.plots import Plot

_PLOTTED_BINS = 200
_FORMAT, _VERSION = "qpool-calibration", 3


@dataclass(frozen=True)
class MethodScore(Result):
    """The parameters that one method chose, and what they cost on the data that it saw.

    Attributes
    ----------
    quant : QuantParams
        The scale and the zero point.
    low, high : float
        The lowest and the highest real value that `quant` can hold, in any channel.
    sqnr_db : float
        The power of the data over that of the quantization error, in decibels.
    clipped : float
        The share of values that lie over half an LSB outside their channel's range.

    Examples
    --------
    >>> observer = qpool.calibration.Observer().update(np.linspace(0, 255, 1000))
    >>> score = qpool.calibration.score_methods(observer, "uint8").scores["minmax"]
    >>> score.high, score.clipped, round(score.sqnr_db)
    (255.0, 0.0, 54)
    """

    quant: QuantParams
    low: float
    high: float
    sqnr_db: float
    clipped: float


@dataclass(frozen=True, repr=False)
class MethodScores(Tabular):
    """What `score_methods` returns: a score for each method, and the settings behind them.

    Attributes
    ----------
    scores : mapping of str to MethodScore
        By the method's name, in the order of `METHODS`.
    method : str
        The method that a saved file names as chosen.
    dtype : str
        The name of the quantized dtype.
    axis : int or None
        The observer's channel axis.
    symmetric : bool
        Whether real zero lies in the middle of the codes.
    percentile : float
        The setting of the method "percentile".
    count : int
        How many values the observer had seen; per channel, how many in the one with the most.
    power_of_two : bool
        Whether every scale had to be a power of two.
    quant_range : (int, int) or None
        The lowest and the highest code, unless they are the dtype's.

    Examples
    --------
    >>> observer = qpool.calibration.Observer().update(np.arange(256.0))
    >>> result = qpool.calibration.score_methods(observer, "uint8", method="minmax")
    >>> result.to_dict()["methods"]["minmax"]["scale"]
    1.0
    >>> result.save("scales.json")
    >>> qpool.calibration.load_quant_params("scales.json") == result.scores["minmax"].quant
    True
    """

    scores: Mapping[str, MethodScore]
    method: str
    dtype: str
    axis: int | None
    symmetric: bool
    percentile: float
    count: int
    power_of_two: bool = False
    quant_range: tuple[int, int] | None = None
    _histogram: tuple[Array, Array] | None = field(default=None, compare=False)  # edges, counts

    def _table(self) -> Table:
        rows = []
        for method, score in self.scores.items():
            quant, extent = score.quant, f"{score.low + 0:.4g} to {score.high:.4g}"
            figures = extent, f"{score.sqnr_db:.2f} dB", percent(score.clipped)
            rows.append(
                [method, _spread(scales_of(quant)), _spread(zero_points_of(quant)), *figures]
            )
        title = f"{self.count:,} values"
        if self.axis is not None:
            title = f"up to {title} in each of {len(scales_of(quant)):,} channels"
        codes = " from {} to {}".format(*self.quant_range) if self.quant_range else ""
        headers = ["method", "scale", "zero point", "range", "SQNR", "clipped"]
        return Table(f"{title}, as {self.dtype}{codes}", headers, rows, [])

    @in_standard_floats
    def plot(self, path: StrPath | None = None) -> Plot:
        """Draw each method's range under a histogram of the data. It needs the extra `report`.

        Parameters
        ----------
        path : str or path, optional
            A file to write it to, such as a .png or an .svg.
        """
        with needing("report"):
            from qpool._io.plots import ranges_plot
        ranges = {
            f"{method}, {score.sqnr_db:.1f} dB": (score.low, score.high)
            for method, score in self.scores.items()
        }
        label = "real value" if self.axis is None else "real value (the widest channel's range)"
        return ranges_plot(ranges, self._histogram, label).saved(path)

    @in_standard_floats
    def to_dict(self) -> dict[str, Any]:
        """The fields of a `qpool-calibration` file.

        Returns
        -------
        dict
            What `save` writes. An infinite SQNR is a float here, and null in the file.
        """
        methods = {
            method: {
                "scale": score.quant.scale,
                "zero_point": score.quant.zero_point,
                "sqnr_db": score.sqnr_db,
                "clipped": score.clipped,
            }
            for method, score in self.scores.items()
        }
        fields = {
            "format": _FORMAT,
            "version": 1,
            "dtype": self.dtype,
            "axis": self.axis,
            "symmetric": self.symmetric,
            "percentile": self.percentile,
            "count": self.count,
            "method": self.method,
            "methods": methods,
        }
        # The oldest version that holds the settings, so that most files open in every release.
        if self.power_of_two:
            fields.update(version=2, power_of_two=True)
        if self.quant_range:
            fields.update(version=3, quant_range=list(self.quant_range))
        return fields

    @in_standard_floats
    def save(self, path: StrPath) -> None:
        """Write a `qpool-calibration` file, as `qpool calibrate -o` does.

        Parameters
        ----------
        path : str or path-like
            The JSON file to write. If writing is interrupted, an older file there stays whole.
        """
        write_document(path, self.to_dict())


@in_standard_floats
def score_methods(
    observer: Observer,
    dtype: DTypeLike = "int8",
    *,
    method: str = "mse",
    symmetric: bool = False,
    percentile: float = 99.99,
    power_of_two: bool | None = None,
    quant_range: Sequence[int] | None = None,
) -> MethodScores:
    """Run every calibration method on an observer, and measure each on its histogram.

    Parameters
    ----------
    observer : Observer
        It must have seen some data.
    dtype : {"int8", "uint8", "int16", "uint16"}, default "int8"
        The quantized dtype.
    method : str, default "mse"
        The one of `METHODS` that a saved file names as chosen. All are scored.
    symmetric : bool, default False
        Put real zero in the middle of the codes.
    percentile : float, default 99.99
        The method "percentile" clips `100 - percentile` percent of the values at each end.
    power_of_two : bool, optional
        Make each scale a power of two: the finest that holds the method's range, or for "mse"
        the one of least error. By default, as the observer was made.
    quant_range : (int, int), optional
        The lowest and the highest code to use, such as (0, 127). By default, all of `dtype`.

    Returns
    -------
    MethodScores

    Examples
    --------
    >>> data = np.random.default_rng(0).laplace(size=100_000)
    >>> scores = qpool.calibration.score_methods(qpool.calibration.Observer().update(data)).scores
    >>> max(scores, key=lambda method: scores[method].sqnr_db)
    'mse'
    """
    observer = as_instance(observer, Observer, "observer")
    if power_of_two is None:
        power_of_two = observer._power_of_two
    codes, method, percentile = parse_options(
        dtype, method, symmetric, percentile, power_of_two, quant_range
    )
    used = (codes.lowest, codes.highest)
    scores = {}
    for each in METHODS:
        quant = observer._choose(codes, each, percentile, is_used=each == method)
        scores[each] = _score(observer, quant, codes)
    low, high = min(s.low for s in scores.values()), max(s.high for s in scores.values())
    edges = np.linspace(low, high, _PLOTTED_BINS + 1)
    return MethodScores(
        _histogram=(edges, observer.histogram(edges)),
        scores=scores,
        method=method,
        dtype=as_dtype(dtype).name,
        axis=observer.axis,
        symmetric=codes.symmetric,
        percentile=percentile,
        count=observer.count,
        power_of_two=codes.power_of_two,
        quant_range=None if used == value_range(as_dtype(dtype)) else used,
    )


def _spread(values: tuple[float, ...]) -> str:
    return " to ".join(f"{end:.6g}" for end in dict.fromkeys((min(values), max(values))))


def _score(observer: Observer, quant: QuantParams, codes: Codes) -> MethodScore:
    """What `quant` costs on the observer's histogram, over all channels together."""
    pairs = zip(scales_of(quant), zero_points_of(quant), strict=True)
    grids = [Grid(scale, zero_point - codes.lowest) for scale, zero_point in pairs]
    power = error = clipped = count = 0.0
    for data, grid in zip(observer._distributions(), grids, strict=True):
        low, high = codes.ends(grid)
        outside = (data.values < low - grid.scale / 2) | (data.values > high + grid.scale / 2)
        power += data.power
        error += error_of(grid, data, codes)
        clipped += float(data.weights[outside].sum())
        count += data.count
    lows, highs = zip(*map(codes.ends, grids), strict=True)
    return MethodScore(quant, min(lows), max(highs), decibels(power, error), clipped / count)


@dataclass(frozen=True)
class SavedCalibration:
    """What `load_calibration` returns: one method's parameters, and the dtype that they are for.

    Attributes
    ----------
    quant : QuantParams
        The scale and the zero point.
    dtype : str
        The name of the quantized dtype.

    Examples
    --------
    >>> observer = qpool.calibration.Observer().update(np.arange(256.0))
    >>> qpool.calibration.score_methods(observer, "uint8").save("scales.json")
    >>> saved = qpool.calibration.load_calibration("scales.json")
    >>> qpool.TensorInfo((1, 8, 8, 3), saved.dtype, "NHWC", saved.quant).dtype
    dtype('uint8')
    """

    quant: QuantParams
    dtype: str


@in_standard_floats
def load_calibration(path: StrPath, *, method: str | None = None) -> SavedCalibration:
    """Read one method's parameters from a `qpool-calibration` file, with their dtype.

    Parameters
    ----------
    path : str or path-like
        A file from `qpool calibrate -o` or from `MethodScores.save`.
    method : str, optional
        One of `METHODS`. By default, the one that the file names as chosen.

    Returns
    -------
    SavedCalibration

    Examples
    --------
    >>> observer = qpool.calibration.Observer().update(np.arange(256.0))
    >>> qpool.calibration.score_methods(observer, "int8").save("scales.json")
    >>> qpool.calibration.load_calibration("scales.json", method="minmax")
    SavedCalibration(quant=QuantParams(1.0, -128), dtype='int8')
    """
    with opened_document(path, _FORMAT, _VERSION) as fields:
        quant = _stored_quant(fields, method)
        return SavedCalibration(quant, as_dtype(as_instance(fields["dtype"], str, "dtype")).name)


@in_standard_floats
def load_quant_params(path: StrPath, *, method: str | None = None) -> QuantParams:
    """Read one method's parameters from a `qpool-calibration` file.

    Parameters
    ----------
    path : str or path-like
        A file from `qpool calibrate -o` or from `MethodScores.save`.
    method : str, optional
        One of `METHODS`. By default, the one that the file names as chosen.

    Returns
    -------
    QuantParams
        `load_calibration` gives the dtype too.

    Examples
    --------
    >>> observer = qpool.calibration.Observer().update(np.arange(256.0))
    >>> qpool.calibration.score_methods(observer, "int8").save("scales.json")
    >>> qpool.calibration.load_quant_params("scales.json", method="minmax")
    QuantParams(1.0, -128)
    """
    with opened_document(path, _FORMAT, _VERSION) as fields:
        return _stored_quant(fields, method)


def _stored_quant(fields: dict[str, Any], method: str | None) -> QuantParams:
    method = as_name(fields["method"] if method is None else method, METHODS, "method")
    methods = as_instance(fields["methods"], dict, "methods")
    chosen = as_instance(methods[method], dict, method)
    return QuantParams(chosen["scale"], chosen["zero_point"], axis=fields["axis"])
