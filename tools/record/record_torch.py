"""Records PyTorch's CPU pooling.

python record_torch.py [torch] [torch-qnnpack]
ATEN_CPU_CAPABILITY=avx2 python record_torch.py torch-avx2
"""

from __future__ import annotations

import sys
import warnings
from functools import partial

import numpy as np
import torch
from corpus import Arrays, Case
from drawing import (
    DTYPES,
    Rng,
    between,
    chance,
    draw_base,
    draw_quant,
    draw_torch_padding,
    overhang,
    pick,
    spoil_geometry,
)
from geometry import channels_last, has_empty_window, is_integer, spatial, window
from host import architecture, is_arm
from isolation import Rejected
from recording import Library, record
from torch.nn import functional

ENGINES = {"torch": "x86", "torch-avx2": "x86", "torch-qnnpack": "qnnpack"}
# The x86 engine's averages depend on the vector width, which is fixed for the whole process.
CAPABILITIES = {"torch": "AVX512", "torch-avx2": "AVX2"}


def pool(case: Case, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    rank = tensor.dim() - 2
    if case["kernel"] == "adaptive":
        function = getattr(functional, f"adaptive_{case['op']}_pool{rank}d")
        if case.get("indices"):
            return function(tensor, case["output_size"], return_indices=True)
        return (function(tensor, case["output_size"]),)
    if case["op"] == "avg" and case["kernel"] == "global":
        return (getattr(functional, f"adaptive_avg_pool{rank}d")(tensor, 1),)
    kernel, stride, dilation = window(case)
    function = getattr(functional, f"{case['op']}_pool{rank}d")
    common = (tensor, kernel, stride, padding(case))
    if case["op"] == "avg":
        return (function(*common, case["ceil_mode"], case["count_include_pad"]),)
    if case.get("indices"):
        return function(*common, dilation, ceil_mode=case["ceil_mode"], return_indices=True)
    return (function(*common, dilation, ceil_mode=case["ceil_mode"]),)


def padding(case: Case) -> list[int]:
    if case["padding"] == "valid":
        return [0] * len(spatial(case))
    assert all(before == after for before, after in case["padding"]), "padding is symmetric"
    return [before for before, _ in case["padding"]]


def channels_second(case: Case, tensor: torch.Tensor) -> torch.Tensor:
    """The input with PyTorch's order of axes. It is a view, so its memory keeps the layout."""
    if channels_last(case):
        return tensor.permute(0, tensor.dim() - 1, *range(1, tensor.dim() - 1))
    return tensor


def as_array(case: Case, tensor: torch.Tensor) -> np.ndarray:
    """An output's stored values, in the case's layout."""
    array = (tensor.int_repr() if tensor.is_quantized else tensor).numpy()
    return np.ascontiguousarray(np.moveaxis(array, 1, -1) if channels_last(case) else array)


def pool_or_reject(case: Case, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    try:
        return pool(case, tensor)
    except (RuntimeError, ValueError, IndexError) as error:
        raise Rejected(str(error).split(". This could be because")[0]) from error


def run(case: Case, x: np.ndarray) -> Arrays:
    tensor = torch.from_numpy(x).clone()
    if case["quant"]:
        tensor = torch._make_per_tensor_quantized_tensor(tensor, *case["quant"])
    outputs = pool_or_reject(case, channels_second(case, tensor))
    return {name: as_array(case, t) for name, t in zip(["y", "indices"], outputs, strict=False)}


def draw(rng: Rng, large: bool, engine: str) -> Case:
    op = pick(rng, ["avg", "avg", "avg", "max", "max"])
    if engine == "qnnpack":  # the engine only matters to quantized tensors
        dtype = pick(rng, ["uint8"] * 10 + ["int8", "int8", "int32"])
    else:
        float32_weight = 5 if op == "max" else 2
        floats = ["float32"] * float32_weight + ["float16", "float64"]
        dtype = pick(rng, ["uint8", "int8"] * 5 + ["int32"] * 2 + floats)
    rank = pick(rng, [1, 2, 2, 2, 2, 2, 3])
    case = draw_base(rng, op, dtype, rank, chance(rng, 0.6), large)
    if is_integer(case):
        is_plain = engine == "x86" and op == "max" and chance(rng, 0.15)
        case["quant"] = None if is_plain else draw_quant(rng, dtype)
    if op == "max" and not case["quant"] and chance(rng, 0.65):
        case["indices"] = True
    if case["kernel"] == "global":
        if op == "avg" and rank == 3 and case["quant"]:  # would run the generic mean, not a pool
            case["kernel"] = spatial(case)
        return case
    draw_torch_padding(rng, case)
    if op == "max" and chance(rng, 0.3):
        case["dilation"] = [between(rng, 1, 3) for _ in range(rank)]
    if chance(rng, 0.08):
        overhang(rng, case)
    case["count_include_pad"] = op == "avg" and chance(rng, 0.5)
    return case


def spoil(rng: Rng, case: Case) -> None:
    kind = pick(rng, ["geometry"] * 8 + ["dtype", "indices"])
    if kind == "geometry":
        kinds = ["kernel", "stride", "unit kernel", "empty"] + ["big kernel", "padding"] * 2
        if case["op"] == "max":
            kinds += ["dilation", "dilation"]
        spoil_geometry(rng, case, kinds)
    elif kind == "dtype":
        case.update(dtype=pick(rng, DTYPES), quant=None)
    elif case["op"] == "max":
        case["indices"] = True


def mixed_channels(case: Case, result_shape: list[int]) -> str | None:
    """ATen's quantized averages take one-cell planes for channels last, but not their output."""
    if case["op"] != "avg" or not case["quant"] or channels_last(case) or 0 in result_shape:
        return None
    is_mixed = set(spatial(case)) == {1} and result_shape[1] > 1 and max(result_shape[2:]) > 1
    return "garbage: the channels are mixed up" if is_mixed else None


def undefined(case: Case, result_shape: list[int], engine: str) -> str | None:
    _, stride, _ = window(case)
    if min(stride) < 0:
        return "garbage: a negative stride goes unchecked"
    if 0 not in result_shape and (
        0 in spatial(case) or has_empty_window(case, result_shape, padding(case))
    ):
        return "garbage: a window holds no input cell"
    is_offered = engine == "qnnpack" and case["dtype"] == "uint8" and len(spatial(case)) < 3
    is_qnnpacks = is_offered and not case["ceil_mode"]
    return None if is_qnnpacks else mixed_channels(case, result_shape)


def library(name: str) -> Library:
    """Sets this process's PyTorch up as `name` stands for."""
    if name not in ENGINES:
        sys.exit(f"unknown runtime {name!r}: choose from {', '.join(ENGINES)}")
    capability = torch.backends.cpu.get_cpu_capability()
    needed = CAPABILITIES.get(name, capability)
    if capability != needed:
        sys.exit(
            f"{name} needs PyTorch's {needed} kernels, but this process runs {capability}: "
            f"set ATEN_CPU_CAPABILITY={needed.lower()}, on a processor that has {needed}"
        )
    warnings.simplefilter("ignore")  # of the deprecation of quantized tensors
    torch.set_num_threads(1)
    engine = ENGINES[name]
    torch.backends.quantized.engine = engine
    how = f"torch {torch.__version__}, {architecture()} {capability}, quantized engine {engine}"
    corpus = "torch-arm" if is_arm() else name  # Arm has one name, for the qnnpack engine
    drawn, judged = partial(draw, engine=engine), partial(undefined, engine=engine)
    return Library(corpus, how, run, drawn, spoil, judged)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["torch", "torch-qnnpack"]:
        record(library(name))
