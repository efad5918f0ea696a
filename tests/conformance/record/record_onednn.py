"""Records oneDNN's pooling primitive (forward_inference) through its C API.

    micromamba create -y -p PREFIX -c conda-forge onednn
    LD_LIBRARY_PATH=PREFIX/lib python record_onednn.py PREFIX/lib/libdnnl.so.3

The ctypes calls in `run` are the whole driver. docs/recording.md says how a case becomes
the destination shape and the right padding that oneDNN takes from its caller.
"""

from __future__ import annotations

import ctypes as C
import math
import os
import sys

import numpy as np
from corpus import Case, Corpus, destinations
from cpu_cases import FIRST, LAST, arrange, draw, isolated, tied, values
from drawing import Rejected, pick, spatial

os.environ.update(OMP_NUM_THREADS="1", ONEDNN_VERBOSE="check")
SEED = 4101
TYPES = {"float16": 1, "float32": 3, "int32": 4, "int8": 5, "uint8": 6, "float64": 7}
STATUS = {1: "out_of_memory", 2: "invalid_arguments", 3: "unimplemented", 5: "runtime_error"}
CPU, IN_ORDER, FORWARD_INFERENCE, QUERY_IMPL, ARG_SRC, ARG_DST = 1, 1, 96, 8, 1, 17
MAX, AVG_INCLUDE, AVG_EXCLUDE = 0x1FF, 0x2FF, 0x3FF
GUARD = 4096


def dims(items) -> C.Array:
    return (C.c_int64 * 12)(*items)


