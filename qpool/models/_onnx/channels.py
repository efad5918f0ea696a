"""Which axis of a tensor holds its channels. ONNX records no layout, so the nodes upstream tell."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, TypeGuard

import onnx_ir as ir

from qpool.models._onnx.configs import REDUCTIONS, has_channels_last, integers
from qpool.models._onnx.constants import constant
from qpool.models._onnx.graph import attributes_of, input_of, operator_of, shape_of
from qpool.models._problems import Unreadable

# An operator with one of these in its name has a channel axis.
FIX_LAYOUT = ("Conv", "Pool", "BatchNorm", "InstanceNorm", "GroupNormalization", "LRN")
# These work on the last axis, which suggests that it holds features.
SUGGEST_FEATURES_LAST = ("MatMul", "LayerNormalization", "Softmax")
ELEMENTWISE = (
    *("Identity", "Cast", "Dropout", "Pad", "Concat", "Resize", "Slice", "Split", "Where"),
    *("QuantizeLinear", "DequantizeLinear", "Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Elu", "Selu", "Gelu", "Erf", "Tanh", "Mish", "Swish"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Softplus", "Abs", "Sqrt", "Exp", "Neg", "Quant"),
    *("QLinearAdd", "QLinearMul", "QLinearConcat", "QLinearLeakyRelu", "QLinearSigmoid"),
)
CHANNELS_KEY = "qpool.channels"
SEQUENCE_RANK = 3


class Channels(NamedTuple):
    """What a node upstream says of a tensor. Of several, the least is the one to believe."""

    is_guess: bool
    distance: int
    axis: int


def trace_channels(nodes: Iterable[ir.Node]) -> None:
    """Find every tensor's `channels_of`, in one sweep over the nodes in running order."""
    for node in nodes:
        for y in node.outputs:
            rank = len(shape_of(y) or ())
            if rank >= 2 and (found := _channels_after(node, rank)):
                y.meta[CHANNELS_KEY] = found


def channels_of(value: ir.Value | None) -> Channels | None:
    """Where the nearest node upstream that has channels has put them, if there is one."""
    found: Channels | None = value.meta.get(CHANNELS_KEY) if value else None
    return found


def reduced_axes(node: ir.Node) -> list[int]:
    """The axes that a reduction names, counted from 0 if its input's rank is known.

    With none it takes all or none, and so does not pool.
    """
    if node.domain or not input_of(node, 1):
        axes = integers(attributes_of(node), "axes")
    else:
        stored = constant(node.inputs[1], "its axes")
        if stored.dtype.kind != "i":
            raise Unreadable(f"its axes are {stored.dtype}, not integers")
        axes = stored.ravel().tolist()
    rank = len(shape_of(input_of(node, 0)) or ())
    return sorted({axis + rank if axis < 0 else axis for axis in axes})


def flattened_channel_axis(node: ir.Node) -> int | None:
    """For a Reshape that only joins the spatial axes into one, its result's channel axis."""
    if operator_of(node) != "Reshape" or not node.outputs:
        return None
    before, after = shape_of(input_of(node, 0)), shape_of(node.outputs[0])
    if not before or not after or not len(before) > len(after) == SEQUENCE_RANK:
        return None
    known = channels_of(node.inputs[0])
    if before[0] != after[0] or (before[0] is None and None in after[1:] and known is None):
        return None
    for axis, new_axis in ((1, 1), (len(before) - 1, 2)):
        may_be_channels = known is None or known.axis == axis
        if may_be_channels and before[axis] is not None and before[axis] == after[new_axis]:
            return new_axis
    return None


def _channels_after(node: ir.Node, rank: int) -> Channels | None:
    """The channels of a node's output, which has this rank."""
    if any(word in node.op_type for word in FIX_LAYOUT):
        return Channels(False, 0, rank - 1 if has_channels_last(node) else 1)
    if node.op_type in SUGGEST_FEATURES_LAST:
        return Channels(True, 0, rank - 1)
    if node.op_type in ELEMENTWISE:
        alike = (each for each in node.inputs if len(shape_of(each) or ()) == rank)
        nearest = min(filter(None, map(channels_of, alike)), default=None)
        return nearest._replace(distance=nearest.distance + 1) if nearest else None

    before = channels_of(input_of(node, 0))
    axis = flattened_channel_axis(node)
    if before and node.op_type == "Transpose":
        order = attributes_of(node).get("perm", list(reversed(range(rank))))
        if _is_permutation(order, rank) and before.axis in order:
            axis = order.index(before.axis)
    elif operator_of(node) in REDUCTIONS:
        with suppress(Unreadable):
            axis = _axis_after_reduction(node, before, rank)
    if axis is None:
        return None
    return (
        Channels(before.is_guess, before.distance + 1, axis) if before else Channels(True, 0, axis)
    )


def _axis_after_reduction(node: ir.Node, before: Channels | None, rank: int) -> int | None:
    """Where the channels of a reduction's input end up. With no sign, an image has them first."""
    rank_before = len(shape_of(input_of(node, 0)) or ())
    if before is None and rank_before <= SEQUENCE_RANK:
        return None
    axis, axes = before.axis if before else 1, reduced_axes(node)
    if axis in axes:
        return None
    if rank == rank_before:
        return axis
    return axis - len([each for each in axes if each < axis])


def _is_permutation(order: object, rank: int) -> TypeGuard[list[int]]:
    """Whether a Transpose's `perm`, which a file may give any type, names every axis."""
    if not isinstance(order, list) or not all(isinstance(axis, int) for axis in order):
        return False
    return sorted(order) == list(range(rank))
