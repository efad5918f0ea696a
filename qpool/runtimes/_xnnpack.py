"""LiteRT 2.4 as it runs by default: the XNNPACK delegate, and the builtin kernels for the rest."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qpool._descriptions.geometry import Axis, Ints, last_start
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Arithmetic, Formula, Windows
from qpool.runtimes import _defects, _rules
from qpool.runtimes._features import lacked
from qpool.runtimes._numbers import f32, inverse, ties_even
from qpool.runtimes._rules import Problems
from qpool.runtimes._tflite import TfLite


class XnnPack(TfLite):
    name = "tflite-xnnpack"
    version = "LiteRT 2.4.1, default XNNPACK delegate"

    def _delegates(self, layer: Layer) -> bool:
        is_quantized = layer.dtype.itemsize == 1 and layer.src.quant is not None
        if layer.config.op == "mean":
            return is_quantized or layer.dtype in ("float16", "float32")
        if layer.op == "max":
            takes_dtype = is_quantized or layer.dtype == "float32"
        else:
            takes_dtype = layer.op == "avg" and layer.dtype in ("float16", "float32")
        if layer.is_global:
            return takes_dtype and 0 not in layer.kernel
        return takes_dtype and all(1 <= axis.stride <= axis.kernel for axis in layer.axes)

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        if self._delegates(layer) and layer.config.padding != "same":
            return replace(axis, count=max(axis.room, 0) // axis.stride + 1)
        return super().shape(layer, axis)

    def _dtypes(self, layer: Layer) -> tuple[str, ...]:
        has_float16 = layer.op == "avg" and self._delegates(layer)
        return (*super()._dtypes(layer), *["float16"] * has_float16)

    def refusals(self, layer: Layer) -> Problems:
        yield from super().refusals(layer)
        if self._delegates(layer) and layer.config.op != "mean" and not _is_clamp(layer):
            yield from _rules.input_not_empty(layer)
            yield from lacked(self, layer, "requantization", of="a max")

    def defects(self, layer: Layer) -> Problems:
        yield from super().defects(layer)
        yield from _defects.counted_overhang(self, layer)
        rows = layer.axes[0]
        is_exposed = layer.op == "avg" and self._delegates(layer) and layer.config.padding == "same"
        is_tall = rows.kernel > rows.size and last_start(rows) > 0
        if is_exposed and is_tall and rows.count % 2 and rows.before % rows.stride:
            what = f"a 'same' average of {rows.kernel} rows over only {rows.size}"
            yield _defects.garbage(self, what, "Use a kernel no taller than the input.")

    def divisors(self, layer: Layer, axis: Axis) -> Ints:
        if self._delegates(layer) and layer.config.padding != "same":
            return _rules.whole_kernel(axis)
        return axis.cells

    def arithmetic(self, layer: Layer) -> Arithmetic:
        if self._delegates(layer) and layer.config.op == "mean":
            return Formula(partial(_mean, layer))
        if self._delegates(layer) and layer.requantizes:
            return Formula(partial(_converted, layer))
        return super().arithmetic(layer)

    def _clamp(self, layer: Layer, bound: float, scale: float, zero_point: int) -> float:
        if not self._delegates(layer):
            return super()._clamp(layer, bound, scale, zero_point)
        with np.errstate(over="ignore"):
            return float(ties_even(f32(bound) / f32(scale) + f32(zero_point)))


def _is_clamp(layer: Layer) -> bool:
    """A window of one cell is handed over as its activation alone."""
    return layer.kernel == (1, 1) and layer.config.activation is not None


def _mean(layer: Layer, w: Windows) -> Any:
    ratio = f32(layer.scale) / f32(layer.out_scale) * inverse(w.divisor)
    offset = f32(layer.out_zero_point) - f32(w.cells * layer.zero_point) * ratio
    return ties_even(f32(w.total) * ratio + offset)


def _converted(layer: Layer, w: Windows) -> Any:
    real = f32(w.total - layer.zero_point) * f32(layer.scale)
    return ties_even(real * inverse(layer.out_scale) + f32(layer.out_zero_point))
