"""Times `qpool.torch.pool` against the module itself, on channels-last tensors and one thread."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean, median

import numpy as np
import suite
import torch
from against_torch import MAX_INPUT_VALUES
from peers.case import Peer
from racing import race
from torch import nn

import qpool.torch

DTYPES = ("quint8", "qint8", "float32", "float16", "bfloat16")
# How far an average of values in [0, 1) may be from PyTorch's. A quantized one must be equal.
TOLERANCES = {"float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}
RUNTIMES = {"AVX512": "torch", "AVX2": "torch-avx2"}
# What the suite lacks: layers that take a few microseconds, and adaptive ones. Shapes are NHWC.
MORE_LAYERS = (
    ("lenet-pool2", nn.MaxPool2d(2), (1, 10, 10, 16)),
    ("cifar-pool3", nn.MaxPool2d(2), (1, 8, 8, 128)),
    ("cifar-global", nn.AdaptiveAvgPool2d(1), (1, 8, 8, 64)),
    ("resnet18-global", nn.AdaptiveAvgPool2d(1), (1, 7, 7, 512)),
    ("vgg-head-320", nn.AdaptiveAvgPool2d(7), (1, 10, 10, 512)),
    ("pspnet-6-bins", nn.AdaptiveAvgPool2d(6), (1, 64, 64, 512)),
)


def layers() -> Iterator[tuple[str, nn.Module, tuple[int, ...]]]:
    for layer in (*suite.LAYERS, *suite.SECOND_LAYERS):
        if np.prod(layer.shape) > MAX_INPUT_VALUES or not layer.is_padded_evenly:
            continue
        window = (layer.kernel, layer.stride, layer.pads[:2])
        if layer.op == "max":
            yield layer.name, nn.MaxPool2d(*window), layer.shape
        elif layer.is_global:
            yield layer.name, nn.AdaptiveAvgPool2d(1), layer.shape
        else:
            yield layer.name, nn.AvgPool2d(*window, count_include_pad=False), layer.shape
    yield from MORE_LAYERS


def measure(module: nn.Module, shape: tuple[int, ...], dtype: str, runs: int) -> float:
    """PyTorch's time over qpool's, which gives PyTorch's own bytes where they are quantized."""
    x = torch.rand(shape).permute(0, 3, 1, 2)
    runtime = RUNTIMES[torch.backends.cpu.get_cpu_capability()]
    if dtype in TOLERANCES:
        x = x.to(getattr(torch, dtype))
    else:
        x = torch.quantize_per_tensor(x, 0.01, 11, getattr(torch, dtype))
    ours = partial(qpool.torch.pool, x, module, runtime=runtime, threads=1)
    theirs = partial(module, x)
    torch.testing.assert_close(ours(), theirs(), rtol=0, atol=TOLERANCES.get(dtype, 0))
    contenders = {"torch": Peer(theirs, theirs), "qpool": Peer(ours, ours)}
    races = (race(contenders, seconds=0.05) for _ in range(runs))
    return median(times["torch"] / times["qpool"] for times in races)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--runs", type=int, default=5, help="a cell is the median of this many")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # quantized tensors are deprecated
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| layer |", " | ".join(args.dtypes), "|\n| --- |" + " ---: |" * len(args.dtypes))
    ratios: dict[str, dict[str, float]] = {dtype: {} for dtype in args.dtypes}
    for name, module, shape in layers():
        for dtype, column in ratios.items():
            column[name] = measure(module, shape, dtype, args.runs)
        figures = " | ".join(f"{column[name]:.2f}" for column in ratios.values())
        print(f"| {name} | {figures} |", flush=True)
    print("\n| dtype | layers | geometric mean | worst |\n| --- | ---: | ---: | --- |")
    for dtype, column in ratios.items():
        mean, worst = geometric_mean(column.values()), min(column, key=column.__getitem__)
        print(f"| {dtype} | {len(column)} | {mean:.1f} | {column[worst]:.2f} ({worst}) |")


if __name__ == "__main__":
    main()
