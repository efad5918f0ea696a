"""The one walk over every size of window, band of channels and accumulator of two chains.

Proofs, grades and the search for a scale all take it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.arithmetic import CellFormula, Exact, OrderedSum, UnorderedSum
from qpool._core.caching import cached_property
from qpool._core.tensor import accumulators, of_channel, scales_of
from qpool._execution.chain import Chain, WindowEdge, paired_edges
from qpool._execution.ops import BoundOp, Bounds, MapOp, ReduceOp, Site
from qpool._execution.output_rule import OutputRule, Range, channel_limits

_CHUNK = 2**15  # accumulators that are evaluated at once
_MOST_KEPT_CHUNKS = 2**6
_MOST_TIES = 2**8
# Work, as a number of a formula's accumulators: to start on a window, and for one with bounds.
_COST_OF_A_WINDOW = 2**12
_COST_OF_BOUNDS = 3

Kept = dict[object, Range]  # one chain's outputs for chunks, when many others are compared with it


class WindowFunction:
    """What a chain outputs for one window of its input, in one channel."""

    def __init__(self, chain: Chain, position: Sequence[int], channel: int) -> None:
        self.chain, self.window, self.channel = chain, chain.window(position), channel
        self.is_max = chain.plan.reduction == "max"
        self.accumulators = accumulators(chain.read_dtype, self.window.cells, is_max=self.is_max)
        out_dtype = chain.pools[-1].plan.out_dtype if chain.is_one_pool else chain.out.dtype
        self.limits = channel_limits(chain.clamp, out_dtype, channel)
        self._ways = [self._way(each, position) for each in (chain, *chain.alternatives)]
        self.is_exact = len(self._ways) == 1 and all(op.is_exact for op in chain.ops)

    def _way(self, chain: Chain, position: Sequence[int]) -> list[tuple[BoundOp, Site]]:
        """Each op that changes values, with the site that it meets."""
        window, way = chain.window(position), []
        shape = tuple(map(len, window.taps))
        site = Site(
            shape, window.padded, window.divisor, window.is_whole, self.channel, self.is_max
        )
        if chain.plan.reads_skipped:
            site = site._replace(skipped=window.skipped)
        for op in chain.ops:
            if op.role != "transpose":
                way.append((op, site))
                site = op.after(site)
        return way

    @cached_property
    def key(self) -> object:
        """Equal for the windows and channels that one chain treats alike."""
        return self.window.cells, *(op.key(site) for way in self._ways for op, site in way)

    @property
    def identity(self) -> object:
        """Equal for two chains' functions that are the same function, if they are exact."""
        return self.window.cells, *(op.identity(site) for op, site in self._ways[0])

    @property
    def _arithmetics(self) -> list[object]:
        return [
            op.plan.arithmetic for way in self._ways for op, _ in way if isinstance(op, ReduceOp)
        ]

    @property
    def depends_on_elements(self) -> bool:
        """Whether two windows with the same accumulator can give different outputs."""
        has_steps = len(self.chain.pools) > 1 and not self.is_max
        return has_steps or any(isinstance(a, OrderedSum | CellFormula) for a in self._arithmetics)

    @property
    def knows_each_window(self) -> bool:
        """Whether a window's elements settle its output in each way that the runtime may take."""
        return all(op.is_exact for way in self._ways for op, _ in way)

    @property
    def neutral_element(self) -> int | None:
        """For a float sum in an unknown order, the element that adds nothing to it."""
        if not any(isinstance(each, UnorderedSum) for each in self._arithmetics):
            return None
        return of_channel(self.chain.layer.src.quant, self.channel)[1]

    @property
    def ordered(self) -> tuple[OutputRule, OrderedSum, int] | None:
        """For a lone `OrderedSum`: its rule, itself, and how much higher it reads each element."""
        (way, *others), arithmetic = self._ways, self.chain.plan.arithmetic
        is_alone = all(op.role in ("reduce", "shift", "clamp") for op, _ in way) and not others
        if not (is_alone and isinstance(arithmetic, OrderedSum)) or len(self.chain.pools) > 1:
            return None
        (pool,), (first, site) = self.chain.pools, way[0]
        shift = int(first.apply(np.zeros(1, np.int64), site)[0]) if isinstance(first, MapOp) else 0
        return pool.rule(site), arithmetic, shift

    def bounds(self, sums: Array) -> Range:
        """The least and the greatest output for each accumulator of the input's elements."""
        return _hull([_pushed(way, sums, sums) for way in self._ways])

    def of_windows(self, rows: Array) -> Range:
        """The least and the greatest output for each row of the input's elements."""
        return _hull([self._of_windows(way, rows) for way in self._ways])

    def _of_windows(self, way: list[tuple[BoundOp, Site]], rows: Array) -> Range:
        last = max(number for number, (op, _) in enumerate(way) if isinstance(op, ReduceOp))
        if not all(op.is_exact for op, _ in way[:last]):
            sums = rows.max(axis=1) if self.is_max else rows.sum(axis=1)
            return _pushed(way, sums, sums)
        values = rows.reshape(len(rows), *way[0][1].shape)
        for op, site in way[:last]:
            values = op.apply(values, site)
        pool, site = way[last]
        assert isinstance(pool, ReduceOp)
        return _pushed(way[last + 1 :], *pool.range_of(values, site))

    def ideal(self, sums: Array) -> Array:
        """The unrounded output for accumulators, in the output's LSBs."""
        layer, (op, site), elements = self.chain.layer, self._ways[0][0], self.window.cells
        if op.role == "pad":
            sums, _, site = op.push(Bounds(sums, sums, site))
            elements = site.cells
        scale, zero_point = of_channel(layer.src.quant, self.channel)
        out_scale, out_zero_point = of_channel(layer.dst.quant, self.channel)
        centred = sums - zero_point * (1 if self.is_max else elements)
        ratio = scale / out_scale
        values = np.asarray(centred * ratio)
        values /= max(self.window.divisor, 1)
        values += out_zero_point
        return values

    def accumulators_for(self, outputs: Array) -> Array:
        """The accumulators whose unrounded outputs lie nearest to these."""
        ends = np.array([self.accumulators[0], self.accumulators[-1]])
        found = np.rint(np.interp(outputs, self.ideal(ends), ends))
        return np.asarray(found.astype(np.int64).clip(*ends))


