"""Calibrates pools on a random half of some photos, many times, and scores them on the other half.

python benchmarks/calibration_splits.py resnet18.npz resnet50.npz

Each file holds real activations, as `calibration/resnet18.py --save` writes them.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import qpool
from qpool import PoolConfig, QuantParams
from qpool.calibration import calibrate, calibrate_pooling

Array = NDArray[Any]
GLOBAL = PoolConfig("avg", "global")
POOLS = {
    "last_relu, global average": ("last_relu", GLOBAL),
    "stem_relu, global average": ("stem_relu", GLOBAL),
    "stem_relu, average 2x2": ("stem_relu", PoolConfig("avg", 2)),
    "stem_relu, max 3x3 stride 2": ("stem_relu", PoolConfig("max", 3, stride=2, padding=1)),
}
# With hindsight, these shares of the input's scale are tried for a global average's output.
SCALE_SHARES = np.geomspace(1 / 32, 1, 121)


class Outcome(NamedTuple):
    gain: float  # over shared min-max, on the unseen half
    is_shared: bool
    hindsight: float  # the gain of the best output scale for the unseen half, or NaN
    acl_gap: float  # between the forecasts for `acl` and for `exact`, or NaN


def squared_error(
    x: Array, real: Array, config: PoolConfig, quant: QuantParams, out_quant: QuantParams
) -> float:
    y = qpool.pool(qpool.quantize(x, quant, "int8"), config, quant=quant, out_quant=out_quant)
    return float(np.square(qpool.dequantize(y, out_quant, dtype="float64") - real).sum())


def least_error(x: Array, real: Array, config: PoolConfig, quant: QuantParams) -> float:
    """The squared error with the best output scale for these very samples. None is negative."""
    pooled = qpool.pool(qpool.dequantize(qpool.quantize(x, quant, "int8"), quant), config)
    return min(
        float(np.square(np.rint(pooled / scale).clip(0, 255) * scale - real).sum())
        for scale in quant.scale * SCALE_SHARES
    )


def outcomes(
    x: Array, photos: int, config: PoolConfig, splits: int, seed: int, sole_consumer: bool
) -> Iterator[Outcome]:
    """Sample `i` is a crop of photo `i % photos`. A photo's crops all fall in the same half."""
    rng = np.random.default_rng(seed)
    real = qpool.reference.pool(x, config)
    for _ in range(splits):
        is_seen = np.isin(np.arange(len(x)) % photos, rng.permutation(photos)[: photos // 2])
        seen, unseen = x[is_seen], (x[~is_seen], real[~is_seen], config)
        shared = calibrate(seen)
        fitted = calibrate_pooling(seen, config, sole_consumer=sole_consumer)
        before = squared_error(*unseen, shared, shared)
        after = squared_error(*unseen, fitted.quant, fitted.out_quant)
        least = acl_sqnr_db = np.nan
        if not sole_consumer:  # these two columns are for the min-max input
            least = least_error(*unseen, shared) if config == GLOBAL else np.nan
            acl_sqnr_db = calibrate_pooling(seen, config, runtime="acl").sqnr_db
        yield Outcome(
            gain=10 * np.log10(before / after),
            is_shared=fitted.quant == fitted.out_quant,
            hindsight=10 * np.log10(before / least),
            acl_gap=abs(acl_sqnr_db - fitted.sqnr_db),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sole-consumer", action="store_true")
    parser.add_argument("--pools", default="", help="only the pools whose names hold this text")
    args = parser.parse_args()
    print("| network | pool | shared | least gain | median gain | with hindsight | `acl` gap |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for path in args.files:
        tensors = {name: x.astype(np.float32) for name, x in np.load(path).items()}
        photos = len(tensors["stem_relu"])
        for name, (tensor, config) in POOLS.items():
            if args.pools not in name:
                continue
            x = tensors[tensor]
            found = outcomes(x, photos, config, args.splits, args.seed, args.sole_consumer)
            gains, shared, hindsights, gaps = np.transpose(list(found))
            figures = (gains.min(), np.median(gains), np.median(hindsights), gaps.max())
            cells = ("" if np.isnan(each) else f"{each:.2f}" for each in figures)
            print(
                "|", " | ".join([path.stem, name, f"{shared.mean():.0%}", *cells]), "|", flush=True
            )


if __name__ == "__main__":
    main()
