"""What ONNX's operators do, in the terms of a `Graph`, and what a pool's attributes mean."""

from __future__ import annotations

import re
from typing import Any

import onnx_ir as ir

from qpool._core.config import Padding, PoolConfig
from qpool._core.graph import Kind
from qpool.models._errors import Unreadable
from qpool.models._onnx.values import MICROSOFT, attributes_of, operator_of

# QONNX's domains. FINN's files have its general operators under an older name.
QONNX_CHANNELS_LAST = "qonnx.custom_op.channels_last"
QONNX_GENERAL = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")
NCHWC = f"{MICROSOFT}.nchwc"  # the blocked layout, in a graph that ONNX Runtime has optimized
WINDOWED_POOLS = {
    f"{NCHWC}.MaxPool": "max",
    f"{NCHWC}.AveragePool": "avg",
    "MaxPool": "max",
    "AveragePool": "avg",
    "LpPool": "l2",
    f"{MICROSOFT}.NhwcMaxPool": "max",
    f"{MICROSOFT}.QLinearAveragePool": "avg",
    f"{QONNX_CHANNELS_LAST}.MaxPool": "max",
    f"{QONNX_CHANNELS_LAST}.AveragePool": "avg",
    **{f"{domain}.MaxPoolNHWC": "max" for domain in QONNX_GENERAL},
}
GLOBAL_POOLS = {
    f"{NCHWC}.GlobalMaxPool": "max",
    f"{NCHWC}.GlobalAveragePool": "avg",
    "GlobalMaxPool": "max",
    "GlobalAveragePool": "avg",
    "GlobalLpPool": "l2",
    f"{MICROSOFT}.QLinearGlobalAveragePool": "avg",
}
POOLS = WINDOWED_POOLS | GLOBAL_POOLS
REDUCTIONS = {
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceSum": "sum",
    f"{MICROSOFT}.QLinearReduceMean": "mean",
}
AUTO_PADS = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