def _pushed(way: list[tuple[BoundOp, Site]], low: Array, high: Array) -> Range:
    if not way:
        return low, high
    bounds = Bounds(low, high, way[0][1])
    for op, _ in way:
        bounds = op.push(bounds)
    return bounds.low, bounds.high


def _hull(ranges: list[Range]) -> Range:
    if len(ranges) == 1:
        return ranges[0]
    lows, highs = zip(*ranges, strict=True)
    return np.min(lows, axis=0), np.max(highs, axis=0)


class WindowKind(NamedTuple):
    """One output, which stands for all those that two chains treat in the same way."""

    position: tuple[int, ...]
    ours: WindowFunction
    theirs: WindowFunction

    @classmethod
    def at(cls, a: Chain, b: Chain, position: Sequence[int], channel: int) -> WindowKind:
        return cls(tuple(position), *(WindowFunction(side, position, channel) for side in (a, b)))


def window_kinds(a: Chain, b: Chain) -> Iterator[WindowKind]:
    """Enough windows and channels to stand for all. The largest windows come first."""
    by_skipped = a.plan.reads_skipped or b.plan.reads_skipped
    along_axes = (_one_of_each_size(pairs, by_skipped) for pairs in paired_edges(a, b))
    for edges in itertools.product(*along_axes):
        for channel in _distinct_channels(a, b):
            yield WindowKind.at(a, b, [edge.output for edge in edges], channel)


def _one_of_each_size(
    pairs: list[tuple[WindowEdge, WindowEdge]], by_skipped: bool
) -> list[WindowEdge]:
    by_size = {
        (
            *(len(a.taps), a.divisor, a.is_whole, b.divisor, b.is_whole, a.padded, b.padded),
            by_skipped and (a.skipped, b.skipped),
        ): a
        for a, b in pairs
    }
    return [by_size[size] for size in sorted(by_size, reverse=True)]


