"""Parameters for the least error after a pool."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from qpool import runtimes
from qpool._descriptions.arguments import Array, as_bool, as_dtype, as_instance, as_name
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.spec import LayerSpec
from qpool._descriptions.status import Status
from qpool._descriptions.tensor import POOLED_LAYOUTS, QuantParams, TensorInfo
from qpool._running.functions import pool
from qpool._running.planning import review
from qpool._running.quantization import dequantize, quantize
from qpool.calibration._forecast import Forecast
from qpool.calibration._grids import Codes, Grid, storable
from qpool.calibration._streams import summarize
from qpool.calibration._survey import Side, Survey
from qpool.runtimes import Runtime

# Equal parameters run faster and on more runtimes, so others must gain this much (0.1 dB).
_WORTH_REQUANTIZING = 0.977
_INPUT_RANGES = 12


@dataclass(frozen=True)
class PoolingCalibration:
    """The pool's input and output parameters, and the SQNR to expect after it on new data."""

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
    """Parameters that `runtime` accepts, with the least expected error after the pool.

    `batches` is read once. The input is clipped only if the pool is its `sole_consumer`.
    """
    Codes.of(dtype, False)
    sole_consumer = as_bool(sole_consumer, "sole_consumer")
    config, layout = (
        as_instance(config, PoolConfig, "config"),
        as_name(layout, POOLED_LAYOUTS, "layout"),
    )
    start = partial(Survey, config, as_dtype(dtype).name, layout, runtimes.get(runtime))
    survey = summarize(batches, start, range(1, len(layout)))
    survey.input.observer.quant_params(dtype)  # for its errors and warnings
    for symmetric in (False, True):  # some runtimes need zero points of 0
        search = _Search(survey, Codes.of(dtype, symmetric))
        if pairs := list(search.pairs(sole_consumer)):
            best = min(pairs, key=lambda pair: pair.risk)
            power = search.output.power / search.output.count
            return PoolingCalibration(best.quant, best.out_quant, decibels(power, best.error))
    search.status(search.full, search.full).raise_if_invalid()
    raise AssertionError("a valid pair always has a score")


def decibels(power: float, error: float) -> float:
    if not error:
        return math.inf
    return 10 * math.log10(power / error) if power else -math.inf


class _Pair(NamedTuple):
    quant: QuantParams
    out_quant: QuantParams
    risk: float
    error: float


