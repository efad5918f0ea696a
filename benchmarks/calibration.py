"""Measures calibration: its distance from the optimum, its time, its memory, and pooling's gain.

python benchmarks/calibration.py [ACTIVATIONS.npz]

The file holds real activations, as `calibration/resnet18.py --save` writes them: `stem_relu` and
`last_relu`, in NHWC, where sample `i` comes from photo `i % len(stem_relu)`.
"""

from __future__ import annotations

import sys
import timeit
import tracemalloc
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import qpool
from qpool import PoolConfig, QuantParams
from qpool.calibration import METHODS, calibrate, calibrate_pooling

Array = NDArray[Any]
GLOBAL, HALVE = PoolConfig("avg", "global"), PoolConfig("avg", 2)
MAX = PoolConfig("max", 3, stride=2, padding=1)


def row(*cells: object) -> None:
    print("|", " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells), "|")


def header(*names: str) -> None:
    print()
    row(*names)
    row("---", *["---:"] * (len(names) - 1))


def sqnr(real: Array, got: Array) -> float:
    real = real.astype(np.float64)
    return float(10 * np.log10(np.square(real).sum() / np.square(real - got).sum()))


def round_trip(x: Array, quant: QuantParams) -> Array:
    return qpool.dequantize(qpool.quantize(x, quant, "uint8"), quant, dtype="float64")


def optimum(x: Array) -> float:
    """The best SQNR over 2,000 scales and all 256 zero points, from the values themselves."""
    values, counts = np.unique(x.astype(np.float64), return_counts=True)
    full = (max(values[-1], 0) - min(values[0], 0)) / 255
    levels = np.arange(-255, 256)
    zero_points = np.arange(256)[:, None]
    # How many steps clipping moves each level, for each zero point.
    moved = levels - np.clip(levels, -zero_points, 255 - zero_points)
    least = np.inf
    for scale in full * np.geomspace(0.1, 1.1, 2000):
        steps = values / scale
        nearest = np.clip(np.rint(steps), -255, 255)
        rest = steps - nearest
        places = nearest.astype(np.intp) + 255
        count_at_level = np.bincount(places, counts, len(levels))
        rest_at_level = np.bincount(places, counts * rest, len(levels))
        # The sum of (rest + moved)**2 over all values, multiplied out.
        errors = counts @ rest**2 + 2 * moved @ rest_at_level + moved**2 @ count_at_level
        least = min(least, errors.min() * scale**2)
    return float(10 * np.log10(counts @ values**2 / least))


def accuracy(sets: dict[str, Array]) -> None:
    header("SQNR in dB, uint8", *METHODS, "optimum")
    for name, x in sets.items():
        quants = (calibrate(list(x), "uint8", method=method) for method in METHODS)
        row(name, *(sqnr(x, round_trip(x, quant)) for quant in quants), optimum(x))


def torch_histogram(batches: Iterable[Array]) -> None:
    observer = torch.ao.quantization.HistogramObserver()
    for batch in batches:
        observer(torch.from_numpy(batch))
    observer.calculate_qparams()


def speed(sets: dict[str, Array]) -> None:
    header("data, in float32", "MB", "`mse`, ms", "`HistogramObserver`, ms", "ratio")
    for name, x in sets.items():
        batches = list(x.astype(np.float32))
        runs = (
            partial(calibrate, batches, "uint8", method="mse"),
            partial(torch_histogram, batches),
        )
        rounds = [[timeit.timeit(run, number=1) for run in runs] for _ in range(5)]
        ours, theirs = np.min(rounds, axis=0)
        megabytes = round(sum(batch.nbytes for batch in batches) / 1e6)
        row(name, megabytes, 1e3 * ours, 1e3 * theirs, ours / theirs)


def peak_megabytes(run: Callable[[Iterable[Array]], object], batches: int) -> float:
    rng = np.random.default_rng(0)
    tracemalloc.start()
    run(rng.standard_normal((4, 32, 32, 64), np.float32) for _ in range(batches))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def memory() -> None:
    header("peak MB, with a batch of 1 MB in hand", "50 batches", "500 batches")
    for name, run in {
        "`mse`": partial(calibrate, method="mse"),
        "`mse`, 64 channels": partial(calibrate, method="mse", axis=-1),
        "`calibrate_pooling`": partial(calibrate_pooling, config=GLOBAL),
    }.items():
        row(name, peak_megabytes(run, 50), peak_megabytes(run, 500))


def held_out(x: Array, photos: int, config: PoolConfig, choose: Callable[[Array], Any]) -> float:
    """Each photo, with all its crops, is pooled with parameters chosen on the others."""
    real = qpool.reference.pool(x, config)
    got = np.empty_like(real)
    for photo in range(photos):
        unseen = np.arange(len(x)) % photos == photo
        quant, out_quant = choose(x[~unseen])
        y = qpool.pool(
            qpool.quantize(x[unseen], quant, "int8"), config, quant=quant, out_quant=out_quant
        )
        got[unseen] = qpool.dequantize(y, out_quant, dtype="float64")
    return sqnr(real, got)


def shared_minmax(x: Array) -> tuple[QuantParams, QuantParams]:
    quant = calibrate(x)
    return quant, quant


def fitted(x: Array, **options: Any) -> tuple[QuantParams, QuantParams]:
    result = calibrate_pooling(x, **options)
    return result.quant, result.out_quant


def pooling(pools: dict[str, tuple[Array, int, PoolConfig]]) -> None:
    header(
        "SQNR in dB, unseen",
        "shared min-max",
        "`calibrate_pooling`",
        "its forecast",
        "`sole_consumer`",
    )
    for name, (x, photos, config) in pools.items():
        row(
            name,
            held_out(x, photos, config, shared_minmax),
            held_out(x, photos, config, partial(fitted, config=config)),
            calibrate_pooling(x, config).sqnr_db,
            held_out(x, photos, config, partial(fitted, config=config, sole_consumer=True)),
        )


def main(path: str | None = None) -> None:
    warnings.simplefilter("ignore")  # PyTorch's observers are deprecated
    torch.set_num_threads(1)
    sets = dict(np.load(path)) if path else {}
    pools = {}
    if path:
        stem, last = sets["stem_relu"], sets["last_relu"]
        pools = {
            "last_relu, global average": (last, len(stem), GLOBAL),
            "stem_relu, global average": (stem, len(stem), GLOBAL),
            "stem_relu, average 2x2": (stem, len(stem), HALVE),
            "stem_relu, max 3x3 stride 2": (stem, len(stem), MAX),
        }
    rng = partial(np.random.default_rng, 0)  # each set is drawn from the same seed
    shape = (16, 65536)
    pools["Laplace, max 3x3 stride 2"] = (rng().laplace(size=(8, 32, 32, 32)), 8, MAX)
    sets["Laplace"] = rng().laplace(size=shape).astype(np.float32)
    sets["Student t(3)"] = rng().standard_t(3, shape).astype(np.float32)
    sets["lognormal"] = rng().lognormal(size=shape).astype(np.float32)
    pooling(pools)
    speed(
        {**sets, "ReLU of a normal": rng().standard_normal((32, 112, 112, 64), np.float32).clip(0)}
    )
    memory()
    accuracy(sets)


if __name__ == "__main__":
    main(*sys.argv[1:])
