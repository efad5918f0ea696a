"""The kernels that a pool gets inside a graph, beyond those that it has on its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from qpool._core.arithmetic import UnorderedSum
from qpool._core.tensor import QuantParams, TensorInfo, scales_of, zero_points_of
from qpool.runtimes import (
    Arithmetic,
    Axis,
    CellFormula,
    Cells,
    Exact,
    Formula,
    KernelPath,
    Layer,
    OrderedSum,
    Problem,
    Problems,
    Runtime,
    Windows,
    checks,
    defects,
)
from qpool.runtimes._builtin.float_average import (
    by_total_if_possible,
    can_overflow_float32,
    dequantized,
    extreme_scales,
)
from qpool.runtimes._builtin.onnxruntime.operators import OnnxOperator, cropping_refusals
from qpool.runtimes.rounding import f32, float_sum_range, sum_in_order, ties_even

Adder = Callable[[Any], Any]  # sums each row of float32 terms
_INT8_TO_UINT8 = 128
_HALF_ROUNDOFF = 2.0**-11 * 1.01  # with a margin for the float32 steps in between
_HALF_UNDERFLOW = 2.0**-25


class QuantizedPath(KernelPath):
    """A path whose result goes through a QuantizeLinear, as a clamp's bounds then do."""

    def stored_bound(self, bound: float, scale: float, zero_point: int) -> float:
        with np.errstate(over="ignore"):
            return float(ties_even(f32(bound) / f32(scale))) + zero_point


@dataclass(frozen=True)
class FloatSteps:
    """How the float operators between DequantizeLinear and QuantizeLinear round."""

    add: Adder | None = None  # None if the order is not known
    extra_roundings: int = 0  # of each term, beyond those of one sum and one division
    is_half: bool = False  # whether the tensors between the operators are float16
    has_factor: bool = False  # whether the sum is multiplied by the divisor's reciprocal
    # For a mean in several steps, the window's axes that each of them averages.
    axes_by_step: tuple[tuple[int, ...], ...] = ()
    knows_all_but_order: bool = False  # whether `result` is right wherever order cannot matter

    def result(self, terms: Any, cells: Cells) -> Any:
        """The float result for each row of terms."""
        if not self.axes_by_step:
            return self.divided((self.add or sum_in_order)(terms), cells.divisor)
        means = terms.reshape(len(terms), *cells.shape)
        for axes in self.axes_by_step:
            count = math.prod(means.shape[axis + 1] for axis in axes)
            means = means.sum(tuple(axis + 1 for axis in axes), keepdims=True) / f32(count)
        return means.reshape(len(terms))

    def divided(self, sums: Any, divisor: int) -> Any:
        return sums * f32(1 / divisor) if self.has_factor else sums / f32(divisor)


