"""How far apart two integer layers are over every total, and how far each is from the truth."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from qpool._audit.grades import BIAS_STEPS
from qpool._converting.runtime_layer import RuntimeLayer
from qpool._converting.windows import OutputWindow
from qpool._descriptions.arguments import Array
from qpool._descriptions.tensor import value_range
from qpool._proof.chain_function import OutputFunction, function_of
from qpool._proof.equivalence import window_kinds
from qpool._proof.probes import windows_with_sums
from qpool._proof.window_function import of_channel

_QUARTERS = 4
_LARGEST_UNBIASED_MEAN = 0.25
# Ties in windows of two cells are off by just that mean, so one tie more must not tip a quarter.
_ONE_TIE = 0.5

_CHUNK = 2**15
_MOST_TOTALS = 2**25  # for one layer on one target. Past it, totals are drawn at random.
_COST_OF_A_KIND = 2**11  # in totals, at the least
_MOST_DRAWN_KINDS = 2**7
_MOST_DRAWN_CELLS = 2**20  # for one kind of window whose cells matter


class QuarterErrors:
    """One side's errors against the real values, summed in each quarter of the output's range."""

    def __init__(self, output_range: tuple[int, int]) -> None:
        self._lowest, highest = output_range
        self._width = (highest - self._lowest + 1) / _QUARTERS
        self._counts, self._least, self._most = np.zeros((3, _QUARTERS))

    def add(self, real: Array, low: Array, high: Array) -> None:
        """Count outputs that lie from `low` to `high`. The real values must be within the range."""
        quarters = ((real - self._lowest) / self._width).astype(np.intp)
        self._counts += np.bincount(quarters, minlength=_QUARTERS)
        self._least += np.bincount(quarters, low - real, _QUARTERS)
        self._most += np.bincount(quarters, high - real, _QUARTERS)

    @property
    def is_biased(self) -> bool:
        return bool(np.any((self._least > self._allowed) | (self._most < -self._allowed)))

    @property
    def may_be_biased(self) -> bool:
        return bool(np.any((self._most > self._allowed) | (self._least < -self._allowed)))

    @property
    def _allowed(self) -> Array:
        return np.asarray(self._counts * _LARGEST_UNBIASED_MEAN + _ONE_TIE)


@dataclass
class Distance:
    """What is known of two sides. The pairs of fields differ where an output is only bounded."""

    least_steps: float = 0  # the largest difference is at least this
    most_steps: float = 0
    is_biased: bool = False  # either side
    may_be_biased: bool = False
    shift: float = 0  # the mean of target - baseline, in the kind of window where it is largest
    is_sampled: bool = False  # so `most_steps` and the biases are of a sample


class RealValues:
    """The unrounded output for each total, in one size of window and one channel."""

    def __init__(self, reference: RuntimeLayer, window: OutputWindow, channel: int) -> None:
        self.limits = function_of(reference, window, channel).limits
        self._is_max = reference.plan.reduction == "max"
        self._cells = window.with_its_padding().cells
        self._pad_cells, self._pad_value = self._cells - window.cells, 0
        if reference.pad:
            values = reference.pad.stored_values
            self._pad_value = int(values[channel % len(values)])
        scale, self._zero_point = of_channel(reference.layer.src.quant, channel)
        out_scale, self._out_zero_point = of_channel(reference.layer.dst.quant, channel)
        self._ratio, self._divisor = scale / out_scale, max(window.divisor, 1)
        self.key = (
            *(self._ratio, self._divisor, self._zero_point, self._out_zero_point),
            *(self._pad_cells, self._pad_value, self.limits),
        )

    def of_totals(self, totals: Array) -> Array:
        if not self._is_max:
            centred = totals + self._pad_cells * self._pad_value - self._cells * self._zero_point
        elif self._pad_cells:
            centred = np.maximum(totals, self._pad_value) - self._zero_point
        else:
            centred = totals - self._zero_point
        return np.asarray(centred * self._ratio / self._divisor + self._out_zero_point)


def distance_over_totals(
    baseline: RuntimeLayer, target: RuntimeLayer, reference: RuntimeLayer, *, draws_cells: bool
) -> Distance:
    """Go through every size of window, band of channels and total, until the two are far apart.

    `reference` has the real values' divisors. Where a total leaves an output open, its bounds are
    used, or with `draws_cells`, the output of one random window with that total.
    """
    found = Distance(is_sampled=draws_cells)
    output_range = value_range(baseline.layer.dst.dtype)
    totals_left, drawn_kinds = _MOST_TOTALS, 0
    for ours, theirs, real_values in _distinct_functions(baseline, target, reference):
        low, high = ours.plan.total_range(ours.window.cells)
        count = high - low + 1 if ours.window.cells else 1
        chunks: Iterator[Array] | list[Array]
        if draws_cells or count > totals_left:
            found.is_sampled = True
            drawn_kinds += 1
            if drawn_kinds > _MOST_DRAWN_KINDS:
                break
            draw = _Draw.of(range(low, low + count), real_values)
            if draws_cells:
                plan = ours.plan
                drawn, windows = _drawn_windows(draw, ours.window.cells, plan.dtype, plan.reduction)
            chunks = [drawn if draws_cells else draw.totals()]
        else:
            totals_left -= max(count, _COST_OF_A_KIND)
            end = low + count
            chunks = (np.arange(at, min(at + _CHUNK, end)) for at in range(low, end, _CHUNK))
        errors = [QuarterErrors(output_range), QuarterErrors(output_range)]
        shifts, counted = 0.0, 0
        for totals in chunks:
            if draws_cells:
                outputs = [_drawn_outputs(side, totals, windows) for side in (ours, theirs)]
            else:
                outputs = [ours.bounds(totals), theirs.bounds(totals)]
            (a_low, a_high), (b_low, b_high) = outputs
            found.least_steps = max(found.least_steps, np.max([a_low - b_high, b_low - a_high]))
            found.most_steps = max(found.most_steps, np.max([a_high - b_low, b_high - a_low]))
            if found.least_steps > BIAS_STEPS:
                return found
            # Saturated outputs have no rounding error, and would hide that of the others.
            real = real_values.of_totals(totals)
            inside = (real >= real_values.limits[0]) & (real <= real_values.limits[1])
            for side, (least, most) in zip(errors, outputs, strict=True):
                side.add(real[inside], least[inside], most[inside])
            shifts += float((b_low + b_high - a_low - a_high)[inside].sum()) / 2
            counted += int(inside.sum())
        found.is_biased |= any(side.is_biased for side in errors)
        found.may_be_biased |= any(side.may_be_biased for side in errors)
        found.shift = max(found.shift, shifts / max(counted, 1), key=abs)
    return found


def _distinct_functions(
    baseline: RuntimeLayer, target: RuntimeLayer, reference: RuntimeLayer
) -> Iterator[tuple[OutputFunction, OutputFunction, RealValues]]:
    seen = set()
    for pairs, channel in window_kinds(baseline, target):
        our_window, their_window = map(OutputWindow.from_edges, zip(*pairs, strict=True))
        ours = function_of(baseline, our_window, channel)
        theirs = function_of(target, their_window, channel)
        real = RealValues(reference, reference.window(edge.output for edge, _ in pairs), channel)
        if (key := (ours.key, theirs.key, real.key)) not in seen:
            seen.add(key)
            yield ours, theirs, real


class _Draw(NamedTuple):
    """Where totals are drawn from: all of them, and those that do not saturate."""

    every: range
    inner: range

    @classmethod
    def of(cls, every: range, real_values: RealValues) -> _Draw:
        ends = every[0], every[-1]
        start, last = np.interp(real_values.limits, real_values.of_totals(np.array(ends)), ends)
        return cls(every, range(int(start), int(last) + 1))

    def totals(self) -> Array:
        """Seeded totals in a random order, as many from one range as from the other."""
        rng = np.random.default_rng(0)
        if len(self.every) <= _CHUNK:
            return rng.permutation(np.arange(self.every.start, self.every.stop))
        drawn = [rng.integers(span.start, span.stop, _CHUNK) for span in (self.every, self.inner)]
        return rng.permutation(np.concatenate(drawn))


@lru_cache(maxsize=4)  # a layer's targets ask for the same ones
def _drawn_windows(
    draw: _Draw, cells: int, dtype: np.dtype[Any], reduction: str
) -> tuple[Array, Array]:
    """As many of the drawn totals as can be afforded, and a random row of cells for each."""
    totals = draw.totals()[: max(_MOST_DRAWN_CELLS // max(cells, 1), 1)]
    if reduction == "max":
        return totals, np.repeat(totals[:, None], cells, axis=1)
    return totals, windows_with_sums(np.random.default_rng(0), totals, cells, *value_range(dtype))


def _drawn_outputs(function: OutputFunction, totals: Array, windows: Array) -> tuple[Array, Array]:
    """A function's outputs for the windows, as bounds that leave nothing open."""
    if not function.depends_on_cells:
        return function.bounds(totals)
    outputs = function.of_windows(windows)
    return outputs, outputs
