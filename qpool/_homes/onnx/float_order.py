"""The order in which ONNX Runtime's float32 operators add a window's cells."""

from __future__ import annotations

from typing import Any

from qpool._homes.onnx.kernels import Adder, FloatSteps
from qpool.models._onnx.surroundings import Surroundings
from qpool.runtimes import Layer
from qpool.runtimes._builtin.onnxruntime.qdq import sum_in_lanes
from qpool.runtimes.rounding import sum_in_order

_ROW_MAJOR_OPSET = 19  # from which AveragePool has a plain loop of its own
_LARGEST_VECTOR_KERNEL = 32
# The blocked layout (NCHWc) takes whole vectors of channels.
_AVX2_CHANNELS, _AVX512_CHANNELS = 8, 16
# A second step divides once more, or multiplies by a factor that was itself rounded.
_ROUNDINGS_OF_A_FURTHER_STEP = 3


def float_steps(around: Surroundings, layer: Layer, is_x86: bool, is_optimized: bool) -> FloatSteps:
    """How the pool's float operators round, as far as that is known."""
    is_half = any(end and end.scale_dtype == "float16" for end in (around.before, around.after))
    if len(around.operators) > 1:
        return FloatSteps(None, _ROUNDINGS_OF_A_FURTHER_STEP * len(around.operators), is_half)
    may_be_blocked = is_x86 and is_optimized and len(layer.axes) == 2
    may_be_blocked = may_be_blocked and layer.channels % _AVX2_CHANNELS == 0
    if around.operators == ("AveragePool",):
        return FloatSteps(_windowed_order(around, layer, is_x86, may_be_blocked), 0, is_half)
    # A global average is blocked only if the operator before it is.
    follows_floats = around.before is not None and bool(around.before.steps)
    if around.operators == ("GlobalAveragePool",) and is_x86:
        return FloatSteps(None if may_be_blocked and follows_floats else sum_in_lanes, 0, is_half)
    return FloatSteps(None, 0, is_half)


def _windowed_order(
    around: Surroundings, layer: Layer, is_x86: bool, may_be_blocked: bool
) -> Adder | None:
    config = layer.config
    if around.opset >= _ROW_MAJOR_OPSET or (config.ceil_mode and config.count_include_pad):
        return sum_in_order
    if may_be_blocked:
        return sum_in_order if layer.channels % _AVX512_CHANNELS == 0 else None
    if not is_x86 or around.has_pad:
        return None
    if not layer.is_padded and all(a.kernel == a.size and a.stride == 1 for a in layer.axes):
        return sum_in_lanes
    has_vector_kernel = layer.axes[-1].stride <= 2 and max(layer.kernel) <= _LARGEST_VECTOR_KERNEL
    if len(layer.axes) == 1 or not has_vector_kernel:
        return sum_in_order
    if len(layer.axes) > 2 or layer.is_padded or any(axis.overhangs for axis in layer.axes):
        return None  # a formula is not told the shape of a window that the border cuts
    rows, columns = layer.kernel

    def by_columns(terms: Any) -> Any:
        return sum_in_order(sum_in_order(terms.reshape(-1, rows, columns).swapaxes(1, 2)))

    return by_columns
