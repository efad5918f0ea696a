"""Calibrates ResNet-18's pools on some photos, and reports the error on the others."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from network import NETWORKS, POOLS, Array, photos, pool_inputs

import qpool
from qpool.calibration import PoolingCalibration, calibrate, calibrate_pooling


def sqnr(
    x: Array, config: qpool.PoolConfig, quant: qpool.QuantParams, out_quant: qpool.QuantParams
) -> float:
    y = qpool.pool(qpool.quantize(x, quant, "int8"), config, quant=quant, out_quant=out_quant)
    real = qpool.reference.pool(x, config)
    noise = qpool.dequantize(y, out_quant, dtype="float64") - real
    return float(10 * np.log10(np.square(real).sum() / np.square(noise).sum()))


def report(name: str, shared: qpool.QuantParams, fitted: PoolingCalibration, unseen: Array) -> None:
    config = POOLS[name][1]
    print(f"{name}: {config}")
    print(f"  shared min-max     {sqnr(unseen, config, shared, shared):5.1f} dB  {shared}")
    print(
        f"  calibrate_pooling  {sqnr(unseen, config, fitted.quant, fitted.out_quant):5.1f} dB  "
        f"output {fitted.out_quant}, forecast {fitted.sqnr_db:.1f} dB"
    )


def save(path: Path, paths: list[Path], network: str) -> None:
    """Write the activations that the benchmarks of calibration read.

    Those are every crop's last_relu, and the middle of the first crop's stem_relu.
    """
    inputs = list(pool_inputs(paths, network))
    middle = slice(34, 78)  # 44 of 112 positions, to keep the file small
    stem = np.stack([each["maxpool"][0, middle, middle] for each in inputs])
    last = np.concatenate(np.stack([each["global_pool"] for each in inputs], axis=1))
    np.savez_compressed(path, stem_relu=stem.astype(np.float16), last_relu=last.astype(np.float16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder (default: scikit-image's samples)")
    parser.add_argument("--save", type=Path, help="write the activations to this .npz, and stop")
    parser.add_argument("--network", choices=NETWORKS, default="resnet18")
    args = parser.parse_args()
    paths = photos(args.photos)
    inputs_for = partial(pool_inputs, network=args.network)
    if args.save:
        save(args.save, paths, args.network)
        return
    seen, unseen = paths[::2], paths[1::2]
    print(f"int8, calibrated on {len(seen)} photos; SQNR after the pool on {len(unseen)} others")
    for name, (_, config) in POOLS.items():
        shared = calibrate(inputs[name] for inputs in inputs_for(seen))
        fitted = calibrate_pooling((inputs[name] for inputs in inputs_for(seen)), config)
        held_out = np.concatenate([inputs[name] for inputs in inputs_for(unseen)])
        report(name, shared, fitted, held_out)


if __name__ == "__main__":
    main()
