"""PyTorch 2 export quantization: dequantize, pool in float32, quantize."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qpool.models import PoolingNode
from qpool.runtimes import (
    Arithmetic,
    Clamp,
    Exact,
    FloatPool,
    Layer,
    Lowering,
    Problem,
    Problems,
    Reduce,
    Transpose,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, reciprocal, ties_even

from .adaptive import is_whole_plane
from .float_mean import as_plane_mean
from .kernels import AtenKernel, x86_cast
from .x86 import Torch

# Within these scales, 16 bits come back from float32 as they were: nothing overflows or underflows.
_LEAST_SAFE_SCALE, _MOST_SAFE_SCALE = 1e-30, 1e30
_FLOAT_LANES = 8


class TorchPt2e(Torch):
    name = "torch-pt2e"
    version = "PyTorch 2.13.0, quantized_decomposed operators"
    processor = "x86-64 with AVX2"
    prefers_channels_last = None
    mean_kernel = "own"
    lacks: Collection[str] = (
        *("asymmetric padding", "same padding", "same_lower padding"),
        "activation",
    )
    formats = ("pt2",)

    def lower(self, node: PoolingNode) -> Sequence[Lowering]:
        """Run the program's own operators, in the memory order that it was exported with."""
        spec, first = node.spec, node.steps[0].operator
        if node.gain or (len(node.steps) > 1 and spec.config.op != "max"):
            return super().lower(node)
        if spec.config.op == "sum":
            unknown = [defects.not_modelled(self, "a sum")] if spec.is_integer else []
            return [Lowering((), unknown, ["a float sum"])]
        conversions = [each for each in node.operators if each.kind.endswith("quantize")]
        if any(x.dtype == "float64" for each in conversions for x in each.inputs):
            return [Lowering((), [defects.not_modelled(self, "scales in a float64 tensor")])]
        inverse = _inverse_scale(node)
        path = None if inverse is None else partial(_ThroughFloats, self, inverse=inverse)
        *ops, pool = node.as_one_pool(path)
        assert isinstance(pool, Reduce)
        has_order = spec.config.op != "max" and not first.is_unbatched
        if has_order and first.x.is_channels_last and node.steps[0].layout[1] == "C":
            layout = f"N{node.steps[0].layout[2:]}C"
            ops.append(Transpose(layout))
            if pool.out_quant and pool.out_quant.axis is not None:
                pool = replace(pool, out_quant=replace(pool.out_quant, axis=len(layout) - 1))
        if activation := pool.config.activation:  # a clamp commutes with the quantize
            pool = replace(pool, config=replace(pool.config, activation=None))
        return [Lowering([*ops, pool, *([Clamp(activation)] if activation else [])])]

    def choose_path(self, layer: Layer) -> AtenKernel:
        return AtenKernel(self, layer) if layer.is_float else _ThroughFloats(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        yield from super().refusals(layer if layer.is_float else _dequantized(layer))
        if {layer.dtype.name, layer.dst.dtype.name} & {"float16", "float64"}:
            yield from checks.feature_unused(self, layer, "dtype conversion", "float16 or float64")
        if layer.out_scale == 0 and not _is_per_channel(layer.dst.quant):
            message = f"{self.name} divides by the output's scale, which is 0"
            yield Problem("scale-range", message, "Use a positive scale.")

    def defects(self, layer: Layer) -> Problems:
        yield from super().defects(layer)
        if layer.is_float and layer.dst.dtype.kind != "f":
            yield defects.not_modelled(self, "floats into integers")


class _ThroughFloats(AtenKernel):
    """The float kernel, between the two conversions."""

    def __init__(self, runtime: Torch, layer: Layer, inverse: float | None = None) -> None:
        super().__init__(runtime, layer)
        self._inverse = inverse

    def defects(self) -> Problems:
        layer = self.layer
        if "int32" in (layer.dtype, layer.dst.dtype):
            # Integers that differ can be equal as floats, and then the first of them wins.
            moves_indices = layer.dtype == "int32" and layer.indices is not None
            yield defects.warning(
                "float32-precision",
                f"{self.runtime.name} takes int32 through float32, which changes values beyond "
                "2**24, and turns an output of 2**31 or more into -2**31",
                "Keep the stored values and each window's sum within 2**24 of zero.",
                imitated=not moves_indices,
            )

    def arithmetic(self) -> Arithmetic:
        layer = self.layer
        if layer.dst.dtype.kind == "f":
            return Exact(layer.src.quant)
        pool = FloatPool(quantize="reciprocal")
        if self._inverse is not None:
            pool = replace(pool, quantize=partial(_quantize_by, self._inverse))
        if layer.dtype == "int32" and not _is_per_channel(layer.src.quant):
            pool = replace(pool, dequantize=_dequantize_in_floats)
        if layer.dst.dtype == "int32":
            pool = replace(pool, quantize=_quantize_to_int32)
        if layer.op == "max":
            is_safe = _LEAST_SAFE_SCALE < layer.scale < _MOST_SAFE_SCALE
            is_safe = is_safe and not _is_per_channel(layer.src.quant) and layer.dtype != "int32"
            return Exact() if is_safe and not layer.requantizes else pool
        if is_whole_plane(layer):
            return as_plane_mean(layer, pool)
        if layer.config.op == "mean":  # of some axes, whose order is known only for whole rows
            is_of_rows = not layer.channels_last and math.prod(layer.kernel[:-1]) == 1
            return as_plane_mean(layer, pool) if is_of_rows else replace(pool, add=None)
        if not layer.is_adaptive:
            return pool
        # Beyond whole vectors of channels, a sum is divided by one of its sizes after another.
        in_vectors = layer.channels - layer.channels % _FLOAT_LANES if layer.channels_last else 0
        return replace(pool, tail=(in_vectors, replace(pool, divide="by-axis")))


def _inverse_scale(node: PoolingNode) -> float | None:
    """Give the quantize's factor, if it differs from the reciprocal of the float32 scale.

    A scale that was written by hand, such as 0.03, is inverted as a double.
    """
    last, spec = node.operators[-1], node.spec
    scale = last.attributes.get("scale")
    if not (isinstance(scale, float) and spec.is_integer and last.quant == spec.out_quant):
        return None
    if not _LEAST_SAFE_SCALE < scale < _MOST_SAFE_SCALE:
        return None
    return None if f32(1 / scale) == reciprocal(f32(scale)) else 1 / scale


def _quantize_by(inverse: float, real: Any, _scale: Any, zero_point: int) -> Any:
    return ties_even(real * f32(inverse)) + zero_point


def _dequantize_in_floats(values: Any, scale: Any, zero_point: int) -> Any:
    """Only the per-channel operator subtracts in integers."""
    return (f32(values) - f32(zero_point)) * scale


def _quantize_to_int32(real: Any, scale: Any, zero_point: int) -> Any:
    steps = f32(ties_even(real * reciprocal(scale)))
    return x86_cast(steps + f32(zero_point), np.dtype("int32"))


def _is_per_channel(quant: Any) -> bool:
    return quant is not None and quant.axis is not None


def _dequantized(layer: Layer) -> Layer:
    """The layer that the float kernel is given."""
    return replace(layer, src=replace(layer.src, dtype=np.dtype("float32"), quant=None))
