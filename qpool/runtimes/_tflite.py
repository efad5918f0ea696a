"""LiteRT (TensorFlow Lite) 2.4: the builtin kernels, on one thread, with no delegate."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from qpool._descriptions.config import ACTIVATIONS, activation_bounds
from qpool._descriptions.geometry import Axis, pad_as_named, trunc_div
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Arithmetic, Exact, Formula, Windows
from qpool._descriptions.status import Problem, warning
from qpool.runtimes import _defects, _rules, _tflite_mean
from qpool.runtimes._features import cannot_express, lacked
from qpool.runtimes._numbers import f32, ties_away
from qpool.runtimes._rules import Problems
from qpool.runtimes._runtime import Runtime


class TfLite(Runtime):
    name = "tflite"
    version = "LiteRT 2.4.1, builtin kernels"
    processor = "x86-64"
    ops = ("max", "avg", "rms")
    layouts = ("NHWC",)
    lacks = (
        *("explicit padding", "same_lower padding", "dilation", "ceil_mode", "count_include_pad"),
        *("indices", "per-channel quantization"),
    )
    checks_quantization = False
    mean_kernel = "own"

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        """A size that makes no sense becomes 0, and the width's takes the height with it."""
        placed = _place(layer, axis)
        checked = (placed, _place(layer, layer.axes[-1]))
        return (
            replace(placed, count=0)
            if any(a.kernel < 1 or a.count < 0 for a in checked)
            else placed
        )

    def refusals(self, layer: Layer) -> Problems:
        if layer.config.op == "mean":
            yield from _tflite_mean.refusals(self, layer, self._dtypes(layer))
            return
        yield from _rules.dtype_among(layer, self._dtypes(layer), f"{self.name}'s {layer.op}")
        yield from lacked(self, layer, "dtype conversion")
        yield from _rules.at_least_one(layer, "stride")
        if layer.is_global and 0 in layer.kernel:  # its stride is the plane's size
            yield from _rules.input_not_empty(layer)
        if layer.config.activation and activation_bounds(layer.config) not in ACTIVATIONS.values():
            hint = f"Use {_rules.listed(ACTIVATIONS)}, or clamp in a step of its own."
            yield cannot_express(self, f"the activation {layer.config.activation}", hint)
        if _clamps_without_scale(layer) and layer.dtype == "uint8" and layer.op == "avg":
            yield _no_scale(self, layer)

    def _dtypes(self, layer: Layer) -> tuple[str, ...]:
        if layer.op == "rms":
            return ("float32",)
        return ("uint8", "int8", "int16", *["int32"] * (layer.config.op == "mean"), "float32")

    def defects(self, layer: Layer) -> Problems:
        if layer.config.op == "mean":
            yield from _tflite_mean.defects(self, layer, self._delegates(layer))
            return
        yield from _defects.as_warnings(_rules.at_least_one(layer, "kernel"))
        yield from _defects.empty_output(layer)
        if _clamps_without_scale(layer) and _defects.has_outputs(layer):
            yield _no_scale(self, layer)
        if layer.requantizes and not self._delegates(layer):
            yield warning(
                "quant-ignored",
                f"{self.name} pools the stored integers and labels them {layer.dst.quant}, without "
                f"converting them from {layer.src.quant}",
                "Give the output the input's scale and zero point, and requantize afterwards."
                + " Or use MEAN, which takes a scale." * (layer.op == "avg" and layer.is_global),
            )

    def arithmetic(self, layer: Layer) -> Arithmetic:
        if layer.config.op == "mean":
            return _tflite_mean.arithmetic(layer)
        return Formula(_average) if layer.op == "avg" else Exact()

    def _clamp(self, layer: Layer, bound: float, scale: float, zero_point: int) -> float:
        with np.errstate(over="ignore"):
            return float(zero_point + ties_away(f32(bound) / f32(scale)))

    def _delegates(self, layer: Layer) -> bool:
        return False


def _place(layer: Layer, axis: Axis) -> Axis:
    if not axis.stride:
        return axis
    axis = pad_as_named(axis, layer.config.padding)
    reach = axis.size - 1 if layer.config.padding == "same" else axis.room
    return replace(axis, count=trunc_div(reach + axis.stride, axis.stride))


def _average(w: Windows) -> Any:
    """Ties go away from a stored 0, whatever the zero point."""
    return np.sign(w.total) * ((np.abs(w.total) + w.divisor // 2) // max(w.divisor, 1))


def _clamps_without_scale(layer: Layer) -> bool:
    return bool(layer.config.activation) and not layer.is_float and not layer.dst.quant


def _no_scale(runtime: Runtime, layer: Layer) -> Problem:
    return Problem(
        "quant-missing",
        f"{runtime.name} needs a scale to apply {layer.config.activation} to {layer.dtype}",
        "Give the tensors quantization parameters, such as QuantParams(1, 0).",
    )
