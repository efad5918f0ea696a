"""Tells a ReduceMean or ReduceMax that pools from one that does not. ONNX records no layout."""

from __future__ import annotations

from collections import deque
from typing import TypeGuard

from onnx import NodeProto

from qpool._descriptions.tensor import POOLED_LAYOUTS
from qpool.models._onnx.configs import has_channels_last, integers
from qpool.models._onnx.file import attributes_of, input_of
from qpool.models._onnx.graph import Graph
from qpool.models._problems import Unreadable
from qpool.models._shapes import Shape, layouts_pooled_by

# How many tensors upstream are searched for an operator that fixes the layout.
MAX_SEARCHED = 256
# An operator with one of these in its name has a channel axis.
FIX_LAYOUT = ("Conv", "Pool", "BatchNorm", "InstanceNorm", "GroupNormalization", "LRN")
ELEMENTWISE = (
    *("Identity", "Cast", "Dropout", "Pad", "Concat", "Resize", "Slice"),
    *("QuantizeLinear", "DequantizeLinear", "Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Elu", "Selu", "Gelu", "Erf", "Tanh", "Mish", "Swish"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Softplus", "Abs", "Sqrt"),
    *("QLinearAdd", "QLinearMul", "QLinearConcat", "QLinearLeakyRelu", "QLinearSigmoid"),
)


def reduced_axes(graph: Graph, node: NodeProto) -> list[int]:
    """The axes that a reduction names. With none it takes all or none, and so does not pool."""
    if node.domain or not input_of(node, 1):
        return integers(attributes_of(node), "axes")
    axes = graph.constant(node.input[1], "its axes")
    if axes.dtype.kind != "i":
        raise Unreadable(f"its axes are {axes.dtype}, not integers")
    return list(axes.ravel().tolist())


def possible_layouts(
    graph: Graph, node: NodeProto, axes: list[int] | None, shape: Shape | None
) -> list[str]:
    """The layouts in which the node is a global pool: at most one, if axes and shape are known."""
    layouts = layouts_pooled_by(axes, shape, POOLED_LAYOUTS)
    if not layouts or axes is None:
        return layouts
    channel_axis = _channel_axis(graph, node.input[0])
    if channel_axis is None:
        # With no sign of a 1-D convolution, the last of three axes holds features: a LayerNorm.
        return [layout for layout in layouts if layout != "NCW"]
    return [layout for layout in layouts if layout.index("C") == channel_axis]


def _is_permutation(order: object, rank: int) -> TypeGuard[list[int]]:
    """Whether a Transpose's `perm`, which a file may give any type, names every axis."""
    if not isinstance(order, list) or not all(isinstance(axis, int) for axis in order):
        return False
    return set(order) == set(range(rank))


def _channel_axis(graph: Graph, name: str) -> int | None:
    """Where the nearest of `FIX_LAYOUT` upstream has put the channels, if one is found."""
    shape = graph.type_of(name).shape
    if shape is None:
        return None
    # An entry is a tensor upstream, and for each of its axes the reduced tensor's that it becomes.
    waiting, seen = deque([(name, list(range(len(shape))))]), {name}
    while waiting and len(seen) < MAX_SEARCHED:
        name, becomes = waiting.popleft()
        node = graph.producer(name)
        if node is None or len(graph.type_of(name).shape or ()) != len(shape):
            continue
        if any(word in node.op_type for word in FIX_LAYOUT):
            return becomes[-1 if has_channels_last(node) else 1]
        if node.op_type == "Transpose":
            order = attributes_of(node).get("perm", list(reversed(range(len(shape)))))
            if not _is_permutation(order, len(shape)):
                continue
            becomes = [becomes[order.index(axis)] for axis in range(len(shape))]
        elif node.op_type not in ELEMENTWISE:
            continue
        waiting.extend((each, becomes) for each in node.input if each not in seen)
        seen.update(node.input)
    return None
