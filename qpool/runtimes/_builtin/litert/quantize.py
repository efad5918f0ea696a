"""The QUANTIZE operator, between two integer tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qpool.runtimes import Layer
from qpool.runtimes.rounding import f32, shift_ties_up, ties_even

from .mean import Rescaler

_VECTOR_ELEMENTS = 16
_DELEGATE_FRACTION_BITS = 8
_DELEGATE_RATIOS = (2.0**-8, 2.0**7)


def scalar_quantize(layer: Layer, values: Any) -> list[Any]:
    """The reference kernel, and TOSA's RESCALE. Only int8 was measured."""
    if {layer.dtype.name, layer.dst.dtype.name} != {"int8"}:
        return []
    rescaler = Rescaler.of(layer.scale / layer.out_scale)
    return [rescaler.apply(values - layer.zero_point) + layer.out_zero_point]


def builtin_quantize(layer: Layer, values: Any) -> list[Any]:
    """Between 8-bit tensors, whole vectors round ties otherwise than the elements left over."""
    rescaler = Rescaler.of(layer.scale / layer.out_scale)
    centred = values - layer.zero_point
    in_scalars = rescaler.apply(centred) + layer.out_zero_point
    if max(layer.dtype.itemsize, layer.dst.dtype.itemsize) > 1:
        return [in_scalars]
    in_vectors = rescaler.apply_to_vector(centred) + layer.out_zero_point
    if math.prod(layer.output_shape()[1:]) % _VECTOR_ELEMENTS == 0:
        return [in_vectors]
    tail = len(values) - len(values) % _VECTOR_ELEMENTS
    return [np.concatenate([in_vectors[:tail], in_scalars[tail:]]), in_vectors, in_scalars]


def delegated_quantize(layer: Layer, values: Any) -> list[Any]:
    """XNNPACK keeps the ratio of the scales in 256ths. It leaves other cases to the builtin."""
    ratio = f32(layer.scale) / f32(layer.out_scale)
    least, most = _DELEGATE_RATIOS
    if layer.dtype != layer.dst.dtype or layer.dtype.itemsize > 1 or not least <= ratio <= most:
        return builtin_quantize(layer, values)
    multiplier = int(ties_even(ratio * 2**_DELEGATE_FRACTION_BITS))
    products = (values - layer.zero_point) * multiplier
    return [shift_ties_up(products, _DELEGATE_FRACTION_BITS) + layer.out_zero_point]
