"""Records AVG_POOL2D and MAX_POOL2D in the TOSA reference model: python record_tosa.py."""

from __future__ import annotations

import math
import os
import re
from importlib.metadata import version

import numpy as np
from corpus import DEFAULTS, Arrays, Case, Corpus
from drawing import Rng, between, chance, draw_base, draw_input, draw_quant, pick, spoil_geometry
from geometry import ceil_div, is_integer, spatial, spatial_axes, window
from isolation import Rejected, printed_so_far
from recording import OUTPUT_BYTES, add_ordinary, observe_run, write_corpus
from tosa_tools import tosa_reference_model as reference
from tosa_tools import tosa_serializer as serializer

POOL_CASES, TIE_CASES, VERDICT_CASES = 200, 60, 240
LEVEL_LIMIT = 8192  # of a kernel or a stride, at level 8K
TYPES = {
    "int8": serializer.DType.INT8,
    "int16": serializer.DType.INT16,
    "int32": serializer.DType.INT32,
    "float16": serializer.DType.FP16,
    "float32": serializer.DType.FP32,
}


def explicit_padding(case: Case) -> list[list[int]]:
    """TOSA has no named padding."""
    if case["padding"] == "valid":
        return [[0, 0], [0, 0]]
    if case["padding"] != "same":
        return case["padding"]
    pairs = []
    for size, kernel, stride, _ in zip(spatial(case), *window(case), strict=True):
        total = max((ceil_div(size, stride) - 1) * stride + kernel - size, 0)
        pairs.append([total // 2, total - total // 2])
    return pairs


def output_shape(case: Case) -> list[int]:
    """`out_shape`, or else the floor rule's, and at least 1."""
    if "out_shape" in case:
        return case["out_shape"]
    sizes = []
    axes = zip(spatial(case), explicit_padding(case), *window(case), strict=True)
    for size, pair, kernel, stride, _ in axes:
        sizes.append(max((size + sum(pair) - kernel) // max(stride, 1) + 1, 1))
    batch, _, _, channels = case["shape"]
    return [batch, *sizes, channels]


def build(case: Case) -> bytes:
    """A version 1.0 graph. It holds no scales, and only an average's zero points."""
    graph = serializer.TosaSerializer(
        targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False
    )
    dtype, out_dtype = case["dtype"], case.get("out_dtype", case["dtype"])
    block = graph.currRegion.currBasicBlock
    graph.addInputTensor(block.addTensor("x", case["shape"], TYPES[dtype]))
    graph.addOutput(output_shape(case), TYPES[out_dtype], "y")
    kernel, stride, _ = window(case)
    pads = [pad for pair in explicit_padding(case) for pad in pair]
    attribute = serializer.TosaSerializerAttribute()
    if case["op"] == "max":
        attribute.MaxPool2dAttribute(kernel, stride, pads, serializer.NanPropagationMode.PROPAGATE)
        graph.addOperator(serializer.Op.MAX_POOL2D, ["x"], ["y"], attribute)
        return graph.serialize()

    def add_zero_point(name: str, dtype: str, quant: list | None) -> None:
        zero_point = quant[1] if quant else 0
        graph.addConst([1], TYPES[dtype], np.array([zero_point], dtype), name)

    add_zero_point("x_zp", dtype, case["quant"])
    add_zero_point("y_zp", out_dtype, case["out_quant"] or case["quant"])
    accumulator = TYPES["int32" if is_integer(case) else "float32"]
    attribute.AvgPool2dAttribute(kernel, stride, pads, accumulator)
    graph.addOperator(serializer.Op.AVG_POOL2D, ["x", "x_zp", "y_zp"], ["y"], attribute)
    return graph.serialize()


def run(case: Case, x: np.ndarray) -> Arrays:
    try:
        outputs, status = reference.run(build(case), [x], tosa_level="EIGHTK")
    except (RuntimeError, ValueError) as error:
        raise Rejected(reason_in(printed_so_far()) or str(error)) from error
    if status != reference.GraphStatus.TOSA_VALID:
        raise Rejected(reason_in(printed_so_far()))
    y = np.frombuffer(outputs[0].tobytes(), case.get("out_dtype", case["dtype"]))
    return {"y": y.reshape(output_shape(case))}


def reason_in(log: str) -> str:
    """The missing operator or the failed check, without colours and source locations."""
    log = re.sub(r"\x1b\[[\d;]*m", "", log)
    found = re.search(r"OpFactory .*?\).*?\)|\w+\(\) fails AT .*\n.*", log)
    return re.sub(r" AT .*?\)\s*\n", ": ", found[0]) if found else log


def draw(rng: Rng) -> Case:
    dtype = pick(rng, ["int8"] * 6 + ["int16"] * 2 + ["float16", "float32"])
    op = pick(rng, ["avg", "avg", "avg", "max"])
    case = draw_base(rng, op, dtype, rank=2, last=True)
    if is_integer(case):
        case["quant"] = draw_quant(rng, dtype)
    if (op, dtype) == ("avg", "int16"):  # any other zero point is refused
        case["quant"][1] = 0
    if (op, dtype) == ("avg", "int8") and chance(rng, 0.3):
        _, out_zero_point = draw_quant(rng, dtype)
        case["out_quant"] = [case["quant"][0], out_zero_point]
    if case["kernel"] == "global":
        return case
    if chance(rng, 0.65):
        explicit = [[between(rng, 0, k - 1) for _ in range(2)] for k in case["kernel"]]
        case["padding"] = pick(rng, ["same", explicit, explicit])
    grow_to_fit(case)
    return case


def grow_to_fit(case: Case) -> None:
    """Lengthens the input until the windows leave no cell over, as TOSA demands."""
    axes = zip(spatial_axes(case), explicit_padding(case), *window(case), strict=True)
    for axis, pair, kernel, stride, _ in axes:
        room = case["shape"][axis] + sum(pair) - kernel
        case["shape"][axis] += ceil_div(room, stride) * stride - room


def draw_ties(rng: Rng) -> tuple[Case, np.ndarray]:
    """A global average whose sums lie on a tie or next to one.

    The int16 planes and values are large enough to show the error of the reciprocal.
    """
    dtype = pick(rng, ["int8", "int8", "int16"])
    shortest, longest, channels = (1, 16, 32) if dtype == "int8" else (120, 250, 4)
    plane = [between(rng, shortest, longest) for _ in range(2)]
    cells, info = math.prod(plane), np.iinfo(dtype)
    case = {**DEFAULTS, "op": "avg", "dtype": dtype, "shape": [1, *plane, channels]}
    case.update(kernel="global", quant=draw_quant(rng, dtype))
    levels = rng.integers(info.min, info.max, channels)
    if dtype == "int16":
        case["quant"][1] = 0
        levels = rng.integers(28000, info.max, channels) * rng.choice([-1, 1], channels)
    sums = levels * cells + cells // 2 + rng.choice([-1, 0, 0, 1], channels)
    # Cells that differ by at most one, and add up to the sum.
    x = (sums + np.arange(cells)[:, None]) // cells
    return case, np.clip(x, info.min, info.max).reshape(case["shape"]).astype(dtype)


def spoil(rng: Rng, case: Case) -> None:
    kinds = ["geometry"] * 5 + ["size", "level", "quant"] * 2 + ["dtype", "out_dtype", "out_shape"]
    kind = pick(rng, kinds)
    axis = between(rng, 0, 1)
    if kind == "geometry":
        if case["kernel"] != "global":
            case["padding"] = explicit_padding(case)
        spoil_geometry(rng, case, ["kernel", "stride", "big kernel", "empty"] + ["padding"] * 3)
    elif kind == "size":
        case["shape"][1 + axis] += between(rng, 1, 3)
    elif kind == "level":
        case.update(shape=[1, 2, 2, 1], kernel=[2, 2], stride=[1, 1], padding="valid")
        length = LEVEL_LIMIT + pick(rng, [-1, 0, 1, 1])
        setting = pick(rng, ["kernel", "stride"])
        case[setting][axis] = length
        if setting == "kernel":
            case["shape"][1 + axis] = length
    elif kind == "dtype":
        case.update(dtype=pick(rng, ["int32", *TYPES]), quant=None, out_quant=None)
    elif kind == "out_dtype":
        case.update(out_dtype=pick(rng, list(TYPES)), quant=None, out_quant=None)
    elif kind == "quant":
        quant, other = ([0.5, pick(rng, [0, between(rng, -300, 300)])] for _ in range(2))
        case.update(dtype="int16", quant=quant, out_quant=other if case["op"] == "avg" else None)
    else:
        shape = output_shape(case)
        shape[between(rng, 0, 3)] += pick(rng, [0, 1, 1])
        case["out_shape"] = shape


def fill(corpus: Corpus, rng: Rng) -> None:
    while len(corpus.cases) < POOL_CASES:
        case = draw(rng)
        elements = max(math.prod(case["shape"]), math.prod(output_shape(case)))
        if elements * np.dtype(case["dtype"]).itemsize <= OUTPUT_BYTES:
            add_ordinary(corpus, run, case, draw_input(rng, case))
    for _ in range(TIE_CASES):
        add_ordinary(corpus, run, *draw_ties(rng))
    for _ in range(VERDICT_CASES):
        case = draw(rng)
        spoil(rng, case)
        observed, _ = observe_run(run, case, draw_input(rng, case))
        corpus.add(observed)


if __name__ == "__main__":
    os.environ["PATH"] = os.devnull  # else each refusal starts gdb, for a backtrace
    how = f"tosa-tools {version('tosa-tools')}, reference model, TOSA 1.0 graphs, level 8K"
    write_corpus("tosa", how, fill)
