"""Records PyTorch's adaptive pools.

ATEN_CPU_CAPABILITY=avx2 python record_torch_adaptive.py torch-avx2 torch-qnnpack torch-pt2e
"""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial

import record_torch
import record_torch_pt2e
from corpus import Case
from drawing import DTYPES, Rng, between, chance, draw_base, draw_out_quant, draw_quant, pick
from geometry import is_integer, spatial
from recording import Library, record

FLOATS = ["float32"] * 3 + ["float16", "float64"]
AVERAGED = {
    "torch": ["uint8", "int8"] * 8 + ["int32"] * 3 + FLOATS,
    "torch-qnnpack": ["uint8"] * 10 + ["int8", "int8", "int32"],
    "torch-pt2e": ["uint8", "int8"] * 4 + ["int16"],
}
AVERAGED["torch-avx2"] = AVERAGED["torch"]


def draw_output_size(rng: Rng, sizes: list[int]) -> list[int]:
    style = rng.random()
    if style < 0.08:
        return [1] * len(sizes)
    if style < 0.35:  # each divides its axis
        return [pick(rng, [n for n in range(1, size + 1) if size % n == 0]) for size in sizes]
    return [between(rng, 1, size + pick(rng, [0, 0, 0, 3])) for size in sizes]


def draw(rng: Rng, large: bool, name: str) -> Case:
    is_max = name != "torch-qnnpack" and chance(rng, 0.25)  # the engine only matters to averages
    is_pt2e = name == "torch-pt2e"
    dtype = pick(rng, FLOATS if is_max and not is_pt2e else AVERAGED[name])
    rank = pick(rng, [1, 2, 2, 2, 3])
    case = draw_base(rng, "max" if is_max else "avg", dtype, rank, chance(rng, 0.5), large)
    case.update(kernel="adaptive", stride=None, output_size=draw_output_size(rng, spatial(case)))
    if is_integer(case):
        case["quant"] = draw_quant(rng, dtype)
    if is_pt2e and chance(rng, 0.4):
        case["out_quant"] = draw_out_quant(rng, case)
    if is_max and not is_pt2e and chance(rng, 0.65):
        case["indices"] = True
    return case


def spoil(rng: Rng, case: Case, name: str) -> None:
    kinds = ["output size", "output size", "empty"]
    kind = pick(rng, kinds if name == "torch-pt2e" else [*kinds, "dtype", "max"])
    if kind == "empty":
        case["shape"][rng.integers(len(case["shape"]))] = 0
    elif kind == "max":
        case["op"] = "max"
    elif kind == "dtype":
        case.update(dtype=pick(rng, DTYPES), quant=None)
    if kind == "output size" or chance(rng, 0.15):
        case["output_size"][rng.integers(len(case["output_size"]))] = pick(rng, [0, 0, -1])


def undefined(case: Case, result_shape: list[int], name: str) -> str | None:
    if 0 in result_shape:
        return None
    if 0 in spatial(case):
        return "garbage: the mean of no cells"
    return None if name == "torch-pt2e" else record_torch.mixed_channels(case, result_shape)


def library(name: str) -> Library:
    """Sets this process's PyTorch up as `name` stands for."""
    if name == "torch-pt2e":
        plain = replace(record_torch.library("torch-avx2"), name=name, run=record_torch_pt2e.run)
    else:
        plain = record_torch.library(name)
    draws = {"draw": partial(draw, name=name), "spoil": partial(spoil, name=name)}
    return replace(plain, **draws, undefined=partial(undefined, name=name))


if __name__ == "__main__":
    for name in sys.argv[1:] or ["torch-avx2", "torch-qnnpack", "torch-pt2e"]:
        record(library(name))
