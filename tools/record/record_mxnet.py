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
from drawing import Rng, chance, coin, pick
from drawing_by_mode import draw_case, draw_ties, draw_values
from geometry import CHANNELS_FIRST, CHANNELS_LAST, spatial
from host import architecture, corpus_name
from isolation import Rejected, in_child

SEED = 2015
OUTPUT_CASES, TIE_CASES = 300, 30
VERDICT_CASES = 125  # each of accepted and rejected
MESSAGE_LENGTH = 200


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
        # The real range, which the operator only passes through.
        low, high = mx.nd.array([-1.0 if x.dtype == np.int8 else 0.0]), mx.nd.array([1.0])
        return mx.nd.contrib.quantized_pooling(data, low, high, **options(case))[0].asnumpy()
    except mx.MXNetError as error:
        noise = r"Traceback.*|File \".*|\w*Error: |\[\d+:\d+:\d+\] \S+ "
        raise Rejected(" ".join(re.sub(noise, "", str(error)).split())[:MESSAGE_LENGTH]) from None


def inferred_shape(case: Case) -> list[int]:
    symbol = mx.sym.Pooling(mx.sym.Variable("x"), **options(case))
    _, (output_shape,), _ = symbol.infer_shape(x=tuple(case["shape"]))
    return list(output_shape)


def observe_case(case: Case, x: np.ndarray) -> tuple[Case, np.ndarray | None]:
    state, value, _ = in_child(lambda: run(case, x))
    if state == "rejected":
        return {**case, "accepted": False, "error": value}, None
    if state == "ok":
        return {**case, "accepted": True, "result_shape": list(value.shape)}, value
    state, shape, _ = in_child(lambda: inferred_shape(case))
    known = {"result_shape": shape} if state == "ok" else {}
    return {**case, "accepted": True, **known, "undefined": f"crashes ({value})"}, None


def draw_ordinary(rng: Rng, wild: bool, doubt: bool = False) -> Case:
    """With `doubt`, it may use a layout, an op or a padding that MXNet refuses."""
    dtype = pick(rng, ("float16", "float32", "float32", "float32", "float64", "int8", "uint8"))
    rank = pick(rng, (1, 1, 2, 2, 2, 2, 3))
    layout = pick(rng, (CHANNELS_FIRST, CHANNELS_LAST))[rank]
    op = pick(rng, ("max", "max", "avg", "avg", "avg", "sum", "l2"))
    if "int" in dtype and not (doubt and coin(rng)):
        layout, op = CHANNELS_FIRST[max(rank, 2)], pick(rng, ("max", "avg", "avg", "avg"))
    modes = ("global", "valid", "floor", "floor", "floor", "ceil", "ceil", "overhang")
    if rank == 1:
        modes += ("same", "same")
    elif doubt:
        modes += ("same",)
    return draw_case(rng, op=op, dtype=dtype, layout=layout, modes=modes, symmetric=True, wild=wild)


def draw_doubtful(rng: Rng) -> Case:
    """A case near one of the acceptance rules, on either side of it."""
    case = draw_ordinary(rng, wild=chance(rng, 0.7), doubt=True)
    twist = rng.random()
    if twist < 0.06:
        case["dtype"] = "int32"
    elif twist < 0.12 and case["kernel"] != "global":
        key = pick(rng, ("kernel", "stride"))
        case["stride"] = list(case["stride"] or case["kernel"])
        case[key][int(rng.integers(len(case[key])))] = 0
    return case


def main() -> None:
    onednn = "with" if mx.runtime.Features().is_enabled("MKLDNN") else "without"
    build = f"MXNet {mx.__version__} (PyPI, {onednn} MKLDNN)"
    how = f"{build}, imperative, CPU, {architecture()}, 1 thread"
    for folder, seed in destinations(SEED):
        rng, corpus = np.random.default_rng(seed), Corpus(corpus_name("mxnet"), how, folder)
        while len(corpus.cases) < OUTPUT_CASES:
            case = draw_ordinary(rng, wild=chance(rng, 0.1))
            x = draw_values(rng, case)
            case, y = observe_case(case, x)
            if y is not None:
                corpus.add(case, x=x, y=y)
        for _ in range(TIE_CASES):
            case, x = draw_ties(rng, pick(rng, ("int8", "uint8")), "NCHW")
            case, y = observe_case(case, x)
            corpus.add(case, x=x, y=y)
        wanted = {"accepted": VERDICT_CASES, "rejected": VERDICT_CASES}
        while any(wanted.values()):
            case = draw_doubtful(rng)
            case, _ = observe_case(case, np.ones(case["shape"], case["dtype"]))
            verdict = "accepted" if case["accepted"] else "rejected"
            if wanted[verdict] > 0:
                wanted[verdict] -= 1
                corpus.add(case)
        corpus.save()


if __name__ == "__main__":
    main()