def _distinct_channels(a: Chain, b: Chain) -> Sequence[int]:
    plans = [
        pool.plan for side in (a, b) for way in (side, *side.alternatives) for pool in way.pools
    ]
    rules = [plan.arithmetic for plan in plans if isinstance(plan.arithmetic, Exact)]
    quants = [a.layer.dst.quant, *(q for rule in rules for q in (rule.quant, rule.out_quant))]
    quants += [side.layer.src.quant for side in (a, b) if side.pad]
    if any(len(scales_of(quant)) > 1 for quant in quants):
        return range(a.layer.channels)
    return sorted({band for plan in plans for band in plan.bands})


class Chunk(NamedTuple):
    """Accumulators in rising order, and the outputs that each side allows for them."""

    totals: Array
    ours: Range
    theirs: Range

    @property
    def are_apart(self) -> Array:
        return are_apart(self.ours, self.theirs)


def are_apart(ours: Range, theirs: Range) -> Array:
    """Where two ranges have no output in common."""
    if ours[0] is ours[1] and theirs[0] is theirs[1]:
        return np.asarray(ours[0] != theirs[0])
    return np.asarray((ours[1] < theirs[0]) | (theirs[1] < ours[0]))


Sampler = Callable[[WindowFunction], Array]


class Sweep:
    """Evaluates kinds of window on every accumulator, and once its budget is spent, on samples.

    The budget counts work and not time, so that a result is the same on every machine.
    """

    def __init__(
        self, budget: int, kept: Kept | None = None, sample: Sampler | None = None
    ) -> None:
        self.samples = 0  # how many kinds were only sampled
        self._budget, self._kept, self._sample = budget, kept, sample or sample_of

    def chunks(self, kind: WindowKind) -> Iterator[Chunk]:
        """All of a kind's accumulators, from the middle outwards, or else a seeded sample."""
        _, ours, theirs = kind
        every = ours.accumulators
        has_bounds = ours.depends_on_elements or theirs.depends_on_elements
        cost = max(len(every) * (_COST_OF_BOUNDS if has_bounds else 1), _COST_OF_A_WINDOW)
        if cost > self._budget:
            self.samples += 1
            sums = self._sample(ours)
            yield Chunk(sums, ours.bounds(sums), theirs.bounds(sums))
            return
        self._budget -= cost
        for start in sorted(every[::_CHUNK], key=lambda at: abs(2 * at - every[0] - every[-1])):
            sums = np.arange(start, min(start + _CHUNK, every.stop))
            yield Chunk(sums, self._kept_bounds(ours, sums), theirs.bounds(sums))

    def _kept_bounds(self, function: WindowFunction, sums: Array) -> Range:
        if self._kept is None:
            return function.bounds(sums)
        key = function.key, sums[0]
        bounds = self._kept.get(key) or function.bounds(sums)
        if len(self._kept) < _MOST_KEPT_CHUNKS:
            self._kept[key] = bounds
        return bounds


def sample_of(function: WindowFunction, size: int = _CHUNK) -> Array:
    """Seeded accumulators in rising order: any, small ones, and those that do not saturate."""
    every, rng = function.accumulators, np.random.default_rng(0)
    if len(every) <= size:
        return np.arange(every.start, every.stop)
    ends = every[0], every[-1]
    first, last = function.accumulators_for(np.array(function.limits))
    drawn = rng.integers(every.start, every.stop, size)
    small = drawn >> rng.integers(0, len(every).bit_length(), size)
    inner = rng.integers(first, last, size, endpoint=True)
    return _distinct(np.concatenate([drawn, small, inner, ends]))


def sample_with_ties(function: WindowFunction) -> Array:
    """A sample that also has the accumulators round each tie, where rounding rules part first."""
    every, halves = function.accumulators, np.linspace(*function.limits, _MOST_TIES) // 1 + 0.5
    reach = 2 ** np.arange(0, len(every).bit_length() // 2)
    near = function.accumulators_for(halves)[:, None] + [0, *reach, *-reach]
    near = near.ravel().clip(every[0], every[-1])
    return _distinct(np.concatenate([sample_of(function, _CHUNK // 4), near]))


def _distinct(values: Array) -> Array:
    """As `np.unique`, which hashes integers, and takes ten times as long."""
    values = np.sort(values)
    return np.compress(np.append(True, values[1:] != values[:-1]), values)
