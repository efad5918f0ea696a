"""Standard operators that give the same shape and type as those ONNX cannot infer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import NodeProto, TensorProto, helper

from qpool._core.geometry import has_rank, requested_axes
from qpool.models._errors import Unreadable
from qpool.models._onnx.operators import (
    GLOBAL_POOLS,
    QONNX_CHANNELS_LAST,
    QONNX_GENERAL,
    WINDOWED_POOLS,
    has_channels_last,
    integers,
    window_config,
)
from qpool.models._onnx.values import (
    MICROSOFT,
    attributes_of,
    bare_proto,
    input_of,
    name_of,
    operator_of,
)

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
# A com.microsoft operator: the standard one, and the inputs and attributes which that takes.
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
FIRST_OPSET_WITH_AXES_INPUT = 18  # of ReduceMax
QONNX_SAME_AS_INPUT = ("Quant", "IntQuant", "FloatQuant", "BipolarQuant", "Trunc", "MultiThreshold")
# Inference follows a computed shape into a Reshape from opset 14. Opsets 11 to 13 are lifted to
# that, for which these attributes must become the second input.
LIFTED_OPSETS = range(11, 14)
BECAME_INPUTS = {"Squeeze": "axes", "Unsqueeze": "axes", "ReduceSum": "axes", "Split": "split"}


def shape_rule(node: ir.Node, opset: int) -> list[NodeProto]:
    """The standard nodes that infer as this one should: itself, if none is needed or known."""
    swapped = _standard_node(node) if node.inputs and node.outputs else None
    if swapped is None:
        return [bare_proto(node)]
    y = swapped.output[0]
    if node.op_type == "QLinearReduceMean" and opset >= FIRST_OPSET_WITH_AXES_INPUT:
        return _with_attribute_as_input(swapped, "axes")
    has_no_output_scale = node.op_type == "QGemm" and not input_of(node, QGEMM_OUTPUT_SCALE)
    if node.op_type == "MatMulIntegerToFloat" or has_no_output_scale:  # these give floats
        swapped.output[0] += "/integers"
        return [swapped, _node("Cast", swapped.output, y, to=TensorProto.FLOAT)]
    if has_channels_last(node) and swapped.op_type != "Identity":
        kernel = integers(attributes_of(node), "kernel_shape")
        if node.domain == QONNX_CHANNELS_LAST and node.op_type == "Conv":
            weights, swapped.input[1] = swapped.input[1], f"{y}/weights with channels first"
            turned = _node("Transpose", [weights], swapped.input[1], perm=_to_first(len(kernel)))
            return [turned, *_between_transposes(swapped, len(kernel), opset)]
        return _between_transposes(swapped, len(kernel), opset)
    return [swapped]


def _standard_node(node: ir.Node) -> NodeProto | None:
    """The standard node for one that needs another, but for its layout and its output's type."""
    operator = operator_of(node)
    outputs = list(map(name_of, node.outputs))

    def like(op_type: str, positions: Sequence[int] = (0,), kept: Sequence[str] = ()) -> NodeProto:
        swapped = _node(op_type, [name_of(input_of(node, at)) for at in positions], outputs[0])
        swapped.attribute.extend(each for each in bare_proto(node).attribute if each.name in kept)
        return swapped

    if operator in WINDOWED_POOLS:
        x = name_of(node.inputs[0])
        return helper.make_node("MaxPool", [x], outputs, **_floor_window(node))
    if operator in GLOBAL_POOLS:
        return like("GlobalMaxPool")
    if operator in NORMALIZATIONS and not any(outputs[1:]):
        return like("Identity")
    if operator == f"{MICROSOFT}.QLinearConcat":
        return like("Concat", range(2, len(node.inputs), 3), ["axis"])
    if operator == f"{MICROSOFT}.QLinearReduceMean":
        return like("ReduceMax", kept=["axes", "keepdims"])
    if node.domain == MICROSOFT and node.op_type in EQUIVALENTS:
        return like(*EQUIVALENTS[node.op_type])
    if operator == f"{QONNX_CHANNELS_LAST}.Conv":
        return like("Conv", (0, 1), CONVOLUTION)
    if operator == f"{QONNX_CHANNELS_LAST}.BatchNormalization":
        return like("Identity")
    if node.domain in QONNX_GENERAL and node.op_type in QONNX_SAME_AS_INPUT:
        return like("Identity")
    return None


def lifted(node: NodeProto) -> list[NodeProto]:
    """A node of one of `LIFTED_OPSETS`, as the opset after them writes it."""
    if not node.input or not node.output:
        return [node]
    if node.op_type == "Dropout":
        return [_node("Identity", node.input[:1], node.output[0])]
    if node.op_type in BECAME_INPUTS:
        return _with_attribute_as_input(node, BECAME_INPUTS[node.op_type])
    return [node]


def _with_attribute_as_input(node: NodeProto, name: str) -> list[NodeProto]:
    """The node with a list of integers moved from an attribute to its second input."""
    if values := [value for each in node.attribute if each.name == name for value in each.ints]:
        operand = f"{node.output[0]}/{name}"
        tensor = helper.make_tensor(operand, TensorProto.INT64, [len(values)], values)
        moved = helper.make_node(node.op_type, [node.input[0], operand], node.output)
        moved.attribute.extend(each for each in node.attribute if each.name != name)
        return [_node("Constant", [], operand, value=tensor), moved]
    return [node]


def _node(op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> NodeProto:
    return helper.make_node(op_type, inputs, [output], **attributes)


def _floor_window(node: ir.Node) -> dict[str, Any]:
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
    order = _to_first(kernel_rank)
    return [
        _node("Transpose", [x], node.input[0], perm=order),
        node,
        _node("Transpose", node.output[:1], y, perm=[0, *range(2, len(order)), 1]),
    ]


def _to_first(kernel_rank: int) -> list[int]:
    """The order of axes that moves the channels from last to first."""
    spatial_rank = kernel_rank or 2  # with no kernel to say, an image is likeliest
    return [0, spatial_rank + 1, *range(1, spatial_rank + 1)]
