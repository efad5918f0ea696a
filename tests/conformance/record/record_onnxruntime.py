"""Records ONNX Runtime's CPU pooling operators: python record_onnxruntime.py."""

from __future__ import annotations

from typing import Any

import drawing as d
import numpy as np
import onnxruntime
from drawing import Arrays, Case, Rng
from onnx import TensorProto, helper, numpy_helper

onnxruntime.disable_telemetry_events()

OPSET = 22
OPERATORS = {"avg": "AveragePool", "max": "MaxPool", "l2": "LpPool"}
AUTO_PAD = {"valid": "VALID", "same": "SAME_UPPER", "same_lower": "SAME_LOWER"}


def attributes(case: Case) -> dict[str, Any]:
    result: dict[str, Any] = {"p": 2} if case["op"] == "l2" else {}
    if case["kernel"] == "global":
        return result
    kernel, stride, _ = d.window(case)
    result.update(kernel_shape=kernel, strides=stride, ceil_mode=int(case["ceil_mode"]))
    if isinstance(case["padding"], str):
        result["auto_pad"] = AUTO_PAD[case["padding"]]
    else:
        result["pads"] = [pair[side] for side in (0, 1) for pair in case["padding"]]
    if case["dilation"]:
        result["dilations"] = case["dilation"]
    if case["op"] == "avg":
        result["count_include_pad"] = int(case["count_include_pad"])
    return result


def quant_constants(case: Case) -> list[TensorProto]:
    values = [*case["quant"], *(case["out_quant"] or case["quant"])]
    return [
        numpy_helper.from_array(np.array(value, dtype), name)
        for name, value, dtype in zip(
            ["xs", "xz", "ys", "yz"], values, ["f4", case["dtype"]] * 2, strict=True
        )
    ]


def serialize(case: Case, nodes: list[Any], constants: list[Any], opset: int = OPSET) -> bytes:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(case["dtype"]))
    outputs = [helper.make_tensor_value_info("y", element, None)]
    if case.get("indices"):
        outputs.append(helper.make_tensor_value_info("indices", TensorProto.INT64, None))
    inputs = [helper.make_tensor_value_info("x", element, case["shape"])]
    graph = helper.make_graph(nodes, "pool", inputs, outputs, constants)
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()


def build(case: Case, opset: int = OPSET) -> bytes:
    name = ("Global" if case["kernel"] == "global" else "") + OPERATORS[case["op"]]
    options, constants = attributes(case), []
    if case["op"] == "avg" and case["quant"]:
        name, constants = "QLinear" + name, quant_constants(case)
        options.update(domain="com.microsoft", channels_last=int(d.channels_last(case)))
    elif d.channels_last(case):
        assert name == "MaxPool", "no such operator"
        assert not case.get("indices"), "NhwcMaxPool has no indices"
        name, options["domain"] = "NhwcMaxPool", "com.microsoft"
    outputs = ["y", "indices"] if case.get("indices") else ["y"]
    node = helper.make_node(name, ["x", *(c.name for c in constants)], outputs, **options)
    return serialize(case, [node], constants, opset)


def invoke(model: bytes, x: np.ndarray, optimize: bool = False) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
        return dict(zip(["y", "indices"], session.run(None, {"x": x}), strict=False))
    except Exception as error:  # its exception classes share no narrower base
        raise d.Rejected(shorten(str(error))) from error


def shorten(message: str) -> str:
    """Drops the C++ signature that precedes the reason."""
    return message.partition(" was false. ")[2].strip() or message.rpartition("Status Message: ")[2]


def run(case: Case, x: np.ndarray) -> Arrays:
    global_l2 = case["op"] == "l2" and case["kernel"] == "global"  # has no opset 22 kernel
    return invoke(build(case, 21 if global_l2 else OPSET), x)


