"""Times what only PyTorch also offers: NCHW, float16, and a max with indices. One thread."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import suite
import torch
from peers.case import Peer, aligned, make_case
from racing import describe, race

import qpool

# Each column's dtype, layout, and whether it asks for indices.
VARIANTS = {
    "NCHW uint8": ("uint8", "NCHW", False),
    "NCHW float32": ("float32", "NCHW", False),
    "NCHW float16": ("float16", "NCHW", False),
    "NHWC float16": ("float16", "NHWC", False),
    "NCHW float32, indices": ("float32", "NCHW", True),
    "NHWC float32, indices": ("float32", "NHWC", True),
}


def torch_calls(layer: suite.Layer, x: torch.Tensor, indices: bool) -> list[Callable[[], Any]]:
    """Every way that PyTorch has; the fastest counts."""
    window = (layer.kernel, layer.stride, layer.pads[:2])
    if layer.op == "max":
        plain = torch.quantized_max_pool2d if x.is_quantized else torch.max_pool2d
        return [partial(torch._C._nn.max_pool2d_with_indices if indices else plain, x, *window)]
    calls = [partial(torch._C._nn.avg_pool2d, x, *window, False, False)]
    if layer.is_global:
        calls.append(partial(torch._C._nn.adaptive_avg_pool2d, x, (1, 1)))
        calls.append(partial(torch.mean, x, (2, 3), True))
    return calls


def measure(layer: suite.Layer, dtype: str, layout: str, indices: bool, runs: int) -> float:
    case = make_case(layer, dtype)
    src, config, _ = describe(case)
    values = case.x.transpose(0, 3, 1, 2) if layout == "NCHW" else case.x
    x = aligned(values.shape, dtype)
    x[...] = values
    src = qpool.TensorInfo(x.shape, dtype, layout, src.quant)
    # Both allocate their outputs.
    ours = partial(qpool.PoolingLayer(src, config, return_indices=indices, threads=1), x)
    tensor = torch.from_numpy(x)
    if case.quant:
        tensor = torch._make_per_tensor_quantized_tensor(tensor, *case.quant[:2])
    calls = torch_calls(layer, tensor if layout == "NCHW" else tensor.permute(0, 3, 1, 2), indices)
    for call in calls:
        for got, theirs in zip(*(r if indices else [r] for r in (ours(), call())), strict=True):
            wanted = (theirs.int_repr() if theirs.is_quantized else theirs).numpy()
            wanted = wanted if layout == "NCHW" else wanted.transpose(0, 2, 3, 1)
            allowed = 0 if layer.op == "max" else 1 if case.quant else 1e-3
            np.testing.assert_allclose(got.astype(float), wanted, rtol=0, atol=allowed)
    contenders = {f"torch {n}": Peer(call, call) for n, call in enumerate(calls)}
    races = (race({**contenders, "qpool": Peer(ours, ours)}, seconds=0.05) for _ in range(runs))
    return median(min(times[name] for name in contenders) / times["qpool"] for times in races)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--second", action="store_true", help="take the suite's second list")
    parser.add_argument("--runs", type=int, default=5, help="a cell is the median of this many")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # quantized tensors are deprecated
    torch.set_num_threads(1)
    print("| layer |", " | ".join(VARIANTS), "|\n| --- |" + " ---: |" * len(VARIANTS))
    ratios = []
    for layer in suite.SECOND_LAYERS if args.second else suite.LAYERS:
        if layer.shape[0] * np.prod(layer.shape[1:]) > 2**24 or layer.pads[:2] != layer.pads[2:]:
            continue  # PyTorch would take minutes, or cannot pad so
        cells = [
            measure(layer, *variant, args.runs) if layer.op == "max" or not variant[2] else None
            for variant in VARIANTS.values()
        ]
        print(
            f"| {layer.name} |", " | ".join(f"{c:.1f}" if c else "" for c in cells), "|", flush=True
        )
        ratios += filter(None, cells)
    mean = geometric_mean(ratios)
    print(f"\n{len(ratios)} cells: geometric mean {mean:.1f}; worst {min(ratios):.2f}.")


if __name__ == "__main__":
    main()
