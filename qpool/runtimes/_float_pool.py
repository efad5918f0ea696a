"""An integer pool that goes through floats: dequantize, add in float32, divide, and quantize."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from qpool._core.arguments import Array, as_name
from qpool._core.arithmetic import (
    CellFormula,
    Cells,
    FloatSum,
    Formula,
    OrderedSum,
    PlannedArithmetic,
    RowMajorSum,
    UnorderedSum,
    Windows,
)
from qpool._core.float_sums import ROUNDOFF, is_power_of_two, sum_bounds
from qpool._core.layer import Layer
from qpool._core.tensor import QuantParams, accumulators, of_channel, scales_of, value_range
from qpool.runtimes.rounding import f32, fma, reciprocal, sum_in_order, ties_away, ties_even

# Each takes values, a float32 scale and a zero point.
Conversion = Callable[[Any, Any, int], Any]
Conversions = str | Conversion | tuple[str | Conversion, ...]
Order = str | Callable[[Any], Any] | None

_MOST_SUMS_TRIED = 2**18  # which keeps planning to milliseconds
_COST_OF_A_SIZE = 2**6
_ROUNDINGS_PER_STEP = 3  # its scaling, the same scaling of the bound, and one to spare
_LEAST_SAFE_SCALE = 1e-20  # above it, no weighted element underflows
_HALF_ROUNDOFF = 2.0**-11 * 1.01  # with a margin for the float32 steps in between
_HALF_UNDERFLOW = 2.0**-25


def _rows(terms: Any) -> Any:
    return terms.reshape(len(terms), math.prod(terms.shape[1:]))


def _add_by_column(terms: Any) -> Any:
    columns = terms.reshape(len(terms), math.prod(terms.shape[1:-1]), terms.shape[-1])
    return sum_in_order(sum_in_order(columns.swapaxes(1, 2)))


def _add_in_four_lanes(terms: Any) -> Any:
    rows = _rows(terms)
    vectors = rows.shape[1] // 4
    by_lane = rows[:, : vectors * 4].reshape(len(rows), vectors, 4).swapaxes(1, 2)
    first, second, third, fourth = sum_in_order(by_lane).T
    return sum_in_order(
        np.column_stack([(first + third) + (second + fourth), rows[:, vectors * 4 :]])
    )


def _add_in_trees_of_nine(terms: Any) -> Any:
    down_columns = _rows(np.moveaxis(terms, -1, 1))
    filled = np.pad(down_columns, [(0, 0), (0, -down_columns.shape[1] % 9)])
    tap = np.moveaxis(filled.reshape(len(terms), -1, 9), -1, 0)
    middle = (tap[2] + tap[3]) + (tap[4] + tap[5])
    return sum_in_order(middle + (((tap[0] + tap[1]) + tap[8]) + (tap[6] + tap[7])))


_ORDERS = {
    "row-major": lambda terms: sum_in_order(_rows(terms)),
    "by-column": _add_by_column,
    "four-lanes": _add_in_four_lanes,
    "trees-of-nine": _add_in_trees_of_nine,
}
_DEQUANTIZERS: dict[str, Conversion] = {
    "subtract-first": lambda x, scale, zero: f32(x - zero) * scale,
    "scale-first": lambda x, scale, zero: f32(x) * scale + f32(-zero) * scale,
}
_QUANTIZERS: dict[str, Conversion] = {
    "divide": lambda real, scale, zero: ties_even(real / scale) + zero,
    "reciprocal": lambda real, scale, zero: ties_even(real * reciprocal(scale)) + zero,
    "reciprocal-fused": lambda real, scale, zero: ties_even(fma(real, reciprocal(scale), zero)),
    "ties-away": lambda real, scale, zero: ties_away(real / scale) + zero,
    "reciprocal-away": lambda real, scale, zero: ties_away(real * reciprocal(scale) + f32(zero)),
    "ties-away-float64": lambda real, scale, zero: (
        ties_away(np.float64(real) / float(scale)) + zero
    ),
}

# For each `divide` and `quantize` that the vector loops have.
_ROW_MAJOR_OPTIONS: dict[object, dict[str, Any]] = {
    ("divide", "divide"): {"zero_point_last": True},
    ("divide", "reciprocal"): {"zero_point_last": True, "scale_reciprocal": True},
    ("reciprocal", "reciprocal"): {"zero_point_last": True, "reciprocals": True},
    ("weigh-fused", "reciprocal-away"): dict.fromkeys(
        ("reciprocals", "weigh_cells", "ties_away", "is_fused"), True
    ),
}
_MOST_SAFE_SUM = 1e38


@dataclass(frozen=True)
class FloatStep:
    """One float operator of a mean that takes several: it adds along some axes, and scales.

    Parameters
    ----------
    axes : tuple of int
        The window's axes that it adds along, counted from 0. A factor alone has none.
    add : str, callable or None, default "row-major"
        The order of addition, as for `FloatPool`.
    divide_by, multiply_by : float, default 1
        What the sum is then divided and multiplied by, in float32.

    Examples
    --------
    >>> from qpool.runtimes import FloatPool, FloatStep
    >>> two_means = FloatPool(steps=(FloatStep((0,), divide_by=7), FloatStep((1,), divide_by=7)))
    """

    axes: tuple[int, ...]
    add: Order = "row-major"
    divide_by: float = 1
    multiply_by: float = 1


@dataclass(frozen=True)
class FloatPool:
    """An integer max, average or sum that dequantizes, pools in float32, and quantizes.

    The scales are the layer's, per tensor or per channel. qpool bounds the float sum's error, and
    uses a compiled loop wherever the order of addition cannot change an output.

    Parameters
    ----------
    add : str, callable or None, default "row-major"
        The order of addition. "by-column" adds each column, and then the columns. "four-lanes" adds
        vectors of four, their lanes, and then the rest. "trees-of-nine" is XNNPACK's, in which
        padding keeps its place as 0. A callable adds each row of a float32 array. None means that
        the order is not known.
    divide : {"divide", "reciprocal", "by-axis", "weigh-fused"}, default "divide"
        Divide the sum; multiply it by the divisor's reciprocal; divide by each axis's size in turn;
        or, in a window wholly inside the input, add each term times that reciprocal with an FMA.
    quantize : str, callable, or a tuple of them, default "divide"
        "divide" and "reciprocal" scale, round ties to even, and add the zero point.
        "reciprocal-fused" adds it with an FMA before it rounds, and "reciprocal-away" adds it
        before it rounds ties away. "ties-away" and
        "ties-away-float64" divide. A callable takes the real values, the scale and the zero point.
        A tuple lists conversions of which any one may run.
    dequantize : str, callable, or a tuple of them, default "subtract-first"
        `(x - zero_point) * scale`, or "scale-first" for `x * scale - zero_point * scale`.
    steps : tuple of FloatStep, optional
        Several operators, in place of `add` and `divide`.
    tail : (int, FloatPool), optional
        A channel, and the arithmetic that takes over from there on.
    precision : {"float32", "float16"}, default "float32"
        With "float16", the elements and the result are stored so, and the order is not trusted.
    is_exact : bool, default True
        False if the parameters were not checked on the real runtime, so only bounds are trusted.

    Examples
    --------
    >>> class ThroughFloats(qpool.runtimes.Runtime):
    ...     def arithmetic(self, layer):
    ...         return qpool.runtimes.FloatPool(quantize="ties-away")
    >>> x = np.uint8([2, 3, 2, 3]).reshape(1, 2, 2, 1)
    >>> qpool.avg_pool(x, 2, quant=qpool.QuantParams(0.5), runtime=ThroughFloats()).item()
    3
    """

    add: Order = "row-major"
    divide: Literal["divide", "reciprocal", "by-axis", "weigh-fused"] = "divide"
    quantize: Conversions = "divide"
    dequantize: Conversions = "subtract-first"
    steps: tuple[FloatStep, ...] = ()
    tail: tuple[int, FloatPool] | None = None
    precision: Literal["float32", "float16"] = "float32"
    is_exact: bool = True

    def can_overflow(self, layer: Layer) -> bool:
        """Say whether some window's real values, or their sum, are too large for its floats.

        Parameters
        ----------
        layer : Layer
            A layer of integers.
        """
        sized = FloatPoolOnLayer.of(self, layer)
        largest = max(map(sized.largest_value, sized.bands))
        if self.precision == "float16":
            return largest >= float(np.finfo(np.float16).max)
        terms = 1 if layer.op == "max" else layer.largest_window
        return largest * terms * 1.001 >= float(np.finfo(np.float32).max)  # for rounding errors

    def is_maximum_open(self, layer: Layer) -> bool:
        """Say whether the layer is a max whose bytes these parameters leave open.

        Parameters
        ----------
        layer : Layer
            A layer of integers of up to 16 bits.
        """
        return layer.op == "max" and not FloatPoolOnLayer.of(self, layer).bounds_meet([(1, 1)])


@dataclass(frozen=True)
class FloatPoolOnLayer:
    """A `FloatPool` with a layer's types. Two that are equal give the same bytes for any window."""

    pool: FloatPool
    is_max: bool
    dtype: np.dtype[Any]
    quant: QuantParams | None
    out_dtype: np.dtype[Any]
    out_quant: QuantParams | None
    activation: tuple[float, float]
    channels: int
    kernel: tuple[int, ...]
    has_borders: bool  # some windows have taps outside the input

    @classmethod
    def of(cls, pool: FloatPool, layer: Layer) -> FloatPoolOnLayer:
        types = layer.dtype, layer.src.quant, layer.dst.dtype, layer.dst.quant
        has_borders = any((axis.cells < axis.kernel).any() for axis in layer.axes)
        sizes = layer.channels, layer.kernel, has_borders and not layer.is_adaptive
        return cls(pool, layer.op == "max", *types, layer.activation_bounds, *sizes)

    @property
    def bands(self) -> tuple[int, ...]:
        """The first channel of each run of channels that are treated alike."""
        if any(len(scales_of(quant)) > 1 for quant in (self.quant, self.out_quant)):
            return tuple(range(self.channels))
        tail = self.pool.tail
        return (0, tail[0]) if tail and 0 < tail[0] < self.channels else (0,)

    def planned(self, sizes: Iterable[tuple[int, int]]) -> PlannedArithmetic:
        """The fastest arithmetic with these bytes, for windows of some (elements, divisor)."""
        bands = self.bands[1:]
        if self.is_max or self.bounds_meet(sizes):
            return Formula(self._of_accumulators, bands)
        scale, zero_point = of_channel(self.quant, 0)
        out_scale, out_zero_point = of_channel(self.out_quant, 0)
        # OrderedSum adds the output's zero point before it rounds, and this adds it afterwards.
        if self.pool == FloatPool() and not bands and out_zero_point == 0:
            return OrderedSum(scale, zero_point, out_scale)
        pools = [self._pool_of(channel) for channel in self.bands]
        if not all(map(_has_one_way, pools)):
            return CellFormula(self._of_elements, bands, self._bounds, is_exact=False)
        is_ordered = all(step.add for pool in pools for step in pool.steps or [pool])
        if is_ordered and self.pool.precision == "float32":
            reads_skipped = self.has_borders and any(p.add == "trees-of-nine" for p in pools)
            only_adds = not any(pool.steps or pool.divide == "weigh-fused" for pool in pools)
            return FloatSum(
                *(_ByValue(self), bands, self._bounds),
                reads_skipped=reads_skipped,
                terms=self._terms,
                add=self._sums if only_adds else None,
                finish=self._of_sums,
                row_major=None if bands else self._row_major(pools[0]),
            )
        zero_points = tuple(of_channel(self.quant, channel)[1] for channel in self.bands)
        if len(zero_points) < self.channels:
            zero_points = zero_points[:1]
        return UnorderedSum(self._of_elements, bands, self._bounds, False, zero_points=zero_points)

    def _row_major(self, pool: FloatPool) -> RowMajorSum | None:
        is_plain = (pool.add, pool.dequantize, pool.steps) == ("row-major", "subtract-first", ())
        options = _ROW_MAJOR_OPTIONS.get((pool.divide, pool.quantize)) if is_plain else None
        largest = self.largest_value(0) * math.prod(self.kernel)
        if options is None or self.dtype.itemsize > 2 or not largest < _MOST_SAFE_SUM:
            return None
        return RowMajorSum(*of_channel(self.quant, 0), *of_channel(self.out_quant, 0), **options)

    def stored_bounds(self) -> tuple[Array, Array]:
        """The activation's bounds as stored values: for each channel, or one for all."""
        channels = range(len(scales_of(self.out_quant)))
        with np.errstate(all="ignore"):
            ends = [np.array(self._quantized(f32(self.activation), c), float) for c in channels]
        ends_by_channel = np.clip(
            [(np.min(e), np.max(e)) for e in ends], *value_range(self.out_dtype)
        )
        return ends_by_channel[:, 0].copy(), ends_by_channel[:, 1].copy()

    def largest_value(self, channel: int) -> float:
        """The largest magnitude that an input element can stand for."""
        (low, high), (scale, zero_point) = value_range(self.dtype), of_channel(self.quant, channel)
        return max(high - zero_point, zero_point - low) * scale

    def bounds_meet(self, sizes: Iterable[tuple[int, int]]) -> bool:
        """Whether the accumulator alone decides each output, as it does far from every tie."""
        sums_left = _MOST_SUMS_TRIED
        for elements, divisor, channel in ((*size, band) for size in sizes for band in self.bands):
            sums_left -= _COST_OF_A_SIZE
            every = accumulators(self.dtype, elements, is_max=self.is_max)
            with np.errstate(all="ignore"):
                if (
                    sums_left > 0
                    and not self.is_max
                    and self._adds_exactly(elements, divisor, channel)
                ):
                    continue
                sums_left -= len(every)
                if sums_left < 0:
                    return False
                windows = Windows(np.arange(every.start, every.stop), elements, divisor, channel)
                low, high = np.clip(self._bounds(windows), *value_range(self.out_dtype))
            if not np.array_equal(low, high):
                return False
        return True

    def _adds_exactly(self, elements: int, divisor: int, channel: int) -> bool:
        """Whether no order of addition rounds, as with a scale that is a power of two."""
        one_lsb = elements * of_channel(self.quant, channel)[1] + np.array([-1, 1])
        low, high = self._sum_bounds(Windows(one_lsb, elements, divisor, channel))
        pool = self._pool_of(channel)
        return _has_one_way(pool) and pool.precision == "float32" and np.array_equal(low, high)

    def _pool_of(self, channel: int) -> FloatPool:
        tail = self.pool.tail
        return tail[1] if tail and channel >= tail[0] else self.pool

    def _dequantized(self, values: Any, channel: int) -> list[Any]:
        scale, zero_point = of_channel(self.quant, channel)
        ways = _functions(self._pool_of(channel).dequantize, _DEQUANTIZERS)
        return [way(values, f32(scale), zero_point) for way in ways]

    def _quantized(self, real: Any, channel: int) -> list[Any]:
        scale, zero_point = of_channel(self.out_quant, channel)
        if self.activation != (-math.inf, math.inf):
            real = np.clip(real, *f32(self.activation))
        ways = _functions(self._pool_of(channel).quantize, _QUANTIZERS)
        return [way(real, f32(scale), zero_point) for way in ways]

    def _as_stored(self, real: Any) -> Any:
        return f32(real.astype(np.float16)) if self.pool.precision == "float16" else real

    def _terms(self, values: Any, channel: int) -> Any:
        return self._as_stored(self._dequantized(values, channel)[0])

    def _sums(self, terms: Any, elements: Cells) -> Any:
        pool = self._pool_of(elements.channel)
        terms = terms.reshape(len(terms), *elements.shape)
        if elements.skipped and pool.add == "trees-of-nine":
            sizes = zip(elements.skipped, elements.shape, self.kernel, strict=True)
            terms = np.pad(terms, [(0, 0), *((s, taps - s - n) for s, n, taps in sizes)])
        return _added(terms, pool.add)

    def _of_sums(self, real: Any, elements: Cells) -> Any:
        pool = self._pool_of(elements.channel)
        is_by_axis = pool.divide == "by-axis" and math.prod(elements.shape) == elements.divisor
        for size in elements.shape if is_by_axis else [elements.divisor]:
            real = _divided(real, pool, size)
        return self._quantized(self._as_stored(real), elements.channel)[0]

    def _of_elements(self, elements: Cells) -> Any:
        pool, terms = (
            self._pool_of(elements.channel),
            self._terms(elements.values, elements.channel),
        )
        if pool.steps:
            terms = terms.reshape(len(terms), *elements.shape)
            for step in pool.steps:
                terms = _scaled(_added_along(terms, step), step)
            real = terms.ravel()
        elif pool.divide == "weigh-fused" and elements.is_whole:
            real = f32(0)
            for column in terms.T:
                real = fma(column, _weight(elements.divisor), real)
        else:
            return self._of_sums(self._sums(terms, elements), elements)
        return self._quantized(self._as_stored(real), elements.channel)[0]

    def _of_accumulators(self, windows: Windows) -> Any:
        if self.is_max:
            real = self._as_stored(self._dequantized(windows.total, windows.channel)[0])
        else:
            scale, zero_point = of_channel(self.quant, windows.channel)
            sums = f32((windows.total - windows.cells * zero_point) * scale)
            real = _divided(sums, self._pool_of(windows.channel), windows.divisor)
        return self._quantized(real, windows.channel)[0]

    def _bounds(self, windows: Windows) -> tuple[Any, Any]:
        """The least and the greatest output for each accumulator, or NaN if it may be any."""
        low, high = self._real_bounds(windows)
        least = np.min(self._quantized(low, windows.channel), axis=0)
        most = np.max(self._quantized(high, windows.channel), axis=0)
        is_bounded = np.isfinite(high - low) & (least <= most)  # a conversion may wrap
        return np.where(is_bounded, least, np.nan), np.where(is_bounded, most, np.nan)

    def _real_bounds(self, windows: Windows) -> tuple[Any, Any]:
        """Bound the float result. Every step after the sum keeps order."""
        pool = self._pool_of(windows.channel)
        if self.is_max:
            reals = self._dequantized(windows.total, windows.channel)
            low, high = np.min(reals, axis=0), np.max(reals, axis=0)
        else:
            low, high = (_divided(end, pool, windows.divisor) for end in self._sum_bounds(windows))
        if self.pool.precision == "float32":
            return low, high
        # Each element, the result and its quotient by the scale may be rounded to float16.
        sizes = self.largest_value(windows.channel) + 2 * np.maximum(abs(low), abs(high))
        error = sizes * _HALF_ROUNDOFF + 2 * _HALF_UNDERFLOW
        return f32(low - error), f32(high + error)

    def _sum_bounds(self, windows: Windows) -> tuple[Any, Any]:
        pool = self._pool_of(windows.channel)
        scale, zero_point = of_channel(self.quant, windows.channel)
        if "int32" in (self.dtype, self.out_dtype):  # float32 does not hold every value
            return np.full(len(windows.total), -np.inf), np.full(len(windows.total), np.inf)
        extra = self._extra_roundings(pool, windows, scale)
        low, high = sum_bounds(self.dtype, scale, zero_point, windows, extra)
        if _DEQUANTIZERS["scale-first"] not in _functions(pool.dequantize, _DEQUANTIZERS):
            return low, high
        # Each of its two products is rounded, and so is the bound here.
        largest = max(map(abs, value_range(self.dtype))) + abs(zero_point)
        error = f32(4 * ROUNDOFF * windows.cells * largest * scale)
        return low - error, high + error

    def _extra_roundings(self, pool: FloatPool, windows: Windows, scale: float) -> int:
        """How often a term is rounded, beyond one sum and one scaling."""
        if pool.steps:
            factors = (each for step in pool.steps for each in (step.divide_by, step.multiply_by))
            adds_once = sum(bool(step.axes) for step in pool.steps) == 1
            is_exact = adds_once or all(map(is_power_of_two, factors))
            return 0 if is_exact else _ROUNDINGS_PER_STEP * len(pool.steps)
        if is_power_of_two(windows.divisor) and scale > _LEAST_SAFE_SCALE:
            return 0
        if pool.divide == "weigh-fused" and windows.cells >= math.prod(self.kernel):
            return 2  # the first term once more, and the bound before it is weighted
        rank = len(self.kernel)
        return 2 * rank if pool.divide == "by-axis" and rank > 1 else 0


