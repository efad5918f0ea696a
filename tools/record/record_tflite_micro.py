"""Records the reference kernels of TensorFlow Lite for Microcontrollers.

python record_tflite_micro.py
"""

from __future__ import annotations

import itertools
import math
import re
from importlib.metadata import version

import numpy as np
import record_tflite
from corpus import DEFAULTS, Arrays, Case, Corpus
from drawing import (
    Rng,
    between,
    chance,
    draw_input,
    draw_quant,
    pick,
    spoil_geometry,
)
from drawing_means import draw_mean, draw_mean_input
from geometry import is_integer, spatial
from host import architecture, corpus_name
from isolation import Rejected, printed_so_far
from models_tflite import build, is_reduction, output_shape, with_pooled_axes
from recording import OUTPUT_BYTES, add_ordinary, observe_run, write_corpus
from tflite_micro.python.tflite_micro.runtime import Interpreter

POOL_CASES, REDUCE_MAX_CASES, VERDICT_CASES = 200, 16, 220
MEAN_DTYPES = ["int8"] * 14 + ["int16"] * 4 + ["float32"] * 2
# The arena holds both tensors, at the widest dtype, and the interpreter's own records.
ARENA_BYTES_PER_ELEMENT, ARENA_SPARE_BYTES = 8, 2**14


def run(case: Case, x: np.ndarray) -> Arrays:
    shape = output_shape(case)
    model = build(case, shape)
    elements = x.size + abs(math.prod(shape))
    arena_size = ARENA_BYTES_PER_ELEMENT * elements + ARENA_SPARE_BYTES
    try:
        interpreter = Interpreter.from_bytes(model, arena_size=arena_size)
        interpreter.set_input(x, 0)
        interpreter.invoke()
    except RuntimeError as error:
        raise Rejected(shorten(printed_so_far() or str(error))) from error
    y = interpreter.get_output(0)
    return {"y": y.reshape(with_pooled_axes(y.shape))}


def shorten(message: str) -> str:
    """Drops source folders, and two scales that are printed as integers that vary between runs."""
    message = re.sub(r"(?<=scale\)) \(-?\d+ != -?\d+\)", "", message)
    return re.sub(r"tensorflow/\S+/", "", message)


def draw_pool(rng: Rng, large: bool) -> Case:
    """One of LiteRT's cases, but never uint8 or requantized, which are refused here."""
    while True:
        case = record_tflite.draw(rng, large)
        if case["dtype"] != "uint8":
            return {**case, "out_quant": None}


def draw_reduce_max(rng: Rng) -> Case:
    dtype = pick(rng, ["int8"] * 3 + ["float32"])
    case = draw_mean(rng, dtype, keep_dims=False, converts=False)
    case["shape"][3] = min(case["shape"][3], 17)
    return {**case, "op": "max"}


def draw_micro_mean(rng: Rng, dtype: str, keep_dims: bool, converts: bool) -> Case:
    """One of LiteRT's means, or an int16 one with zero points, which LiteRT refuses."""
    case = draw_mean(rng, dtype, keep_dims, converts)
    if dtype == "int16" and chance(rng, 0.4):
        case["quant"][1] = between(rng, -300, 300)
        if case["out_quant"]:
            case["out_quant"][1] = between(rng, -300, 300)
    return case


def draw_wide_sum(rng: Rng, op: str, width: int) -> tuple[Case, np.ndarray]:
    """An int16 plane near each end of the range. Beyond a width of 256, its sum passes 32 bits."""
    case = {**DEFAULTS, "op": op, "dtype": "int16", "shape": [1, 256, width, 2]}
    scale, _ = draw_quant(rng, "int16")
    case.update(kernel="global", quant=[scale, 0])
    levels = np.array([1, -1]) * rng.integers(32700, 32768, 2)
    return case, np.broadcast_to(levels, case["shape"]).astype("int16", order="C")


def draw_any(rng: Rng) -> Case:
    style = rng.random()
    if style < 0.66:
        return draw_pool(rng, large=chance(rng, 0.25))
    if style < 0.83:
        dtype = pick(rng, MEAN_DTYPES)
        return draw_micro_mean(rng, dtype, keep_dims=chance(rng, 0.5), converts=chance(rng, 0.5))
    return draw_reduce_max(rng)


def spoil(rng: Rng, case: Case) -> None:
    kinds = ["geometry"] * 3 + ["dtype"] * 3 + ["quant"] * 4 + ["out_dtype", "out_shape", "l2"]
    kind = pick(rng, kinds)
    if kind == "geometry":
        spoil_geometry(rng, case, ["big kernel", "big kernel", "unit kernel", "empty"])
    elif kind == "dtype":
        record_tflite.spoil_dtype(rng, case)
    elif kind == "quant" and case["quant"]:
        # On both sides of the 1e-6 by which two scales may differ.
        record_tflite.spoil_out_quant(rng, case, scale_steps=(5e-7, -9e-7, 1.1e-6, -3e-6))
    elif kind == "out_dtype" and case["quant"]:  # never narrower: it would write past the output
        wider = ["int16", "int32"] if case["dtype"] == "int8" else ["int32"]
        case.update(out_dtype=pick(rng, wider), quant=[case["quant"][0], 0], out_quant=None)
    elif kind == "out_shape" and not is_reduction(case) and case["op"] != "l2":
        shape = output_shape(case)
        shape[between(rng, 1, 2)] -= 1
        case["out_shape"] = shape
    elif kind == "l2" and not is_reduction(case):
        case["op"] = "l2"


def undefined(case: Case, result_shape: list[int]) -> str | None:
    """Wrong outputs that are the same in every run."""
    if case.get("out_dtype", case["dtype"]) != case["dtype"]:
        return "garbage: the output holds values of the input's dtype"
    if case["op"] == "mean" and 0 in spatial(case):
        return "garbage: the mean of no cells"
    if is_reduction(case) and 0 in spatial(case):
        return "garbage: the maximum of no cells"
    if is_integer(case) and not case["quant"]:
        if case["op"] == "mean":
            return "garbage: a mean with no scale"
        if "activation" in case:
            return "garbage: a clamp with no scale to convert it"
    return None


def fill(corpus: Corpus, rng: Rng) -> None:
    while len(corpus.cases) < POOL_CASES:
        case = draw_pool(rng, large=False)
        if math.prod(output_shape(case)) * np.dtype(case["dtype"]).itemsize <= OUTPUT_BYTES:
            add_ordinary(corpus, run, case, draw_input(rng, case))
    both = (True, False)
    for dtype, keep_dims, converts in itertools.product(MEAN_DTYPES, both, both):
        case = draw_micro_mean(rng, dtype, keep_dims, converts)
        add_ordinary(corpus, run, case, draw_mean_input(rng, case))
    for _ in range(REDUCE_MAX_CASES):
        case = draw_reduce_max(rng)
        add_ordinary(corpus, run, case, draw_input(rng, case))
    for op, width in itertools.product(["avg", "mean"], [255, 257]):
        add_ordinary(corpus, run, *draw_wide_sum(rng, op, width))
    for _ in range(VERDICT_CASES):
        case = draw_any(rng)
        spoil(rng, case)
        observed, _ = observe_run(run, case, draw_input(rng, case), undefined)
        corpus.add(observed)


if __name__ == "__main__":
    how = f"tflite-micro {version('tflite-micro')}, {architecture()}, reference kernels"
    write_corpus(corpus_name("tflite-micro"), how, fill)