class _Search:
    """A pair's error is its rounding, measured on the kept samples, plus its forecast clipping."""

    def __init__(self, survey: Survey, codes: Codes) -> None:
        self.survey, self.codes = survey, codes
        (self.input,) = survey.input.observer._distributions()
        (self.output,) = survey.output.observer._distributions()
        self.full = codes.covering(self.input.low, self.input.high)
        self.samples = _stacked([sample.values for sample in survey.kept])
        self.ceilings = self._ceilings()
        self.input_forecasts = [
            Forecast(side, self.input, _holder(side), survey.count) for side in survey.input.sides
        ]
        self.output_forecasts = [
            Forecast(side, self.output, survey.pooled(_holder(side)), survey.count, ceiling)
            for side, ceiling in zip(survey.output.sides, self.ceilings, strict=True)
        ]

    def pairs(self, may_clip: bool) -> Iterator[_Pair]:
        """Those that the runtime accepts, with no warning that equal parameters would avoid."""
        wanted = self._output_range()
        for grid in self._input_grids(wanted, may_clip):
            shared = self.status(grid, grid)
            known = {problem.code for problem in shared.problems}
            passed_on = self._clipping(self.input_forecasts, grid) * self._passed_shares(grid)
            quantized = [quantize(x, self._params(grid), self.survey.dtype) for x in self.samples]
            for out_grid in self._output_grids(grid, wanted):
                status = shared if out_grid == grid else self.status(grid, out_grid)
                if status and known.issuperset(problem.code for problem in status.problems):
                    # Both cut the same large values, so on each side the larger stands for the two.
                    clipping = np.maximum(
                        passed_on, self._clipping(self.output_forecasts, out_grid)
                    )
                    risk, error = self._rounding(quantized, grid, out_grid) + clipping.sum(axis=1)
                    risk *= _WORTH_REQUANTIZING if out_grid == grid else 1
                    yield _Pair(self._params(grid), self._params(out_grid), risk, error)

    def status(self, grid: Grid, out_grid: Grid) -> Status:
        survey = self.survey
        for x in self.samples:
            src = TensorInfo(x.shape, survey.dtype, survey.layout, self._params(grid))
            spec = LayerSpec(src, survey.config, out_quant=self._params(out_grid))
            if not (status := review(spec, survey.runtime).status):
                break
        return status

    def _params(self, grid: Grid) -> QuantParams:
        return QuantParams(grid.scale, self.codes.lowest + grid.below)

    def _ceilings(self) -> tuple[float, float]:
        """How far below and above zero an output can lie, for inputs in the range seen."""
        sizes = self.samples[0].shape[1:]
        low, high = self.output.low, self.output.high
        for value in (self.input.low, self.input.high):
            pooled = self.survey.pooled(np.full((1, *sizes), value, np.float32))
            low, high = min(low, float(pooled.min())), max(high, float(pooled.max()))
        largest = float(np.finfo(np.float32).max)
        return min(-low, largest), min(high, largest)

    def _output_range(self) -> tuple[float, float]:
        shares = np.append(0, np.geomspace(2**-16, 1, 512))
        lows, highs = (ceiling * shares for ceiling in self.ceilings)
        if self.codes.symmetric:
            scales = np.maximum.outer(lows, highs) / (self.codes.steps // 2)
        else:
            scales = np.add.outer(lows, highs) / self.codes.steps
        nonzero = self.output.weights[self.output.values != 0].sum() / self.output.count
        below, above = self.output_forecasts
        errors = nonzero * scales**2 / 12 + np.add.outer(below.risk(lows), above.risk(highs))
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return -float(lows[low]), float(highs[high])

    def _input_grids(self, wanted: tuple[float, float], may_clip: bool) -> list[Grid]:
        """The whole input, and then ranges that close in on the output's."""
        seen = np.array([self.input.low, self.input.high])
        ranges = [seen, np.array([min(seen[0], wanted[0]), max(seen[1], wanted[1])])]
        if may_clip:
            ranges += list(np.linspace(seen, np.clip(wanted, *seen), _INPUT_RANGES))
        return list(dict.fromkeys(self.codes.covering(*ends.tolist()) for ends in ranges))

    def _output_grids(self, grid: Grid, wanted: tuple[float, float]) -> list[Grid]:
        grids = [grid, own := self.codes.covering(*wanted)]
        # Some runtimes round the input's zero point to whole output steps. This scale spares it.
        offset = abs(self.codes.lowest + grid.below) * grid.scale
        if offset > own.scale:
            grids.append(Grid(storable(offset / (offset // own.scale)), own.below))
        return list(dict.fromkeys(grids))

    def _clipping(self, forecasts: list[Forecast], grid: Grid) -> Array:
        """The risk and the likely error, for each side."""
        sides = zip(forecasts, np.abs(self.codes.ends(grid)), strict=True)
        return np.transpose([(side.risk(end), side.likely_error(end)) for side, end in sides])

    def _passed_shares(self, grid: Grid) -> list[float]:
        """For each side, the share of the input's clipping error that is left after the pool."""
        shares = []
        for side, forecast, end in zip(
            self.survey.input.sides, self.input_forecasts, self.codes.ends(grid), strict=True
        ):
            cut = np.float32(side.sign * forecast.as_seen(abs(end)))
            before = after = 0.0
            for x in [*self.samples, _holder(side)]:
                clipped = np.minimum(x, cut) if side.sign > 0 else np.maximum(x, cut)
                before += len(x) * _mean_square(x, clipped)
                after += len(x) * _mean_square(self.survey.pooled(x), self.survey.pooled(clipped))
            shares.append(after / before if before else 0)
        return shares

    def _rounding(self, quantized: list[Array], grid: Grid, out_grid: Grid) -> float:
        survey, out_quant = self.survey, self._params(out_grid)
        run = partial(pool, config=survey.config, layout=survey.layout, quant=self._params(grid))
        total = 0.0
        for x, q in zip(self.samples, quantized, strict=True):
            ideal = survey.pooled(np.clip(x, *_in_float32(self.codes.ends(grid))))
            y = run(q, out_quant=out_quant, runtime=survey.runtime)
            if y.shape != ideal.shape:  # the runtime places its windows otherwise
                y = run(q, out_quant=out_quant)
            ideal = np.clip(ideal, *_in_float32(self.codes.ends(out_grid)))
            total += len(x) * _mean_square(dequantize(y, out_quant, dtype="float64"), ideal)
        return total / sum(map(len, self.samples))


def _in_float32(ends: tuple[float, float]) -> Array:
    largest = float(np.finfo(np.float32).max)
    return np.clip(ends, -largest, largest).astype(np.float32)


def _holder(side: Side) -> Array:
    assert side.holder
    return side.holder.values


def _stacked(samples: list[Array]) -> list[Array]:
    shapes = dict.fromkeys(sample.shape for sample in samples)
    return [np.concatenate([each for each in samples if each.shape == shape]) for shape in shapes]


def _mean_square(a: Array, b: Array) -> float:
    difference = np.subtract(a, b, dtype=np.float64).ravel()
    return float(np.einsum("i,i", difference, difference)) / difference.size
