"""Times adaptive pooling beside PyTorch's. One thread, and both allocate their outputs."""

from __future__ import annotations

import argparse
import warnings
from functools import partial
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import suite
import torch
from peers.case import Peer, aligned
from racing import race

import qpool


class Layer(NamedTuple):
    name: str
    op: str
    shape: tuple[int, int, int, int]  # N, C, H, W
    output_size: int


LAYERS = (
    Layer("vgg-224", "avg", (1, 512, 7, 7), 7),
    Layer("vgg-320", "avg", (1, 512, 10, 10), 7),
    Layer("vgg-448", "avg", (1, 512, 14, 14), 7),
    Layer("vgg-128", "avg", (1, 512, 4, 4), 7),
    Layer("pspnet-60-to-1", "avg", (1, 512, 60, 60), 1),
    Layer("pspnet-60-to-2", "avg", (1, 512, 60, 60), 2),
    Layer("pspnet-60-to-3", "avg", (1, 512, 60, 60), 3),
    Layer("pspnet-60-to-6", "avg", (1, 512, 60, 60), 6),
    Layer("pspnet-64-to-6", "avg", (1, 512, 64, 64), 6),
    Layer("pspnet-65-to-3", "avg", (1, 512, 65, 65), 3),
    Layer("pspnet-32-to-6", "avg", (1, 512, 32, 32), 6),
    Layer("photo-to-224", "avg", (1, 3, 375, 500), 224),
    Layer("region-to-7", "max", (1, 256, 38, 50), 7),
)
VARIANTS = [(layout, dtype) for layout in ("NHWC", "NCHW") for dtype in ("float32", "uint8")]
SCALE, ZERO_POINT = suite.QUANTIZATION["uint8"][:2]


def measure(layer: Layer, layout: str, dtype: str, runs: int) -> float | None:
    """PyTorch's time over qpool's, or None where PyTorch has no such pool."""
    is_quantized = dtype == "uint8"
    if is_quantized and layer.op == "max":
        return None
    order = ["NCHW".index(letter) for letter in layout]
    x = aligned(tuple(layer.shape[axis] for axis in order), dtype)
    x[...] = np.random.default_rng(0).uniform(0, 256, x.shape)
    tensor, quant = torch.from_numpy(x), None
    if is_quantized:
        tensor = torch._make_per_tensor_quantized_tensor(tensor, SCALE, ZERO_POINT)
        quant = qpool.QuantParams(SCALE, ZERO_POINT)
    tensor = tensor.permute([layout.index(letter) for letter in "NCHW"])
    src = qpool.TensorInfo(x.shape, dtype, layout, quant)
    config = qpool.PoolConfig(layer.op, "adaptive", output_size=layer.output_size)
    is_max = layer.op == "max"  # PyTorch's always finds the indices, so qpool's does here too
    ours = partial(qpool.PoolingLayer(src, config, return_indices=is_max, threads=1), x)
    function = getattr(torch._C._nn, f"adaptive_{layer.op}_pool2d")
    theirs = partial(function, tensor, (layer.output_size,) * 2)

    pairs = zip(ours(), theirs(), strict=True) if is_max else [(ours(), theirs())]
    for got, result in pairs:
        wanted = (result.int_repr() if is_quantized else result).permute(order).numpy()
        allowed = 1 if is_quantized else 1e-2  # a step, or rounding error
        np.testing.assert_allclose(got.astype(float), wanted, rtol=0, atol=allowed)
    contenders = {"torch": Peer(theirs, theirs), "qpool": Peer(ours, ours)}
    races = (race(contenders, seconds=0.05) for _ in range(runs))
    return median(times["torch"] / times["qpool"] for times in races)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="keep the layers whose name has this in it")
    parser.add_argument("--runs", type=int, default=5, help="a cell is the median of this many")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # quantized tensors are deprecated
    torch.set_num_threads(1)
    titles = " | ".join(" ".join(variant) for variant in VARIANTS)
    print(f"| layer | {titles} |\n| --- |" + " ---: |" * len(VARIANTS))
    ratios = []
    for layer in LAYERS:
        if args.only in layer.name:
            cells = [measure(layer, *variant, args.runs) for variant in VARIANTS]
            figures = " | ".join(f"{cell:.2f}" if cell else "" for cell in cells)
            print(f"| {layer.name} | {figures} |", flush=True)
            ratios += filter(None, cells)
    mean = geometric_mean(ratios)
    print(f"\n{len(ratios)} cells: geometric mean {mean:.1f}; worst {min(ratios):.2f}.")


if __name__ == "__main__":
    main()
