"""Records LiteRT's pooling operators and its MEAN over H and W.

python record_tflite.py [--mean-only] [tflite] [tflite-xnnpack]

With --mean-only, the pooling cases already on disk are kept and only the MEAN cases are redone.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import sys
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import drawing as d
import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from corpus import DEFAULTS, Corpus
from drawing import Arrays, Case, Rng

OPERATORS = {"avg": "AVERAGE_POOL_2D", "max": "MAX_POOL_2D", "l2": "L2_POOL_2D"}
RESOLVERS = {
    "tflite": (OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, "builtin kernels, no delegate"),
    "tflite-xnnpack": (OpResolverType.AUTO, "default interpreter (XNNPACK delegate, else builtin)"),
}
# Each is recorded with and without keep_dims, and each of those with equal and other quantization.
MEAN_DTYPES = ["int8"] * 12 + ["uint8"] * 4 + ["int16"] * 2 + ["float32"] * 2
MEAN_CHANNELS = [1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 70, 127, 128, 129]
MEAN_INPUT_BYTES = 8000


def tensor(shape: list[int], dtype: str, quant: list[Any] | None, buffer: int = 0) -> Any:
    result = schema.TensorT()
    result.shape, result.buffer, result.name = shape, buffer, "tensor"
    result.type = getattr(schema.TensorType, dtype.upper())
    if quant:
        result.quantization = schema.QuantizationParametersT()
        result.quantization.scale, result.quantization.zeroPoint = [quant[0]], [quant[1]]
    return result


def one_operator_model(name: str, options: Any, tensors: list[Any], constant: bytes = b"") -> bytes:
    """The first tensor is the input and the last the output; buffer 1 holds `constant`."""
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
    operator = schema.OperatorT()
    operator.inputs, operator.outputs = list(range(len(tensors) - 1)), [len(tensors) - 1]
    operator.builtinOptions = options
    operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
    graph = schema.SubGraphT()
    graph.tensors, graph.operators = tensors, [operator]
    graph.inputs, graph.outputs = [0], operator.outputs
    model = schema.ModelT()
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [graph]
    model.buffers = [schema.BufferT(), schema.BufferT()]
    model.buffers[1].data = np.frombuffer(constant, np.uint8)
    builder = flatbuffers.Builder(512)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def build_mean(case: Case) -> bytes:
    options = schema.ReducerOptionsT()
    options.keepDims = case.get("keep_dims", True)
    batch, _, _, channels = case["shape"]
    tensors = [
        tensor(case["shape"], case["dtype"], case["quant"]),
        tensor([2], "int32", None, buffer=1),
        tensor(
            [batch, 1, 1, channels] if options.keepDims else [batch, channels],
            case.get("out_dtype", case["dtype"]),
            case["out_quant"] or case["quant"],
        ),
    ]
    return one_operator_model("MEAN", options, tensors, np.array([1, 2], "<i4").tobytes())


def build(case: Case) -> bytes:
    if case["op"] == "mean":
        return build_mean(case)
    kernel, stride, _ = d.window(case)
    options = schema.Pool2DOptionsT()
    options.filterHeight, options.filterWidth = kernel
    options.strideH, options.strideW = stride
    options.padding = getattr(schema.Padding, case["padding"].upper())
    activation = case.get("activation", "none").upper()
    options.fusedActivationFunction = getattr(schema.ActivationFunctionType, activation)
    # Only a hint: the interpreter resizes the output.
    hint = [
        max((size - (1 if case["padding"] == "same" else k)) // max(s, 1) + 1, 1)
        for size, k, s in zip(d.spatial(case), kernel, stride, strict=True)
    ]
    shape = case["shape"]
    tensors = [
        tensor(shape, case["dtype"], case["quant"]),
        tensor(
            [shape[0], *hint, shape[3]],
            case.get("out_dtype", case["dtype"]),
            case["out_quant"] or case["quant"],
        ),
    ]
    return one_operator_model(OPERATORS[case["op"]], options, tensors)


def invoke(model: bytes, x: np.ndarray, resolver: OpResolverType) -> tuple[np.ndarray, bool]:
    """The output, and whether a delegate took the operator."""
    try:
        interpreter = Interpreter(
            model_content=model, num_threads=1, experimental_op_resolver_type=resolver
        )
        interpreter.allocate_tensors()
        if x.size:
            interpreter.set_tensor(0, x)
        interpreter.invoke()
    except (RuntimeError, ValueError) as error:
        raise d.Rejected(str(error) or "failed with no message") from error
    out = interpreter.get_output_details()[0]
    delegated = any(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())
    if 0 in out["shape"]:
        return np.empty(out["shape"], out["dtype"]), delegated
    return interpreter.get_tensor(out["index"]), delegated


def run(case: Case, x: np.ndarray, resolver: OpResolverType) -> Arrays:
    y = invoke(build(case), x, resolver)[0]
    return {"y": y if case.get("keep_dims", True) else y[:, None, None, :]}


def draw(rng: Rng, large: bool) -> Case:
    op = d.pick(rng, ["avg"] * 8 + ["max"] * 4 + ["l2"])
    dtype = d.pick(rng, ["uint8", "int8"] * 3 + ["int16", "int16", "float32", "float32"])
    case = d.draw_base(rng, op, "float32" if op == "l2" else dtype, 2, True, large)
    if case["kernel"] != "global" and d.chance(rng, 0.55):
        case["padding"] = "same"
        if d.chance(rng, 0.2):
            case["kernel"] = [k + d.between(rng, 0, 3) for k in case["kernel"]]
    if d.is_integer(case):
        case["quant"] = d.draw_quant(rng, case["dtype"])
        if d.chance(rng, 0.15):
            case["out_quant"] = d.draw_out_quant(rng, case)
    if d.chance(rng, 0.3):
        case["activation"] = d.pick(rng, ["relu", "relu6", "relu_n1_to_1"])
    return case


def spoil(rng: Rng, case: Case, resolver: OpResolverType) -> None:
    kind = d.pick(rng, ["geometry"] * 5 + ["dtype", "dtype", "out_dtype", "l2"] + ["quant"] * 3)
    if kind == "geometry":
        kinds = ["kernel", "stride", "big kernel", "big kernel", "unit kernel", "empty"]
        d.spoil_geometry(rng, case, kinds)
        if resolver == OpResolverType.AUTO:  # its verdict on an empty batch varies between runs
            case["shape"][0] = max(case["shape"][0], 1)
    elif kind == "dtype":
        case.update(dtype=d.pick(rng, d.DTYPES), quant=None, out_quant=None)
        if d.is_integer(case) and d.chance(rng, 0.7):
            case["quant"] = d.draw_quant(rng, case["dtype"])
    elif kind == "out_dtype":
        case["out_dtype"] = d.pick(rng, ["uint8", "int8", "int16", "float32"])
        if case["quant"]:
            case.update(quant=[case["quant"][0], 0], out_quant=None)
    elif kind == "l2":
        case["op"] = "l2"
    elif case["quant"]:
        scale, zero_point = case["quant"]
        other = zero_point + (-1 if zero_point > 0 else 1)
        nearly = [[d.f32(scale + step), zero_point] for step in (5e-7, 3e-6)]
        case["out_quant"] = d.pick(rng, [*nearly, [scale, other], d.draw_out_quant(rng, case)])


def undefined(case: Case, result_shape: list[int], resolver: OpResolverType) -> str | None:
    if 0 in result_shape:
        return None
    if d.is_integer(case) and not case["quant"] and "activation" in case:
        return "garbage: a clamp with no scale to convert it"
    if resolver == OpResolverType.AUTO and (case["op"], case["dtype"]) == ("avg", "float32"):
        x = np.random.default_rng(0).random(case["shape"], np.float32)
        y, mean = (run(case, x, r)["y"] for r in (resolver, OpResolverType.BUILTIN_REF))
        if y.shape == mean.shape and not np.allclose(y, mean, atol=1e-4):
            return "garbage: not the mean of the window"
    return None


def draw_mean(rng: Rng, dtype: str, keep_dims: bool, converts: bool) -> Case:
    side = d.pick(rng, [1, 2, 2, 3, 4, 6, 6, 7, 7, 8, 10, 14])
    small, large = ([d.between(rng, *ends) for _ in "HW"] for ends in ((1, 14), (15, 32)))
    plane = d.pick(rng, [[side, side]] * 6 + [small] * 3 + [large])
    batch = d.pick(rng, [1, 1, 1, 2])
    room = MEAN_INPUT_BYTES // (batch * math.prod(plane) * np.dtype(dtype).itemsize)
    fitting = [c for c in MEAN_CHANNELS if c <= max(room, 1)]
    channels = max(d.pick(rng, fitting) for _ in "ab")  # a case has only N x C outputs
    case = {
        **DEFAULTS,
        "op": "mean",
        "dtype": dtype,
        "shape": [batch, *plane, channels],
        "kernel": "global",
    }
    if d.is_integer(case):
        case["quant"] = d.draw_quant(rng, dtype)
        if dtype == "int16":  # any other zero point is rejected
            case["quant"][1] = 0
        while converts and case["out_quant"] in (None, case["quant"]):
            case["out_quant"] = d.draw_out_quant(rng, case)
            if d.chance(rng, 0.5):  # near-ties, which the last bit of a float32 factor decides
                ratio = d.pick(rng, [1 / 3, 2 / 3, 0.4, 0.8, 1.2, 4 / 3])
                case["out_quant"][0] = d.f32(case["quant"][0] * ratio)
            if dtype == "int16":
                case["out_quant"][1] = 0
    return case if keep_dims else {**case, "keep_dims": False}


def draw_mean_input(rng: Rng, case: Case) -> np.ndarray:
    """Mostly aims each channel's sum at a tie of the output, since noise alone rarely meets one."""
    if not d.is_integer(case) or d.chance(rng, 0.2):
        return d.draw_input(rng, case)
    batch, height, width, channels = case["shape"]
    cells, info = height * width, np.iinfo(case["dtype"])
    scale, zero_point = case["quant"]
    out_scale, out_zero_point = case["out_quant"] or case["quant"]
    ratio, size = scale / out_scale, (batch, 1, channels)
    ends = (np.array([info.min, info.max]) - zero_point) * ratio + out_zero_point
    low, high = np.clip(ends, info.min - 2, info.max + 2)
    target = rng.uniform(low, high, size)
    target = np.where(rng.random(size) < 0.6, np.floor(target) + 0.5, target)
    sums = np.rint(((target - out_zero_point) / ratio + zero_point) * cells).astype(np.int64)
    sums += rng.choice([-1, 0, 0, 0, 0, 1], size)
    sums = np.clip(sums, info.min * cells, info.max * cells)
    x = (sums + np.arange(cells)[:, None]) // cells
    # Noise that one cell gains and another loses leaves the sum alone.
    half = cells // 2
    room = np.minimum(info.max - x[:, :half], x[:, half : 2 * half] - info.min)
    noise = rng.integers(0, room + 1)
    x[:, :half] += noise
    x[:, half : 2 * half] -= noise
    return rng.permuted(x, axis=1).reshape(case["shape"]).astype(case["dtype"])