class FloatIsland(QuantizedPath, OnnxOperator):
    """DequantizeLinear, the float operators and QuantizeLinear, left apart."""

    def __init__(self, runtime: Runtime, layer: Layer, steps: FloatSteps) -> None:
        super().__init__(runtime, layer)
        self.steps = steps

    def refusals(self) -> Problems:
        yield from super().refusals()
        yield from cropping_refusals(self.layer)

    def defects(self) -> Problems:
        layer = self.layer
        if layer.op == "l2":
            yield defects.not_modelled(self.runtime, "a quantized l2")
        elif any(map(self._can_overflow, self._channels)):
            yield extreme_scales(self.runtime, layer)
        elif any(map(self._is_maximum_in_doubt, range(len(self._channels)))):
            yield defects.not_modelled(self.runtime, "a max with float16 scales")

    def arithmetic(self) -> Arithmetic:
        layer, steps = self.layer, self.steps
        if layer.op == "l2":
            return Exact(layer.src.quant, layer.dst.quant)
        by_cells = self.of_cells()
        if layer.op == "max":
            return Formula(self._maximum, by_cells.bands)
        by_totals = by_total_if_possible(self, by_cells)
        if isinstance(by_totals, Formula):
            return by_totals
        # OrderedSum adds the output's zero point before it rounds, and QuantizeLinear after.
        is_row_major = by_cells.is_exact and steps.add is sum_in_order
        if is_row_major and not by_cells.bands and layer.out_zero_point == 0:
            return OrderedSum(layer.scale, layer.zero_point, layer.out_scale)
        return by_cells

    def of_cells(self) -> CellFormula:
        """The result as a function of the cells, with its bounds."""
        bands = tuple(range(1, len(self._channels)))
        is_exact = self.steps.add is not None and not self.steps.is_half
        if is_exact or not self.steps.knows_all_but_order:
            return CellFormula(self._output, bands, self._bounds, is_exact)
        return UnorderedSum(
            self._output,
            bands,
            self._bounds,
            is_exact=False,
            zero_points=tuple(each.zero_point for each in self._channels),
            is_certain=self._has_one_order,
        )

    def _has_one_order(self, cells: Cells) -> Any:
        """Adding 0 rounds nothing, and two terms have one sum."""
        is_term = cells.values != self._layer_of(cells.channel).zero_point
        return np.count_nonzero(is_term, axis=1) <= 2

    @cached_property
    def _channels(self) -> list[Layer]:
        """The layer with each channel's quantization for all, or just the layer."""
        layer = self.layer
        if all(len(scales_of(tensor.quant)) == 1 for tensor in (layer.src, layer.dst)):
            return [layer]
        return [
            replace(layer, src=_of_channel(layer.src, at), dst=_of_channel(layer.dst, at))
            for at in range(layer.channels)
        ]

    def _layer_of(self, channel: int) -> Layer:
        return self._channels[channel if len(self._channels) > 1 else 0]

    def _can_overflow(self, layer: Layer) -> bool:
        if self.steps.is_half:
            return _largest_value(layer) >= float(np.finfo(np.float16).max)
        return can_overflow_float32(layer)

    def _maximum(self, windows: Windows) -> Any:
        layer = self._layer_of(windows.channel)
        return _quantized(layer, self._as_stored(dequantized(layer, windows.total)))

    def _is_maximum_in_doubt(self, channel: int) -> bool:
        """Whether rounding to float16, in one place or another, can change some maximum."""
        if self.layer.op != "max" or not self.steps.is_half:
            return False
        stored, output = np.iinfo(self.layer.dtype), np.iinfo(self.layer.dst.dtype)
        ends = self._bounds(Windows(np.arange(stored.min, stored.max + 1), 1, 1, channel))
        low, high = np.clip(ends, output.min, output.max)
        return not np.array_equal(low, high)

    def _output(self, cells: Cells) -> Any:
        layer = self._layer_of(cells.channel)
        terms = self._as_stored(dequantized(layer, cells.values))
        return _quantized(layer, self._as_stored(self.steps.result(terms, cells)))

    def _as_stored(self, real: Any) -> Any:
        return f32(real.astype(np.float16)) if self.steps.is_half else real

    def _bounds(self, windows: Windows) -> tuple[Any, Any]:
        layer = self._layer_of(windows.channel)
        if layer.op == "max":
            low = high = dequantized(layer, windows.total)
        else:
            sums = float_sum_range(layer, windows, extra_roundings=self.steps.extra_roundings)
            low, high = (self.steps.divided(each, windows.divisor) for each in sums)
        if self.steps.is_half:
            # Each cell, the result and its quotient by the scale may be rounded to float16.
            sizes = _largest_value(layer) + 2 * np.maximum(abs(low), abs(high))
            error = sizes * _HALF_ROUNDOFF + 2 * _HALF_UNDERFLOW
            low, high = f32(low - error), f32(high + error)
        return _quantized(layer, low), _quantized(layer, high)


def _quantized(layer: Layer, real: Any) -> Any:
    return ties_even(real / f32(layer.out_scale)) + layer.out_zero_point


def _largest_value(layer: Layer) -> float:
    """The largest magnitude that an input cell can stand for."""
    limits = np.iinfo(layer.dtype)
    return max(limits.max - layer.zero_point, layer.zero_point - limits.min) * layer.scale


def _of_channel(tensor: TensorInfo, channel: int) -> TensorInfo:
    scales, zero_points = scales_of(tensor.quant), zero_points_of(tensor.quant)
    at = channel if len(scales) > 1 else 0
    quant = QuantParams(scales[at], zero_points[at])
    return TensorInfo(tensor.shape, tensor.dtype, tensor.layout, quant)


class Fused(QuantizedPath):
    """An integer kernel. With `is_unsigned`, it gets each int8 end as uint8, 128 higher."""

    def __init__(
        self,
        runtime: Runtime,
        layer: Layer,
        choose: Callable[[Layer], KernelPath],
        is_unsigned: bool,
    ) -> None:
        super().__init__(runtime, layer)
        seen = layer
        if is_unsigned:
            seen = replace(layer, src=_as_uint8(layer.src), dst=_as_uint8(layer.dst))
        self._kernel = choose(seen)
        self._input_shift = seen.zero_point - layer.zero_point
        self._output_shift = seen.out_zero_point - layer.out_zero_point

    def refusals(self) -> Problems:
        return self._kernel.refusals()

    def defects(self) -> Problems:
        return self._kernel.defects()

    def divisors(self, axis: Axis) -> Any:
        return self._kernel.divisors(axis)

    def arithmetic(self) -> Arithmetic:
        own = self._kernel.arithmetic()
        if isinstance(own, Exact):  # a maximum, which no shift of both ends changes
            return own
        if isinstance(own, Formula):
            return Formula(lambda windows: own.function(self._seen(windows)) - self._output_shift)
        if not (self._input_shift or self._output_shift):
            return own
        return by_total_if_possible(self, self.of_cells())

    def of_cells(self) -> CellFormula:
        """The average as a function of its cells, with its bounds."""
        own = self._kernel.arithmetic()
        if isinstance(own, OrderedSum):
            own = _ordered_sum_of_cells(self._kernel.layer)
        elif isinstance(own, Formula):
            own = _formula_of_cells(own)
        assert isinstance(own, CellFormula)
        assert own.bounds
        function, own_bounds = own.function, own.bounds

        def output(cells: Cells) -> Any:
            shifted = replace(cells, values=cells.values.astype(np.int64) + self._input_shift)
            return function(shifted) - self._output_shift

        def bounds(windows: Windows) -> tuple[Any, Any]:
            low, high = own_bounds(self._seen(windows))
            return low - self._output_shift, high - self._output_shift

        return CellFormula(output, bounds=bounds)

    def _seen(self, windows: Windows) -> Windows:
        return replace(windows, total=windows.total + windows.cells * self._input_shift)


