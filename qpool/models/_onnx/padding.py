"""A Pad just before a pool on floats, as the pool's own padding."""

from __future__ import annotations

import math
from dataclasses import replace

import onnx_ir as ir

from qpool._core.config import PoolConfig
from qpool._core.geometry import requested_axes
from qpool.models._onnx.configs import integers
from qpool.models._onnx.constants import constant
from qpool.models._onnx.graph import (
    FLOATS,
    attributes_of,
    element_of,
    input_of,
    operator_of,
    shape_of,
)
from qpool.models._onnx.spelling import Spelling, operands
from qpool.models._problems import Unreadable
from qpool.models._shapes import has_rank

Pairs = list[tuple[int, int]]


def with_pad(pool: Spelling) -> Spelling:
    """The pool together with a Pad before it, or with a note on why that stays outside."""
    pad, config = pool.x.producer(), pool.config
    if pad is None or operator_of(pad) != "Pad" or not (ends := operands(pad)):
        return pool
    if config is None or config.kernel == "global" or len(pool.steps) > 1 or pool.problem:
        return pool
    x, shape = ends[0], shape_of(ends[0])
    if element_of(x) not in FLOATS or shape is None or not has_rank(config, len(shape) - 2):
        return pool
    try:
        if pool.has_indices:
            raise Unreadable("the indices count its cells")
        value = pad_value(pad)
        pairs = _spatial_pairs(_pairs(pad, len(shape)), pool.channels_last)
        config = _padded(config, pairs, value)
    except Unreadable as error:
        return replace(pool, notes=(*pool.notes, f"the Pad before it stays outside: {error}"))
    notes = (*pool.notes, f"its padding is a Pad before it, of the value {value:g}")
    return replace(pool, steps=(pad, *pool.steps), x=x, shape=shape, config=config, notes=notes)


def pad_value(pad: ir.Node) -> float:
    """What a Pad fills with. It is `Unreadable` unless that is one constant."""
    attributes = attributes_of(pad)
    if attributes.get("mode", "constant") != "constant":
        raise Unreadable(f"its mode is {attributes['mode']}")
    value = attributes.get("value", 0.0)  # an input since opset 11
    if given := input_of(pad, 2):
        stored = constant(given, "its value")
        value = stored.item() if stored.size == 1 else None
    if not isinstance(value, float) or math.isnan(value):
        raise Unreadable("its value is not one number")
    return value


def _pairs(pad: ir.Node, rank: int) -> Pairs:
    """The cells added before and after each axis."""
    pads, axes = integers(attributes_of(pad), "pads"), list(range(rank))
    if given := input_of(pad, 1):
        pads = constant(given, "its sizes").ravel().tolist()
    if given := input_of(pad, 3):
        axes = constant(given, "its axes").ravel().tolist()
    is_whole = all(isinstance(each, int) for each in (*pads, *axes))
    if not is_whole or len(pads) != 2 * len(axes) or not all(-rank <= a < rank for a in axes):
        raise Unreadable("its sizes or its axes are malformed")
    pairs = [(0, 0)] * rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        pairs[axis] = (before, after)
    return pairs


def _spatial_pairs(pairs: Pairs, channels_last: bool) -> Pairs:
    batch, *spatial = pairs
    channels = spatial.pop(-1 if channels_last else 0)
    if batch != (0, 0) or channels != (0, 0):
        raise Unreadable("it pads the batch or the channels")
    if any(min(pair) < 0 for pair in spatial):
        raise Unreadable("it crops")
    return spatial


def _padded(config: PoolConfig, pairs: Pairs, value: float) -> PoolConfig:
    """The configuration that pools the Pad's input as `config` pools its output."""
    if config.ceil_mode or config.padding in ("same", "same_lower"):
        raise Unreadable("the pool's ceil_mode or auto_pad places its windows on the padded size")
    if config.op not in ("max", "avg", "l2"):
        raise Unreadable("only a pooling operator has padding")
    axes = requested_axes(config, (0,) * len(pairs))
    has_own_padding = any(axis.before or axis.after for axis in axes)
    padding = [
        (axis.before + before, axis.after + after)
        for axis, (before, after) in zip(axes, pairs, strict=True)
    ]
    if any(max(pair) >= axis.kernel for axis, pair in zip(axes, padding, strict=True)):
        raise Unreadable("a window could lie wholly in it")
    if config.op == "avg" and value == 0 and (config.count_include_pad or not has_own_padding):
        return replace(config, padding=tuple(padding), count_include_pad=True)
    is_dilated = any(axis.dilation > 1 for axis in axes)  # its taps might all miss the input
    if (config.op, value) in (("max", -math.inf), ("l2", 0)) and not is_dilated:
        return replace(config, padding=tuple(padding))
    if has_own_padding:
        raise Unreadable("the pool has padding of its own, of another kind")
    return replace(config, padding=tuple(padding), pad_value=value)
