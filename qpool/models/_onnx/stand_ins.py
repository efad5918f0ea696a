"""Standard operators that give the same shape and type as those ONNX cannot infer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import NodeProto, TensorProto, helper

from qpool._descriptions.geometry import requested_axes
from qpool.models._onnx.configs import (
    GLOBAL_POOLS,
    WINDOWED_POOLS,
    has_channels_last,
    integers,
    window_config,
)
from qpool.models._onnx.file import MICROSOFT, attributes_of, input_of, operator_of
from qpool.models._problems import Unreadable
from qpool.models._shapes import has_rank

MAX_SPATIAL_RANK = 3
MAX_INT64 = 2**63 - 1
SAME_AS_INPUT = (
    *("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"),
    *("Gelu", "FastGelu", "QuickGelu", "BiasGelu", "BiasAdd", "BiasSoftmax", "GroupNorm"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
)
# ONNX Runtime has these in ONNX's own domain, at every opset.
NORMALIZATIONS = ("LayerNormalization", "SimplifiedLayerNormalization")
CONVOLUTION = ("kernel_shape", "strides", "pads", "auto_pad", "dilations", "group")
# A com.microsoft operator: its stand-in, and the inputs and attributes which that takes.
EQUIVALENTS: dict[str, tuple[str, tuple[int, ...], tuple[str, ...]]] = {
    **dict.fromkeys(SAME_AS_INPUT, ("Identity", (0,), ())),
    "QuantizeLinear": ("QuantizeLinear", (0, 1, 2), ()),
    "DequantizeLinear": ("DequantizeLinear", (0, 1, 2), ()),
    "QLinearAdd": ("Add", (0, 3), ()),
    "QLinearMul": ("Add", (0, 3), ()),
    "QLinearWhere": ("Where", (0, 1, 4), ()),
    "QLinearConv": ("QLinearConv", tuple(range(8)), CONVOLUTION),
    "FusedConv": ("Conv", (0, 1), CONVOLUTION),
    "FusedGemm": ("Gemm", (0, 1, 2), ("transA", "transB")),
    "MatMulIntegerToFloat": ("MatMul", (0, 1), ()),
    "DynamicQuantizeMatMul": ("MatMul", (0, 1), ()),
    # The third input is there because Gemm needed one before opset 11.
    "QGemm": ("Gemm", (0, 3, 0), ("transA", "transB")),
}
QGEMM_OUTPUT_SCALE = 7
# Inference follows a computed shape into a Reshape from opset 14. Opsets 11 to 13 are lifted to
# that, for which these attributes must become the second input.
LIFTED_OPSETS = range(11, 14)
BECAME_INPUTS = {"Squeeze": "axes", "Unsqueeze": "axes", "ReduceSum": "axes", "Split": "split"}


def stand_ins(node: NodeProto, opset: int) -> list[NodeProto]:
    """The standard nodes that infer as this one should: itself, if none is needed or known."""
    operator, attributes = operator_of(node), attributes_of(node)
    if not node.input or not node.output:
        return [node]
    if operator in WINDOWED_POOLS:
        swapped = helper.make_node("MaxPool", node.input[:1], node.output, **_floor_window(node))
    elif operator in GLOBAL_POOLS:
        swapped = _node("GlobalMaxPool", node.input[:1], node.output[0])
    elif operator in NORMALIZATIONS and not any(node.output[1:]):
        swapped = _node("Identity", node.input[:1], node.output[0])
    elif operator == f"{MICROSOFT}.QLinearConcat":
        swapped = _node("Concat", node.input[2::3], node.output[0])
        swapped.attribute.extend(each for each in node.attribute if each.name == "axis")
    elif node.domain == MICROSOFT and node.op_type in EQUIVALENTS:
        op_type, positions, kept = EQUIVALENTS[node.op_type]
        swapped = _node(op_type, [input_of(node, at) for at in positions], node.output[0])
        swapped.attribute.extend(each for each in node.attribute if each.name in kept)
    else:
        return [node]
    has_no_output_scale = node.op_type == "QGemm" and not input_of(node, QGEMM_OUTPUT_SCALE)
    if node.op_type == "MatMulIntegerToFloat" or has_no_output_scale:  # these give floats
        swapped.output[0] += "/integers"
        return [swapped, _node("Cast", swapped.output, node.output[0], to=TensorProto.FLOAT)]
    if has_channels_last(node):
        return _between_transposes(swapped, len(integers(attributes, "kernel_shape")), opset)
    return [swapped]


def lifted(node: NodeProto) -> list[NodeProto]:
    """A node of one of `LIFTED_OPSETS`, as the opset after them spells it."""
    if not node.input or not node.output:
        return [node]
    if node.op_type == "Dropout":
        return [_node("Identity", node.input[:1], node.output[0])]
    attributes = attributes_of(node)
    if (name := BECAME_INPUTS.get(node.op_type)) and (values := integers(attributes, name)):
        operand = f"{node.output[0]}/{name}"
        tensor = helper.make_tensor(operand, TensorProto.INT64, [len(values)], values)
        moved = helper.make_node(node.op_type, [node.input[0], operand], node.output)
        moved.attribute.extend(each for each in node.attribute if each.name != name)
        return [_node("Constant", [], operand, value=tensor), moved]
    return [node]


def _node(op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> NodeProto:
    return helper.make_node(op_type, inputs, [output], **attributes)


def _floor_window(node: NodeProto) -> dict[str, Any]:
    """A window with no ceil_mode that gives as many outputs.

    Before opset 22, ONNX's inference keeps a last window that starts past the input, which ONNX
    Runtime drops. An end padded by stride - 1 more rounds up, and no window starts in padding that
    is shorter than a span.
    """
    config = window_config("max", node)
    kernel = integers(attributes_of(node), "kernel_shape")
    if len(kernel) > MAX_SPATIAL_RANK or not has_rank(config, len(kernel)):
        raise Unreadable("its window has too many axes, or attributes of different lengths")
    axes = requested_axes(config, (0,) * len(kernel))
    if any(abs(axis.span) + abs(axis.after) + abs(axis.stride) > MAX_INT64 for axis in axes):
        raise Unreadable("its window is too large for an attribute to hold")
    window = {"kernel_shape": [a.span for a in axes], "strides": [a.stride for a in axes]}
    if config.padding in ("same", "same_lower"):
        return {**window, "auto_pad": "SAME_UPPER"}
    ends = [min(a.after + a.stride - 1, a.span - 1) if config.ceil_mode else a.after for a in axes]
    return {**window, "pads": [axis.before for axis in axes] + ends}


def _between_transposes(node: NodeProto, kernel_rank: int, opset: int) -> list[NodeProto]:
    """The node with its channels moved first before it, and last again after it."""
    x, y = node.input[0], node.output[0]
    node.input[0], node.output[0] = f"{y}/input with channels first", f"{y}/channels first"
    if not kernel_rank and onnx.defs.has("Einsum", opset):  # it transposes any rank
        return [
            _node("Einsum", [x], node.input[0], equation="n...c->nc..."),
            node,
            _node("Einsum", node.output[:1], y, equation="nc...->n...c"),
        ]
    spatial_rank = kernel_rank or 2  # with no kernel to say, an image is likeliest
    rank = spatial_rank + 2  # with the batch and the channels
    return [
        _node("Transpose", [x], node.input[0], perm=[0, rank - 1, *range(1, rank - 1)]),
        node,
        _node("Transpose", node.output[:1], y, perm=[0, *range(2, rank), 1]),
    ]
