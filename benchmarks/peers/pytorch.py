"""PyTorch's eager operators, under either quantized engine."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from peers.case import Array, Case, Peer, Unsupported


def pytorch(case: Case, engine: str) -> Peer:
    """Eager ops on channels_last tensors. Only float averages have a usable ``out=``."""
    import torch

    layer, q = case.layer, case.quant
    if case.requantizes or not layer.is_padded_evenly:
        raise Unsupported
    if engine == "qnnpack" and case.kind != "uint8":
        raise Unsupported
    torch.set_num_threads(case.threads)
    x = torch.from_numpy(case.x)
    if q or case.kind == "int32":
        scale, zero = (q.in_scale, q.in_zero) if q else (1.0, 0)
        with warnings.catch_warnings(action="ignore"):  # quantized tensors are deprecated
            x = torch._make_per_tensor_quantized_tensor(x, scale, zero)
    x = x.permute(0, 3, 1, 2)
    window = (layer.kernel, layer.stride, layer.pads[:2])
    if layer.op == "max":
        run = partial(
            torch.quantized_max_pool2d if x.is_quantized else torch.max_pool2d, x, *window
        )
    elif x.is_quantized and layer.is_global:
        run = partial(torch._C._nn.adaptive_avg_pool2d, x, (1, 1))
    elif x.is_quantized:
        run = partial(torch._C._nn.avg_pool2d, x, *window, False, False)
    elif layer.is_global:
        out = torch.from_numpy(case.out).permute(0, 3, 1, 2)
        run = partial(torch.mean, x, (2, 3), True, out=out)
    else:
        out = torch.from_numpy(case.out).permute(0, 3, 1, 2)
        avg_pool2d: Callable[..., Any] = torch._C._nn.avg_pool2d  # its stub omits `out`
        run = partial(avg_pool2d, x, *window, False, False, out=out)

    def select() -> None:
        torch.backends.quantized.engine = engine

    def result() -> Array:
        select()
        y = run()
        return (y.int_repr() if y.is_quantized else y).permute(0, 2, 3, 1).numpy()

    return Peer(run, result, select=select)


def pytorch_pt2e(case: Case) -> Peer:
    """A pool in float between PT2E's dequantize and quantize, on a channels_last tensor."""
    import torch
    import torch.ao.quantization.fx._decomposed  # registers the operators

    layer, q, operators = case.layer, case.quant, torch.ops.quantized_decomposed
    if not q or not layer.is_padded_evenly:
        raise Unsupported
    torch.set_num_threads(case.threads)
    x = torch.from_numpy(case.x).permute(0, 3, 1, 2)
    codes = (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max, x.dtype)
    window = (layer.kernel, layer.stride, layer.pads[:2])

    def run() -> Any:
        real = operators.dequantize_per_tensor(x, q.in_scale, q.in_zero, *codes)
        if layer.op == "max":
            real = torch.max_pool2d(real, *window)
        elif layer.is_global:
            real = torch._C._nn.adaptive_avg_pool2d(real, (1, 1))
        else:
            real = torch._C._nn.avg_pool2d(real, *window, False, False)
        return operators.quantize_per_tensor(real, q.out_scale, q.out_zero, *codes)

    return Peer(run, lambda: run().permute(0, 2, 3, 1).numpy())
