"""Turns a case into the parts of an ONNX model."""

from __future__ import annotations

from typing import Any

import numpy as np
from corpus import Case
from geometry import window
from onnx import TensorProto, helper, numpy_helper

QDQ_OPSET = 21
OPERATORS = {"avg": "AveragePool", "max": "MaxPool", "l2": "LpPool"}
AUTO_PAD = {"valid": "VALID", "same": "SAME_UPPER", "same_lower": "SAME_LOWER"}


def operator_name(case: Case) -> str:
    name = OPERATORS[case["op"]]
    return f"Global{name}" if case["kernel"] == "global" else name


def attributes(case: Case) -> dict[str, Any]:
    result: dict[str, Any] = {"p": 2} if case["op"] == "l2" else {}
    if case["kernel"] == "global":
        return result
    kernel, stride, _ = window(case)
    result.update(kernel_shape=kernel, strides=stride, ceil_mode=int(case["ceil_mode"]))
    if isinstance(case["padding"], str):
        result["auto_pad"] = AUTO_PAD[case["padding"]]
    else:
        before, after = zip(*case["padding"], strict=True)
        result["pads"] = [*before, *after]
    if case["dilation"]:
        result["dilations"] = case["dilation"]
    if case["op"] == "avg":
        result["count_include_pad"] = int(case["count_include_pad"])
    return result


def quant_constants(case: Case) -> list[TensorProto]:
    constants = []
    for tensor, quant in (("x", case["quant"]), ("y", case["out_quant"] or case["quant"])):
        scale, zero_point = np.array(quant[0], np.float32), np.array(quant[1], case["dtype"])
        constants.append(numpy_helper.from_array(scale, f"{tensor}s"))
        constants.append(numpy_helper.from_array(zero_point, f"{tensor}z"))
    return constants


def serialize(case: Case, nodes: list[Any], constants: list[Any], opset: int) -> bytes:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(case["dtype"]))
    outputs = [helper.make_tensor_value_info("y", element, None)]
    if case.get("indices"):
        outputs.append(helper.make_tensor_value_info("indices", TensorProto.INT64, None))
    inputs = [helper.make_tensor_value_info("x", element, case["shape"])]
    graph = helper.make_graph(nodes, "pool", inputs, outputs, constants)
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()


def build_qdq(case: Case) -> bytes:
    """DequantizeLinear, the float operator, and QuantizeLinear."""
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "xs", "xz"], ["real"]),
        helper.make_node(operator_name(case), ["real"], ["pooled"], **attributes(case)),
        helper.make_node("QuantizeLinear", ["pooled", "ys", "yz"], ["y"]),
    ]
    return serialize(case, nodes, quant_constants(case), QDQ_OPSET)