def _as_uint8(tensor: TensorInfo) -> TensorInfo:
    if tensor.dtype != "int8":
        return tensor
    zero_point = zero_points_of(tensor.quant)[0] + _INT8_TO_UINT8
    quant = QuantParams(scales_of(tensor.quant)[0], zero_point)
    return TensorInfo(tensor.shape, "uint8", tensor.layout, quant)


def _ordered_sum_of_cells(layer: Layer) -> CellFormula:
    """QLinearAveragePool, which adds the output's zero point before it rounds."""

    def rounded(sums: Any, divisor: int) -> Any:
        return ties_even(sums / f32(divisor) / f32(layer.out_scale) + f32(layer.out_zero_point))

    def output(cells: Cells) -> Any:
        return rounded(sum_in_order(dequantized(layer, cells.values)), cells.divisor)

    def bounds(windows: Windows) -> tuple[Any, Any]:
        low, high = float_sum_range(layer, windows)
        return rounded(low, windows.divisor), rounded(high, windows.divisor)

    return CellFormula(output, bounds=bounds)


def _formula_of_cells(formula: Formula) -> CellFormula:
    def output(cells: Cells) -> Any:
        totals, count = cells.values.sum(axis=1), cells.values.shape[1]
        return formula.function(Windows(totals, count, cells.divisor, cells.channel))

    return CellFormula(output, bounds=lambda windows: (formula.function(windows),) * 2)


class OneOfSeveral(QuantizedPath):
    """One of several paths, when it is not known which. It claims only what holds for them all."""

    def __init__(self, paths: Sequence[Fused | FloatIsland]) -> None:
        super().__init__(paths[0].runtime, paths[0].layer)
        self._paths = paths

    def refusals(self) -> Problems:
        refusals = [list(path.refusals()) for path in self._paths]
        return refusals[0] if all(refusals) else ()

    def defects(self) -> Problems:
        if self._differ_beyond_rounding():
            what = "a pool that it may fuse or leave in float, with more than rounding at stake"
            yield unmodelled(self.runtime, what)
            return
        for path in self._paths:
            yield from path.defects()

    def divisors(self, axis: Axis) -> Any:
        return self._paths[0].divisors(axis)

    def arithmetic(self) -> Arithmetic:
        if self.layer.op == "max" or self._differ_beyond_rounding():
            return self._paths[0].arithmetic()
        formulas = [path.of_cells() for path in self._paths]

        def bounds(windows: Windows) -> tuple[Any, Any]:
            lows, highs = zip(
                *(each.bounds(windows) for each in formulas if each.bounds), strict=True
            )
            return np.min(lows, axis=0), np.max(highs, axis=0)

        either = CellFormula(formulas[0].function, bounds=bounds, is_exact=False)
        return by_total_if_possible(self, either)

    def _differ_beyond_rounding(self) -> bool:
        if any(list(path.refusals()) for path in self._paths):
            return True
        return self.layer.op == "avg" and any(
            np.any(path.divisors(axis) != self.divisors(axis))
            for path in self._paths
            for axis in self.layer.axes
        )


class Reduction(KernelPath):
    """A Reduce operator on a tensor as it is stored, with no scales."""

    def __init__(self, runtime: Runtime, layer: Layer, dtypes: Sequence[str]) -> None:
        super().__init__(runtime, layer)
        self._dtypes = dtypes

    def refusals(self) -> Problems:
        kind = f"in {self.runtime.name}, a Reduce operator's {self.layer.config.op}"
        return checks.dtype_among(self.layer, self._dtypes, kind)

    def arithmetic(self) -> Arithmetic:
        if self.layer.op != "avg":
            return Exact()
        return Formula(_mean_toward_zero)


def _mean_toward_zero(windows: Windows) -> Any:
    return np.sign(windows.total) * (abs(windows.total) // windows.divisor)


def unmodelled(runtime: Runtime, what: str) -> Problem:
    """The warning that keeps every verdict on a node unknown."""
    return defects.warning(
        "not-modelled",
        f"qpool does not model how {runtime.name} runs {what}",
        "Run the model itself to see its bytes.",
        imitated=False,
    )