def lower(case: Case) -> tuple[list[int], ...]:
    """Kernel, stride, dilation, left padding, right padding and output size for each axis."""
    sizes = spatial(case)
    kernel = sizes if case["kernel"] == "global" else case["kernel"]
    stride, dilation = case["stride"] or kernel, case["dilation"] or [1] * len(sizes)
    lefts, rights, outs = [], [], []
    for axis, (n, k, s, d) in enumerate(zip(sizes, kernel, stride, dilation, strict=True)):
        span, step = (k - 1) * d + 1, max(s, 1)
        if case["padding"] == "valid":
            left = right = 0
        elif isinstance(case["padding"], str):
            total = max((-(-n // step) - 1) * step + span - n, 0)
            left = total // 2 if case["padding"] == "same" else total - total // 2
            right = total - left
        else:
            left, right = case["padding"][axis]
        out = (n + left + right - span) // step + 1
        if case["ceil_mode"]:
            wanted = -((span - n - left - right) // step) + 1
            wanted -= (wanted - 1) * step >= n + left
            if wanted != out:
                out, right = wanted, (wanted - 1) * step + span - n - left
        lefts.append(left)
        rights.append(right)
        outs.append(max(out, 0))
    return kernel, stride, dilation, lefts, rights, outs


def destination(case: Case) -> tuple[list[int], str, str]:
    layout = case.get("out_layout", case["layout"])
    channels = case["shape"][case["layout"].index("C")]
    shape = case.get("out_shape") or arrange(layout, case["shape"][0], channels, lower(case)[-1])
    return shape, case.get("out_dtype", case["dtype"]), layout


def run(lib: C.CDLL, case: Case, x: np.ndarray) -> tuple[np.ndarray, str, bool]:
    """The output, the kernel's name, and whether memory outside the tensors played no part."""

    def make(name: str, *args) -> C.c_void_p:
        handle = C.c_void_p()
        status = getattr(lib, f"dnnl_{name}")(C.byref(handle), *args)
        if status:
            raise Rejected(STATUS[status])
        return handle

    def describe(shape: list[int], dtype: str, layout: str) -> C.c_void_p:
        steps = [math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape))]
        channel = layout.index("C")
        order = [0, channel, *(i for i in range(1, len(shape)) if i != channel)]
        sizes, steps = dims(shape[i] for i in order), dims(steps[i] for i in order)
        return make("memory_desc_create_with_strides", len(shape), sizes, TYPES[dtype], steps)

    class Argument(C.Structure):
        _fields_ = (("arg", C.c_int), ("memory", C.c_void_p))

    kernel, stride, dilation, left, right, _ = lower(case)
    shape, dtype, layout = destination(case)
    engine = make("engine_create", CPU, C.c_size_t(0))
    src = describe(case["shape"], case["dtype"], case["layout"])
    dst = describe(shape, dtype, layout)
    attr = make("primitive_attr_create")
    if case["out_quant"] not in (None, case["quant"]):
        for arg in (ARG_SRC, ARG_DST):
            lib.dnnl_primitive_attr_set_scales_mask(attr, arg, 0)
    average = AVG_INCLUDE if case["count_include_pad"] else AVG_EXCLUDE
    window = map(dims, (stride, kernel, [d - 1 for d in dilation], left, right))
    algorithm = MAX if case["op"] == "max" else average
    create = "pooling_forward_primitive_desc_create"
    desc = make(create, engine, FORWARD_INFERENCE, algorithm, src, dst, *window, attr)
    impl = C.c_char_p()
    lib.dnnl_primitive_desc_query(desc, QUERY_IMPL, 0, C.byref(impl))
    primitive, stream = make("primitive_create", desc), make("stream_create", engine, IN_ORDER)
    size, outputs, clean = math.prod(shape) * np.dtype(dtype).itemsize, [], True
    for fill in (0x55, 0x7E):
        source, target = (np.full(n + 2 * GUARD, fill, np.uint8) for n in (x.nbytes, size))
        source[GUARD:-GUARD] = np.frombuffer(x.tobytes(), np.uint8)
        arguments = (Argument * 2)(
            *(
                Argument(arg, make("memory_create", md, engine, C.c_void_p(a.ctypes.data + GUARD)))
                for arg, md, a in ((ARG_SRC, src, source), (ARG_DST, dst, target))
            )
        )
        if status := lib.dnnl_primitive_execute(primitive, stream, 2, arguments):
            raise Rejected(STATUS[status])
        lib.dnnl_stream_wait(stream)
        clean &= bool((target[:GUARD] == fill).all() and (target[-GUARD:] == fill).all())
        outputs.append(target[GUARD:-GUARD].tobytes())
    y = np.frombuffer(outputs[0], dtype).reshape(shape)
    return y, impl.value.decode(), clean and outputs[0] == outputs[1]


def record(lib: C.CDLL, case: Case, x: np.ndarray) -> tuple[Case, np.ndarray | None]:
    state, value, log = isolated(lambda: run(lib, case, x))
    if state == "rejected":
        checks = [line for line in log.splitlines() if "create:check,pooling," in line]
        reason = checks[-1].split(",pooling,")[1].rsplit(",", 1)[0] if checks else "no kernel fits"
        return {**case, "accepted": False, "error": f"{value}: {reason}"}, None
    case = {**case, "accepted": True, "result_shape": destination(case)[0]}
    if state == "crashed":
        return {**case, "undefined": f"crashes ({value})"}, None
    y, _, clean = value
    return (case, y) if clean else ({**case, "undefined": "uses memory outside the tensors"}, None)


def ordinary(rng: np.random.Generator, wild: bool = False, op: str | None = None) -> Case:
    rank = pick(rng, (1, 2, 2, 2, 2, 2, 3))
    modes = ("global", "valid", "same", "same_lower", *["floor"] * 4, "ceil", "ceil", "overhang")
    return draw(
        rng,
        op=op or pick(rng, ("max", "avg", "avg", "avg")),
        dtype=pick(rng, ("int8", "int8", "uint8", "uint8", "int32", "int32", "float32")),
        layout=(FIRST if rng.random() < 0.1 else LAST)[rank],
        modes=modes,
        dilate=0.2,
        wild=wild,
    )


def doubtful(rng: np.random.Generator) -> Case:
    """A case near one of the acceptance rules, on either side of it."""
    rare = ("type", "dst", "quant", "number", "empty")
    twist = pick(rng, ("wild",) * 5 + ("out_shape",) * 3 + rare)
    case = ordinary(rng, wild=twist == "wild" or rng.random() < 0.15)
    rank = len(spatial(case))
    axis = int(rng.integers(rank))
    if twist == "out_shape":
        shape = destination(case)[0]
        where = int(rng.integers(len(shape)))
        shape[where] = max(shape[where] + pick(rng, (-1, 0, 1, 1)), 1)
        case["out_shape"] = shape
    elif twist == "empty":  # the window is one stride too long, so an axis of the output is 0
        kernel = [n + (i == axis) for i, n in enumerate(spatial(case))]
        case.update(kernel=kernel, stride=[1] * rank, dilation=None, padding="valid")
        case.update(dtype=pick(rng, ("float32", "float32", "int8", "int32")), ceil_mode=False)
    elif twist == "type":
        case["dtype"] = "float64"
    elif twist == "dst" and rng.integers(2):
        case["out_dtype"] = pick(rng, ("int8", "uint8", "int32", "float32", "float64"))
    elif twist == "dst":
        case["out_layout"] = pick(rng, (FIRST, LAST))[rank]
    elif twist == "quant":
        case.update(dtype=pick(rng, ("int8", "uint8")), quant=[0.5, 0])
        case["out_quant"] = pick(rng, ([0.5, 0], [0.25, 0], [2.0, 0]))
    elif twist == "number" and case["kernel"] != "global":
        key = pick(rng, ("stride", "dilation", "padding", "padding"))
        if key == "padding":
            case.update(padding=[[0, 0] for _ in range(rank)], ceil_mode=False)
            case[key][axis][int(rng.integers(2))] = pick(rng, (-1, -2, -3))
        else:
            case[key] = [0 if i == axis else 1 for i in range(rank)]
    return case


def main(path: str) -> None:
    lib = C.CDLL(path)
    lib.dnnl_version.restype = C.POINTER(C.c_int * 3)
    version = ".".join(map(str, lib.dnnl_version().contents))
    probe = {**ordinary(np.random.default_rng(0)), "dtype": "int8", "layout": "NHWC"}
    probe.update(shape=[1, 4, 4, 64], kernel="global", stride=None, dilation=None, padding="valid")
    impl = isolated(lambda: run(lib, probe, np.zeros(probe["shape"], np.int8)))[1][1]
    how = f"oneDNN {version} (conda-forge), C API, forward_inference, x86-64, 1 thread, {impl}"
    for folder, seed in destinations(SEED):
        rng, corpus = np.random.default_rng(seed), Corpus("onednn", how, folder)
        while len(corpus.arrays) < 2 * 300:
            case = ordinary(rng, wild=rng.random() < 0.08)
            x = values(rng, case)
            case, y = record(lib, case, x)
            if y is not None and y.size:
                corpus.add(case, x=x, y=y)
        for _ in range(36):
            dtype = pick(rng, ("int8", "int8", "uint8", "uint8", "int32"))
            case, x = tied(rng, dtype, pick(rng, ("NHWC", "NHWC", "NHWC", "NCHW")))
            case, y = record(lib, case, x)
            corpus.add(case, x=x, y=y)
        wanted = {True: 125, False: 125}
        while any(wanted.values()):
            case = doubtful(rng)
            case, _ = record(lib, case, np.ones(case["shape"], case["dtype"]))
            if wanted[case["accepted"]]:
                wanted[case["accepted"]] -= 1
                corpus.add(case)
        corpus.save()


if __name__ == "__main__":
    main(sys.argv[1])