# These round floats, and give floats again.
FAKE_QUANTIZERS = tuple(
    f"{domain}.{name}" for domain in QONNX_GENERAL for name in ("Quant", "IntQuant")
)
_OTHER_QUANTIZERS = ("BipolarQuant", "FloatQuant", "MultiThreshold", "Trunc")
_OPERATORS: dict[Kind, tuple[str, ...]] = {
    "quantize": ("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear"),
    "dequantize": ("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear"),
    "pool": tuple(POOLS),
    "reduce": tuple(REDUCTIONS),
    "identity": ("Identity", f"{NCHWC}.ReorderInput", f"{NCHWC}.ReorderOutput"),
    "reshape": ("Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    "transpose": ("Transpose",),
    "select": ("Slice", "Split", "Gather", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"),
    "gather": ("GatherND",),
    "pad": ("Pad",),
    "clamp": ("Relu", "Clip"),
    "add": ("Add",),
    "subtract": ("Sub",),
    "multiply": ("Mul",),
    "divide": ("Div",),
    "abs": ("Abs",),
    "round": (
        *("Round", "Floor", "DynamicQuantizeLinear", *FAKE_QUANTIZERS),
        *(f"{domain}.{name}" for domain in QONNX_GENERAL for name in _OTHER_QUANTIZERS),
    ),
    "math": ("Pow", "Sqrt", "Reciprocal", "Neg", "Exp", "Log", "Max", "Cast"),
    "activation": (
        *("Dropout", "Concat", "Resize", "Where", "Sum", "Min", "LeakyRelu", "PRelu", "Elu"),
        *("Selu", "Gelu", "Erf", "Tanh", "Mish", "Swish", "Sigmoid", "HardSigmoid", "HardSwish"),
        "Softplus",
        *(
            f"{MICROSOFT}.QLinear{name}"
            for name in ("Add", "Mul", "Concat", "LeakyRelu", "Sigmoid")
        ),
    ),
}
_KINDS = {name: kind for kind, names in _OPERATORS.items() for name in names}
# An operator with one of these in its name has a channel axis.
_FIX_THE_LAYOUT = ("Conv", "Pool", "BatchNorm", "InstanceNorm", "GroupNormalization", "LRN")
# These work on the last axis, which suggests that it holds features.
_SUGGEST_FEATURES_LAST = ("MatMul", "LayerNormalization", "Softmax")
# Each holds a whole graph that was compiled for an accelerator.
COMPILED = ("EPContext", "Snpe")
# The pools of these domains all have "pool" in their names.
KNOWN_DOMAINS = (
    *("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training"),
    *(MICROSOFT, NCHWC, "com.ms.internal.nhwc", QONNX_CHANNELS_LAST),
)
# These stand in ONNX's own domain, and run code that is not in the graph.
ESCAPES = ("ATen", "PythonOp")
# An operator with one of these in its name has another reason to change a shape.
OTHER_JOBS = ("conv", "matmul", "gemm", "attention", "im2col", "unpool")


_QUANTIZER = re.compile(r"(?i)(quant(ize)?(linear)?|fixneuron)$")


def kind_of(node: ir.Node) -> Kind:
    is_layer = channel_axis_of(node)[0] is not None or "Gemm" in node.op_type
    if operator_of(node) in _KINDS or is_layer:
        return _KINDS.get(operator_of(node), "layer")
    # Other tools have quantizers of their own, such as AMD's ExtendedQuantizeLinear and FixNeuron.
    return "round" if _QUANTIZER.search(node.op_type) else "other"


def channel_axis_of(node: ir.Node) -> tuple[int | None, bool]:
    """Where the operator puts its channels, and whether that is only likely."""
    if any(word in node.op_type for word in _FIX_THE_LAYOUT):
        return -1 if has_channels_last(node) else 1, False
    return -1 if node.op_type in _SUGGEST_FEATURES_LAST else None, True


def has_channels_last(node: ir.Node) -> bool:
    is_named_so = "nhwc" in operator_of(node).lower() or node.domain == QONNX_CHANNELS_LAST
    return is_named_so or bool(attributes_of(node).get("channels_last"))


def pool_config(node: ir.Node) -> PoolConfig:
    """The configuration of a node whose operator is in `POOLS`."""
    op, power = POOLS[operator_of(node)], attributes_of(node).get("p", 2)
    if op == "l2" and power != 2:
        raise Unreadable(f"it takes the norm with p={power}, and qpool has only p=2")
    if operator_of(node) in GLOBAL_POOLS:
        return PoolConfig(op, "global")
    return window_config(op, node)


def window_config(op: str, node: ir.Node) -> PoolConfig:
    """The node's window, as the configuration of `op`."""
    attributes = attributes_of(node)
    kernel = integers(attributes, "kernel_shape")
    if not kernel:
        raise Unreadable("it has no kernel_shape")
    return PoolConfig(
        op,
        kernel,
        stride=integers(attributes, "strides") or (1,) * len(kernel),
        padding=_padding(attributes),
        dilation=integers(attributes, "dilations") or 1,
        ceil_mode=bool(attributes.get("ceil_mode")),
        count_include_pad=op == "avg" and bool(attributes.get("count_include_pad")),
    )


def integers(attributes: dict[str, Any], name: str) -> list[int]:
    """An attribute that lists integers. It is empty if the node lacks it."""
    values = attributes.get(name, [])
    if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
        raise Unreadable(f"its attribute {name} is not a list of integers")
    return values


def _padding(attributes: dict[str, Any]) -> Padding:
    auto_pad = str(attributes.get("auto_pad", ""))
    if auto_pad in AUTO_PADS:  # ONNX Runtime then ignores `pads`
        return AUTO_PADS[auto_pad]
    if auto_pad not in ("", "NOTSET"):
        raise Unreadable(f"its auto_pad, {auto_pad!r}, is not one that ONNX defines")
    pads = integers(attributes, "pads")
    if len(pads) % 2:
        raise Unreadable(f"its pads, {pads}, are not a start and an end for each axis")
    if not pads:
        return 0
    rank = len(pads) // 2
    return list(zip(pads[:rank], pads[rank:], strict=True))
