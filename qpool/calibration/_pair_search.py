"""Lists pairs of input and output parameters for a pool, each with the error to expect."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from qpool._descriptions.arguments import Array
from qpool._descriptions.spec import LayerSpec
from qpool._descriptions.status import Status
from qpool._descriptions.tensor import QuantParams, TensorInfo
from qpool._running.functions import pool
from qpool._running.planning import review
from qpool._running.quantization import dequantize, quantize
from qpool.calibration._distribution import UNIFORM_ERROR_DIVISOR
from qpool.calibration._forecast import Forecast
from qpool.calibration._grids import FLOAT32_LARGEST, Codes, Grid, storable
from qpool.calibration._survey import Side, Survey

# Equal parameters run faster and on more runtimes, so others must gain this much (0.1 dB).
_WORTH_REQUANTIZING = 0.977
_INPUT_RANGES = 12
# The ends that are tried for the output's range, as shares of the furthest that it can reach.
_OUTPUT_SHARES = np.append(0, np.geomspace(2**-16, 1, 512))


class Pair(NamedTuple):
    """Parameters for both tensors, with the mean squared error of an output value."""

    quant: QuantParams
    out_quant: QuantParams
    risk: float  # the cautious forecast, to choose by
    error: float  # the likely one, to report


class PairSearch:
    """Finds and prices the pairs for one survey.

    A pair's error is its rounding, measured on the kept samples, plus its forecast clipping.
    """

    def __init__(self, survey: Survey, codes: Codes) -> None:
        self.survey, self.codes = survey, codes
        (self.input,) = survey.input.observer._distributions()
        (self.output,) = survey.output.observer._distributions()
        self.full = codes.covering(self.input.low, self.input.high)
        self.samples = _stacked([sample.values for sample in survey.kept])
        self.ceilings = self._ceilings()
        self.input_forecasts = [
            Forecast(side, self.input, _record_input(side), survey.count)
            for side in survey.input.sides
        ]
        self.output_forecasts = [
            Forecast(side, self.output, survey.pooled(_record_input(side)), survey.count, ceiling)
            for side, ceiling in zip(survey.output.sides, self.ceilings, strict=True)
        ]

    def pairs(self, may_clip: bool) -> Iterator[Pair]:
        """The pairs that the runtime accepts, with no warning that equal parameters would avoid."""
        wanted = self._output_range()
        for grid in self._input_grids(wanted, may_clip):
            if_equal = self.status(grid, grid)
            unavoidable = {problem.code for problem in if_equal.problems}
            passed_on = self._clipping(self.input_forecasts, grid) * self._passed_shares(grid)
            quantized = [quantize(x, self._params(grid), self.survey.dtype) for x in self.samples]
            for out_grid in self._output_grids(grid, wanted):
                status = if_equal if out_grid == grid else self.status(grid, out_grid)
                if not status or any(each.code not in unavoidable for each in status.problems):
                    continue
                # Both cut the same large values, so on each side the larger stands for the two.
                clipping = np.maximum(passed_on, self._clipping(self.output_forecasts, out_grid))
                risk, error = self._rounding(quantized, grid, out_grid) + clipping.sum(axis=1)
                if out_grid == grid:
                    risk *= _WORTH_REQUANTIZING
                yield Pair(self._params(grid), self._params(out_grid), risk, error)

    def status(self, grid: Grid, out_grid: Grid) -> Status:
        """The runtime's verdict on the first shape of sample that it refuses, or else the last."""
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
        return min(-low, FLOAT32_LARGEST), min(high, FLOAT32_LARGEST)

    def _output_range(self) -> tuple[float, float]:
        """The range with the least rounding error plus risk of clipping, for the output alone."""
        lows, highs = (ceiling * _OUTPUT_SHARES for ceiling in self.ceilings)
        if self.codes.symmetric:
            scales = np.maximum.outer(lows, highs) / (self.codes.steps // 2)
        else:
            scales = np.add.outer(lows, highs) / self.codes.steps
        nonzero = self.output.weights[self.output.values != 0].sum() / self.output.count
        below, above = self.output_forecasts
        rounding = nonzero * scales**2 / UNIFORM_ERROR_DIVISOR
        errors = rounding + np.add.outer(below.risk(lows), above.risk(highs))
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
        """The input's own grid, and those that cover the range wanted for the output."""
        own = self.codes.covering(*wanted)
        grids = [grid, own]
        # Some runtimes round the input's zero point to whole output steps. This scale spares it.
        offset = abs(self.codes.lowest + grid.below) * grid.scale
        if offset > own.scale:
            grids.append(Grid(storable(offset / (offset // own.scale)), own.below))
        return list(dict.fromkeys(grids))

    def _clipping(self, forecasts: list[Forecast], grid: Grid) -> Array:
        """The forecast clipping: a row of risks and one of likely errors, a column a side."""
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
            for x in [*self.samples, _record_input(side)]:
                clipped = np.minimum(x, cut) if side.sign > 0 else np.maximum(x, cut)
                before += len(x) * _mean_squared_error(x, clipped)
                after += len(x) * _mean_squared_error(
                    self.survey.pooled(x), self.survey.pooled(clipped)
                )
            shares.append(after / before if before else 0)
        return shares

    def _rounding(self, quantized: list[Array], grid: Grid, out_grid: Grid) -> float:
        """The runtime's mean squared error on the kept samples, with clipping left out of it."""
        survey, out_quant = self.survey, self._params(out_grid)
        run = partial(pool, config=survey.config, layout=survey.layout, quant=self._params(grid))
        total = 0.0
        for x, q in zip(self.samples, quantized, strict=True):
            ideal = survey.pooled(np.clip(x, *_in_float32(self.codes.ends(grid))))
            y = run(q, out_quant=out_quant, runtime=survey.runtime)
            if y.shape != ideal.shape:  # the runtime places its windows otherwise
                y = run(q, out_quant=out_quant)
            ideal = np.clip(ideal, *_in_float32(self.codes.ends(out_grid)))
            total += len(x) * _mean_squared_error(dequantize(y, out_quant, dtype="float64"), ideal)
        return total / sum(map(len, self.samples))


def _in_float32(ends: tuple[float, float]) -> Array:
    return np.clip(ends, -FLOAT32_LARGEST, FLOAT32_LARGEST).astype(np.float32)


def _record_input(side: Side) -> Array:
    """The input sample that gave the side's highest peak."""
    assert side.holder
    return side.holder.values


def _stacked(samples: list[Array]) -> list[Array]:
    """The samples as one batch for each shape."""
    shapes = dict.fromkeys(sample.shape for sample in samples)
    return [np.concatenate([each for each in samples if each.shape == shape]) for shape in shapes]


def _mean_squared_error(a: Array, b: Array) -> float:
    difference = np.subtract(a, b, dtype=np.float64).ravel()
    return float(np.einsum("i,i", difference, difference)) / difference.size
