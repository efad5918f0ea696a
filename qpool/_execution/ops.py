"""The ops of a chain, each bound to its input and its runtime.

Every op can `run` on a tensor. For proofs it also follows one output's window: `apply` takes the
window's elements through it, and `push` the least and the greatest value of their accumulator.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qpool._core import ops
from qpool._core.arguments import Array
from qpool._core.arithmetic import CellFormula
from qpool._core.caching import cached_property
from qpool._core.errors import InputValueError, NotModelledError
from qpool._core.geometry import Axis
from qpool._core.layer import Layer, LayerSpec
from qpool._core.padding import Padding
from qpool._core.plan import Plan
from qpool._core.tensor import (
    TensorInfo,
    accumulators,
    channels_last,
    moved_to,
    value_range,
)
from qpool._dispatch.table import unfitted_kernel
from qpool._execution.layer import EstimatingLayer, PoolingLayer, UnfittedLayer, elements_read
from qpool._execution.output_rule import OutputRule, Range, channel_limits
from qpool._execution.planning import plan_for, stored_bounds
from qpool._execution.reviewing import Review
from qpool.runtimes import Runtime

_MOST_TABULATED = 2**22  # accumulators, of a reduction that is one of several
_SLACK = 1e-6  # of an LSB, for the float64 in which bounds are worked out


class Site(NamedTuple):
    """One output's window in one channel, as an op meets it."""

    shape: tuple[int, ...]  # the elements that are still apart, along each axis
    padded: tuple[tuple[int, int], ...]  # what a pad will add to them
    divisor: int
    is_whole: bool
    channel: int
    is_max: bool
    skipped: tuple[int, ...] = ()  # the taps before the pool's input, along each axis

    @property
    def cells(self) -> int:
        return math.prod(self.shape)


class Bounds(NamedTuple):
    """The least and the greatest accumulator of many windows. `low is high` if nothing is open."""

    low: Array
    high: Array
    site: Site


class BoundOp:
    """One op of `Deployment.ops`. By itself, it leaves every window as it is.

    Attributes
    ----------
    role : str
        "transpose", "pad", "reduce", "clamp", or a `Map`'s, such as "requantize".
    src, dst : TensorInfo
        Its input and its output.
    is_exact : bool
        False if only bounds on its results are known.
    """

    role: str
    src: TensorInfo
    dst: TensorInfo

    def __repr__(self) -> str:
        return f"<{self.role} to {self.dst}>"

    @property
    def is_exact(self) -> bool:
        return True

    def run(self, x: Array) -> Array:
        raise NotImplementedError

    def estimate(self, x: Array) -> Array:
        """As `run`, but with the likeliest result where that raises `NotModelledError`."""
        return self.run(x)

    def after(self, site: Site) -> Site:
        return site

    def push(self, bounds: Bounds) -> Bounds:
        return bounds

    def apply(self, values: Array, site: Site) -> Array:
        """Take windows, as [window, *position], through an exact op."""
        return values

    def key(self, site: Site) -> object:
        """Equal for the sites that this op treats alike."""
        return None

    def identity(self, site: Site) -> object:
        """Equal for ops, of any chain, that compute the same function at a site."""
        return self.key(site)


class TransposeOp(BoundOp):
    role = "transpose"

    def __init__(self, src: TensorInfo, layout: str) -> None:
        self.src, self.dst = src, moved_to(src, layout)

    def run(self, x: Array) -> Array:
        x, wanted = channels_last(x, self.src.layout), self.dst.layout
        if len(wanted) > x.ndim:
            x = np.expand_dims(x, 1)
        elif len(wanted) < x.ndim:
            x = x.squeeze(1)
        return np.moveaxis(x, -1, wanted.index("C"))


class PadOp(BoundOp):
    role = "pad"
    pool: ReduceOp  # set by the chain

    def __init__(self, src: TensorInfo, padding: Padding) -> None:
        self.src, self.padding = src, padding
        self.dst = replace(padding, src=src).dst

    def run(self, x: Array) -> Array:
        return self.padding.run(x)

    def after(self, site: Site) -> Site:
        shape = (size + sum(ends) for size, ends in zip(site.shape, site.padded, strict=True))
        return site._replace(shape=tuple(shape))

    def push(self, bounds: Bounds) -> Bounds:
        site, value = self.after(bounds.site), self._as_read(bounds.site.channel)
        if not (added := site.cells - bounds.site.cells):
            return bounds
        if site.is_max:
            return _mapped(bounds, site, lambda end: np.maximum(end, value))
        return _mapped(bounds, site, lambda end: end + added * value)

    def apply(self, values: Array, site: Site) -> Array:
        return np.pad(values, ((0, 0), *site.padded), constant_values=self._as_read(site.channel))

    def key(self, site: Site) -> object:
        return site.padded, self._as_read(site.channel)

    def _as_read(self, channel: int) -> int:
        """The value as the pool reads it, which may take uint8 for int8."""
        values = self.padding.stored_values
        if self.pool.src.dtype == values.dtype:
            values = values.astype(self.pool.plan.dtype)
        return int(values[channel % len(values)])


