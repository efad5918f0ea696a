"""What users wait for beside a prepared 2-D layer, each as qpool's time over a yardstick's.

Lower is better. A job with several inputs shows its worst. One thread, and both sides allocate
their outputs. Where no other library does the job, the yardstick is the start of an ONNX Runtime
session for one pool.
"""

from __future__ import annotations

import argparse
import itertools
import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import onnxruntime
import published
import torch
import torch.nn.functional as F
from audit import onnx_network
from cliffs import session_set_up
from numpy.random import Generator
from peers.case import Array, make_case
from racing import describe, time_ratio, usage
from torch.ao.quantization.observer import HistogramObserver, PerChannelMinMaxObserver

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo, calibration
from qpool._io.dump_writing import write_dump
from qpool._io.dumps import read_dump

Rows = Iterator[tuple[str, str, float]]  # the job, its yardstick and the ratio
GLOBAL, PADDED = PoolConfig("avg", "global"), PoolConfig("avg", 3, stride=1, padding=1)
OUT_QUANT = QuantParams(0.031, 7)
# A job, and its op, NHWC shape, kernel, stride, padding and dilation.
OTHER_WINDOWS = [
    ("1-D, a long max with stride 1", "max", (1, 50000, 1), 301, 1, 150, 1),
    ("3-D, stride 1 on one channel", "max", (1, 60, 60, 60, 1), 3, 1, 1, 1),
    ("3-D, stride 1 on one channel", "avg", (1, 40, 40, 40, 1), 5, 1, 2, 1),
    ("2-D, a wide average of few channels", "avg", (1, 240, 320, 3), 9, 1, 4, 1),
    ("1-D and 3-D, usual layers", "max", (1, 4000, 96), 4, 4, 0, 1),
    ("1-D and 3-D, usual layers", "avg", (1, 16, 28, 28, 64), 2, 2, 0, 1),
    ("dilation and large strides", "max", (1, 56, 56, 64), 3, 1, 0, 2),
    ("dilation and large strides", "max", (1, 56, 56, 64), 2, 6, 0, 1),
]


def as_tensor(x: Array, quant: QuantParams | None = None) -> torch.Tensor:
    tensor = torch.from_numpy(x)
    if quant:
        tensor = torch._make_per_tensor_quantized_tensor(tensor, quant.scale, quant.zero_point)
    return tensor.movedim(-1, 1)


def shorthands() -> list[float]:
    """`max_pool` and its kin over `torch.nn.functional`, on each published row that it has."""
    ratios = []
    for layer in (each for each in published.LAYERS if each.is_padded_evenly):
        for case in (make_case(layer, kind) for kind in ("int8", "float32")):
            quant, pads = describe(case)[0].quant, layer.pads[:2]
            x, window = as_tensor(case.x, quant), (layer.kernel, layer.stride, pads)
            options = {"stride": layer.stride, "padding": pads, "quant": quant}
            if layer.op == "max":
                ours = partial(qpool.max_pool, case.x, layer.kernel, **options)
                theirs = partial(F.max_pool2d, x, *window)
            elif layer.is_global:
                ours = partial(qpool.global_avg_pool, case.x, quant=quant)
                theirs = partial(F.adaptive_avg_pool2d, x, 1)
            else:
                ours = partial(qpool.avg_pool, case.x, layer.kernel, **options)
                theirs = partial(F.avg_pool2d, x, *window, count_include_pad=False)
            ratios.append(time_ratio(ours, theirs))
    return ratios


def calls(rng: Generator) -> Rows:
    ratios = shorthands()
    job = f"`max_pool` and its kin on {len(ratios)} published rows"
    yield f"{job}: geometric mean", "PyTorch", geometric_mean(ratios)
    yield f"{job}: worst", "PyTorch", max(ratios)

    x = rng.standard_normal((300, 4, 4, 32), np.float32)
    tensor, sizes = as_tensor(x), [itertools.cycle(range(1, len(x))) for _ in range(2)]
    ratio = time_ratio(
        lambda: qpool.max_pool(x[: next(sizes[0])], 2),
        lambda: F.max_pool2d(tensor[: next(sizes[1])], 2),
    )
    yield "a batch size that changes with each call", "PyTorch", ratio

    for job, op, shape, kernel, stride, padding, dilation in OTHER_WINDOWS:
        x, rank = rng.standard_normal(shape, np.float32), len(shape) - 2
        window = {"stride": stride, "padding": padding}
        layout = f"N{'DHW'[-rank:]}C"
        ours = partial(qpool.pool, x, PoolConfig(op, kernel, dilation=dilation, **window))
        window |= {"dilation": dilation} if op == "max" else {"count_include_pad": False}
        theirs = partial(getattr(F, f"{op}_pool{rank}d"), as_tensor(x), kernel, **window)
        yield job, "PyTorch", time_ratio(partial(ours, layout=layout), theirs)

    x = rng.standard_normal((1, 56, 56, 96), np.float32)
    ours = partial(qpool.max_unpool, *qpool.max_pool(x, 2, return_indices=True), x.shape)
    theirs = partial(F.max_unpool2d, *F.max_pool2d(as_tensor(x), 2, return_indices=True), 2)
    yield "`max_unpool`", "PyTorch", time_ratio(ours, theirs)
    x = x.astype(np.float64)
    ours = partial(qpool.reference.pool, x, PoolConfig("avg", 2))
    yield "the float reference", "PyTorch", time_ratio(ours, partial(F.avg_pool2d, as_tensor(x), 2))


