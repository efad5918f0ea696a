"""Records ONNX Runtime's CPU pooling operators: python record_onnxruntime.py."""

from __future__ import annotations

import numpy as np
import onnxruntime
from corpus import Arrays, Case
from drawing import (
    DTYPES,
    INTEGER_DTYPES,
    Rng,
    between,
    chance,
    draw_base,
    draw_onnx_padding,
    draw_out_quant,
    draw_quant,
    f32,
    overhang,
    pick,
    spoil_geometry,
)
from geometry import ceil_div, channels_last, has_empty_window, is_integer, spatial, window
from host import corpus_name, processor
from isolation import Rejected
from models_onnx import attributes, operator_name, quant_constants, serialize
from onnx import helper
from recording import Library, record

onnxruntime.disable_telemetry_events()

OPSET = 22
GLOBAL_L2_OPSET = 21  # GlobalLpPool has no kernel at opset 22


def build(case: Case, opset: int = OPSET) -> bytes:
    name = operator_name(case)
    options, constants = attributes(case), []
    if case["op"] == "avg" and case["quant"]:
        name, constants = "QLinear" + name, quant_constants(case)
        options.update(domain="com.microsoft", channels_last=int(channels_last(case)))
    elif channels_last(case):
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
        outputs = zip(["y", "indices"], session.run(None, {"x": x}), strict=False)
    except Exception as error:  # its exception classes share no narrower base
        raise Rejected(shorten(str(error))) from error
    # Arm's float16 max gives None for its indices.
    return {name: array for name, array in outputs if array is not None}


def shorten(message: str) -> str:
    """Drops the C++ signature that precedes the reason."""
    return message.partition(" was false. ")[2].strip() or message.rpartition("Status Message: ")[2]


def run(case: Case, x: np.ndarray) -> Arrays:
    global_l2 = case["op"] == "l2" and case["kernel"] == "global"
    return invoke(build(case, GLOBAL_L2_OPSET if global_l2 else OPSET), x)


def draw(rng: Rng, large: bool) -> Case:
    op = pick(rng, ["avg"] * 9 + ["max"] * 5 + ["l2"])
    floats = ["float32"] * 4 + ["float16"]
    if op == "max":
        floats.append("float64")
    quantized = op != "l2" and chance(rng, 0.8 if op == "avg" else 0.65)
    dtype = pick(rng, ["uint8", "int8"] if quantized else floats)
    rank = pick(rng, [1, 2, 2, 2, 2, 2, 3])
    last = quantized and chance(rng, 0.5 if op == "avg" else 0.35)
    case = draw_base(rng, op, dtype, rank, last, large)
    if quantized:
        case["quant"] = draw_quant(rng, dtype)
        if op == "avg" and chance(rng, 0.55):
            case["out_quant"] = draw_out_quant(rng, case)
    if case["kernel"] == "global":
        if op == "max" and last:
            case["kernel"] = spatial(case)
        return case
    draw_onnx_padding(rng, case)
    if not (op == "avg" and quantized) and chance(rng, 0.25):
        case["dilation"] = [between(rng, 1, 3) for _ in range(rank)]
    if chance(rng, 0.08):
        overhang(rng, case)
    case["count_include_pad"] = op == "avg" and chance(rng, 0.5)
    if op == "max" and not last and chance(rng, 0.45):
        case["indices"] = True
    return case


def spoil(rng: Rng, case: Case) -> None:
    kind = pick(rng, ["geometry"] * 8 + ["dtype", "dtype", "ratio"])
    if kind == "geometry":
        kinds = ["kernel", "stride", "unit kernel", "empty", "dilation"]
        spoil_geometry(rng, case, kinds + ["big kernel", "padding"] * 2)
    elif kind == "dtype":
        needs_quant = case["op"] == "avg" and channels_last(case)
        case.update(dtype=pick(rng, INTEGER_DTYPES if needs_quant else DTYPES), out_quant=None)
        quantized = needs_quant or (is_integer(case) and chance(rng, 0.6))
        case["quant"] = draw_quant(rng, case["dtype"]) if quantized else None
    elif case["op"] == "avg" and case["quant"]:
        case.update(kernel="global", stride=None, padding="valid")
        case.update(ceil_mode=False, count_include_pad=False)
        # On both sides of the limits of 2**-32 and 256.
        multiplier = pick(rng, [2.0**-34, 2.0**-31, 200, 300, 5000])
        scale, zero_point = case["quant"]
        case["out_quant"] = [f32(scale / multiplier / np.prod(spatial(case))), zero_point]


def leading_padding(case: Case) -> list[int]:
    if not isinstance(case["padding"], str):
        return [pair[0] for pair in case["padding"]]
    result = []
    for size, kernel, stride, _ in zip(spatial(case), *window(case), strict=True):
        # ONNX Runtime leaves the dilation out of this, and halves it toward zero.
        total = (ceil_div(size, stride) - 1) * stride + kernel - size
        halves = {"valid": 0, "same": total / 2, "same_lower": (total + 1) / 2}
        result.append(int(halves[case["padding"]]))
    return result


def undefined(case: Case, result_shape: list[int]) -> str | None:
    if 0 not in result_shape and (
        0 in spatial(case) or has_empty_window(case, result_shape, leading_padding(case))
    ):
        return "garbage: a window holds no input cell"
    return None


def library() -> Library:
    how = (
        f"onnxruntime {onnxruntime.__version__}, CPU provider, {processor()}, "
        f"opset {OPSET} (GlobalLpPool: {GLOBAL_L2_OPSET}), one node, graph optimisation off"
    )
    return Library(corpus_name("onnxruntime"), how, run, draw, spoil, undefined)


if __name__ == "__main__":
    record(library())
