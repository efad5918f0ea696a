"""Records oneDNN's pooling primitive (forward_inference) through its C API.

    micromamba create -y -p PREFIX -c conda-forge onednn
    LD_LIBRARY_PATH=PREFIX/lib python record_onednn.py PREFIX/lib/libdnnl.so.3

The ctypes calls in `run` are the whole driver. docs/recording.md says how a case becomes
the destination shape and the right padding that oneDNN takes from its caller.
"""

from __future__ import annotations

import ctypes
import math
import os
import sys
from typing import NamedTuple

import numpy as np
from corpus import DEFAULTS, Case, Corpus, destinations
from drawing import Rng, chance, coin, pick
from drawing_by_mode import draw_case, draw_ties, draw_values
from geometry import CHANNELS_FIRST, CHANNELS_LAST, arrange, ceil_div, span_of, spatial, window
from host import architecture, corpus_name
from isolation import Rejected, in_child

os.environ.update(OMP_NUM_THREADS="1", ONEDNN_VERBOSE="check")
SEED = 4101
OUTPUT_CASES, TIE_CASES = 300, 36
VERDICT_CASES = 125  # each of accepted and rejected

# The numbers of dnnl_types.h.
TYPES = {"float16": 1, "float32": 3, "int32": 4, "int8": 5, "uint8": 6, "float64": 7}
STATUS = {1: "out_of_memory", 2: "invalid_arguments", 3: "unimplemented", 5: "runtime_error"}
CPU = 1
IN_ORDER = 1
FORWARD_INFERENCE = 96
QUERY_IMPL = 8
ARG_SRC, ARG_DST = 1, 17
MAX, AVG_INCLUDE, AVG_EXCLUDE = 0x1FF, 0x2FF, 0x3FF
MAX_DIMS = 12

# The bytes put round each tensor, and what fills them. A result must not depend on the fill.
GUARD = 4096
FILLS = (0x55, 0x7E)


class Geometry(NamedTuple):
    """A layer as oneDNN's caller spells it, with one entry for each axis."""

    kernel: list[int]
    stride: list[int]
    dilation: list[int]
    before: list[int]
    after: list[int]
    outputs: list[int]


class Result(NamedTuple):
    y: np.ndarray
    implementation: str
    stayed_inside: bool


class Argument(ctypes.Structure):
    _fields_ = (("arg", ctypes.c_int), ("memory", ctypes.c_void_p))


def dims(items) -> ctypes.Array:
    return (ctypes.c_int64 * MAX_DIMS)(*items)


def padding_of(case: Case, axis: int, size: int, span: int, stride: int) -> tuple[int, int]:
    if case["padding"] == "valid":
        return 0, 0
    if isinstance(case["padding"], str):
        total = max((ceil_div(size, stride) - 1) * stride + span - size, 0)
        before = total // 2 if case["padding"] == "same" else total - total // 2
        return before, total - before
    return case["padding"][axis]


def geometry_of(case: Case) -> Geometry:
    geometry = Geometry(*window(case), before=[], after=[], outputs=[])
    for axis, size in enumerate(spatial(case)):
        span = span_of(geometry.kernel[axis], geometry.dilation[axis])
        stride = max(geometry.stride[axis], 1)  # oneDNN is left to refuse a smaller one
        before, after = padding_of(case, axis, size, span, stride)
        room = size + before + after - span
        count = room // stride + 1
        if case["ceil_mode"]:  # PyTorch's size, got by ending the padding at the last window
            ceil_count = ceil_div(room, stride) + 1
            if (ceil_count - 1) * stride >= size + before:
                ceil_count -= 1
            if ceil_count != count:
                count = ceil_count
                after = (count - 1) * stride + span - size - before
        geometry.before.append(before)
        geometry.after.append(after)
        geometry.outputs.append(max(count, 0))
    return geometry


def destination(case: Case) -> tuple[list[int], str, str]:
    """The output's shape, dtype and layout."""
    layout = case.get("out_layout", case["layout"])
    channels = case["shape"][case["layout"].index("C")]
    inferred = arrange(layout, case["shape"][0], channels, geometry_of(case).outputs)
    shape = case.get("out_shape", inferred)
    return shape, case.get("out_dtype", case["dtype"]), layout


