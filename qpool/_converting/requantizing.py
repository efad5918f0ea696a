"""A requantize step after a pool, which is tried on every value that the pool can give."""

from __future__ import annotations

from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.layer import Layer, LayerSpec
from qpool._core.tensor import value_range
from qpool.runtimes import Runtime

_TABULATED_DTYPES = ("uint8", "int8", "uint16", "int16")


def can_requantize_afterwards(spec: LayerSpec) -> bool:
    """Whether a step can take the layer's output from the input's quantization to its own."""
    quant, out_quant = spec.src.quant, spec.out_quant
    if quant is None or out_quant is None or (quant.axis, out_quant.axis) != (None, None):
        return False
    dtypes = (spec.src.dtype.name, spec.result_dtype.name)
    changes = quant != out_quant or spec.src.dtype != spec.result_dtype
    return changes and all(dtype in _TABULATED_DTYPES for dtype in dtypes)


class RequantizeStep:
    """A runtime's step from a layer's input quantization to its output's."""

    def __init__(self, layer: Layer, runtime: Runtime) -> None:
        self._layer, self._runtime = layer, runtime
        self.dtype = layer.dtype
        low, high = value_range(layer.dtype)
        every_value = np.arange(low, high + 1)
        stated = self._stated_results(every_value)
        self.is_known = bool(stated)
        results = self._saturated(stated or _every_sound_rounding(layer, every_value))
        self._table = results[0]
        self._least, self._greatest = results.min(axis=0), results.max(axis=0)
        # A user's step need not keep order, so a range takes the extremes on each side of it.
        self._least_from = np.minimum.accumulate(self._least[::-1])[::-1].copy()
        self._greatest_up_to = np.maximum.accumulate(self._greatest)
        self.is_exact = np.array_equal(self._least, self._greatest)

    @property
    def depends_on_position(self) -> bool:
        """Whether an element's place in the tensor chooses among several kernels."""
        return self.is_known and not self.is_exact

    def run(self, y: Array) -> Array:
        """The result for a tensor in the runtime's layout. For an unknown step, the nearest."""
        if not self.depends_on_position:
            # With the table turned so that a value is its own index, no wide copy of `y` is made.
            lowest, _ = value_range(self.dtype)
            return np.asarray(np.roll(self._table, lowest)[y])
        results = self._stated_results(y.ravel())
        return self._saturated(results[0]).reshape(y.shape)

    def bounds(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The least and the greatest result for any value from `low` to `high`."""
        low, high = self._rows(low), self._rows(high)
        least, greatest = self._least.take(low), self._greatest.take(high)
        if (is_range := low != high).any():
            least = np.where(is_range, self._least_from.take(low), least)
            greatest = np.where(is_range, self._greatest_up_to.take(high), greatest)
        return least, greatest

    def _stated_results(self, values: Array) -> list[Any]:
        with np.errstate(all="ignore"):
            results = list(self._runtime.requantize(self._layer, values.astype(np.int64)))
        if any(np.shape(result) != values.shape for result in results):
            raise InputValueError(
                f"{self._runtime.name}'s requantize must return a list of arrays, each with the "
                "shape of its values"
            )
        return results

    def _saturated(self, results: Any) -> Array:
        dtype = self._layer.dst.dtype
        low, high = value_range(dtype)
        return np.asarray(np.minimum(np.fmax(results, low), high), dtype)  # a NaN goes to `low`

    def _rows(self, values: Array) -> Array:
        lowest, _ = value_range(self.dtype)
        return values.astype(np.int64) - lowest


def _every_sound_rounding(layer: Layer, values: Array) -> list[Array]:
    """The nearest integer to each real value, and then those on both sides of it."""
    # The product is exact in float64, and the quotient is whole only if the real one is.
    steps = (values - layer.zero_point) * layer.scale / layer.out_scale
    return [rounded(steps) + layer.out_zero_point for rounded in (np.rint, np.floor, np.ceil)]
