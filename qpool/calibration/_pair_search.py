"""Lists pairs of input and output parameters for a pool, each with the error to expect."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.status import Problem, Status
from qpool._core.tensor import QuantParams, scales_of, value_range, zero_points_of
from qpool._execution.functions import pool
from qpool._execution.quantization import dequantize, quantize
from qpool.calibration._distribution import UNIFORM_ERROR_DIVISOR, Distribution
from qpool.calibration._grids import FLOAT32_EPSILON, FLOAT32_LARGEST, Codes, Grid, storable
from qpool.calibration._survey import Side, Survey
from qpool.calibration._target import Target

# Equal parameters run faster and on more runtimes, so others must gain this much (0.1 dB).
_WORTH_REQUANTIZING = 0.977


class Pair(NamedTuple):
    """Parameters for both tensors, with the mean squared error of an output value."""

    quant: QuantParams
    out_quant: QuantParams
    risk: float  # the cautious forecast, to choose by
    error: float  # the likely one, to report
    exposure: float  # what clipping costs in the stress test, where all the data is stronger


def best_pair(pairs: list[Pair], default: Pair | None) -> Pair:
    """The pair of least risk, among those whose gain over `default` pays for their exposure."""
    return min((pair for pair in pairs if is_safe(pair, default)), key=_price)


def why_shared(best: Pair, pairs: list[Pair], objection: str | None) -> str | None:
    """Why the output has the input's parameters, or None if it has its own.

    `objection` is what the runtime has against the others that were wanted.
    """
    if best.quant != best.out_quant:
        return None
    if any(_price(pair) < _price(best) and pair.quant != pair.out_quant for pair in pairs):
        return "a narrower range would gain less than it could lose by clipping stronger data"
    return objection or "other output parameters would gain less than 0.1 dB"


def is_safe(pair: Pair, default: Pair | None) -> bool:
    """Whether the pair does no worse than the default in the stress test."""
    if default is None:
        return True
    return pair.exposure - default.exposure <= default.risk - pair.risk


def could_be_safe(exposure: float, default: Pair | None) -> bool:
    """Whether a pair with this exposure would be safe if it had no other error at all."""
    return default is None or exposure - default.exposure <= default.risk


def is_gain(pair: Pair, default: Pair | None) -> bool:
    return default is None or pair.risk < default.risk


def _price(pair: Pair) -> float:
    return pair.risk * _WORTH_REQUANTIZING if pair.quant == pair.out_quant else pair.risk


_DRAWS = 32
# Equally likely draws from an exponential distribution of mean 1, and its median.
_EXPONENTIAL = -np.log((np.arange(_DRAWS) + 0.5) / _DRAWS)
_EXPONENTIAL_MEDIAN = np.log([2])


class Forecast:
    """The clipping error to expect on one side of a tensor.

    `record` is the sample with the highest peak, and no value can pass `ceiling`. Bounds have the
    side's sign turned, so that larger is further out.
    """

    def __init__(
        self, side: Side, seen: Distribution, record: Array, samples: int, ceiling: float = math.inf
    ) -> None:
        self._sign, self._seen, self._samples = side.sign, seen, samples
        self._centre = side.sign * seen.mean
        heights = side.sign * record.astype(np.float64) - self._centre
        self._record = Distribution(*np.unique(np.maximum(heights, 0), return_counts=True))
        # The factors by which a new record may be taller than the old one.
        self._feared = self._typical = np.ones(1)
        upper_half = side.peaks[: samples // 2 + 1] - self._centre
        tallest = upper_half[0]
        if tallest > 0:
            excesses = (upper_half[:-1] - upper_half[-1]) / tallest
            # The prior is one excess as large as the peak itself. It keeps a few peaks that happen
            # to lie close together, as crops of one photo do, from passing for a short tail.
            feared_gains = np.append(excesses, 1).mean() * _EXPONENTIAL
            typical_gain = excesses.sum() / max(len(excesses), 1) * _EXPONENTIAL_MEDIAN
            most = max((ceiling - self._centre) / tallest, 1)
            self._feared = np.minimum(1 + feared_gains, most)
            self._typical = np.minimum(1 + typical_gain, most)

    def risk(self, bounds: Any) -> Array:
        """One value's mean squared error over all likely records: the figure to choose by."""
        return self._error(bounds, self._feared)

    def likely_error(self, bounds: Any) -> Array:
        """One value's mean squared error at the median record, with no prior: the one to report."""
        return self._error(bounds, self._typical)

    def as_seen(self, bound: float) -> float:
        """The bound that cuts the seen data as `bound` cuts a record."""
        return float(self._centre + (bound - self._centre) / np.median(self._feared))

    def _error(self, bounds: Any, stretches: Array) -> Array:
        """The mean squared error over the samples seen and one record, stretched by each factor."""
        seen = self._seen
        clipped = seen.error_above(bounds) if self._sign > 0 else seen.error_below(-bounds)
        # Stretching the record is shrinking the bound, and then scaling the error back up.
        shrunk = np.divide.outer(bounds - self._centre, stretches)
        record = (self._record.error_above(shrunk) * stretches**2).mean(axis=-1)
        total = self._samples * clipped / seen.count + record / self._record.count
        return np.asarray(total / (self._samples + 1))


