"""The squared error that a grid leaves, and the method "mse", which finds the least.

The error is found in one of two ways. Where the histogram's bins are much finer than a step, it is
summed level by level (*stepwise*). Otherwise values are taken to spread evenly over each step
(*smooth*).
"""

from __future__ import annotations

import math

import numpy as np

from qpool._core.arguments import Array
from qpool.calibration._distribution import Distribution, squared_distance
from qpool.calibration._grids import SMALLEST_SCALE, Codes, Grid, storable

_EIGHT_BIT_STEPS = 255
_FIRST_SCAN_SCALES = 24
# The first scan ends this many steps past the data's range: a wider grid may round it better.
_SPARE_STEPS = 4
# Each later scan tries this many scales on either side of the best so far.
_SCALES_EACH_SIDE = 12
# A search for a zero point tries this many on either side of the best so far.
_ZERO_POINTS_EACH_SIDE = 8
# A histogram lists up to three more values than its data has: zero, and the two extremes.
_ADDED_VALUES = 3


def error_of(grid: Grid, data: Distribution, codes: Codes) -> float:
    """The sum of squared errors that quantizing would leave."""
    low, high = codes.ends(grid)
    if _resolves_steps(data, codes):
        rounded = np.clip(np.rint(data.values / grid.scale) * grid.scale, low, high)
        return float(data.weights @ (rounded - data.values) ** 2)
    return float(_smooth_errors(data, codes, np.array(grid.scale), np.array(grid.below)))


def decibels(power: float, error: float) -> float:
    """The ratio of a signal's power to its error's, in dB."""
    if error == 0:
        return math.inf
    if power == 0:
        return -math.inf
    return 10 * math.log10(power / error)


def least_error(data: Distribution, codes: Codes) -> Grid:
    """Scan the scales from coarse to fine, with the best zero point for each."""
    is_stepwise = _resolves_steps(data, codes)
    best_zero_points = _stepwise_best if is_stepwise else _smooth_best
    scans = 2 if is_stepwise else 3  # 16 bits need the finer scan

    full = codes.covering(data.low, data.high).scale
    # Clipping even one value further than this costs more than all rounding does.
    least = full / (2 + data.count / codes.steps**2)
    if codes.power_of_two:
        halvings = np.arange(math.ceil(math.log2(full / least)) + 1)
        scales = np.maximum(full / 2.0**halvings, SMALLEST_SCALE)
        errors, belows = best_zero_points(data, codes, scales)
        return Grid(float(scales[errors.argmin()]), int(belows[errors.argmin()]))

    coarse = np.geomspace(least, full * (1 + _SPARE_STEPS / codes.steps), _FIRST_SCAN_SCALES)
    scales = np.append(full, coarse)
    if is_stepwise and len(data.values) <= codes.steps + _ADDED_VALUES:
        # So few values may lie on a coarser grid of their own.
        scales = np.append(scales, max(-data.low, data.high) / np.arange(1, codes.steps + 1))

    spacing = coarse[1] / coarse[0]  # the ratio of neighbouring scales in the last scan
    for _ in range(scans):
        errors, belows = best_zero_points(data, codes, scales)
        best = Grid(scales[errors.argmin()], int(belows[errors.argmin()]))
        scales = best.scale * spacing ** np.linspace(-1, 1, 2 * _SCALES_EACH_SIDE + 1)
        spacing **= 1 / _SCALES_EACH_SIDE
    return Grid(storable(best.scale), best.below)


def _resolves_steps(data: Distribution, codes: Codes) -> bool:
    """Whether the histogram says where values lie within one LSB."""
    return data.is_fine and codes.steps <= _EIGHT_BIT_STEPS


def _stepwise_best(data: Distribution, codes: Codes, scales: Array) -> tuple[Array, Array]:
    """For each scale, the least error, and the number of codes below zero that gives it.

    Each zero point keeps a run of `steps + 1` of the levels from `-steps` to `steps`. So one
    running sum of the error over all those levels prices every zero point at once.
    """
    steps = codes.steps
    levels = scales[:, None] * np.arange(-steps, steps + 1)
    # Edge i lies half-way from level i to the next. Moments are indexed [moment, scale, edge].
    below_edge = data.moments_below(levels[:, 1:] - scales[:, None] / 2)
    above_edge = data.moments_below(np.inf)[:, None, None] - below_edge
    at_level = np.diff(below_edge, prepend=below_edge[..., :1])
    rounding_up_to_edge = squared_distance(at_level, levels[:, :-1]).cumsum(axis=1)

    # For each run: the edge just above its lowest level, and the one just below its highest.
    first, last = np.s_[..., : steps + 1], np.s_[..., steps - 1 :]
    at_lowest = squared_distance(below_edge[first], levels[first])
    at_highest = squared_distance(above_edge[last], levels[:, steps:])
    by_run = at_lowest + rounding_up_to_edge[last] - rounding_up_to_edge[first] + at_highest
    errors = by_run[:, ::-1]  # the first run has every other code below zero, and the last none

    belows = np.full(len(scales), codes.middle) if codes.symmetric else errors.argmin(axis=1)
    return errors[np.arange(len(scales)), belows], belows


def _smooth_best(data: Distribution, codes: Codes, scales: Array) -> tuple[Array, Array]:
    """For each scale, the least error, and the number of codes below zero that gives it.

    Clipping is convex in the zero point, so ever finer searches round the best so far find it.
    """
    belows = np.full(len(scales), codes.middle)
    offsets = np.arange(-_ZERO_POINTS_EACH_SIDE, _ZERO_POINTS_EACH_SIDE + 1)
    stride = math.ceil(codes.middle / _ZERO_POINTS_EACH_SIDE)
    while stride > 0 and not codes.symmetric:
        tried = np.clip(belows[:, None] + stride * offsets, 0, codes.steps)
        lows, highs = -tried * scales[:, None], (codes.steps - tried) * scales[:, None]
        errors = data.error_below(lows) + data.error_above(highs)
        belows = tried[np.arange(len(scales)), errors.argmin(axis=1)]
        stride = math.ceil(stride / (2 * _ZERO_POINTS_EACH_SIDE)) if stride > 1 else 0
    return _smooth_errors(data, codes, scales, belows), belows


def _smooth_errors(data: Distribution, codes: Codes, scales: Array, belows: Array) -> Array:
    lows, highs = -belows * scales, (codes.steps - belows) * scales
    clipping = data.error_below(lows) + data.error_above(highs)
    return np.asarray(clipping + data.rounding_error(scales, lows, highs))
