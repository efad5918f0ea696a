"""The arithmetic of a float32 pool between DEQUANTIZE and QUANTIZE, as measured on x86-64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qpool._core.tensor import value_range
from qpool._homes.tflite.named import has_xnnpack, is_micro
from qpool._homes.tflite.operators import Operation
from qpool.models._tflite.steps import FACTORS
from qpool.runtimes import Arithmetic, CellFormula, Cells, Formula, Layer, Runtime, Windows
from qpool.runtimes.rounding import (
    f32,
    float_sum_range,
    reciprocal,
    sum_in_order,
    ties_away,
    ties_even,
)

Conversion = Callable[[Layer, Any], Any]

# The builtin conversions take a flat tensor in vectors of this many, and the rest one by one.
_LANES = 8
_XNNPACK_TAPS = 9  # its average adds this many cells in one pass
_ROUNDOFF = 2.0**-24
_ROUNDINGS_PER_STEP = 3  # its scaling, the same scaling of the bound, and one to spare


class Island:
    """What one runtime makes of the island. A conversion may be one of two, by a cell's place."""

    def __init__(
        self, runtime: Runtime, operations: list[Operation], layer: Layer, *, batch_is_fixed: bool
    ) -> None:
        self._runtime, self._operations, self._layer = runtime, operations, layer
        self._batch_is_fixed = batch_is_fixed
        self._windows = math.prod(axis.count for axis in layer.axes)
        self._bands: tuple[int, ...] = (0,)
        tail = layer.channels % _LANES
        if tail and layer.channels > tail:
            self._bands = (0, layer.channels - tail)

    def arithmetic(self) -> Arithmetic:
        if self._layer.op == "max":
            return Formula(lambda w: self._maxima(w.total, w.channel)[0], self._bands[1:])
        has_one_way = all(
            len(self._dequantizers(channel)) == len(self._quantizers(channel)) == 1
            for channel in self._bands
        )
        knows_sums = all(map(self._order_is_known, self._operations)) or self._sums_are_exact()
        is_exact = has_one_way and knows_sums
        return CellFormula(self._sums, self._bands[1:], self._bounds, is_exact=is_exact)

    def is_known(self) -> bool:
        """False for a max whose bytes depend on a cell's place. A sum has its bounds for that."""
        if self._layer.op != "max":
            return True
        results = (self._maxima(self._every_input(), channel) for channel in self._bands)
        return all(np.array_equal(ways[0], way) for ways in results for way in ways)

    def _adds_in_steps(self) -> bool:
        return len([each for each in self._operations if each.reduced_axes]) > 1

    def _sums_are_exact(self) -> bool:
        """Whether no order of addition rounds, as with a scale that is a power of two."""
        cells = self._layer.kernel_cells
        one_step = Windows(np.array([cells * self._layer.zero_point + 1]), cells, cells, 0)
        low, high = float_sum_range(self._layer, one_step)
        return np.array_equal(low, high) and not self._adds_in_steps()

    def _every_input(self) -> Any:
        low, high = value_range(self._layer.dtype)
        return np.arange(low, high + 1)

    def _dequantizers(self, channel: int) -> list[Conversion]:
        layer = self._layer
        if is_micro(self._runtime) or has_xnnpack(self._runtime):
            return [_centre_and_scale]
        inputs = self._every_input()
        if np.array_equal(_centre_and_scale(layer, inputs), _scale_and_centre(layer, inputs)):
            return [_centre_and_scale]
        if layer.dtype.itemsize > 1:  # with a zero point, which int16 should not have
            return [_centre_and_scale, _scale_and_centre]
        # With a pad step, the layer no longer tells how long the dequantized tensor is.
        window = self._operations[0].step.window
        is_after_pad_step = window is not None and layer.config.padding == 0
        pixels = None if is_after_pad_step else layer.plane_cells
        return self._by_place(pixels, channel, _scale_and_centre, _centre_and_scale)

    def _quantizers(self, channel: int) -> list[Conversion]:
        if is_micro(self._runtime):
            return [_divide_in_float32]
        if has_xnnpack(self._runtime) and self._layer.dst.dtype.itemsize == 1:
            return [_multiply_by_reciprocal]
        return self._by_place(self._windows, channel, _multiply_by_reciprocal, _divide_in_float64)

    def _by_place(
        self, pixels: int | None, channel: int, in_vectors: Conversion, in_tail: Conversion
    ) -> list[Conversion]:
        """The conversions that a channel may get, in a tensor with so many pixels in an image."""
        layer = self._layer
        images = layer.batch if self._batch_is_fixed else 1
        if images * (pixels or 1) * layer.channels % _LANES == 0:
            return [in_vectors]
        if self._batch_is_fixed and pixels:
            if images * pixels * layer.channels < _LANES:
                return [in_tail]
            if images * pixels == 1:
                is_in_tail = channel >= layer.channels - layer.channels % _LANES
                return [in_tail] if is_in_tail else [in_vectors]
        return [in_vectors, in_tail]

    def _outputs(self, real: Any, channel: int) -> list[Any]:
        """The floats clamped and quantized, in each way that they may be."""
        layer = self._layer
        clamped = f32(np.clip(real, *layer.activation_bounds))
        limits = value_range(layer.dst.dtype)
        with np.errstate(all="ignore"):
            steps = [quantize(layer, clamped) for quantize in self._quantizers(channel)]
        return [np.clip(each + layer.out_zero_point, *limits) for each in steps]

    def _maxima(self, stored: Any, channel: int) -> list[Any]:
        reals = [dequantize(self._layer, stored) for dequantize in self._dequantizers(channel)]
        return [outputs for real in reals for outputs in self._outputs(real, channel)]

    def _sums(self, cells: Cells) -> Any:
        dequantize = self._dequantizers(cells.channel)[0]
        real = dequantize(self._layer, cells.values).reshape(-1, *cells.shape)
        for operation in self._operations:
            real = self._scaled(operation, self._added(operation, real), cells.divisor)
        return self._outputs(real.ravel(), cells.channel)[0]

    def _is_delegated(self, operation: Operation) -> bool:
        tiles_or_overlaps = all(axis.stride <= axis.kernel for axis in operation.layer.axes)
        return has_xnnpack(self._runtime) and (tiles_or_overlaps or not operation.step.window)

    def _order_is_known(self, operation: Operation) -> bool:
        step = operation.step
        if is_micro(self._runtime) or step.operator in FACTORS:
            return True
        if step.window:  # a padded window's cells take other places in XNNPACK's tree
            return not (self._is_delegated(operation) and self._layer.is_padded)
        sizes = dict(zip(step.layout, operation.input_shape, strict=True))
        longer_than_one = [letter for letter in step.layout if sizes[letter] > 1]
        reduces_rows = bool(longer_than_one) and longer_than_one[-1] in step.reduced
        is_in_one_run = step.reduced in step.layout
        is_builtin_sum = step.operator == "SUM" and not self._is_delegated(operation)
        return is_builtin_sum or (is_in_one_run and not reduces_rows)

    def _added(self, operation: Operation, real: Any) -> Any:
        """The sums of an operator. The axes that it reduces are left with a size of 1."""
        if operation.operator in FACTORS:
            return real
        if operation.step.window:
            if self._is_delegated(operation):
                return _sum_in_nines(real.transpose(0, 2, 1).reshape(len(real), -1))
            return sum_in_order(real.reshape(len(real), -1))
        axes = [1 + axis for axis in operation.reduced_axes]
        moved = np.moveaxis(real, axes, range(-len(axes), 0))
        terms = moved.reshape(*moved.shape[: -len(axes)], operation.cells)
        return np.expand_dims(sum_in_order(terms), axes)

    def _scaled(self, operation: Operation, sums: Any, window_divisor: int) -> Any:
        step = operation.step
        if step.operator == "SUM":
            return sums
        if step.operator == "MUL":
            return sums * f32(step.constant)
        if step.operator == "DIV":
            return sums / f32(step.constant)
        divisor = window_divisor if step.window else operation.cells
        return sums * reciprocal(divisor) if self._is_delegated(operation) else sums / f32(divisor)

    def _bounds(self, windows: Windows) -> tuple[Any, Any]:
        """The sum's bounds in any order, taken through the later steps, which all keep order."""
        layer, operations = self._layer, self._operations
        factors = [float(self._scaled(each, f32(1), windows.divisor)) for each in operations]
        scaling_is_exact = all(math.frexp(factor)[0] == 0.5 for factor in factors)
        rounds_between_sums = self._adds_in_steps() and not scaling_is_exact
        extra = _ROUNDINGS_PER_STEP * len(operations) if rounds_between_sums else 0
        low, high = float_sum_range(layer, windows, extra_roundings=extra)
        if _scale_and_centre in self._dequantizers(windows.channel):
            # Each of its two products is rounded, and so is the bound here.
            largest = max(map(abs, value_range(layer.dtype))) + abs(layer.zero_point)
            error = f32(4 * _ROUNDOFF * windows.cells * largest * layer.scale)
            low, high = low - error, high + error
        for operation in operations:
            low = self._scaled(operation, low, windows.divisor)
            high = self._scaled(operation, high, windows.divisor)
        lowest = np.min(self._outputs(low, windows.channel), axis=0)
        return lowest, np.max(self._outputs(high, windows.channel), axis=0)


