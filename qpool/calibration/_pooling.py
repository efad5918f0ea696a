"""Parameters for the least error after a pool."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from qpool import runtimes
from qpool._descriptions.arguments import as_bool, as_dtype, as_instance, as_name
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.tensor import POOLED_LAYOUTS, QuantParams
from qpool.calibration._grids import Codes
from qpool.calibration._options import check_options
from qpool.calibration._pair_search import PairSearch
from qpool.calibration._squared_error import decibels
from qpool.calibration._streams import summarize
from qpool.calibration._survey import Survey
from qpool.runtimes import Runtime


@dataclass(frozen=True)
class PoolingCalibration:
    """What `calibrate_pooling` returns: the parameters on both sides of a pool.

    Attributes
    ----------
    quant : QuantParams
        The input's scale and zero point.
    out_quant : QuantParams
        The output's scale and zero point.
    sqnr_db : float
        The signal-to-quantization-noise ratio to expect after the pool on new data, in decibels.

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


def calibrate_pooling(
    batches: Any,
    config: PoolConfig,
    dtype: DTypeLike = "int8",
    *,
    layout: str = "NHWC",
    runtime: str | Runtime = "exact",
    sole_consumer: bool = False,
) -> PoolingCalibration:
    """Choose a pool's input and output parameters, for the least expected error after it.

    Parameters
    ----------
    batches : iterable of array_like, array, or Dask array
        Real samples of the pool's input, with their axes in the order of `layout`. They are read
        once, in fixed memory.
    config : PoolConfig
        The pool.
    dtype : {"int8", "uint8", "int16"}, default "int8"
        The quantized dtype of both tensors.
    layout : str, default "NHWC"
        The order of each batch's axes.
    runtime : str or Runtime, default "exact"
        Only parameters that this runtime accepts are tried, and its rounding is what is measured.
    sole_consumer : bool, default False
        Whether nothing else reads the pool's input. Only then may the input be clipped.

    Returns
    -------
    PoolingCalibration

    Raises
    ------
    ValidationError
        If the runtime refuses the layer with any parameters.

    Examples
    --------
    An average spans less than its input, and so gains from a finer scale of its own.

    >>> x = np.random.default_rng(0).laplace(size=(32, 7, 7, 64))
    >>> result = qpool.calibration.calibrate_pooling(x, qpool.PoolConfig("avg", "global"))
    >>> result.out_quant.scale < result.quant.scale / 4
    True
    """
    check_options(dtype)
    sole_consumer = as_bool(sole_consumer, "sole_consumer")
    config = as_instance(config, PoolConfig, "config")
    layout = as_name(layout, POOLED_LAYOUTS, "layout")
    start = partial(Survey, config, as_dtype(dtype).name, layout, runtimes.get(runtime))
    survey = summarize(batches, start, whole_axes=range(1, len(layout)))
    survey.input.observer.quant_params(dtype)  # for its errors and warnings
    for symmetric in (False, True):  # some runtimes need zero points of 0
        search = PairSearch(survey, Codes.of(dtype, symmetric))
        if pairs := list(search.pairs(may_clip=sole_consumer)):
            best = min(pairs, key=lambda pair: pair.risk)
            power = search.output.power / search.output.count
            return PoolingCalibration(best.quant, best.out_quant, decibels(power, best.error))
    search.status(search.full, search.full).raise_if_invalid()
    raise AssertionError("a valid pair always has a score")
