"""The four ways to choose a grid for a distribution."""

from __future__ import annotations

import numpy as np

from qpool._descriptions.arguments import Array
from qpool.calibration._distribution import Distribution, squared_distance
from qpool.calibration._grids import Codes, Grid, storable

METHODS = ("minmax", "percentile", "entropy", "mse")
_ENTROPY_BINS = 2048


def choose(method: str, data: Distribution, codes: Codes, percentile: float) -> Grid:
    if method == "minmax" or data.low == data.high:
        return codes.covering(data.low, data.high)
    if method == "percentile":
        low, high = data.quantile(1 - percentile / 100), data.quantile(percentile / 100)
        # Where nearly all values are zero, no range would be left.
        return (
            codes.covering(low, high)
            if low < 0 or high > 0
            else codes.covering(data.low, data.high)
        )
    return _least_divergence(data, codes) if method == "entropy" else _least_error(data, codes)


def error_of(grid: Grid, data: Distribution, codes: Codes) -> float:
    """The sum of squared errors that quantizing would leave."""
    low, high = codes.ends(grid)
    if _sees_steps(data, codes):
        rounded = np.clip(np.rint(data.values / grid.scale) * grid.scale, low, high)
        return float(data.weights @ (rounded - data.values) ** 2)
    return float(_smooth_errors(data, codes, np.array(grid.scale), np.array(grid.below)))


def _sees_steps(data: Distribution, codes: Codes) -> bool:
    return data.is_fine and codes.steps < 256


def _least_error(data: Distribution, codes: Codes) -> Grid:
    """Scans the scales from coarse to fine, with the best zero point for each."""
    evaluate = _stepwise_best if _sees_steps(data, codes) else _smooth_best
    full = codes.covering(data.low, data.high).scale
    # Clipping even one value further than this costs more than all rounding does.
    least = full / (2 + data.count / codes.steps**2)
    scales = np.append(full, np.geomspace(least, full * (1 + 4 / codes.steps), 24))
    if _sees_steps(data, codes) and len(data.values) <= codes.steps + 3:
        # So few values may lie on a coarser grid of their own.
        scales = np.append(scales, max(-data.low, data.high) / np.arange(1, codes.steps + 1))
    reach = scales[2] / scales[1]
    for _ in range(2 if evaluate is _stepwise_best else 3):  # 16 bits need the finer scan
        errors, belows = evaluate(data, codes, scales)
        best = Grid(scales[errors.argmin()], int(belows[errors.argmin()]))
        scales = best.scale * reach ** np.linspace(-1, 1, 25)
        reach **= 1 / 12
    return Grid(storable(best.scale), best.below)


def _stepwise_best(data: Distribution, codes: Codes, scales: Array) -> tuple[Array, Array]:
    """Sums the error level by level, which prices every zero point at once."""
    levels = scales[:, None] * np.arange(-codes.steps, codes.steps + 1)
    edges = data.moments_below(levels[:, 1:] - scales[:, None] / 2)
    # The error of every value up to each edge, were there no lowest level.
    rounded = squared_distance(np.diff(edges, prepend=edges[..., :1]), levels[:, :-1]).cumsum(
        axis=1
    )
    rest = data.moments_below(np.inf)[:, None, None] - edges
    first, last = np.s_[..., : codes.steps + 1], np.s_[..., codes.steps - 1 :]
    errors = squared_distance(edges[first], levels[first]) + rounded[last] - rounded[first]
    errors = (errors + squared_distance(rest[last], levels[:, codes.steps :]))[:, ::-1]
    belows = np.full(len(scales), codes.middle) if codes.symmetric else errors.argmin(axis=1)
    return errors[np.arange(len(scales)), belows], belows


def _smooth_best(data: Distribution, codes: Codes, scales: Array) -> tuple[Array, Array]:
    """Clipping is convex in the zero point, so a shrinking grid finds the best one."""
    belows = np.full(len(scales), codes.middle)
    step = 0 if codes.symmetric else codes.middle // 8
    while step:
        tried = np.clip(belows[:, None] + step * np.arange(-8, 9), 0, codes.steps)
        lows, highs = -tried * scales[:, None], (codes.steps - tried) * scales[:, None]
        errors = data.error_below(lows) + data.error_above(highs)
        belows = tried[np.arange(len(scales)), errors.argmin(axis=1)]
        step = step // 16
    return _smooth_errors(data, codes, scales, belows), belows


def _smooth_errors(data: Distribution, codes: Codes, scales: Array, belows: Array) -> Array:
    lows, highs = -belows * scales, (codes.steps - belows) * scales
    clipping = data.error_below(lows) + data.error_above(highs)
    return np.asarray(clipping + data.rounding_error(scales, lows, highs))


def _least_divergence(data: Distribution, codes: Codes) -> Grid:
    """Clips at the magnitude where the quantized density is nearest the real one.

    Zeros take no part: they are always exact, and their spike would outweigh all else.
    """
    full = codes.covering(data.low, data.high)
    if codes.steps >= _ENTROPY_BINS:  # a level for every bin: nothing to gain
        return full
    weights = data.weights * (data.values != 0)
    counts, edges = np.histogram(data.values, _ENTROPY_BINS, (data.low, data.high), weights=weights)
    centres = (edges[1:] + edges[:-1]) / 2
    limits = max(-data.low, data.high) * np.linspace(1, 1 / 8, 57)
    grids = [codes.covering(max(data.low, -limit), min(data.high, limit)) for limit in limits]
    return min(
        grids, key=lambda grid: _divergence(counts, centres / grid.scale + grid.below, codes)
    )


def _divergence(counts: Array, positions: Array, codes: Codes) -> float:
    """KL(P || Q). P piles the clipped values on its ends; Q spreads each level over its bins."""
    first, end = positions.searchsorted([-0.5, codes.steps + 0.5])
    kept, levels = counts[first:end], (positions[first:end] + 0.5).astype(np.intp)
    real = kept.copy()
    real[0] += counts[:first].sum()
    real[-1] += counts[end:].sum()
    spread = np.bincount(levels, kept) / np.maximum(np.bincount(levels, real > 0), 1)
    # Q is not scaled up to make good what was clipped, or clipping to one bin would cost nothing.
    model = np.maximum(spread[levels], 0.5)[real > 0]
    return float(real[real > 0] @ np.log(real[real > 0] / model))
