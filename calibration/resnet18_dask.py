"""The calibration of resnet18.py, with the network and the observers on Dask's workers."""

from __future__ import annotations

import argparse
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import torch
from dask.distributed import Client, LocalCluster
from network import POOLS, Array, photos, pool_inputs, weights_file
from resnet18 import report

from qpool.calibration import calibrate, calibrate_pooling


def activations(path: Path, name: str) -> Array:
    torch.set_num_threads(1)
    return next(pool_inputs([path]))[name]


def lazily(paths: list[Path], name: str, like: Array) -> da.Array:
    """One block a photo. No activation leaves the worker that computed it."""
    blocks = (dask.delayed(activations)(path, name) for path in paths)
    return da.concatenate([da.from_delayed(block, like.shape, like.dtype) for block in blocks])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder (default: scikit-image's samples)")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    paths = photos(args.photos)
    seen, unseen = paths[::2], paths[1::2]
    weights_file()  # downloaded once, before the workers ask for it
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=args.workers, **options) as cluster, Client(cluster):
        print(
            f"int8, calibrated on {len(seen)} photos; SQNR after the pool on {len(unseen)} others"
        )
        for name, (_, config) in POOLS.items():
            held_out = [inputs[name] for inputs in pool_inputs(unseen)]
            batches = lazily(seen, name, like=held_out[0])
            fitted = calibrate_pooling(batches, config)
            report(name, calibrate(batches), fitted, np.concatenate(held_out))


if __name__ == "__main__":
    main()