def spoiled_means(rng: Rng) -> list[Case]:
    """Recorded for their verdicts only."""
    cases = [draw_mean(rng, dtype, True, True) for dtype in ("int16", "int16", "int8", "float32")]
    cases[0]["quant"][1] = d.between(rng, 1, 300)
    cases[1]["out_quant"][1] = -d.between(rng, 1, 300)
    cases[2]["out_quant"][0] = d.f32(cases[2]["quant"][0] * d.pick(rng, [1 / 300, 300]))
    cases[3]["dtype"] = "float64"
    return cases


def without_means(runtime: str, recorded_with: str, folder: Path) -> Corpus:
    """The pooling cases on disk, which come before the MEAN cases."""
    corpus = Corpus(runtime, recorded_with, folder)
    lines = (corpus.folder / f"{runtime}.jsonl").read_text().splitlines()
    header, *cases = map(json.loads, lines)
    if header["recorded_with"] != recorded_with:
        sys.exit(f"{runtime} was recorded with {header['recorded_with']}: record all of it again")
    corpus.cases = [case for case in cases if case["op"] != "mean"]
    kept = {case["id"] for case in corpus.cases}
    with np.load(corpus.folder / f"{runtime}.npz") as arrays:
        corpus.arrays = {name: arrays[name] for name in arrays if name.split(".")[0] in kept}
    return corpus