# The stress test multiplies all the data by this: one bit. If new data outgrows the old by a factor
# of k with probability 1 / k, a law that assumes no scale, it is the median factor.
_STRESS = 2
# To pass that test, the output's range is tried at these multiples of the best: 0.25 dB apart.
_WIDENINGS = np.geomspace(1, _STRESS, 25)
# To suit a rounded offset: how many whole offsets are tried, and float32 scales round each.
_WHOLE_OFFSETS = 8
_ADJUSTMENTS = (0, -1, -2, 1)
_SLIGHTLY_WIDER = 1.01
_INPUT_RANGES = 12
# For headroom, the input's range is tried at these multiples of what was seen: 1 dB apart.
_HEADROOMS = np.geomspace(1, _STRESS, 7)[1:]
# The ends that are tried for the output's range, as shares of the furthest that it can reach.
_OUTPUT_SHARES = np.append(0, np.geomspace(2**-16, 1, 512))


class _Input(NamedTuple):
    """An input grid, with what all its pairs have in common."""

    grid: Grid
    quantized: list[Array]  # the kept samples
    ideals: list[Array]  # their real pooling, once clipped
    passed_on: Array  # the forecast clipping that outlasts the pool
    exposure: float


class PairSearch:
    """Finds and prices the pairs for one survey.

    A pair's error is its rounding, measured on the kept samples, plus its forecast clipping.
    `given` fixes the input's grid.
    """

    def __init__(self, survey: Survey, target: Target, codes: Codes, given: Grid | None) -> None:
        self.survey, self.target, self.codes, self.given = survey, target, codes, given
        self.objection: str | None = None  # why the runtime first turned an output grid down
        self.default: Pair | None = None  # the input's whole range on both sides
        (self.input,) = survey.input.observer._distributions()
        (self.output,) = survey.output.observer._distributions()
        self.full = given or codes.covering(self.input.low, self.input.high)
        self.samples = _stacked([sample.values for sample in survey.kept])
        self.pooled_samples = [survey.pooled(x) for x in self.samples]
        self.kept_range = min(x.min() for x in self.samples), max(x.max() for x in self.samples)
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
        """The pairs that the runtime accepts, with no warning that equal parameters would avoid.

        The first is the default, if the runtime accepts that.
        """
        wanted = self._output_range()
        for grid in self._input_grids(wanted, may_clip):
            source = self._prepared(grid, may_clip)
            if_equal = self.status(grid, grid)
            if if_equal:
                shared = self._priced(source, grid)
                if grid == self.full:
                    self.default = shared
                yield shared
            unavoidable = {problem.code for problem in if_equal.problems}
            for codes in self._output_codes():
                yield from self._until_safe(source, self._widened(wanted, codes), unavoidable)

    def with_headroom(self, pair: Pair) -> Iterator[Pair]:
        """Pairs with the output's range of `pair`, and an input's range wider than the data seen.

        An average evens out the input's rounding but not its clipping, so room can be cheap. The
        output's range stays, since room in the input is no cover for a record in the output.
        """
        out_grid = self.grid(pair.out_quant)
        unavoidable = {problem.code for problem in self.status(self.full, self.full).problems}
        for factor in _HEADROOMS:
            ends = _in_float32(np.multiply((self.input.low, self.input.high), factor))
            grid = self.codes.covering(*ends.tolist())
            if suited := self._suited(grid, out_grid, unavoidable):
                yield self._priced(self._prepared(grid, may_clip=True), suited)

    def status(self, grid: Grid, out_grid: Grid) -> Status:
        """The runtime's verdict on the first shape of sample that it refuses, or else the last."""
        for x in self.samples:
            status = self.target.layer(x.shape, self.params(grid), self.params(out_grid)).status
            if not status:
                break
        return status

    def params(self, grid: Grid) -> QuantParams:
        return QuantParams(grid.scale, self.codes.lowest + grid.below)

    def grid(self, quant: QuantParams) -> Grid:
        (scale,), (zero_point,) = scales_of(quant), zero_points_of(quant)
        return Grid(scale, zero_point - self.codes.lowest)

    def _ceilings(self) -> tuple[float, float]:
        """How far below and above zero an output can lie, for inputs in the input's range."""
        sizes = self.samples[0].shape[1:]
        low, high = self.output.low, self.output.high
        ends = (self.input.low, self.input.high)
        if self.given:
            low, high, ends = 0, 0, _in_float32(self.codes.ends(self.given)).tolist()
        for value in ends:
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
        if self.given:
            return [self.given]
        seen = np.array([self.input.low, self.input.high])
        ranges = [seen, np.array([min(seen[0], wanted[0]), max(seen[1], wanted[1])])]
        grids = [self.codes.covering(*ends.tolist()) for ends in ranges]
        if may_clip:
            closing = np.linspace(seen, np.clip(wanted, *seen), _INPUT_RANGES)
            # One end may be safe to clip and the other not, as before a max.
            # The other gets one LSB to spare, since rounding the zero point moves both.
            (low, high), spare = closing[-1], seen + np.sign(seen) * self.full.scale
            ranges = [*closing, np.array([low, spare[1]]), np.array([spare[0], high])]
            clipped = (self.codes.covering(*ends.tolist()) for ends in ranges)
            # A step that is barely finer can win only by luck in the kept samples' rounding.
            grids += [grid for grid in clipped if grid.scale * _SLIGHTLY_WIDER < self.full.scale]
        return list(dict.fromkeys(grids))

    def _output_codes(self) -> list[Codes]:
        if self.given and self.given.below == self.codes.middle:  # the runtime may need that too
            return [self.codes, replace(self.codes, symmetric=True)]
        return [self.codes]

    def _widened(self, wanted: tuple[float, float], codes: Codes) -> list[Grid]:
        """Grids for the range wanted and for wider ones, as far as an output can reach."""
        below, above = self.ceilings
        ranges = [np.clip(np.multiply(wanted, factor), -below, above) for factor in _WIDENINGS]
        return list(dict.fromkeys(codes.covering(*ends.tolist()) for ends in ranges))

    def _until_safe(
        self, source: _Input, grids: list[Grid], unavoidable: set[str]
    ) -> Iterator[Pair]:
        """Pairs with ever wider output grids, up to the first that passes the stress test."""
        for own in grids:
            if own != grids[0] and not could_be_safe(self._exposure(source, own), self.default):
                continue
            if out_grid := self._suited(source.grid, own, unavoidable):
                pair = self._priced(source, out_grid)
                yield pair
                if is_safe(pair, self.default) or not is_gain(pair, self.default):
                    return

    def _suited(self, grid: Grid, own: Grid, unavoidable: set[str]) -> Grid | None:
        """A grid at or near `own` against which the runtime has nothing new."""

        def objections(out_grid: Grid) -> list[Problem]:
            problems = self.status(grid, out_grid).problems
            return [p for p in problems if p.severity == "error" or p.code not in unavoidable]

        # Where it costs next to nothing, every runtime gets a whole offset. The parameters then
        # travel better, and runtimes are compared on the same grids.
        nearest = next(self._whole_offsets(grid, own), own)
        first = nearest if nearest.scale <= own.scale * _SLIGHTLY_WIDER else own
        found = objections(first)
        if not found:
            return first
        if all(problem.code == "offset-rounded" for problem in found):
            for near in self._whole_offsets(grid, own):
                if not objections(near):
                    return near
        self.objection = self.objection or f"with other output parameters, {found[0].message}"
        return None

    def _whole_offsets(self, grid: Grid, own: Grid) -> Iterator[Grid]:
        """Grids a little wider than `own`, on which the input's zero point is whole LSBs.

        Some runtimes truncate that number in float32, so that the nearest scale may lose a whole
        step where its neighbour loses none.
        """
        offset = abs(self.codes.lowest + grid.below) * grid.scale
        most = int(offset // own.scale)
        for steps in range(most, max(most - _WHOLE_OFFSETS, 0), -1):
            scale = storable(offset / steps)
            for adjustment in _ADJUSTMENTS:
                yield Grid(storable(scale * (1 + adjustment * FLOAT32_EPSILON)), own.below)

    def _prepared(self, grid: Grid, may_clip: bool) -> _Input:
        ends = zip(self.input_forecasts, np.abs(self.codes.ends(grid)), strict=True)
        shares = self._passed_shares([forecast.as_seen(end) for forecast, end in ends])
        return _Input(
            grid,
            quantized=[self._quantized(x, grid) for x in self.samples],
            ideals=self._pooled_within(grid),
            passed_on=self._clipping(self.input_forecasts, grid) * shares,
            # Unless the input may be clipped, no pair cuts more of it than the default does.
            exposure=self._input_exposure(grid) if may_clip else 0.0,
        )

    def _quantized(self, x: Array, grid: Grid) -> Array:
        return self._within_codes(quantize(x, self.params(grid), self.target.dtype))

    def _within_codes(self, q: Array) -> Array:
        if (self.codes.lowest, self.codes.highest) == value_range(q.dtype):
            return q
        return np.asarray(q.clip(self.codes.lowest, self.codes.highest))

    def _priced(self, source: _Input, out_grid: Grid) -> Pair:
        # Both cut the same large values, so on each side the larger stands for the two.
        clipping = np.maximum(source.passed_on, self._clipping(self.output_forecasts, out_grid))
        risk, error = self._rounding(source, out_grid) + clipping.sum(axis=1)
        quant, out_quant = self.params(source.grid), self.params(out_grid)
        return Pair(quant, out_quant, risk, error, self._exposure(source, out_grid))

    def _exposure(self, source: _Input, out_grid: Grid) -> float:
        return source.exposure + float(self._stressed_clipping(self.output, out_grid).sum())

    def _stressed_clipping(self, seen: Distribution, grid: Grid) -> Array:
        """For each side, the mean squared error of clipping the values seen, made stronger."""
        # Stretching the values is shrinking the range, and then scaling the error back up.
        low, high = np.divide(self.codes.ends(grid), _STRESS)
        errors = np.array([seen.error_below(low), seen.error_above(high)])
        return np.asarray(errors * _STRESS**2 / seen.count)

    def _input_exposure(self, grid: Grid) -> float:
        """What is left after the pool of the input's clipping in the stress test."""
        shares = self._passed_shares([abs(end) / _STRESS for end in self.codes.ends(grid)])
        return float(self._stressed_clipping(self.input, grid) @ shares)

    def _clipping(self, forecasts: list[Forecast], grid: Grid) -> Array:
        """The forecast clipping: a row of risks and one of likely errors, a column a side."""
        sides = zip(forecasts, np.abs(self.codes.ends(grid)), strict=True)
        return np.transpose([(side.risk(end), side.likely_error(end)) for side, end in sides])

    def _passed_shares(self, bounds: list[float]) -> list[float]:
        """For each side, the share of the error of clipping the input that outlasts the pool."""
        shares = []
        for side, bound in zip(self.survey.input.sides, bounds, strict=True):
            if bound >= side.peaks[0]:  # nothing is clipped
                shares.append(0.0)
                continue
            cut = np.float32(side.sign * bound)
            before = after = 0.0
            record = _record_input(side)
            pairs = zip(self.samples, self.pooled_samples, strict=True)
            for x, y in [*pairs, (record, self.survey.pooled(record))]:
                clipped = np.minimum(x, cut) if side.sign > 0 else np.maximum(x, cut)
                before += len(x) * _mean_squared_error(x, clipped)
                after += len(x) * _mean_squared_error(y, self.survey.pooled(clipped))
            shares.append(after / before if before else 0)
        return shares

    def _pooled_within(self, grid: Grid) -> list[Array]:
        low, high = _in_float32(self.codes.ends(grid))
        if low <= self.kept_range[0] and self.kept_range[1] <= high:
            return self.pooled_samples
        return [self.survey.pooled(np.clip(x, low, high)) for x in self.samples]

    def _rounding(self, source: _Input, out_grid: Grid) -> float:
        """The runtime's mean squared error on the kept samples, with clipping left out of it."""
        target, quant, out_quant = self.target, self.params(source.grid), self.params(out_grid)
        total = 0.0
        for q, ideal in zip(source.quantized, source.ideals, strict=True):
            y = target.run(q, quant, out_quant)
            if y.shape != ideal.shape:  # the runtime places its windows otherwise
                y = pool(q, target.config, layout=target.layout, quant=quant, out_quant=out_quant)
            ideal = np.clip(ideal, *_in_float32(self.codes.ends(out_grid)))
            real = dequantize(self._within_codes(y), out_quant, dtype="float64")
            total += len(q) * _mean_squared_error(real, ideal)
        return total / sum(map(len, self.samples))


def _in_float32(values: Array | tuple[float, float]) -> Array:
    return np.clip(values, -FLOAT32_LARGEST, FLOAT32_LARGEST).astype(np.float32)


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
