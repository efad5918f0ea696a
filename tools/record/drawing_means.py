"""Random cases for LiteRT's MEAN over H and W, with inputs that aim at its ties."""

from __future__ import annotations

import math

import numpy as np
from corpus import DEFAULTS, Case
from drawing import Rng, between, chance, draw_input, draw_out_quant, draw_quant, f32, pick
from geometry import is_integer

# Each is recorded with and without keep_dims, and each of those with equal and other quantization.
MEAN_DTYPES = ["int8"] * 12 + ["uint8"] * 4 + ["int16"] * 2 + ["float32"] * 2
MEAN_CHANNELS = [1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 70, 127, 128, 129]
MEAN_INPUT_BYTES = 8000


def draw_mean(rng: Rng, dtype: str, keep_dims: bool, converts: bool) -> Case:
    """With `converts`, an integer output has another quantization than the input."""
    side = pick(rng, [1, 2, 2, 3, 4, 6, 6, 7, 7, 8, 10, 14])
    small = [between(rng, 1, 14), between(rng, 1, 14)]
    large = [between(rng, 15, 32), between(rng, 15, 32)]
    plane = pick(rng, [[side, side]] * 6 + [small] * 3 + [large])
    batch = pick(rng, [1, 1, 1, 2])
    room = MEAN_INPUT_BYTES // (batch * math.prod(plane) * np.dtype(dtype).itemsize)
    fitting = [c for c in MEAN_CHANNELS if c <= max(room, 1)]
    # The larger of two draws, since a case has only N x C outputs.
    channels = max(pick(rng, fitting), pick(rng, fitting))
    case = {
        **DEFAULTS,
        "op": "mean",
        "dtype": dtype,
        "shape": [batch, *plane, channels],
        "kernel": "global",
    }
    if is_integer(case):
        case["quant"] = draw_quant(rng, dtype)
        if dtype == "int16":  # any other zero point is rejected
            case["quant"][1] = 0
        while converts and case["out_quant"] in (None, case["quant"]):
            case["out_quant"] = draw_out_quant(rng, case)
            if chance(rng, 0.5):  # near-ties, which the last bit of a float32 factor decides
                ratio = pick(rng, [1 / 3, 2 / 3, 0.4, 0.8, 1.2, 4 / 3])
                case["out_quant"][0] = f32(case["quant"][0] * ratio)
            if dtype == "int16":
                case["out_quant"][1] = 0
    return case if keep_dims else {**case, "keep_dims": False}


def draw_mean_input(rng: Rng, case: Case) -> np.ndarray:
    """Mostly aims each channel's sum at a tie of the output, since noise alone rarely meets one."""
    if not is_integer(case) or chance(rng, 0.2):
        return draw_input(rng, case)
    batch, height, width, channels = case["shape"]
    cells, info = height * width, np.iinfo(case["dtype"])
    scale, zero_point = case["quant"]
    out_scale, out_zero_point = case["out_quant"] or case["quant"]
    ratio, size = scale / out_scale, (batch, 1, channels)
    ends = (np.array([info.min, info.max]) - zero_point) * ratio + out_zero_point
    low, high = np.clip(ends, info.min - 2, info.max + 2)
    target = rng.uniform(low, high, size)
    target = np.where(rng.random(size) < 0.6, np.floor(target) + 0.5, target)
    sums = np.rint(((target - out_zero_point) / ratio + zero_point) * cells).astype(np.int64)
    sums += rng.choice([-1, 0, 0, 0, 0, 1], size)
    sums = np.clip(sums, info.min * cells, info.max * cells)
    # Cells that differ by at most one, and add up to the sum.
    x = (sums + np.arange(cells)[:, None]) // cells
    # Noise that one cell gains and another loses leaves the sum alone.
    half = cells // 2
    room = np.minimum(info.max - x[:, :half], x[:, half : 2 * half] - info.min)
    noise = rng.integers(0, room + 1)
    x[:, :half] += noise
    x[:, half : 2 * half] -= noise
    return rng.permuted(x, axis=1).reshape(case["shape"]).astype(case["dtype"])


def spoiled_means(rng: Rng) -> list[Case]:
    """Recorded for their verdicts only."""
    input_offset, output_offset, far_scale, wide_float = (
        draw_mean(rng, dtype, keep_dims=True, converts=True)
        for dtype in ("int16", "int16", "int8", "float32")
    )
    input_offset["quant"][1] = between(rng, 1, 300)
    output_offset["out_quant"][1] = -between(rng, 1, 300)
    far_scale["out_quant"][0] = f32(far_scale["quant"][0] * pick(rng, [1 / 300, 300]))
    wide_float["dtype"] = "float64"
    return [input_offset, output_offset, far_scale, wide_float]
