"""Records what converters put round a pool: python record_steps.py NAME [FOLDER].

A case is a requantize operator on every 8-bit value, or for TOSA a MEAN of a .tflite
file. It is stored as the layer that qpool, with `convert=True`, turns into those operators.
"""

from __future__ import annotations

import json
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from corpus import DEFAULTS, Case
from host import corpus_name

CASES = 120
# A whole number of vectors, and a size that leaves a tail.
SHAPES = ([1, 16, 16, 16], [1, 7, 37, 1])


def draw(rng: np.random.Generator, dtypes: tuple[str, ...], is_mean: bool) -> tuple[Case, Any]:
    dtype = str(rng.choice(dtypes))
    limits = np.iinfo(dtype)
    scale = float(np.float32(rng.choice([0.125, rng.uniform(0.005, 0.3)])))
    ratio = rng.choice([2, 4, 0.5, 1.5, rng.uniform(0.1, 1), rng.uniform(1, 5)])
    quant, out_quant = (
        [float(np.float32(each)), int(rng.integers(limits.min, limits.max))]
        for each in (scale, scale * ratio)
    )
    case = {**DEFAULTS, "dtype": dtype, "layout": "NHWC", "quant": quant, "out_quant": out_quant}
    if is_mean:
        shape = [1, *rng.integers(2, 15, 2).tolist(), 64]
        levels = rng.integers(limits.min, limits.max, shape[-1])
        x = np.clip(levels + rng.integers(-20, 20, shape), limits.min, limits.max)
        return case | {"op": "mean", "kernel": "global", "shape": shape}, x.astype(dtype)
    shape = SHAPES[rng.integers(len(SHAPES))]
    x = (np.arange(np.prod(shape)) % 256 + limits.min).astype(dtype).reshape(shape)
    return case | {"op": "max", "kernel": [1, 1], "shape": shape}, x


def tflite_file(case: Case) -> bytes:
    from ai_edge_litert import schema_py_generated as schema
    from models_tflite import build, one_operator_model, output_shape, tensor

    if case["op"] == "mean":
        return build(case, output_shape(case))
    ends = [tensor(key, case["shape"], case["dtype"], case[key]) for key in ("quant", "out_quant")]
    return one_operator_model("QUANTIZE", schema.QuantizeOptionsT(), ends)


def on_litert(case: Case, x: Any, resolver: str) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kind = getattr(OpResolverType, resolver)
    model = Interpreter(model_content=tflite_file(case), experimental_op_resolver_type=kind)
    model.allocate_tensors()
    model.set_tensor(0, x)
    model.invoke()
    return model.get_tensor(1)


def on_micro(case: Case, x: Any) -> Any:
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    model = Interpreter.from_bytes(tflite_file(case), arena_size=2**16)
    model.set_input(x, 0)
    model.invoke()
    return model.get_output(0)


def on_onnxruntime(case: Case, x: Any) -> Any:
    import onnxruntime
    from models_onnx import QDQ_OPSET, quant_constants, serialize
    from onnx import helper

    onnxruntime.disable_telemetry_events()
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "xs", "xz"], ["real"]),
        helper.make_node("QuantizeLinear", ["real", "ys", "yz"], ["y"]),
    ]
    model = serialize(case, nodes, quant_constants(case), QDQ_OPSET)
    return onnxruntime.InferenceSession(model).run(None, {"x": x})[0]


def on_mnn(case: Case, x: Any) -> Any:
    """MNN goes through floats: out of one int8 graph, and into the next."""
    from record_mnn import IDENTITY, execute, model

    scale, zero_point = case["quant"]
    real = np.moveaxis((x.astype(np.float32) - zero_point) * np.float32(scale), -1, 1)
    for quant in (case["quant"], case["out_quant"]):
        net = model(list(real.shape), "float32", IDENTITY, [quant, quant], False)
        (real,), _ = execute(net, real, {"y": "float32"}, 0)
    scale, zero_point = case["out_quant"]
    return np.moveaxis(np.rint(real / np.float64(scale)) + zero_point, 1, -1).astype(x.dtype)


def on_tosa(case: Case, x: Any) -> Any:
    """The last RESCALE that Arm's converter writes, in the reference model."""
    import tosa_converter_for_tflite as converter
    from tosa_tools import tosa_reference_model as reference
    from tosa_tools import tosa_serializer as serializer

    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "m.tflite"), Path(folder, "m.mlir")
        source.write_bytes(tflite_file(case))
        as_text = converter.TosaConverterOutputFormat.Text
        converter.tflite_flatbuffer_to_tosa_mlir(str(source), str(result), as_text)
        text = result.read_text()
    constants = dict(re.findall(r'(%\d+) = "tosa.const"\(\) <\{values = dense<(-?\d+)>', text))
    *operands, mode = re.findall(r"rescale \S+ (\S+), (\S+), (\S+), (\S+) .*mode = (\w+)", text)[-1]
    if case["op"] == "mean":  # all before that RESCALE is exact
        x = (x.astype(np.int32) - case["quant"][1]).sum((1, 2), np.int32, keepdims=True)
    graph = serializer.TosaSerializer(
        targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False
    )
    types = {name: getattr(serializer.DType, name.upper()) for name in ("int8", "int32")}
    block = graph.currRegion.currBasicBlock
    graph.addInputTensor(block.addTensor("x", list(x.shape), types[x.dtype.name]))
    graph.addOutput(list(x.shape), types["int8"], "y")
    names = ["multiplier", "shift", "x_zp", "y_zp"]
    for name, operand, dtype in zip(
        names, operands, ("int32", "int8", x.dtype.name, "int8"), strict=True
    ):
        graph.addConst([1], types[dtype], np.array([int(constants[operand])], dtype), name)
    attribute = serializer.TosaSerializerAttribute()
    attribute.RescaleAttribute(True, getattr(serializer.RoundingMode, mode), False, False, False)
    graph.addOperator(serializer.Op.RESCALE, ["x", *names], ["y"], attribute)
    (y,), _ = reference.run(graph.serialize(), [x], tosa_level="EIGHTK")
    return np.frombuffer(y.tobytes(), np.int8).reshape(x.shape)


BOTH_SIGNS = ("int8", "uint8")
LIBRARIES: dict[str, tuple[Callable[[Case, Any], Any], tuple[str, ...]]] = {
    "tflite": (lambda *both: on_litert(*both, "BUILTIN_WITHOUT_DEFAULT_DELEGATES"), BOTH_SIGNS),
    "tflite-xnnpack": (lambda *both: on_litert(*both, "AUTO"), BOTH_SIGNS),
    "tflite-micro": (on_micro, ("int8",)),
    "onnxruntime": (on_onnxruntime, BOTH_SIGNS),
    "mnn": (on_mnn, ("int8",)),
    "tosa": (on_tosa, ("int8",)),
}


def main(library: str, folder: str = ".") -> None:
    run, dtypes = LIBRARIES[library]
    name, rng, lines, arrays = corpus_name(library), np.random.default_rng(0), [], {}
    for number in range(CASES):
        case, x = draw(rng, dtypes, is_mean=library == "tosa" and number % 2 == 1)
        lines.append(json.dumps({**case, "id": str(number), "runtime": name}))
        arrays |= {f"{number}.x": x, f"{number}.y": run(case, x)}
    header = json.dumps({"recorded_with": f"record_steps.py {library}"})
    Path(folder, f"{name}.jsonl").write_text("\n".join([header, *lines, ""]))
    np.savez_compressed(Path(folder, f"{name}.npz"), **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