def tools(rng: Generator) -> Rows:
    """Each call has a scale of its own, so that no cache can answer."""
    quants = (QuantParams(scale, -9) for scale in itertools.count(0.05, 1e-6))
    seeds = itertools.count(1)
    large, usual = (
        rng.integers(-128, 128, shape, np.int8) for shape in ((1, 104, 104, 32), (1, 35, 35, 192))
    )

    def info(x: Array) -> TensorInfo:
        return TensorInfo(x.shape, x.dtype, quant=next(quants))

    def scales() -> dict[str, Any]:
        return {"quant": next(quants), "out_quant": OUT_QUANT}

    on_acl: dict[str, Any] = {"out_quant": OUT_QUANT, "runtime": "acl"}
    unknown_bytes = qpool.pool(usual, PADDED, **scales()) ^ (rng.random(usual.shape) < 0.1)
    jobs: dict[str, Callable[[], object]] = {
        "planning a 104x104 mean as `acl`": lambda: qpool.PoolingLayer(
            info(large), GLOBAL, **on_acl
        ),
        "`validate_all`": lambda: qpool.validate_all(info(usual), PADDED),
        "`equivalent`": lambda: qpool.equivalent(
            info(usual), GLOBAL, "acl", "onnxruntime", out_quant=OUT_QUANT
        ),
        "`compare` on all runtimes": lambda: qpool.compare(usual, PADDED, convert=True, **scales()),
        "`explain` of that mean": lambda: qpool.explain(large, GLOBAL, (0, 0, 0, 0), **scales()),
        "`golden_vectors`": lambda: qpool.golden_vectors(info(usual), GLOBAL, **on_acl),
        "`identify` with no match": lambda: qpool.identify(
            usual, unknown_bytes, PADDED, **scales()
        ),
        "`audit` of 20 pools for `acl`": lambda: qpool.audit(onnx_network(20, next(seeds)), "acl"),
        "`fix` of the same": lambda: qpool.fix_model(onnx_network(20, next(seeds)), "acl"),
    }
    for job, call in jobs.items():
        yield job, "a session's start", time_ratio(call, session_set_up())


def observe(observer: Any, batches: list[Array]) -> object:
    for batch in batches:
        observer(torch.from_numpy(batch))
    return observer.calculate_qparams()


def calibrating(rng: Generator) -> Rows:
    weights = [rng.standard_normal((1000, 1280), np.float32)]
    ours = partial(calibration.calibrate, weights, axis=0, symmetric=True)
    ratio = time_ratio(ours, lambda: observe(PerChannelMinMaxObserver(0), weights))
    yield "`calibrate`, min-max per channel", "`PerChannelMinMaxObserver`", ratio
    batches = list(rng.standard_normal((32, 1, 56, 56, 64), np.float32).clip(0))
    ours = partial(calibration.Observer().update, batches[0])
    ratio = time_ratio(ours, partial(HistogramObserver(), torch.from_numpy(batches[0])))
    yield "`Observer.update`", "`HistogramObserver`", ratio
    ours = partial(calibration.calibrate_pooling, batches, GLOBAL, runtime="acl")
    ratio = time_ratio(ours, lambda: observe(HistogramObserver(), batches))
    yield "`calibrate_pooling`", "`HistogramObserver`", ratio


def dumps(rng: Generator) -> Rows:
    reals = rng.standard_normal((1, 56, 56, 64), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "x.csv")
        for x, form in ((reals, "%.9g"), ((reals * 20).astype(np.int8), "%d")):
            save = partial(np.savetxt, path, x.reshape(-1, 64), form, ",")
            ratio = time_ratio(partial(write_dump, path, {"x": x}), save)
            yield "writing a text dump", "`np.savetxt`", ratio
            save()
            ours = partial(read_dump, path, None, x.shape, x.dtype)
            ratio = time_ratio(ours, partial(np.loadtxt, path, x.dtype, delimiter=","))
            yield "reading a text dump", "`np.loadtxt`", ratio


def starting(_rng: Generator) -> Rows:
    pool = "import numpy, qpool; qpool.max_pool(numpy.zeros((1, 8, 8, 8), 'int8'), 2)"
    validate = "-m qpool validate -r acl --op max -k 2 --shape 1x8x8x8 --dtype float32"
    commands = {
        "": ["-c", "import numpy"],
        "`import qpool`, and one pool": ["-c", pool],
        "`qpool validate`": validate.split(),
    }
    best = {job: min(usage(*words).seconds for _ in range(7)) for job, words in commands.items()}
    yield from ((job, "`import numpy`", best[job] / best[""]) for job in best if job)


def main() -> None:
    groups = {group.__name__: group for group in (calls, tools, calibrating, dumps, starting)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(groups), help="time one group of jobs")
    only = parser.parse_args().only
    # An installed package has its bytecode, so the new processes may write theirs.
    os.environ.update(QPOOL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONDONTWRITEBYTECODE="")
    warnings.simplefilter("ignore")
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(1)
    print("| job | over | ratio |\n| --- | --- | ---: |")
    for group in [groups[only]] if only else groups.values():
        worst: dict[tuple[str, str], float] = defaultdict(float)
        for job, yardstick, ratio in group(np.random.default_rng(0)):
            worst[job, yardstick] = max(worst[job, yardstick], ratio)
        for (job, yardstick), ratio in worst.items():
            print(f"| {job} | {yardstick} | {ratio:,.{2 if ratio < 10 else 0}f} |", flush=True)


if __name__ == "__main__":
    main()