def draw(rng: Rng, large: bool) -> Case:
    op = d.pick(rng, ["avg"] * 9 + ["max"] * 5 + ["l2"])
    floats = ["float32"] * 4 + ["float16"] + ["float64"] * (op == "max")
    quantized = op != "l2" and d.chance(rng, 0.8 if op == "avg" else 0.65)
    dtype = d.pick(rng, ["uint8", "int8"] if quantized else floats)
    rank = d.pick(rng, [1, 2, 2, 2, 2, 2, 3])
    last = quantized and d.chance(rng, 0.5 if op == "avg" else 0.35)
    case = d.draw_base(rng, op, dtype, rank, last, large)
    if quantized:
        case["quant"] = d.draw_quant(rng, dtype)
        if op == "avg" and d.chance(rng, 0.55):
            case["out_quant"] = d.draw_out_quant(rng, case)
    if case["kernel"] == "global":
        if op == "max" and last:
            case["kernel"] = d.spatial(case)
        return case
    explicit = [[d.between(rng, 0, k - 1) for _ in "ab"] for k in case["kernel"]]
    even = [[d.between(rng, 0, k // 2)] * 2 for k in case["kernel"]]
    case["padding"] = d.pick(rng, [*AUTO_PAD, "valid", explicit, explicit, even])
    case["ceil_mode"] = d.chance(rng, 0.35)
    if not (op == "avg" and quantized) and d.chance(rng, 0.25):
        case["dilation"] = [d.between(rng, 1, 3) for _ in range(rank)]
    if d.chance(rng, 0.08):
        d.overhang(rng, case)
    case["count_include_pad"] = op == "avg" and d.chance(rng, 0.5)
    if op == "max" and not last and d.chance(rng, 0.45):
        case["indices"] = True
    return case


def spoil(rng: Rng, case: Case) -> None:
    kind = d.pick(rng, ["geometry"] * 8 + ["dtype", "dtype", "ratio"])
    if kind == "geometry":
        kinds = ["kernel", "stride", "unit kernel", "empty", "dilation"]
        d.spoil_geometry(rng, case, kinds + ["big kernel", "padding"] * 2)
    elif kind == "dtype":
        needs_quant = case["op"] == "avg" and d.channels_last(case)
        case.update(dtype=d.pick(rng, d.DTYPES[:4] if needs_quant else d.DTYPES), out_quant=None)
        quantized = needs_quant or (d.is_integer(case) and d.chance(rng, 0.6))
        case["quant"] = d.draw_quant(rng, case["dtype"]) if quantized else None
    elif case["op"] == "avg" and case["quant"]:
        case.update(kernel="global", stride=None, padding="valid")
        case.update(ceil_mode=False, count_include_pad=False)
        multiplier = d.pick(rng, [2.0**-34, 2.0**-31, 200, 300, 5000])
        scale, zero_point = case["quant"]
        case["out_quant"] = [d.f32(scale / multiplier / np.prod(d.spatial(case))), zero_point]


def leading_padding(case: Case) -> list[int]:
    if not isinstance(case["padding"], str):
        return [pair[0] for pair in case["padding"]]
    result = []
    for size, k, s, _ in zip(d.spatial(case), *d.window(case), strict=True):
        total = (-(-size // s) - 1) * s + k - size  # the runtime leaves dilation out of this
        halves = {"valid": 0, "same": total / 2, "same_lower": (total + 1) / 2}
        result.append(int(halves[case["padding"]]))
    return result


def undefined(case: Case, result_shape: list[int]) -> str | None:
    if 0 not in result_shape and (
        0 in d.spatial(case) or d.has_empty_window(case, result_shape, leading_padding(case))
    ):
        return "garbage: a window holds no input cell"
    return None


if __name__ == "__main__":
    recorded_with = (
        f"onnxruntime {onnxruntime.__version__}, CPU provider, x86-64 AVX-512, "
        f"opset {OPSET} (GlobalLpPool: 21), one node, graph optimisation off"
    )
    d.record("onnxruntime", recorded_with, run, draw, spoil, undefined)
