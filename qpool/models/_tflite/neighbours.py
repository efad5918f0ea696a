"""Takes a pool's neighbours into its node: a pad, a pair of transposes, and a float island."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qpool._core.config import PoolConfig
from qpool._core.geometry import requested_axes
from qpool._core.tensor import CHANNELS_FIRST, scales_of, value_range, zero_points_of
from qpool.models._problems import FirstProblem, Unreadable
from qpool.models._shapes import pooled_shape
from qpool.models._tflite.graph import Graph, Operator, Tensor
from qpool.models._tflite.span import Span
from qpool.models._tflite.steps import ARGMAX_POOL, PADS, POOLS

_QUANTIZED_DTYPES = ("int8", "uint8", "int16")
_MOVES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


def take_in_neighbours(graph: Graph, span: Span) -> None:
    """Grow a span that was read in full. A neighbour that qpool cannot read stays outside."""
    if span.first.kind == ARGMAX_POOL or not _has_outputs(span):
        return
    # A pad may stand on either side of the transpose.
    for take_in in (_pad, _transposes, _pad, _island, _transposes):
        FirstProblem().attempt(take_in, graph, span)
    if pad := graph.before(span.first, *PADS):
        span.notes.append(f"The {pad.kind} before it is not part of it: its input is padded.")


def _has_outputs(span: Span) -> bool:
    assert span.shape
    assert span.layout
    assert span.config
    window = span.steps[0].window
    if window and (len(span.shape) != len("NHWC") or not _is_well_formed(window)):
        return False
    return 0 not in pooled_shape(span.shape, span.layout, span.config)[0]


def _is_well_formed(window: PoolConfig) -> bool:
    return all(axis.is_well_formed for axis in requested_axes(window, (1, 1)))


def _pad(graph: Graph, span: Span) -> None:
    """Make the pad before a pool its padding, if the pool adds none of its own."""
    pad, config, layout = graph.before(span.first, *PADS), span.config, span.layout
    assert config
    assert layout
    is_pool = any(operator.kind in POOLS for operator in span.operators)
    if pad is None or not is_pool or config.padding != "valid" or not pad.x.is_stored_as(pad.y):
        return
    numbers = pad.input(1).integers or []
    if len(numbers) != 2 * len(layout) or min(numbers) < 0 or pad.x.rank != len(layout):
        return
    pairs = dict(zip(layout, zip(numbers[::2], numbers[1::2], strict=True), strict=True))
    if pairs["N"] != (0, 0) or pairs["C"] != (0, 0):
        return
    widths = (pairs["H"], pairs["W"])
    axes = requested_axes(config, (1, 1))
    windows_hold_cells = all(max(pair) < a.kernel for pair, a in zip(widths, axes, strict=True))
    value = _real_pad_value(pad)
    padded = replace(config, padding=widths)
    if windows_hold_cells and config.op == "max" and value == -math.inf:
        span.config = padded
    elif windows_hold_cells and config.op != "max" and _stored_pad_value(pad) == _zero(pad.x):
        span.config = replace(padded, count_include_pad=True)
    else:
        span.config = replace(padded, pad_value=value)
    span.extend([pad], [])
    span.shape = pad.x.shape
    span.notes.append(f"Its padding is the {pad.kind} before it.")


def _zero(tensor: Tensor) -> int:
    return zero_points_of(tensor.quant)[0]


def _stored_pad_value(pad: Operator) -> float:
    if pad.x.quant and pad.x.quant.axis is not None:
        raise Unreadable("its channels have zero points of their own")
    constant = pad.inputs[2] if len(pad.inputs) > 2 else None
    if constant is None:
        return _zero(pad.x)
    values = constant.values
    if values is None or values.size != 1 or not constant.is_stored_as(pad.x):
        raise Unreadable("its value is not one constant of the input's type")
    return float(values[0])


def _real_pad_value(pad: Operator) -> float:
    """The lowest value of the dtype counts as -inf, which is stored as it."""
    stored, dtype, scale = _stored_pad_value(pad), pad.x.dtype, scales_of(pad.x.quant)[0]
    if dtype.kind not in "iuf" or math.isnan(stored) or not 0 < scale < math.inf:
        raise Unreadable("its value is no number")
    lowest = float(np.finfo(dtype).min) if dtype.kind == "f" else value_range(dtype)[0]
    return -math.inf if stored <= lowest else (stored - _zero(pad.x)) * scale


def _transposes(graph: Graph, span: Span) -> None:
    """Read a channels-last pool between two transposes as a channels-first one."""
    before, after = graph.before(span.first, "TRANSPOSE"), graph.after(span.last, "TRANSPOSE")
    assert span.layout
    if before is None or after is None or span.layout in CHANNELS_FIRST:
        return
    (layout,) = (each for each in CHANNELS_FIRST if len(each) == len(span.layout))
    there = [layout.index(letter) for letter in span.layout]
    back = [span.layout.index(letter) for letter in layout]
    if [before.input(1).integers, after.input(1).integers] != [there, back]:
        return
    if before.x.rank == len(layout) and all(t.x.is_stored_as(t.y) for t in (before, after)):
        span.extend([before], [after])
        span.shape, span.layout = before.x.shape, layout
        span.notes.append("It stands between two TRANSPOSEs, which make it channels-first.")


def _island(graph: Graph, span: Span) -> None:
    """Read a float pool between DEQUANTIZE and QUANTIZE as a pool of the integers beyond them."""
    config = span.config
    assert config
    # TFLite has no integer rms, and a float pad value need not be one of the input's integers.
    if config.op == "rms" or config.pad_value not in (None, 0):
        return
    before = [move] if (move := graph.before(span.first, *_MOVES)) else []
    after = [move] if (move := graph.after(span.last, *_MOVES)) else []
    dequantize = graph.before((before or span.operators)[0], "DEQUANTIZE")
    quantize = graph.after((after or span.operators)[-1], "QUANTIZE")
    if not (dequantize and quantize and _is_quantized(dequantize.x) and _is_quantized(quantize.y)):
        return
    inside = (dequantize, *before, *span.operators, *after)
    if any(operator.y.dtype != np.float32 for operator in inside):
        return
    span.extend([dequantize, *before], [*after, quantize])
    span.notes.append(
        "It is left in float32, between DEQUANTIZE and QUANTIZE, though it could run in "
        f"{dequantize.x.dtype}."
    )


def _is_quantized(tensor: Tensor) -> bool:
    has_one_scale = tensor.quant is not None and tensor.quant.axis is None
    return has_one_scale and tensor.dtype.name in _QUANTIZED_DTYPES
