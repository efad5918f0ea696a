"""Finds an ONNX tensor's scale and zero point, which only its neighbouring nodes hold."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from qpool._descriptions.tensor import QuantParams
from qpool.models._onnx.file import MICROSOFT, attributes_of, input_of, operator_of
from qpool.models._onnx.graph import Graph
from qpool.models._problems import Unreadable

QUANTIZE = ("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear")
DEQUANTIZE = ("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear")
# A quantized operand takes three inputs in a row: its integers, its scale and its zero point.
OPERAND_INPUTS = 3
SCALE_INPUT = 1  # the first operand's
QLINEAR_POOL_OUTPUT_SCALE = 3
# Which input is the output's scale. The zero point always follows the scale.
OUTPUT_SCALES = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QGemm": 7,
    "QLinearWhere": 7,
    **dict.fromkeys(("QLinearConv", "QLinearConvTranspose", "QLinearMatMul"), 6),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearReduceMean"), 3),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), 3),
}
# These move or select the integers of their first input, whose quantization therefore carries on.
KEEP_CHANNELS = ("MaxPool", "NhwcMaxPool", "GlobalMaxPool", "Identity", "Relu", "Clip")
KEEP_QUANTIZATION = (
    *KEEP_CHANNELS,
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Pad"),
    *("Slice", "Split", "Concat", "Gather", "Resize", "DepthToSpace", "SpaceToDepth", "ReduceMax"),
)


@dataclass(frozen=True)
class QuantSource:
    """The node that holds a tensor's quantization, and which of its inputs is the scale."""

    node: NodeProto
    scale_position: int
    # False past an operator that may have moved the channels.
    has_same_axes: bool = True

    def read(self, graph: Graph) -> QuantParams:
        """The scale and the zero point, which must be constants."""
        attributes = attributes_of(self.node)
        scale = graph.constant(input_of(self.node, self.scale_position), "its scale")
        zero_name = input_of(self.node, self.scale_position + 1)
        zero = graph.constant(zero_name, "its zero point") if zero_name else np.zeros((), int)
        if attributes.get("block_size") or (scale.ndim > 1 and scale.size > 1):
            raise Unreadable("its quantization is blocked, not per tensor or per channel")
        if zero.dtype.kind not in "iu" or not np.can_cast(scale.dtype, np.float64):
            raise Unreadable(f"its scale is {scale.dtype} and its zero point {zero.dtype}")
        scales, zeros = scale.ravel().astype(np.float64).tolist(), zero.ravel().tolist()
        if len(scales) == len(zeros) == 1:
            return QuantParams(scales[0], zeros[0])
        axis = attributes.get("axis", 1)
        if not (scales and zeros and isinstance(axis, int)):
            raise Unreadable("its scale, zero point or quantization axis is malformed")
        if not self.has_same_axes:
            raise Unreadable("its per-axis quantization is given for a tensor of another shape")
        return QuantParams(scales, zeros[0] if len(zeros) == 1 else zeros, axis=axis)

    def element(self, graph: Graph) -> int:
        """The element type that the node implies, for a tensor whose type was not inferred."""
        if zero_name := input_of(self.node, self.scale_position + 1):
            return graph.type_of(zero_name).element
        if operator_of(self.node) not in QUANTIZE:
            return TensorProto.UNDEFINED
        stated = attributes_of(self.node).get("output_dtype")
        return stated if stated and isinstance(stated, int) else TensorProto.UINT8


def traced_source(graph: Graph, name: str) -> QuantSource | None:
    """Find the quantization of bare integers at the node that made them, or else at a user."""
    return _upstream(graph, name) or next(_downstream(graph, name), None)


def _upstream(graph: Graph, name: str) -> QuantSource | None:
    """Walk back through nodes that only move integers, to the one that gave them a scale."""
    has_same_axes = True
    while node := graph.producer(name):
        if node.op_type in OUTPUT_SCALES:
            return QuantSource(node, OUTPUT_SCALES[node.op_type], has_same_axes)
        if node.op_type not in KEEP_QUANTIZATION or name not in _data_outputs(node):
            break
        has_same_axes = has_same_axes and node.op_type in KEEP_CHANNELS
        name = input_of(node, 0)
    return None


def _downstream(graph: Graph, name: str) -> Iterator[QuantSource]:
    """Walk on through nodes that only move integers, to those that state their scale."""
    waiting, seen = deque([(name, True)]), {name}
    while waiting:
        name, has_same_axes = waiting.popleft()
        for node in graph.consumers(name):
            position = list(node.input).index(name)
            if position in _quantized_inputs(node):
                yield QuantSource(node, position + 1, has_same_axes)
            elif node.op_type in KEEP_QUANTIZATION and (position == 0 or node.op_type == "Concat"):
                fresh = [each for each in _data_outputs(node) if each not in seen]
                seen.update(fresh)
                keeps_axes = has_same_axes and node.op_type in KEEP_CHANNELS
                waiting.extend((each, keeps_axes) for each in fresh)


def _data_outputs(node: NodeProto) -> list[str]:
    """The outputs that carry the input's values, as a MaxPool's indices do not."""
    return list(node.output if node.op_type == "Split" else node.output[:1])


def _quantized_inputs(node: NodeProto) -> Sequence[int]:
    """The positions of the inputs that are followed by their scale and zero point."""
    if node.op_type == "DequantizeLinear":
        return [0]
    if node.op_type == "QLinearConcat":  # the output's scale and zero point come first
        return range(2, len(node.input), OPERAND_INPUTS)
    if node.op_type not in OUTPUT_SCALES or node.op_type == "QuantizeLinear":
        return []
    first = 1 if node.op_type == "QLinearWhere" else 0  # its condition comes first
    operands = (first, first + OPERAND_INPUTS)  # none has more than two
    return [position for position in operands if position < OUTPUT_SCALES[node.op_type]]