def run(lib: ctypes.CDLL, case: Case, x: np.ndarray) -> Result:
    def make(name: str, *args) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        status = getattr(lib, f"dnnl_{name}")(ctypes.byref(handle), *args)
        if status:
            raise Rejected(STATUS[status])
        return handle

    def describe(shape: list[int], dtype: str, layout: str) -> ctypes.c_void_p:
        steps = [math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape))]
        channel = layout.index("C")
        order = [0, channel, *(i for i in range(1, len(shape)) if i != channel)]
        sizes, steps = dims(shape[i] for i in order), dims(steps[i] for i in order)
        return make("memory_desc_create_with_strides", len(shape), sizes, TYPES[dtype], steps)

    def bind(role: int, description: ctypes.c_void_p, guarded: np.ndarray) -> Argument:
        start = ctypes.c_void_p(guarded.ctypes.data + GUARD)
        return Argument(role, make("memory_create", description, engine, start))

    geometry = geometry_of(case)
    shape, dtype, layout = destination(case)
    engine = make("engine_create", CPU, ctypes.c_size_t(0))
    src = describe(case["shape"], case["dtype"], case["layout"])
    dst = describe(shape, dtype, layout)
    attr = make("primitive_attr_create")
    if case["out_quant"] not in (None, case["quant"]):
        for arg in (ARG_SRC, ARG_DST):
            lib.dnnl_primitive_attr_set_scales_mask(attr, arg, 0)
    average = AVG_INCLUDE if case["count_include_pad"] else AVG_EXCLUDE
    gaps = [dilation - 1 for dilation in geometry.dilation]  # oneDNN counts from 0
    sizes = map(dims, (geometry.stride, geometry.kernel, gaps, geometry.before, geometry.after))
    algorithm = MAX if case["op"] == "max" else average
    create = "pooling_forward_primitive_desc_create"
    desc = make(create, engine, FORWARD_INFERENCE, algorithm, src, dst, *sizes, attr)
    impl = ctypes.c_char_p()
    lib.dnnl_primitive_desc_query(desc, QUERY_IMPL, 0, ctypes.byref(impl))
    primitive, stream = make("primitive_create", desc), make("stream_create", engine, IN_ORDER)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    outputs, clean = [], True
    for fill in FILLS:
        source, target = (np.full(n + 2 * GUARD, fill, np.uint8) for n in (x.nbytes, size))
        source[GUARD:-GUARD] = np.frombuffer(x.tobytes(), np.uint8)
        arguments = (Argument * 2)(bind(ARG_SRC, src, source), bind(ARG_DST, dst, target))
        if status := lib.dnnl_primitive_execute(primitive, stream, 2, arguments):
            raise Rejected(STATUS[status])
        lib.dnnl_stream_wait(stream)
        clean &= bool((target[:GUARD] == fill).all() and (target[-GUARD:] == fill).all())
        outputs.append(target[GUARD:-GUARD].tobytes())
    y = np.frombuffer(outputs[0], dtype).reshape(shape)
    return Result(y, impl.value.decode(), clean and outputs[0] == outputs[1])


def reason_in(log: str) -> str:
    """The last check that ONEDNN_VERBOSE reports as failed, without its place in the source."""
    checks = [line for line in log.splitlines() if "create:check,pooling," in line]
    if not checks:
        return "no kernel fits"
    _, _, message = checks[-1].partition(",pooling,")
    return message.rpartition(",")[0]


def observe_case(lib: ctypes.CDLL, case: Case, x: np.ndarray) -> tuple[Case, np.ndarray | None]:
    state, value, log = in_child(lambda: run(lib, case, x))
    if state == "rejected":
        return {**case, "accepted": False, "error": f"{value}: {reason_in(log)}"}, None
    case = {**case, "accepted": True, "result_shape": destination(case)[0]}
    if state == "crashed":
        return {**case, "undefined": f"crashes ({value})"}, None
    if not value.stayed_inside:
        return {**case, "undefined": "uses memory outside the tensors"}, None
    return case, value.y


def draw_ordinary(rng: Rng, wild: bool = False, op: str | None = None) -> Case:
    rank = pick(rng, (1, 2, 2, 2, 2, 2, 3))
    modes = ("global", "valid", "same", "same_lower", *["floor"] * 4, "ceil", "ceil", "overhang")
    return draw_case(
        rng,
        op=op or pick(rng, ("max", "avg", "avg", "avg")),
        dtype=pick(rng, ("int8", "int8", "uint8", "uint8", "int32", "int32", "float32")),
        layout=(CHANNELS_FIRST if chance(rng, 0.1) else CHANNELS_LAST)[rank],
        modes=modes,
        dilate=0.2,
        wild=wild,
    )


