"""Random cases for a float pool between a dequantization and a quantization (QDQ)."""

from __future__ import annotations

from corpus import Case
from drawing import (
    Rng,
    chance,
    draw_base,
    draw_onnx_padding,
    draw_out_quant,
    draw_quant,
    draw_torch_padding,
    overhang,
    pick,
)


def draw_for_torch(rng: Rng) -> Case:
    case = _draw_unpadded(rng, last=chance(rng, 0.5))
    if case["kernel"] != "global":
        draw_torch_padding(rng, case)
        _draw_borders(rng, case)
    return case


def draw_for_onnx(rng: Rng) -> Case:
    case = _draw_unpadded(rng, last=False)
    if case["kernel"] != "global":
        draw_onnx_padding(rng, case, even_weight=2)
        _draw_borders(rng, case)
    return case


def _draw_unpadded(rng: Rng, last: bool) -> Case:
    """An 8-bit case. Half of them have another output quantization."""
    op = pick(rng, ["avg", "avg", "avg", "max"])
    dtype = pick(rng, ["uint8", "int8"])
    rank = pick(rng, [1, 2, 2, 2, 2, 2, 3])
    case = draw_base(rng, op, dtype, rank, last)
    case["quant"] = draw_quant(rng, dtype)
    if chance(rng, 0.5):
        case["out_quant"] = draw_out_quant(rng, case)
    return case


def _draw_borders(rng: Rng, case: Case) -> None:
    """Whether the last window overhangs, and whether padding counts."""
    if chance(rng, 0.08):
        overhang(rng, case)
    case["count_include_pad"] = case["op"] == "avg" and chance(rng, 0.5)