def _centre_and_scale(layer: Layer, stored: Any) -> Any:
    return f32(stored - layer.zero_point) * f32(layer.scale)


def _scale_and_centre(layer: Layer, stored: Any) -> Any:
    return f32(stored) * f32(layer.scale) + f32(-layer.zero_point) * f32(layer.scale)


def _multiply_by_reciprocal(layer: Layer, real: Any) -> Any:
    return ties_even(real * reciprocal(layer.out_scale))


def _divide_in_float32(layer: Layer, real: Any) -> Any:
    return ties_away(real / f32(layer.out_scale))


def _divide_in_float64(layer: Layer, real: Any) -> Any:
    steps = real.astype(np.float64) / layer.out_scale
    return np.trunc(steps + np.copysign(0.5, steps))


def _sum_in_nines(terms: Any) -> Any:
    """XNNPACK's order: each nine cells in a fixed tree, and those sums one after another."""
    filled = np.pad(terms, [(0, 0), (0, -terms.shape[1] % _XNNPACK_TAPS)])
    tap = np.moveaxis(filled.reshape(len(terms), -1, _XNNPACK_TAPS), -1, 0)
    middle = (tap[2] + tap[3]) + (tap[4] + tap[5])
    ends = ((tap[0] + tap[1]) + tap[8]) + (tap[6] + tap[7])
    return sum_in_order(middle + ends)
