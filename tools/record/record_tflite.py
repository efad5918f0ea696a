"""Records LiteRT's pooling operators and its MEAN over H and W.

python record_tflite.py [--mean-only] [tflite] [tflite-xnnpack]
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from corpus import Arrays, Case, Corpus, destinations
from drawing import (
    DTYPES,
    Rng,
    between,
    chance,
    draw_base,
    draw_input,
    draw_out_quant,
    draw_quant,
    f32,
    pick,
    spoil_geometry,
)
from drawing_means import MEAN_DTYPES, draw_mean, draw_mean_input, spoiled_means
from geometry import is_integer, spatial, window
from host import corpus_name, processor
from isolation import Rejected
from recording import SEED, Library, kind_of, observe, random_stream, record

OPERATORS = {"avg": "AVERAGE_POOL_2D", "max": "MAX_POOL_2D", "l2": "L2_POOL_2D"}
RESOLVERS = {
    "tflite": (OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, "builtin kernels, no delegate"),
    "tflite-xnnpack": (OpResolverType.AUTO, "default interpreter (XNNPACK delegate, else builtin)"),
}


def tensor(shape: list[int], dtype: str, quant: list[Any] | None, buffer: int = 0) -> Any:
    result = schema.TensorT()
    result.shape, result.buffer, result.name = shape, buffer, "tensor"
    result.type = getattr(schema.TensorType, dtype.upper())
    if quant:
        result.quantization = schema.QuantizationParametersT()
        scale, zero_point = quant
        result.quantization.scale, result.quantization.zeroPoint = [scale], [zero_point]
    return result


def one_operator_model(name: str, options: Any, tensors: list[Any], constant: bytes = b"") -> bytes:
    """The first tensor is the input and the last the output; buffer 1 holds `constant`."""
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
    operator = schema.OperatorT()
    operator.inputs, operator.outputs = list(range(len(tensors) - 1)), [len(tensors) - 1]
    operator.builtinOptions = options
    operator.builtinOptionsType = getattr(
        schema.BuiltinOptions, type(options).__name__.removesuffix("T")
    )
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
    kernel, stride, _ = window(case)
    options = schema.Pool2DOptionsT()
    options.filterHeight, options.filterWidth = kernel
    options.strideH, options.strideW = stride
    options.padding = getattr(schema.Padding, case["padding"].upper())
    activation = case.get("activation", "none").upper()
    options.fusedActivationFunction = getattr(schema.ActivationFunctionType, activation)
    # Only a hint: the interpreter resizes the output.
    hint = []
    for size, length, step in zip(spatial(case), kernel, stride, strict=True):
        room = size - 1 if case["padding"] == "same" else size - length
        hint.append(max(room // max(step, 1) + 1, 1))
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
        raise Rejected(str(error) or "failed with no message") from error
    out = interpreter.get_output_details()[0]
    delegated = any(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())
    if 0 in out["shape"]:
        return np.empty(out["shape"], out["dtype"]), delegated
    return interpreter.get_tensor(out["index"]), delegated


def run(case: Case, x: np.ndarray, resolver: OpResolverType) -> Arrays:
    y, _ = invoke(build(case), x, resolver)
    return {"y": y if case.get("keep_dims", True) else y[:, None, None, :]}


def draw(rng: Rng, large: bool) -> Case:
    op = pick(rng, ["avg"] * 8 + ["max"] * 4 + ["l2"])
    dtype = pick(rng, ["uint8", "int8"] * 3 + ["int16", "int16", "float32", "float32"])
    case = draw_base(rng, op, "float32" if op == "l2" else dtype, 2, True, large)
    if case["kernel"] != "global" and chance(rng, 0.55):
        case["padding"] = "same"
        if chance(rng, 0.2):
            case["kernel"] = [k + between(rng, 0, 3) for k in case["kernel"]]
    if is_integer(case):
        case["quant"] = draw_quant(rng, case["dtype"])
        if chance(rng, 0.15):
            case["out_quant"] = draw_out_quant(rng, case)
    if chance(rng, 0.3):
        case["activation"] = pick(rng, ["relu", "relu6", "relu_n1_to_1"])
    return case


def spoil(rng: Rng, case: Case, resolver: OpResolverType) -> None:
    kind = pick(rng, ["geometry"] * 5 + ["dtype", "dtype", "out_dtype", "l2"] + ["quant"] * 3)
    if kind == "geometry":
        kinds = ["kernel", "stride", "big kernel", "big kernel", "unit kernel", "empty"]
        spoil_geometry(rng, case, kinds)
        if resolver == OpResolverType.AUTO:  # its verdict on an empty batch varies between runs
            case["shape"][0] = max(case["shape"][0], 1)
    elif kind == "dtype":
        case.update(dtype=pick(rng, DTYPES), quant=None, out_quant=None)
        if is_integer(case) and chance(rng, 0.7):
            case["quant"] = draw_quant(rng, case["dtype"])
    elif kind == "out_dtype":
        case["out_dtype"] = pick(rng, ["uint8", "int8", "int16", "float32"])
        if case["quant"]:
            case.update(quant=[case["quant"][0], 0], out_quant=None)
    elif kind == "l2":
        case["op"] = "l2"
    elif case["quant"]:
        scale, zero_point = case["quant"]
        other = zero_point - 1 if zero_point > 0 else zero_point + 1
        # Scales that all but agree, in case they are compared with a tolerance.
        nearly = [[f32(scale + step), zero_point] for step in (5e-7, 3e-6)]
        case["out_quant"] = pick(rng, [*nearly, [scale, other], draw_out_quant(rng, case)])


def undefined(case: Case, result_shape: list[int], resolver: OpResolverType) -> str | None:
    if 0 in result_shape:
        return None
    if is_integer(case) and not case["quant"] and "activation" in case:
        return "garbage: a clamp with no scale to convert it"
    if resolver == OpResolverType.AUTO and (case["op"], case["dtype"]) == ("avg", "float32"):
        x = np.random.default_rng(0).random(case["shape"], np.float32)
        y, mean = (run(case, x, r)["y"] for r in (resolver, OpResolverType.BUILTIN_REF))
        if y.shape == mean.shape and not np.allclose(y, mean, atol=1e-4):
            return "garbage: not the mean of the window"
    return None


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


def record_means(library: Library) -> None:
    """Appends to the corpus, from a random stream of its own."""
    for folder, seed in destinations(SEED):
        rng = random_stream(seed, f"{library.name} mean")
        corpus = without_means(library.name, library.recorded_with, folder)
        both = (True, False)
        for dtype, keep_dims, converts in itertools.product(MEAN_DTYPES, both, both):
            case = draw_mean(rng, dtype, keep_dims, converts)
            x = draw_mean_input(rng, case)
            case, arrays = observe(library, case, x)
            if kind_of(case) != "accepted":
                raise RuntimeError(f"an ordinary mean failed: {case}")
            corpus.add(case, x=x, **arrays)
        for case in spoiled_means(rng):
            observed, _ = observe(library, case, draw_input(rng, case))
            corpus.add(observed)
        corpus.save()
        print(f"{library.name}: {len(corpus.cases)} cases with the means", flush=True)


def library(name: str) -> Library:
    resolver, description = RESOLVERS[name]
    return Library(
        corpus_name(name),
        f"ai-edge-litert {version('ai-edge-litert')}, {processor()}, {description}",
        partial(run, resolver=resolver),
        draw,
        partial(spoil, resolver=resolver),
        partial(undefined, resolver=resolver),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(RESOLVERS), metavar="NAME")
    parser.add_argument(
        "--mean-only", action="store_true", help="keep the pooling cases that are on disk"
    )
    args = parser.parse_args()
    for chosen in map(library, args.names):
        if not args.mean_only:
            record(chosen)
        record_means(chosen)


if __name__ == "__main__":
    main()