class ReduceOp(BoundOp):
    """A pool on its runtime. With `is_step`, it is one of several, and takes whole axes."""

    role = "reduce"

    def __init__(
        self, spec: LayerSpec, review: Review, is_step: bool, part_of: LayerSpec | None = None
    ) -> None:
        self.operator = part_of or spec  # one operator's kernel may run several reductions
        self.spec, self.review, self._is_step = spec, review, is_step
        self.src, self.dst = spec.src, review.dst
        self._rules: dict[Site, OutputRule] = {}
        self._tables: dict[object, _Table | None] = {}

    @property
    def layer(self) -> Layer:
        assert self.review.layer
        return self.review.layer

    @cached_property
    def plan(self) -> Plan:
        return plan_for(self.layer, self.review.runtime)

    @property
    def is_exact(self) -> bool:
        arithmetic = self.plan.arithmetic
        return not isinstance(arithmetic, CellFormula) or arithmetic.is_exact

    @cached_property
    def prepared(self) -> PoolingLayer:
        return self._pooling_layer(PoolingLayer)

    def run(self, x: Array) -> Array:
        return self._output_of(self.prepared, x)

    @cached_property
    def _estimating(self) -> PoolingLayer:
        return self._pooling_layer(EstimatingLayer)

    def estimate(self, x: Array) -> Array:
        return self._output_of(self._estimating, x)

    def estimate_once(self, x: Array) -> Array:
        """As `estimate`, but fits no fast kernel where that would take longer than pooling."""
        if self.plan.dtype.kind == "f" or self.plan.ordered:
            return self.estimate(x)  # nothing is fitted to those
        low, high = self.plan.sum_range(self.plan.max_elements)
        outputs = len(x) * math.prod(self.layer.output_shape()[1:])
        is_few = outputs < high - low  # fitting goes through every accumulator
        return self._output_of(
            self._pooling_layer(UnfittedLayer) if is_few else self._estimating, x
        )

    def run_at(self, image: Array, position: tuple[int, ...]) -> Array:
        """The output at one spatial position of one image, with a size of 1 on the spatial axes."""
        plan = self.plan
        if math.prod(axis.count for axis in plan.axes) > 1:
            plan = plan.of_one_output((0, *position)[-len(plan.axes) :])
        y = np.empty([plan.channels if at == "C" else 1 for at in self.dst.layout], self.dst.dtype)
        image = np.ascontiguousarray(image[elements_read(self.layer) or ...])
        # Fitting would take longer than one window does.
        unfitted_kernel(replace(plan, numbering=None)).run(image, y, None, 1)
        return y

    def rule(self, site: Site) -> OutputRule:
        if site not in self._rules:
            window = site.shape, site.divisor, site.is_whole
            if self._is_step:
                window = self.layer.kernel, self.plan.max_divisor, True
            self._rules[site] = OutputRule(self.plan, *window, site.channel, site.skipped)
        return self._rules[site]

    def after(self, site: Site) -> Site:
        if not self._is_step:
            return site._replace(shape=(1,) * len(site.shape))
        sizes = zip(site.shape, self.layer.kernel, strict=True)
        return site._replace(shape=tuple(size // max(taken, 1) for size, taken in sizes))

    def push(self, bounds: Bounds) -> Bounds:
        low, high, site = bounds
        rule, after = self.rule(site), self.after(site)
        if low is high and (after.cells == 1 or site.is_max):
            return Bounds(*rule.bounds(low), after)
        if table := self._table(site):
            return Bounds(*table.push(low, high, after), after)
        count = 1 if site.is_max else after.cells
        least, most = (np.full(len(low), count * end) for end in rule.limits)
        return Bounds(least, most, after)

    def apply(self, values: Array, site: Site) -> Array:
        return self.range_of(values, site)[0].reshape(len(values), *self.after(site).shape)

    def range_of(self, values: Array, site: Site) -> Range:
        """The outputs that windows allow, as [window, *position], in one flat array each."""
        rule = self.rule(site)
        if self._is_step:
            axes = [1 + axis for axis, size in enumerate(self.layer.kernel) if size > 1]
            values = np.moveaxis(values, axes, range(-len(axes), 0))
        return rule.of_windows(values.reshape(len(values) * self.after(site).cells, rule.cells))

    def key(self, site: Site) -> object:
        return self.rule(site).key

    def identity(self, site: Site) -> object:
        table = self._table(site) if self._is_step else None
        return (self.layer.kernel, table.content) if table else self.rule(site).identity

    def _table(self, site: Site) -> _Table | None:
        rule = self.rule(site)
        if rule.key not in self._tables:
            every = accumulators(self.plan.dtype, rule.cells, is_max=site.is_max)
            self._tables[rule.key] = None
            if len(every) < _MOST_TABULATED:
                self._tables[rule.key] = _Table(
                    every, *rule.bounds(np.arange(every.start, every.stop))
                )
        return self._tables[rule.key]

    def _output_of(self, pool: PoolingLayer, x: Array) -> Array:
        y: Array = pool(x)[0] if self.spec.return_indices else pool(x)
        return y

    def _pooling_layer(self, kind: type[PoolingLayer]) -> PoolingLayer:
        spec = self.spec
        options = spec.out_quant, spec.out_dtype, self.review.runtime, spec.return_indices
        names = "out_quant", "out_dtype", "runtime", "return_indices"
        return kind(spec.src, spec.config, **dict(zip(names, options, strict=True)))  # type: ignore[arg-type]


class ElementwiseOp(BoundOp):
    """An op whose rule may depend on the pool beside it."""

    pool: ReduceOp  # set by the chain

    @property
    def layer(self) -> Layer:
        """That pool's layer, with this op's dtypes and quantization."""
        layer = self.pool.layer
        src = TensorInfo(layer.src.shape, self.src.dtype, layer.src.layout, self.src.quant)
        dst = TensorInfo(layer.dst.shape, self.dst.dtype, layer.dst.layout, self.dst.quant)
        return replace(layer, src=src, dst=dst)


class MapOp(ElementwiseOp):
    """A function that is tried on every value that its input can have."""

    def __init__(self, src: TensorInfo, op: ops.Map, runtime: Runtime) -> None:
        self.role, self._name, self._function = (
            op.role,
            runtime.name,
            op.function or runtime.requantize,
        )
        self.src, self.dst = src, TensorInfo(src.shape, op.out_dtype, src.layout, op.out_quant)
        self._every = accumulators(src.dtype, 1, is_max=True)

    @cached_property
    def _stated(self) -> list[Any]:
        return self._results_for(np.arange(self._every.start, self._every.stop))

    @cached_property
    def _results(self) -> Array:
        """Every value's result, for each kernel that may run. An unknown one rounds either way."""
        if self._stated:
            return self._saturated(self._stated)
        layer, values = self.layer, np.arange(self._every.start, self._every.stop)
        # The product is exact in float64, and the quotient is whole only if the real one is.
        steps = (values - layer.zero_point) * layer.scale / layer.out_scale
        return self._saturated(
            [way(steps) + layer.out_zero_point for way in (np.rint, np.floor, np.ceil)]
        )

    @cached_property
    def _table(self) -> _Table:
        results = self._results.astype(np.int64)
        return _Table(self._every, results.min(axis=0), results.max(axis=0))

    @property
    def is_known(self) -> bool:
        return bool(self._stated)

    @property
    def is_exact(self) -> bool:
        return self._table.is_exact

    @property
    def depends_on_position(self) -> bool:
        """Whether an element's place in the tensor chooses among several kernels."""
        return self.is_known and not self.is_exact

    def run(self, x: Array) -> Array:
        if not (self.is_known or self.is_exact) and self._table.is_open(x):
            raise NotModelledError(f"the rounding of {self._name}'s {self.role} step is not known")
        return self.estimate(x)

    def estimate(self, x: Array) -> Array:
        """For an unknown function, the nearest integers."""
        if self.depends_on_position:
            return self._saturated(self._results_for(x.ravel())[0]).reshape(x.shape)
        # With the table turned so that a value is its own index, no wide copy of `x` is made.
        table = np.roll(self._results[0], self._every.start)
        if x.itemsize == table.itemsize == 1:  # several times as fast as indexing
            mapped = bytearray(x.tobytes()).translate(table.tobytes())
            return np.frombuffer(mapped, table.dtype).reshape(x.shape)
        return np.asarray(table[x])

    def push(self, bounds: Bounds) -> Bounds:
        if bounds.site.cells == 1 and self.pool.plan.out_dtype != self.pool.dst.dtype:
            # A pool that takes uint8 for int8 hands on the same bytes, with their own sign again.
            bounds = _mapped(
                bounds, bounds.site, lambda e: e.astype(self.src.dtype).astype(np.int64)
            )
        return Bounds(*self._table.push(*bounds), bounds.site)

    def apply(self, values: Array, site: Site) -> Array:
        return np.asarray(self._table.least.take(values - self._every.start))

    def identity(self, site: Site) -> object:
        return self._table.content

    def _results_for(self, values: Array) -> list[Any]:
        with np.errstate(all="ignore"):
            results = list(self._function(self.layer, values.astype(np.int64)))
        if any(np.shape(result) != values.shape for result in results):
            raise InputValueError(
                f"{self._name}'s {self.role} must return a list of arrays, each with the shape of "
                "its values"
            )
        return results

    def _saturated(self, results: Any) -> Array:
        low, high = value_range(self.dst.dtype)
        return np.asarray(np.minimum(np.fmax(results, low), high), self.dst.dtype)  # NaN to `low`


class ClampOp(ElementwiseOp):
    role = "clamp"

    def __init__(self, src: TensorInfo, op: ops.Clamp) -> None:
        self.src, self.dst, self._activation = src, src, op.activation

    @cached_property
    def bounds(self) -> Range | None:
        """As stored values, for each channel or for all. None if it clamps nothing."""
        config = replace(self.layer.config, activation=self._activation)  # type: ignore[arg-type]
        return stored_bounds(replace(self.layer, config=config), Runtime())

    def run(self, x: Array) -> Array:
        if self.bounds is None:
            return x
        axis, (low, high) = self.src.layout.index("C"), self.bounds
        clamped = np.clip(np.moveaxis(x, axis, -1), low.astype(x.dtype), high.astype(x.dtype))
        return np.moveaxis(clamped, -1, axis)

    def push(self, bounds: Bounds) -> Bounds:
        if self.bounds is None:
            return bounds
        limits = channel_limits(self.bounds, self.src.dtype, bounds.site.channel)
        return _mapped(bounds, bounds.site, lambda end: np.clip(end, *limits))

    def key(self, site: Site) -> object:
        return channel_limits(self.bounds, self.src.dtype, site.channel)


def _mapped(bounds: Bounds, site: Site, function: Callable[[Array], Array]) -> Bounds:
    low = function(bounds.low)
    return Bounds(low, low if bounds.low is bounds.high else function(bounds.high), site)


class _Table:
    """The least and the greatest result of a function, for every value in a range."""

    def __init__(self, values: range, least: Array, greatest: Array) -> None:
        self._values, self.least, self._greatest = values, least, greatest
        self.is_exact = np.array_equal(least, greatest)

    def is_open(self, x: Array) -> bool:
        """Whether some of these values have several results."""
        return bool(np.roll(self.least != self._greatest, self._values.start)[x].any())

    @cached_property
    def content(self) -> object:
        return self._values, self.least.tobytes(), self._greatest.tobytes()

    def push(self, low: Array, high: Array, site: Site) -> Range:
        """Bound the accumulator of a site's results, from that of its inputs."""
        return (
            self._hull(low, high)
            if site.is_max or site.cells == 1
            else self._sum(low, high, site.cells)
        )

    @cached_property
    def _envelope(self) -> Range:
        """A function need not keep order, so a range takes the extremes on each side of it."""
        least_from = np.minimum.accumulate(self.least[::-1])[::-1].copy()
        return least_from, np.maximum.accumulate(self._greatest)

    def _hull(self, low: Array, high: Array) -> Range:
        first = self._values.start
        least = self.least.take(low - first, mode="clip")
        if low is high and self.is_exact:
            return least, least
        greatest = self._greatest.take(high - first, mode="clip")
        if (is_range := low != high).any():
            least = np.where(is_range, self._envelope[0].take(low - first, mode="clip"), least)
            greatest = np.where(
                is_range, self._envelope[1].take(high - first, mode="clip"), greatest
            )
        return least, greatest

    @cached_property
    def _band(self) -> tuple[float, float, float]:
        """The slope of a line, and how far below and above it the results lie."""
        slope = (self.least[-1] - self.least[0]) / max(len(self._values) - 1, 1)
        line = slope * np.arange(self._values.start, self._values.stop)
        return slope, (self.least - line).min(), (self._greatest - line).max()

    def _sum(self, low: Array, high: Array, count: int) -> Range:
        slope, below, above = self._band
        if low is high and slope == 1 and below == above:  # a shift
            return (low + count * int(below),) * 2
        least = np.ceil(np.minimum(slope * low, slope * high) + count * below - _SLACK)
        most = np.floor(np.maximum(slope * low, slope * high) + count * above + _SLACK)
        return least.astype(np.int64), most.astype(np.int64)


def trimming(runtime: Runtime) -> Runtime:
    """A copy of a runtime whose input ends where the last window does, as after a slice."""

    def shape(layer: Layer, axis: Axis) -> Axis:
        placed = runtime.shape(layer, axis)
        end = placed.last_start + placed.span
        return replace(placed, size=end, after=0) if 0 < end < placed.size else placed

    trimmed = copy.copy(runtime)
    vars(trimmed).update(shape=shape)
    return trimmed
