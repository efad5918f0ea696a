"""The random cases of oneDNN, MNN and MXNet, drawn by the way that they are padded.

A mode is "global", a named padding ("valid", "same", "same_lower"), explicit padding with the
output size rounded by "floor" or "ceil", or "overhang": ceil mode, with a last window that starts
past the input. As in drawing.py, the order of the draws is part of a corpus's seed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from corpus import DEFAULTS, Case
from drawing import Rng, between, chance, coin, pick
from geometry import arrange, ceil_div, span_of

CHANNELS = (1, 3, 8, 17, 33, 70)
NAMED_PADDINGS = ("valid", "same", "same_lower")
# The most elements in a stored tensor, by the bytes of one.
MOST_ELEMENTS = {1: 3400, 2: 1200, 4: 900, 8: 500}
# The longest axis, by the number of axes.
LONGEST = {1: 24, 2: 13, 3: 6}
# Even areas, so that ties exist, and no powers of two, so that their reciprocals are inexact.
TIE_KERNELS = ([2, 3], [2, 5], [2, 7], [7, 2], [4, 7], [6, 7], [4, 11], [5, 6], [10, 10])


def draw_case(
    rng: Rng,
    *,
    op: str,
    dtype: str,
    layout: str,
    modes: Sequence[str],
    symmetric: bool = False,
    dilate: float = 0.0,
    wild: bool = False,
) -> Case:
    """One small case. `dilate` is the chance of a dilation.

    With `wild`, the kernel may exceed the input, and the padding may exceed the kernel.
    """
    rank, mode = len(layout) - 2, pick(rng, modes)
    channels = pick(rng, CHANNELS)
    budget = MOST_ELEMENTS[np.dtype(dtype).itemsize]
    while True:
        sizes = [between(rng, 1, LONGEST[rank]) for _ in range(rank)]
        batch = pick(rng, (1, 1, 1, 2))
        if batch * channels * math.prod(sizes) > budget:
            continue
        case = {
            **DEFAULTS,
            "op": op,
            "dtype": dtype,
            "layout": layout,
            "shape": arrange(layout, batch, channels, sizes),
            "kernel": "global",
            "count_include_pad": op == "avg" and coin(rng),
        }
        if mode == "global":
            return case
        kernel = [pick(rng, (1, 2, 2, 2, 3, 3, 3, 4, 5, 6, 7)) for _ in sizes]
        stride = [pick(rng, (1, 1, 2, 2, 3, 4)) for _ in sizes]
        dilation = [pick(rng, (1, 2, 2, 3)) for _ in sizes] if chance(rng, dilate) else None
        pads = [[0, 0] for _ in sizes]
        if mode not in NAMED_PADDINGS and chance(rng, 0.85):
            pads = _draw_padding(rng, kernel, symmetric, wild)

        fits, starts_outside, outputs = True, False, batch * channels
        for axis, size in enumerate(sizes):
            before, after = pads[axis]
            room = size + before + after - span_of(kernel[axis], dilation[axis] if dilation else 1)
            fits &= room >= 0
            starts_outside |= ceil_div(room, stride[axis]) * stride[axis] - before >= size
            outputs *= max(room, 0) // stride[axis] + 1
        if not (fits or wild or mode.startswith("same")):
            continue
        if outputs > budget or (mode == "overhang" and not starts_outside):
            continue

        case.update(kernel=kernel, stride=stride, dilation=dilation)
        case["padding"] = mode if mode in NAMED_PADDINGS else pads
        case["ceil_mode"] = mode in ("ceil", "overhang")
        if stride == kernel and coin(rng):
            case["stride"] = None
        return case


def _draw_padding(rng: Rng, kernel: list[int], symmetric: bool, wild: bool) -> list[list[int]]:
    excess = 2 if wild else 0
    pads = [rng.integers(0, size + excess, 2).tolist() for size in kernel]
    if symmetric or chance(rng, 0.4):
        return [[before, before] for before, _ in pads]
    return pads


def draw_values(rng: Rng, case: Case) -> np.ndarray:
    """Input data: full range, near-ties, the type's ends, all negative, or NaN and infinities."""
    shape, dtype = case["shape"], np.dtype(case["dtype"])
    if dtype.kind == "f":
        kind = pick(rng, ("normal", "normal", "normal", "halves", "negative", "special"))
        x = rng.standard_normal(shape) * pick(rng, (1, 10, 100))
        if kind == "halves":
            x = rng.integers(-6, 7, shape) / 2
        elif kind == "negative":
            x = -np.abs(x) * (pick(rng, (1, 1e7)) if dtype.itemsize > 2 else 1)
        elif kind == "special" and case["op"] == "max":
            odd = rng.choice([np.nan, np.nan, -np.inf, -np.inf, np.inf], shape)
            x = np.where(rng.random(shape) < 0.45, odd, x)
        return x.astype(dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    kinds = ["full", "full", "ties", "ties", "ends", "low", "high"]
    if dtype == np.int32:  # 26 bits are more than float32 holds, and too few for most sums to wrap
        kinds += ["16-bit", "26-bit", "26-bit"]
    kind = pick(rng, kinds)
    if kind == "ends":
        x = rng.choice([low, high, high, high], shape) if coin(rng) else np.full(shape, high)
    else:
        base = pick(rng, (max(low, -2), max(low, -77), 100))
        first, last = {
            "full": (low, high),
            "ties": (base, base + 3),
            "low": (low, low + 2),
            "high": (high - 2, high),
            "16-bit": (-(2**15), 2**15),
            "26-bit": (-(2**26), 2**26),
        }[kind]
        x = rng.integers(first, last + 1, shape)
    return x.astype(dtype)


def draw_ties(rng: Rng, dtype: str, layout: str) -> tuple[Case, np.ndarray]:
    """A 2-D integer average whose every output is an exact .5, to tell rounding schemes apart."""
    kernel = pick(rng, TIE_KERNELS)
    area, channels = math.prod(kernel), pick(rng, CHANNELS)
    batch = max(min(2400 // (area * channels), 12), 1)
    low, high = max(np.iinfo(dtype).min, -4000), min(np.iinfo(dtype).max, 4000)
    # Half the cells of each plane are one above the others.
    halves = rng.permuted(np.tile(np.arange(area) % 2, (batch, channels, 1)), axis=2)
    x = (rng.integers(low, high, (batch, channels, 1)) + halves).reshape(batch, channels, *kernel)
    x = np.ascontiguousarray(np.moveaxis(x, 1, layout.index("C"))).astype(dtype)
    case = {**DEFAULTS, "op": "avg", "dtype": dtype, "layout": layout, "shape": list(x.shape)}
    return {**case, "kernel": pick(rng, ("global", kernel))}, x
