"""Records MXNet's Pooling and contrib.quantized_pooling on the CPU.

    pip install mxnet==1.9.1 "numpy<1.24"
    python record_mxnet.py

int8 and uint8 cases go to quantized_pooling, all others to Pooling. docs/recording.md
describes the mapping.
"""

from __future__ import annotations

import os
import re

os.environ.update(MXNET_ENGINE_TYPE="NaiveEngine", OMP_NUM_THREADS="1")  # read on import

import mxnet as mx
import numpy as np
from corpus import Case, Corpus, destinations
from cpu_cases import FIRST, LAST, draw, isolated, tied, values
from drawing import Rejected, pick, spatial

SEED = 2015


def options(case: Case) -> dict:
    rank = len(spatial(case))
    given = {"pool_type": "lp" if case["op"] == "l2" else case["op"], "layout": case["layout"]}
    if case["op"] == "l2":
        given["p_value"] = 2
    if case["op"] == "avg":
        given["count_include_pad"] = case["count_include_pad"]
    if case["kernel"] == "global":
        return {**given, "global_pool": True, "kernel": (1,) * rank}
    given.update(kernel=tuple(case["kernel"]), stride=tuple(case["stride"] or case["kernel"]))
    if case["padding"] == "same":
        # The shape check reads three pads at any rank, so the default pad is always refused.
        return {**given, "pooling_convention": "same", "pad": (0, 0, 0)}
    if case["padding"] != "valid":
        given["pad"] = tuple(before for before, _ in case["padding"])
    return {**given, "pooling_convention": "full" if case["ceil_mode"] else "valid"}


def run(case: Case, x: np.ndarray) -> np.ndarray:
    data = mx.nd.array(x, dtype=x.dtype)
    try:
        if x.dtype.itemsize > 1:
            return mx.nd.Pooling(data, **options(case)).asnumpy()
        low, high = (mx.nd.array([end]) for end in (-1.0 if x.dtype == np.int8 else 0.0, 1.0))
        return mx.nd.contrib.quantized_pooling(data, low, high, **options(case))[0].asnumpy()
    except mx.MXNetError as error:
        noise = r"Traceback.*|File \".*|\w*Error: |\[\d+:\d+:\d+\] \S+ "
        raise Rejected(" ".join(re.sub(noise, "", str(error)).split())[:200]) from None


def inferred_shape(case: Case) -> list[int]:
    symbol = mx.sym.Pooling(mx.sym.Variable("x"), **options(case))
    return list(symbol.infer_shape(x=tuple(case["shape"]))[1][0])


def record(case: Case, x: np.ndarray) -> tuple[Case, np.ndarray | None]:
    state, value, _ = isolated(lambda: run(case, x))
    if state == "rejected":
        return {**case, "accepted": False, "error": value}, None
    if state == "ok":
        return {**case, "accepted": True, "result_shape": list(value.shape)}, value
    state, shape, _ = isolated(lambda: inferred_shape(case))
    known = {"result_shape": shape} if state == "ok" else {}
    return {**case, "accepted": True, **known, "undefined": f"crashes ({value})"}, None


def ordinary(rng: np.random.Generator, wild: bool, doubt: bool = False) -> Case:
    dtype = pick(rng, ("float16", "float32", "float32", "float32", "float64", "int8", "uint8"))
    rank = pick(rng, (1, 1, 2, 2, 2, 2, 3))
    layout = pick(rng, (FIRST, LAST))[rank]
    op = pick(rng, ("max", "max", "avg", "avg", "avg", "sum", "l2"))
    if "int" in dtype and not (doubt and rng.integers(2)):
        layout, op = FIRST[max(rank, 2)], pick(rng, ("max", "avg", "avg", "avg"))
    modes = ("global", "valid", "floor", "floor", "floor", "ceil", "ceil", "overhang")
    modes += ("same",) * (2 if rank == 1 else doubt)
    return draw(rng, op=op, dtype=dtype, layout=layout, modes=modes, symmetric=True, wild=wild)


def doubtful(rng: np.random.Generator) -> Case:
    case, twist = ordinary(rng, wild=rng.random() < 0.7, doubt=True), rng.random()
    if twist < 0.06:
        case["dtype"] = "int32"
    elif twist < 0.12 and case["kernel"] != "global":
        key = pick(rng, ("kernel", "stride"))
        case["stride"] = list(case["stride"] or case["kernel"])
        case[key][int(rng.integers(len(case[key])))] = 0
    return case


def main() -> None:
    onednn = "with" if mx.runtime.Features().is_enabled("MKLDNN") else "without"
    how = f"MXNet {mx.__version__} (PyPI, {onednn} MKLDNN), imperative, CPU, x86-64, 1 thread"
    for folder, seed in destinations(SEED):
        rng, corpus = np.random.default_rng(seed), Corpus("mxnet", how, folder)
        while len(corpus.arrays) < 2 * 300:
            case = ordinary(rng, wild=rng.random() < 0.1)
            x = values(rng, case)
            case, y = record(case, x)
            if y is not None:
                corpus.add(case, x=x, y=y)
        for _ in range(30):
            case, x = tied(rng, pick(rng, ("int8", "uint8")), "NCHW")
            case, y = record(case, x)
            corpus.add(case, x=x, y=y)
        wanted = {True: 125, False: 125}
        while any(wanted.values()):
            case = doubtful(rng)
            case, _ = record(case, np.ones(case["shape"], case["dtype"]))
            if wanted[case["accepted"]]:
                wanted[case["accepted"]] -= 1
                corpus.add(case)
        corpus.save()


if __name__ == "__main__":
    main()
