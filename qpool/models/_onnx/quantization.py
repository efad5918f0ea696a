"""Finds an ONNX tensor's scale and zero point, which only its neighbouring nodes hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qpool._core.tensor import QuantParams
from qpool.models._errors import Unreadable
from qpool.models._onnx.values import (
    MICROSOFT,
    attributes_of,
    constant,
    element_of,
    input_of,
    operator_of,
    shape_of,
    size_of,
)

QUANTIZE = ("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear")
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

    node: ir.Node
    scale_position: int
    # False past an operator that may have moved the channels.
    has_same_axes: bool = True

    def read(self) -> QuantParams:
        """The scale and the zero point, which must be constants."""
        attributes = attributes_of(self.node)
        stated = input_of(self.node, self.scale_position)
        if attributes.get("block_size") or (
            len(shape_of(stated) or ()) > 1 and size_of(stated) != 1
        ):
            raise Unreadable("its quantization is blocked, not per tensor or per channel")
        scale = constant(stated, "its scale")
        zero_point = input_of(self.node, self.scale_position + 1)
        zero = constant(zero_point, "its zero point") if zero_point else np.zeros((), int)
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

    def element(self) -> int:
        """The element type that the node implies, for a tensor whose type was not inferred."""
        if zero_point := input_of(self.node, self.scale_position + 1):
            return element_of(zero_point)
        if operator_of(self.node) not in QUANTIZE:
            return ir.DataType.UNDEFINED
        stated = attributes_of(self.node).get("output_dtype")
        return stated if stated and isinstance(stated, int) else ir.DataType.UINT8


def traced_quantization(nodes: Sequence[ir.Node]) -> dict[ir.Value | None, QuantSource]:
    """The quantization of bare integers, from the node that made them, or else from a user.

    It is followed through nodes that only move integers, in a sweep each way over the nodes.
    """
    upstream: dict[ir.Value | None, QuantSource] = {}
    for node in nodes:
        if node.op_type in OUTPUT_SCALES:
            source = QuantSource(node, OUTPUT_SCALES[node.op_type])
        elif node.op_type in KEEP_QUANTIZATION and input_of(node, 0) in upstream:
            source = _carried_over(node, upstream[input_of(node, 0)])
        else:
            continue
        upstream.update(dict.fromkeys(_data_outputs(node), source))

    # Of the nodes that state a tensor's scale, this keeps the nearest, with its distance.
    downstream: dict[ir.Value | None, tuple[int, QuantSource]] = {}

    def offer(value: ir.Value | None, distance: int, source: QuantSource) -> None:
        if value not in downstream or distance <= downstream[value][0]:
            downstream[value] = (distance, source)

    for node in reversed(nodes):
        for position in _quantized_inputs(node):
            offer(input_of(node, position), 0, QuantSource(node, position + 1))
        found = [downstream[each] for each in _data_outputs(node) if each in downstream]
        if found and node.op_type in KEEP_QUANTIZATION:
            distance, source = min(found, key=lambda entry: entry[0])
            for value in node.inputs if node.op_type == "Concat" else node.inputs[:1]:
                offer(value, distance + 1, _carried_over(node, source))

    return {value: source for value, (_, source) in downstream.items()} | upstream


def _carried_over(node: ir.Node, source: QuantSource) -> QuantSource:
    """The source for the tensor on the other side of a node that only moves integers."""
    return source if node.op_type in KEEP_CHANNELS else replace(source, has_same_axes=False)


def _data_outputs(node: ir.Node) -> Sequence[ir.Value]:
    """The outputs that carry the input's values, as a MaxPool's indices do not."""
    return node.outputs if node.op_type == "Split" else node.outputs[:1]


def _quantized_inputs(node: ir.Node) -> Sequence[int]:
    """The positions of the inputs that are followed by their scale and zero point."""
    if node.op_type == "DequantizeLinear":
        return [0]
    if node.op_type == "QLinearConcat":  # the output's scale and zero point come first
        return range(2, len(node.inputs), OPERAND_INPUTS)
    if node.op_type not in OUTPUT_SCALES or node.op_type == "QuantizeLinear":
        return []
    first = 1 if node.op_type == "QLinearWhere" else 0  # its condition comes first
    operands = (first, first + OPERAND_INPUTS)  # none has more than two
    return [position for position in operands if position < OUTPUT_SCALES[node.op_type]]