def record_means(runtime: str, recorded_with: str, runner: d.Run) -> None:
    """Appends to the corpus, from a random stream of its own."""
    for folder, seed in d.destinations(d.SEED):
        rng = np.random.default_rng([seed, zlib.crc32(f"{runtime} mean".encode())])
        corpus = without_means(runtime, recorded_with, folder)
        before = len(corpus.cases)
        for dtype, keep_dims, converts in itertools.product(MEAN_DTYPES, *[(True, False)] * 2):
            case = draw_mean(rng, dtype, keep_dims, converts)
            x = draw_mean_input(rng, case)
            verdict, arrays = d.isolated(runner, case, x)
            if not verdict["accepted"] or "undefined" in verdict:
                raise RuntimeError(f"{verdict} for {case}")
            corpus.add({**case, **verdict}, x=x, **arrays)
        for case in spoiled_means(rng):
            corpus.add({**case, **d.isolated(runner, case, d.draw_input(rng, case))[0]})
        corpus.save()
        print(runtime, folder, {"mean": len(corpus.cases) - before}, flush=True)


if __name__ == "__main__":
    for runtime in [name for name in sys.argv[1:] if name != "--mean-only"] or RESOLVERS:
        resolver, how = RESOLVERS[runtime]
        recorded_with = f"ai-edge-litert {version('ai-edge-litert')}, x86-64 AVX-512, {how}"
        runner, spoiler, judge = (
            functools.partial(f, resolver=resolver) for f in (run, spoil, undefined)
        )
        if "--mean-only" not in sys.argv:
            d.record(runtime, recorded_with, runner, draw, spoiler, judge)
        record_means(runtime, recorded_with, runner)
