"""Small helpers for drawing, and the random cases of PyTorch, ONNX Runtime and LiteRT.

An option that is repeated in a list is that much likelier. A corpus follows from its seed only
while every draw keeps its place in the order, including those whose result is not used.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from corpus import DEFAULTS, Case
from geometry import CHANNELS_FIRST, CHANNELS_LAST, arrange, ceil_div, spatial, spatial_axes, window

Rng = np.random.Generator

# On both sides of every vector width.
CHANNELS = [1, 3, 8, 17, 33, 70] * 3 + [2, 7, 16, 32, 64]
INTEGER_DTYPES = ["uint8", "int8", "int16", "int32"]
DTYPES = [*INTEGER_DTYPES, "float16", "float32", "float64"]
# The most that a stored input takes, which keeps a corpus under a megabyte.
INPUT_BYTES = 2600


def pick(rng: Rng, options: Sequence[Any]) -> Any:
    return options[rng.integers(len(options))]


def chance(rng: Rng, probability: float) -> bool:
    return bool(rng.random() < probability)


def coin(rng: Rng) -> bool:
    return bool(rng.integers(2))


def between(rng: Rng, low: int, high: int) -> int:
    """An integer, with both ends included."""
    return int(rng.integers(low, high + 1))


def f32(value: float) -> float:
    return float(np.float32(value))


def draw_quant(rng: Rng, dtype: str) -> list[Any]:
    """A scale and a zero point."""
    info = np.iinfo(dtype)
    scale = pick(rng, [2.0 ** between(rng, -8, 1), 6 / 255, 0.1, *10 ** rng.uniform(-2.7, 0, 3)])
    if info.bits > 8:
        return [f32(scale), pick(rng, [0, 0, between(rng, -300, 300)])]
    middle = (info.min + info.max + 1) // 2
    anywhere = [between(rng, info.min, info.max) for _ in range(4)]
    return [f32(scale), pick(rng, [info.min, middle, info.max, *anywhere])]


def draw_out_quant(rng: Rng, case: Case) -> list[Any]:
    ratio = pick(rng, [1, 0.5, 2, 0.125, *2 ** rng.uniform(-2.5, 1.5, 4)])
    scale, zero_point = case["quant"]
    other_zero_points = [draw_quant(rng, case["dtype"])[1] for _ in range(2)]
    return [f32(scale * ratio), pick(rng, [zero_point, *other_zero_points])]


def draw_base(rng: Rng, op: str, dtype: str, rank: int, last: bool, large: bool = False) -> Case:
    """An unpadded case whose kernel fits.

    `last` puts the channels last; `large` is too big to store.
    """
    channels, batch = pick(rng, CHANNELS), pick(rng, [1, 1, 1, 2])
    longest = {1: 40, 2: 24 if channels <= 3 else 12, 3: 7}[rank]
    if large:
        longest *= 4
    most_cells = max(INPUT_BYTES // (np.dtype(dtype).itemsize * channels * batch), 2**rank)
    fewest_cells = min(most_cells, longest**rank) // 6
    while True:
        dims = [between(rng, 1 if chance(rng, 0.1) else 2, longest) for _ in range(rank)]
        if large or fewest_cells <= math.prod(dims) <= most_cells:
            break
    layout = CHANNELS_LAST[rank] if last else CHANNELS_FIRST[rank]
    shape = arrange(layout, batch, channels, dims)
    case = {**DEFAULTS, "op": op, "dtype": dtype, "layout": layout, "shape": shape}
    style = rng.random()
    if style < 0.13:
        return {**case, "kernel": "global"}
    if style < 0.17:
        kernel = dims
    elif style < 0.50:
        kernel = [pick(rng, [2, 3])] * rank
    elif style < 0.85:
        kernel = [between(rng, 1, 5) for _ in dims]
    else:
        kernel = [between(rng, (d + 1) // 2, d) for d in dims]
    case["kernel"] = [min(k, d) for k, d in zip(kernel, dims, strict=True)]
    case["stride"] = pick(rng, [None, [1] * rank, [2] * rank, [between(rng, 1, 4) for _ in dims]])
    return case


def draw_torch_padding(rng: Rng, case: Case) -> None:
    """Sets the padding, the same on both sides as PyTorch needs it, and ceil mode."""
    if chance(rng, 0.6):
        pads = [between(rng, min(size // 2, 1), size // 2) for size in case["kernel"]]
        case["padding"] = [[pad, pad] for pad in pads]
    case["ceil_mode"] = chance(rng, 0.3)


def draw_onnx_padding(rng: Rng, case: Case, even_weight: int = 1) -> None:
    """Sets the padding, in any of ONNX's forms, and ceil mode."""
    explicit = [[between(rng, 0, k - 1) for _ in range(2)] for k in case["kernel"]]
    even = [[between(rng, 0, k // 2)] * 2 for k in case["kernel"]]
    named = ["valid", "same", "same_lower", "valid"]
    case["padding"] = pick(rng, named + [explicit] * 2 + [even] * even_weight)
    case["ceil_mode"] = chance(rng, 0.35)


def overhang(rng: Rng, case: Case) -> None:
    """Makes ceil mode propose a last window that starts in the trailing padding."""
    case.update(ceil_mode=True, dilation=None, kernel=[], stride=[], padding=[])
    for size in spatial(case):
        options = [
            (kernel, stride, padding)
            for kernel in range(1, 6)
            for stride in range(1, 6)
            for padding in range(kernel // 2 + 1)
            if _last_window_starts_outside(size, kernel, stride, padding)
        ]
        padded = [(kernel, stride, padding) for kernel, stride, padding in options if padding > 0]
        kernel, stride, padding = pick(rng, padded or options or [(1, 1, 0)])
        case["kernel"].append(kernel)
        case["stride"].append(stride)
        case["padding"].append([padding, padding])


def _last_window_starts_outside(size: int, kernel: int, stride: int, padding: int) -> bool:
    room = size + 2 * padding - kernel
    return room >= 0 and ceil_div(room, stride) * stride - padding >= size


def spoil_geometry(rng: Rng, case: Case, kinds: Sequence[str]) -> None:
    """Moves one setting to, or just past, the edge of what is usually allowed."""
    kind, dims = pick(rng, kinds), spatial(case)
    if kind == "empty":
        case["shape"][rng.integers(len(case["shape"]))] = 0
        return
    if case["kernel"] == "global":
        return
    kernel, stride, dilation = (list(v) for v in window(case))
    axis = between(rng, 0, len(dims) - 1)
    if kind == "kernel":
        kernel[axis] = pick(rng, [0, 0, -1])
    elif kind == "stride":
        stride[axis] = pick(rng, [0, 0, -1])
    elif kind == "big kernel":
        kernel[axis] = dims[axis] + between(rng, 1, 7)
    elif kind == "unit kernel":
        kernel = [1] * len(dims)
    elif kind == "dilation":
        dilation[axis] = pick(rng, [0, -1, 2, 3, dims[axis] + 1])
        case["dilation"] = dilation
    elif kind == "padding":
        pads = [[0, 0] for _ in dims] if isinstance(case["padding"], str) else case["padding"]
        whole, half = kernel[axis], kernel[axis] // 2
        padding = pick(rng, [-1, half, half + 1, whole - 1, whole, whole + 1])
        pads[axis] = [padding, padding]
        case["padding"] = pads
    case.update(kernel=kernel, stride=stride)


def draw_input(rng: Rng, case: Case) -> np.ndarray:
    shape, dtype = case["shape"], np.dtype(case["dtype"])
    if dtype.kind == "f":
        x = rng.normal(pick(rng, [0, 0, -6, 3]), pick(rng, [1, 4]), shape)
        # Rounding makes equal maxima common; adding zero removes negative zeros.
        return (np.round(x) + 0.0 if chance(rng, 0.3) else x).astype(dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if dtype == np.int32 and case["op"] != "max":  # keep a 32-bit window sum from wrapping
        kernel, _, _ = window(case)
        cells = max(abs(math.prod(kernel)), 1)
        high = min(pick(rng, [1000, 2**20, 2**30]), 2**30 // cells)
        low = -high
    style = rng.random()
    if style < 0.55:
        x = rng.integers(low, high + 1, shape)
    elif style < 0.70:  # close to the zero point, on both sides
        zero_point = case["quant"][1] if case["quant"] else 0
        x = zero_point + rng.integers(-6, 7, shape)
    elif style < 0.80:  # the ends of the range
        x = np.where(rng.random(shape) < pick(rng, [0.03, 0.5, 0.97]), low, high)
    else:  # a chessboard of two neighbours: every even window is an exact tie
        axes = spatial_axes(case)
        base = rng.integers(low, high, [1 if a in axes else n for a, n in enumerate(shape)])
        x = base + sum(np.indices(shape)[a] for a in axes) % 2
    return np.clip(x, low, high).astype(dtype)
