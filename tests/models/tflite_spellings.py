"""Draws each way in which a .tflite file spells one pool."""

import math

import numpy as np
from tflite_chains import Chain


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_quant(rng, dtype):
    scale = float(np.float32(pick(rng, [0.5, 0.25, 0.1, 0.3, rng.uniform(0.05, 1)])))
    if dtype in ("int16", "int32"):
        return scale, 0
    return scale, int(rng.integers(-20, 20)) + (128 if dtype == "uint8" else 0)


def kept_or_drawn(rng, chain):
    """The next tensor's quantization. The input's own gives the most ties."""
    return pick(rng, [chain.quant, draw_quant(rng, chain.input_dtype)])


def start(rng, dtypes=("int8", "int8", "uint8", "int16"), ranks=(3, 4, 4, 4, 5)):
    """A chain with no operator yet, and its spatial axes."""
    dtype, rank = pick(rng, dtypes), pick(rng, ranks)
    batch, channels = pick(rng, [1, 1, 2]), pick(rng, [1, 3, 8, 16, 35])
    plane = rng.integers(3, 8, rank - 2).tolist()
    chain = Chain((batch, *plane, channels), dtype, draw_quant(rng, dtype))
    return chain, list(range(1, rank - 1))


def start_channels_first(rng):
    chain, spatial = start(rng, ranks=(4, 4, 5))
    batch, *plane, channels = chain.shape
    return Chain((batch, channels, *plane), chain.dtype, chain.quant), [a + 1 for a in spatial]


def add_reduction(rng, chain, axes, op=None):
    op = op or pick(rng, ["MEAN", "MEAN", "REDUCE_MAX", "SUM"])
    return chain.reduce(op, axes, pick(rng, [False, True]), kept_or_drawn(rng, chain))


def add_steps(rng, chain, spatial):
    op = pick(rng, ["MEAN", "MEAN", "REDUCE_MAX"])
    if pick(rng, [False, True]):
        return add_reduction(rng, add_reduction(rng, chain, spatial[-1:], op), spatial[:-1], op)
    chain.reduce(op, spatial[:1], True, kept_or_drawn(rng, chain))
    return add_reduction(rng, chain, spatial[1:], op)


def add_sum_and_factor(rng, chain, spatial):
    cells, out_quant = math.prod(chain.shape[axis] for axis in spatial), kept_or_drawn(rng, chain)
    total_quant = (chain.quant[0] * cells * pick(rng, [1, 0.7]), chain.quant[1])
    chain.reduce("SUM", spatial, pick(rng, [False, True]), total_quant)
    op, value = pick(rng, [("MUL", 1 / cells), ("DIV", cells)])
    if chain.dtype == "float32":
        return chain.scale(op, value)
    return chain.scale(op, 127, (value / 127, 0), out_quant)


def add_pool(rng, chain, padding=None):
    op = pick(rng, ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
    kernel, stride = rng.integers(2, 4, 2).tolist(), rng.integers(1, 4, 2).tolist()
    padding = padding or pick(rng, ["VALID", "SAME"])
    return chain.pool(op, kernel, stride, padding, pick(rng, ["NONE", "NONE", "RELU", "RELU6"]))


def add_pad(rng, chain, values):
    sides = [(0, 0), *rng.integers(0, 3, (2, 2)).tolist(), (0, 0)]
    return chain.pad(sides, pick(rng, values))


def some_axes(rng):
    chain, spatial = start(rng, dtypes=("int8", "int8", "uint8", "int16", "int32"))
    axes = rng.permutation(spatial)[: rng.integers(1, len(spatial) + 1)].tolist()
    op = pick(rng, ["MEAN", "REDUCE_MAX"]) if chain.dtype == "int32" else None
    return add_reduction(rng, chain, axes, op)


def two_steps(rng):
    return add_steps(rng, *start(rng, ranks=(4, 4, 5)))


def channels_first(rng):
    return pick(rng, [add_reduction, add_steps])(rng, *start_channels_first(rng))


def sum_and_factor(rng):
    return add_sum_and_factor(rng, *start(rng))


def padded(rng):
    chain, _ = start(rng, ranks=(4,))
    return add_pool(rng, add_pad(rng, chain, [None, np.iinfo(chain.dtype).min, 7]), "VALID")


def between_transposes(rng):
    chain, _ = start(rng, ranks=(4,))
    batch, height, width, channels = chain.shape
    chain = Chain((batch, channels, height, width), chain.dtype, chain.quant)
    return add_pool(rng, chain.transpose([0, 2, 3, 1])).transpose([0, 3, 1, 2])


def float_island(rng):
    spelling = pick(rng, ["reduction", "steps", "factor", "pool", "pool", "pad", "first"])
    chain, spatial = start_channels_first(rng) if spelling == "first" else start(rng, ranks=(4,))
    out_quant = kept_or_drawn(rng, chain)
    chain.dequantize()
    if spelling == "pool":
        add_pool(rng, chain)
    elif spelling == "pad":
        add_pool(rng, add_pad(rng, chain, [None]), "VALID")
    else:
        adders = {"steps": add_steps, "factor": add_sum_and_factor}
        adders.get(spelling, add_reduction)(rng, chain, spatial)
    return chain.quantize(out_quant, chain.input_dtype)


SPELLINGS = [
    *(some_axes, two_steps, channels_first, sum_and_factor),
    *(padded, between_transposes, float_island),
]


def draw_input(rng, chain):
    limits = np.iinfo(chain.input_dtype)
    low, high = max(limits.min, -2000), min(limits.max, 2000)
    return rng.integers(low, high + 1, chain.input_shape).astype(chain.input_dtype)
