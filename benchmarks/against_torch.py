"""Times what only PyTorch also offers: NCHW, float16, and a max with indices. One thread."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
import suite
import torch
from peers.case import Case, Peer, aligned, make_case
from racing import describe, race

import qpool

# PyTorch would take minutes on a larger input.
MAX_INPUT_VALUES = 2**24


class Variant(NamedTuple):
    """One column of the table."""

    dtype: str
    layout: str
    indices: bool = False


VARIANTS = {
    "NCHW uint8": Variant("uint8", "NCHW"),
    "NCHW float32": Variant("float32", "NCHW"),
    "NCHW float16": Variant("float16", "NCHW"),
    "NHWC float16": Variant("float16", "NHWC"),
    "NCHW float32, indices": Variant("float32", "NCHW", indices=True),
    "NHWC float32, indices": Variant("float32", "NHWC", indices=True),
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


def check_agreement(case: Case, variant: Variant, ours: Any, theirs: Any) -> None:
    """Maxima and indices must be equal, and averages a step or float16's rounding apart."""
    if case.layer.op == "max":
        allowed = 0.0
    elif case.quant:
        allowed = 1.0
    else:
        allowed = 1e-3
    pairs = zip(ours, theirs, strict=True) if variant.indices else [(ours, theirs)]
    for got, tensor in pairs:
        wanted = (tensor.int_repr() if tensor.is_quantized else tensor).numpy()
        if variant.layout == "NHWC":
            wanted = wanted.transpose(0, 2, 3, 1)
        np.testing.assert_allclose(got.astype(float), wanted, rtol=0, atol=allowed)


def measure(layer: suite.Layer, variant: Variant, runs: int) -> float | None:
    """PyTorch's best time over qpool's, or None where the variant does not apply."""
    dtype, layout, indices = variant
    if indices and layer.op != "max":
        return None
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
        tensor = torch._make_per_tensor_quantized_tensor(
            tensor, case.quant.in_scale, case.quant.in_zero
        )
    calls = torch_calls(layer, tensor if layout == "NCHW" else tensor.permute(0, 3, 1, 2), indices)
    for call in calls:
        check_agreement(case, variant, ours(), call())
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
        if np.prod(layer.shape) > MAX_INPUT_VALUES or not layer.is_padded_evenly:
            continue
        cells = [measure(layer, variant, args.runs) for variant in VARIANTS.values()]
        figures = " | ".join(f"{cell:.1f}" if cell else "" for cell in cells)
        print(f"| {layer.name} | {figures} |", flush=True)
        ratios += filter(None, cells)
    mean = geometric_mean(ratios)
    print(f"\n{len(ratios)} cells: geometric mean {mean:.1f}; worst {min(ratios):.2f}.")


if __name__ == "__main__":
    main()
