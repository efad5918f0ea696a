"""Records LiteRT's pooling operators and its MEAN over H and W.

python record_tflite.py [--mean-only] [tflite] [tflite-xnnpack]
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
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
from models_tflite import build, is_reduction, output_shape, with_pooled_axes
from recording import SEED, Library, add_ordinary, observe, random_stream, record

RESOLVERS = {
    "tflite": (OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, "builtin kernels, no delegate"),
    "tflite-xnnpack": (OpResolverType.AUTO, "default interpreter (XNNPACK delegate, else builtin)"),
}


def shape_hint(case: Case) -> list[int]:
    """The output shape to store. The interpreter works it out again, so it need only be sane."""
    if is_reduction(case):
        return output_shape(case)
    kernel, stride, _ = window(case)
    sizes = []
    for size, length, step in zip(spatial(case), kernel, stride, strict=True):
        room = size - 1 if case["padding"] == "same" else size - length
        sizes.append(max(room // max(step, 1) + 1, 1))
    batch, _, _, channels = case["shape"]
    return [batch, *sizes, channels]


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
    y, _ = invoke(build(case, shape_hint(case)), x, resolver)
    return {"y": y.reshape(with_pooled_axes(y.shape))}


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
        spoil_dtype(rng, case)
    elif kind == "out_dtype":
        case["out_dtype"] = pick(rng, ["uint8", "int8", "int16", "float32"])
        if case["quant"]:
            case.update(quant=[case["quant"][0], 0], out_quant=None)
    elif kind == "l2":
        case["op"] = "l2"
    elif case["quant"]:
        spoil_out_quant(rng, case, scale_steps=(5e-7, 3e-6))


def spoil_dtype(rng: Rng, case: Case) -> None:
    case.update(dtype=pick(rng, DTYPES), quant=None, out_quant=None)
    if is_integer(case) and chance(rng, 0.7):
        case["quant"] = draw_quant(rng, case["dtype"])


def spoil_out_quant(rng: Rng, case: Case, scale_steps: Sequence[float]) -> None:
    """Often by a tiny step of the scale, in case scales are compared with a tolerance."""
    scale, zero_point = case["quant"]
    other = zero_point - 1 if zero_point > 0 else zero_point + 1
    nearly = [[f32(scale + step), zero_point] for step in scale_steps]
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
            add_ordinary(corpus, library.run, case, draw_mean_input(rng, case))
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
