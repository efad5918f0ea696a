"""How far apart two integer layers are over every total, and how far each is from the truth."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from qpool._audit.grades import BIAS_STEPS
from qpool._converting.runtime_layer import RuntimeLayer
from qpool._converting.windows import OutputWindow
from qpool._core.arguments import Array
from qpool._core.tensor import value_range
from qpool._proof.chain_function import OutputFunction, function_of
from qpool._proof.equivalence import window_kinds
from qpool._proof.probes import windows_with_sums
from qpool._proof.window_function import of_channel

Bounds = tuple[Array, Array]  # the least and the greatest

_QUARTERS = 4
_LARGEST_UNBIASED_MEAN = 0.25
# Ties in windows of two cells are off by just that mean, so one tie more must not tip a quarter.
_ONE_TIE = 0.5

_CHUNK = 2**15
_MOST_KEPT_CHUNKS = 2**6
_MOST_TOTALS = 2**25  # for one layer on one target. Past it, totals are drawn at random.
_COST_OF_A_KIND = 2**11  # in totals, at the least
_MOST_DRAWN_KINDS = 2**7
_MOST_DRAWN_CELLS = 2**20  # for one kind of window whose cells matter


class QuarterErrors:
    """One side's errors against the real values, summed in each quarter of the output's range."""

    def __init__(self, output_range: tuple[int, int]) -> None:
        lowest, highest = output_range
        self._starts = np.linspace(lowest, highest + 1, _QUARTERS + 1)[1:-1]  # but for the first
        self._counts, self._least, self._most = np.zeros((3, _QUARTERS))

    def add(self, real: Array, low: Array, high: Array) -> None:
        """Count outputs that lie from `low` to `high`. The real values must be in rising order."""
        cuts = [0, *real.searchsorted(self._starts), len(real)]
        for quarter, (start, end) in enumerate(itertools.pairwise(cuts)):
            if start < end:
                wanted = real[start:end].sum()
                self._counts[quarter] += end - start
                self._least[quarter] += low[start:end].sum() - wanted
                self._most[quarter] += high[start:end].sum() - wanted

    @property
    def mean(self) -> float:
        """The mean error in all the quarters, taking the middle of each output's bounds."""
        return float((self._least + self._most).sum() / 2 / max(self._counts.sum(), 1))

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


class KeptBounds:
    """One baseline's outputs for runs of totals, which every target is held against."""

    def __init__(self) -> None:
        self._kept: dict[object, Bounds] = {}

    def of(self, function: OutputFunction, run: Array) -> Bounds:
        key = function.key, run[0]
        bounds = self._kept.get(key) or function.bounds(run)
        if len(self._kept) < _MOST_KEPT_CHUNKS:
            self._kept[key] = bounds
        return bounds


def distance_over_totals(
    baseline: RuntimeLayer,
    target: RuntimeLayer,
    reference: RuntimeLayer,
    kept: KeptBounds,
    *,
    draws_cells: bool,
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
        every = range(low, (high if ours.window.cells else low) + 1)
        if draws_cells or len(every) > totals_left:
            found.is_sampled = True
            drawn_kinds += 1
            if drawn_kinds > _MOST_DRAWN_KINDS:
                break
            draw = _Draw.of(every, real_values)
            chunks = _of_drawn_totals(draw, ours, theirs, draws_cells=draws_cells)
        else:
            totals_left -= max(len(every), _COST_OF_A_KIND)
            chunks = _of_every_total(every, ours, theirs, kept)
        _measure_one_kind(found, chunks, real_values, output_range)
        if found.least_steps > BIAS_STEPS:
            break
    return found


class _Outputs(NamedTuple):
    """Totals in rising order, and each side's least and greatest output for them."""

    totals: Array
    ours: Bounds
    theirs: Bounds


def _measure_one_kind(
    found: Distance,
    chunks: Iterable[_Outputs],
    real_values: RealValues,
    output_range: tuple[int, int],
) -> None:
    """Add one size of window and band of channels to what is `found`."""
    our_errors, their_errors = QuarterErrors(output_range), QuarterErrors(output_range)
    for totals, (a_low, a_high), (b_low, b_high) in chunks:
        least_above, most_above = b_low - a_high, b_high - a_low
        found.least_steps = max(found.least_steps, least_above.max(), -most_above.min())
        found.most_steps = max(found.most_steps, most_above.max(), -least_above.min())
        if found.least_steps > BIAS_STEPS:
            return
        # Saturated outputs have no rounding error, and would hide that of the others.
        real, (lowest, highest) = real_values.of_totals(totals), real_values.limits
        inside = slice(real.searchsorted(lowest), real.searchsorted(highest, "right"))
        our_errors.add(real[inside], a_low[inside], a_high[inside])
        their_errors.add(real[inside], b_low[inside], b_high[inside])
    found.is_biased |= our_errors.is_biased or their_errors.is_biased
    found.may_be_biased |= our_errors.may_be_biased or their_errors.may_be_biased
    found.shift = max(found.shift, their_errors.mean - our_errors.mean, key=abs)


def _of_every_total(
    every: range, ours: OutputFunction, theirs: OutputFunction, kept: KeptBounds
) -> Iterator[_Outputs]:
    for start in every[::_CHUNK]:
        totals = np.arange(start, min(start + _CHUNK, every.stop))
        yield _Outputs(totals, kept.of(ours, totals), theirs.bounds(totals))


def _of_drawn_totals(
    draw: _Draw, ours: OutputFunction, theirs: OutputFunction, *, draws_cells: bool
) -> Iterator[_Outputs]:
    if not draws_cells:
        totals = np.sort(draw.totals())
        yield _Outputs(totals, ours.bounds(totals), theirs.bounds(totals))
        return
    totals, windows = _drawn_windows(draw, ours.window.cells, ours.plan.dtype, ours.plan.reduction)
    yield _Outputs(totals, *(_drawn_outputs(side, totals, windows) for side in (ours, theirs)))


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
    totals = np.sort(draw.totals()[: max(_MOST_DRAWN_CELLS // max(cells, 1), 1)])
    if reduction == "max":
        return totals, np.repeat(totals[:, None], cells, axis=1)
    return totals, windows_with_sums(np.random.default_rng(0), totals, cells, *value_range(dtype))


def _drawn_outputs(function: OutputFunction, totals: Array, windows: Array) -> Bounds:
    """A function's outputs for the windows, as bounds that leave nothing open."""
    if not function.depends_on_cells:
        return function.bounds(totals)
    outputs = function.of_windows(windows)
    return outputs, outputs