@dataclass(frozen=True)
class _ByValue:
    """An element formula's function that equals another with the same parameters."""

    sized: FloatPoolOnLayer

    def __call__(self, elements: Cells) -> Any:
        return self.sized._of_elements(elements)


def _functions(chosen: Conversions, known: dict[str, Conversion]) -> list[Conversion]:
    ways = chosen if isinstance(chosen, tuple) else (chosen,)
    return [way if callable(way) else known[as_name(way, known, "a conversion")] for way in ways]


def _has_one_way(pool: FloatPool) -> bool:
    """Whether nothing is open but, perhaps, the order of addition."""
    has_choice = any(isinstance(w, tuple) and len(w) > 1 for w in (pool.dequantize, pool.quantize))
    return pool.is_exact and not has_choice


def _added(terms: Any, order: Order) -> Any:
    """The sum of each window. For an unknown order, the likeliest one."""
    if callable(order):
        return order(_rows(terms))
    return _ORDERS[as_name(order or "row-major", _ORDERS, "add")](terms)


def _added_along(terms: Any, step: FloatStep) -> Any:
    """The step's sums, with a size of 1 left on its axes."""
    if not step.axes:
        return terms
    axes = [1 + axis for axis in step.axes]
    moved = np.moveaxis(terms, axes, range(-len(axes), 0))
    kept, summed = moved.shape[: -len(axes)], moved.shape[-len(axes) :]
    sums = _added(moved.reshape(math.prod(kept), *summed), step.add)
    return np.expand_dims(sums.reshape(kept), axes)


def _scaled(sums: Any, step: FloatStep) -> Any:
    return sums / f32(step.divide_by) * f32(step.multiply_by)


def _divided(sums: Any, pool: FloatPool, divisor: int) -> Any:
    """A whole window's sum, scaled as the pool or all its steps scale it."""
    for step in pool.steps:
        sums = _scaled(sums, step)
    if pool.steps:
        return sums
    return sums / f32(divisor) if pool.divide in ("divide", "by-axis") else sums * _weight(divisor)


def _weight(divisor: int) -> Any:
    return reciprocal(divisor) if divisor > 0 else f32(0)


Arithmetic = PlannedArithmetic | FloatPool
