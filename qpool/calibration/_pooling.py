"""Parameters for the least error after a pool."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from qpool import runtimes
from qpool._core.arguments import as_bool, as_dtype, as_instance, as_name
from qpool._core.config import PoolConfig
from qpool._core.errors import InputValueError, needing
from qpool._core.floats import in_standard_floats
from qpool._core.results import Table, Tabular
from qpool._core.tensor import POOLED_LAYOUTS, QuantParams, real_range, scales_of, zero_points_of
from qpool._io.writing import StrPath
from qpool.calibration._grids import Codes, Grid
from qpool.calibration._pair_search import PairSearch, best_pair, why_shared
from qpool.calibration._squared_error import decibels
from qpool.calibration._streams import summarize
from qpool.calibration._survey import Survey
from qpool.calibration._target import Target
from qpool.runtimes import Runtime

if TYPE_CHECKING:
    from qpool._io.plots import Plot

# A runtime that turns better parameters down is warned of if they would gain this much.
_NOTABLE_GAIN_DB = 1


@dataclass(frozen=True, repr=False)
class PoolingCalibration(Tabular):
    """What `calibrate_pooling` returns: the parameters on both sides of a pool.

    Attributes
    ----------
    quant : QuantParams
        The input's scale and zero point.
    out_quant : QuantParams
        The output's scale and zero point.
    sqnr_db : float
        The signal-to-quantization-noise ratio to expect after the pool on new data, in decibels.
    why_shared : str or None
        Why the output has the input's parameters, or None if it has its own.

    Examples
    --------
    >>> x = np.random.default_rng(0).random((32, 8, 8, 4))
    >>> config = qpool.PoolConfig("max", 2)
    >>> result = qpool.calibration.calibrate_pooling(x, config, "uint8")
    >>> q = qpool.quantize(x, result.quant, "uint8")
    >>> qpool.pool(q, config, quant=result.quant, out_quant=result.out_quant).shape
    (32, 4, 4, 4)
    """

    quant: QuantParams
    out_quant: QuantParams
    sqnr_db: float
    why_shared: str | None = None
    _dtype: np.dtype[Any] = field(default=np.dtype("int8"), compare=False)

    @property
    def _sides(self) -> dict[str, QuantParams]:
        return {"input": self.quant, "output": self.out_quant}

    def _table(self) -> Table:
        rows = []
        for side, quant in self._sides.items():
            low, high = real_range(self._dtype, quant)
            rows.append(
                [side, f"{quant.scale:.6g}", str(quant.zero_point), f"{low:.4g} to {high:.4g}"]
            )
        title = f"{self._dtype}, with an SQNR of {self.sqnr_db:.2f} dB after the pool"
        notes = [f"Shared, because {self.why_shared}"] if self.why_shared else []
        return Table(title, ["tensor", "scale", "zero point", "range"], rows, notes)

    @in_standard_floats
    def plot(self, path: StrPath | None = None) -> Plot:
        """Draw the real ranges of the input and the output. It needs the extra `report`.

        Parameters
        ----------
        path : str or path, optional
            A file to write it to, such as a .png or an .svg.
        """
        with needing("report"):
            from qpool._io.plots import ranges_plot
        ranges = {side: real_range(self._dtype, quant) for side, quant in self._sides.items()}
        return ranges_plot(ranges, None, "real value").saved(path)


@in_standard_floats
def calibrate_pooling(
    batches: Any,
    config: PoolConfig,
    dtype: DTypeLike = "int8",
    *,
    layout: str = "NHWC",
    runtime: str | Runtime = "exact",
    sole_consumer: bool = False,
    quant: QuantParams | None = None,
    convert: bool = False,
    quant_range: Sequence[int] | None = None,
) -> PoolingCalibration:
    """Choose a pool's input and output parameters, for the least expected error after it.

    The output shares the input's min-max parameters, unless others gain more than they would lose
    by clipping if all new data were twice as strong as the data seen.

    Parameters
    ----------
    batches : iterable of array_like, array, or Dask array
        Real samples of the pool's input, with their axes in the order of `layout`. They are read
        once, in fixed memory.
    config : PoolConfig
        The pool.
    dtype : {"int8", "uint8", "int16", "uint16"}, default "int8"
        The quantized dtype of both tensors. uint16 is pooled as int16 that is 32768 lower.
    layout : str, default "NHWC"
        The order of each batch's axes.
    runtime : str or Runtime, default "exact"
        Only parameters that this runtime accepts are tried, and its rounding is what is measured.
    sole_consumer : bool, default False
        Whether nothing else reads the pool's input. Only then may the input be clipped, or
        rounded more coarsely to leave room for stronger data.
    quant : QuantParams, optional
        The input's parameters, such as a model's own, for the whole tensor. They are kept, and
        only the output's are chosen.
    convert : bool, default False
        Convert the layer for the runtime, as a model converter would.
    quant_range : (int, int), optional
        The lowest and the highest code of both tensors, such as (0, 127). By default, all.

    Returns
    -------
    PoolingCalibration

    Raises
    ------
    ValidationError
        If the runtime refuses the layer with any parameters.

    Warns
    -----
    RuntimeWarning
        If the output shares the input's parameters only because the runtime turns down others,
        which would gain over 1 dB.

    Examples
    --------
    An average spans less than its input, and so gains from a finer scale of its own.

    >>> x = np.random.default_rng(0).laplace(size=(32, 7, 7, 64))
    >>> result = qpool.calibration.calibrate_pooling(x, qpool.PoolConfig("avg", "global"))
    >>> result.out_quant.scale < result.quant.scale / 4
    True
    """
    codes = Codes.of(dtype, symmetric=False, quant_range=quant_range)
    sole_consumer = as_bool(sole_consumer, "sole_consumer")
    config = as_instance(config, PoolConfig, "config")
    layout = as_name(layout, POOLED_LAYOUTS, "layout")
    given = None if quant is None else _as_grid(quant, codes, dtype)
    convert = as_bool(convert, "convert")
    pooled_dtype, shift = as_dtype(dtype).name, 0
    if pooled_dtype == "uint16":
        pooled_dtype, shift = "int16", 2**15
    target = Target(config, pooled_dtype, layout, runtimes.get(runtime), convert)
    survey = summarize(batches, partial(Survey, target), whole_axes=range(1, len(layout)))
    survey.input.observer.quant_params(dtype)  # for its errors and warnings
    for symmetric in (False, True):  # some runtimes need zero points of 0
        pooled_codes = replace(codes, lowest=codes.lowest - shift, symmetric=symmetric)
        search = PairSearch(survey, target, pooled_codes, given)
        if pairs := list(search.pairs(may_clip=sole_consumer)):
            best = best_pair(pairs, search.default)
            if sole_consumer and not given and best.quant != best.out_quant:
                best = best_pair([best, *search.with_headroom(best)], search.default)
            if search.objection and best.quant == best.out_quant:
                _warn_if_costly(search, best.quant)
            sqnr_db = decibels(search.output.power / search.output.count, best.error)
            why = why_shared(best, pairs, search.objection)
            quant, out_quant = (
                QuantParams(each.scale, zero_points_of(each)[0] + shift)
                for each in (best.quant, best.out_quant)
            )
            return PoolingCalibration(quant, out_quant, sqnr_db, why, as_dtype(dtype))
    search.status(search.full, search.full).raise_if_invalid()
    raise AssertionError("a valid pair always has a score")


def _warn_if_costly(search: PairSearch, shared: QuantParams) -> None:
    """Warn if the runtime's objection to other parameters costs much, in exact arithmetic."""
    exact = replace(search.target, runtime=runtimes.get("exact"), convert=False)
    unhindered = PairSearch(
        search.survey, exact, search.codes, _as_grid(shared, search.codes, exact.dtype)
    )
    pairs = list(unhindered.pairs(may_clip=False))
    default = unhindered.default
    if default is None or not default.error:
        return
    gain = decibels(default.error, best_pair(pairs, default).error)
    if gain > _NOTABLE_GAIN_DB:
        message = (
            f"the output shares the input's parameters, though its own would gain {gain:.1f} dB: "
            f"{search.objection}"
        )
        if not search.target.convert:
            message += ". If a converter will rewrite the layer, pass convert=True"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _as_grid(quant: QuantParams, codes: Codes, dtype: DTypeLike) -> Grid:
    """The input's given parameters, which are checked before the data is spent."""
    if as_instance(quant, QuantParams, "quant").axis is not None:
        raise InputValueError("quant must be for the whole tensor, and not per channel")
    (scale,), (zero_point,) = scales_of(quant), zero_points_of(quant)
    if not 0 < scale < math.inf:
        raise InputValueError(f"quant's scale must be positive and finite, not {scale}")
    if not 0 <= zero_point - codes.lowest <= codes.steps:
        raise InputValueError(
            f"quant's zero point {zero_point} lies outside {as_dtype(dtype)} from {codes.lowest} "
            f"to {codes.highest}"
        )
    return Grid(scale, zero_point - codes.lowest)