def draw_doubtful(rng: Rng) -> Case:
    """A case near one of the acceptance rules, on either side of it."""
    rare = ("type", "dst", "quant", "number", "empty")
    twist = pick(rng, ("wild",) * 5 + ("out_shape",) * 3 + rare)
    case = draw_ordinary(rng, wild=twist == "wild" or chance(rng, 0.15))
    rank = len(spatial(case))
    axis = int(rng.integers(rank))
    if twist == "out_shape":
        shape = destination(case)[0]
        where = int(rng.integers(len(shape)))
        shape[where] = max(shape[where] + pick(rng, (-1, 0, 1, 1)), 1)
        case["out_shape"] = shape
    elif twist == "empty":  # the window is one stride too long, so an axis of the output is 0
        kernel = spatial(case)
        kernel[axis] += 1
        case.update(kernel=kernel, stride=[1] * rank, dilation=None, padding="valid")
        case.update(dtype=pick(rng, ("float32", "float32", "int8", "int32")), ceil_mode=False)
    elif twist == "type":
        case["dtype"] = "float64"
    elif twist == "dst" and coin(rng):
        case["out_dtype"] = pick(rng, ("int8", "uint8", "int32", "float32", "float64"))
    elif twist == "dst":
        case["out_layout"] = pick(rng, (CHANNELS_FIRST, CHANNELS_LAST))[rank]
    elif twist == "quant":
        case.update(dtype=pick(rng, ("int8", "uint8")), quant=[0.5, 0])
        case["out_quant"] = pick(rng, ([0.5, 0], [0.25, 0], [2.0, 0]))
    elif twist == "number" and case["kernel"] != "global":
        key = pick(rng, ("stride", "dilation", "padding", "padding"))
        if key == "padding":
            case.update(padding=[[0, 0] for _ in range(rank)], ceil_mode=False)
            case[key][axis][int(coin(rng))] = pick(rng, (-1, -2, -3))
        else:
            case[key] = [0 if i == axis else 1 for i in range(rank)]
    return case


def main(path: str) -> None:
    lib = ctypes.CDLL(path)
    lib.dnnl_version.restype = ctypes.POINTER(ctypes.c_int * 3)
    version = ".".join(map(str, lib.dnnl_version().contents))
    # The integer kernel that a wide average gets shows which instruction set oneDNN chose.
    probe = {**DEFAULTS, "op": "avg", "dtype": "int8", "shape": [1, 4, 4, 64], "kernel": "global"}
    probed = in_child(lambda: run(lib, probe, np.zeros(probe["shape"], np.int8))).value
    how = (
        f"oneDNN {version} (conda-forge), C API, forward_inference, {architecture()}, 1 thread, "
        f"{probed.implementation}"
    )
    for folder, seed in destinations(SEED):
        rng, corpus = np.random.default_rng(seed), Corpus(corpus_name("onednn"), how, folder)
        while len(corpus.cases) < OUTPUT_CASES:
            case = draw_ordinary(rng, wild=chance(rng, 0.08))
            x = draw_values(rng, case)
            case, y = observe_case(lib, case, x)
            if y is not None and y.size:
                corpus.add(case, x=x, y=y)
        for _ in range(TIE_CASES):
            dtype = pick(rng, ("int8", "int8", "uint8", "uint8", "int32"))
            case, x = draw_ties(rng, dtype, pick(rng, ("NHWC", "NHWC", "NHWC", "NCHW")))
            case, y = observe_case(lib, case, x)
            corpus.add(case, x=x, y=y)
        wanted = {"accepted": VERDICT_CASES, "rejected": VERDICT_CASES}
        while any(wanted.values()):
            case = draw_doubtful(rng)
            case, _ = observe_case(lib, case, np.ones(case["shape"], case["dtype"]))
            verdict = "accepted" if case["accepted"] else "rejected"
            if wanted[verdict] > 0:
                wanted[verdict] -= 1
                corpus.add(case)
        corpus.save()


if __name__ == "__main__":
    main(sys.argv[1])
