"""The method "entropy": the grid whose quantized density is nearest the real one."""

from __future__ import annotations

import numpy as np

from qpool._core.arguments import Array
from qpool.calibration._distribution import Distribution
from qpool.calibration._grids import Codes, Grid

_BINS = 2048
# The magnitudes to clip at, as shares of the largest: from 1 down to 1/8, in steps of 1/64.
_CLIPPING_SHARES = np.linspace(1, 1 / 8, 57)
# A bin that holds only clipped values would otherwise make the divergence infinite.
_LEAST_MODEL_COUNT = 0.5


def least_divergence(data: Distribution, codes: Codes) -> Grid:
    """Try clipping at each of a list of magnitudes, and keep the least KL divergence.

    Zeros take no part: they are always exact, and their spike would outweigh all else.
    """
    if codes.steps >= _BINS:  # a level for every bin: nothing to gain
        return codes.covering(data.low, data.high)
    weights = np.where(data.values == 0, 0.0, data.weights)
    counts, edges = np.histogram(data.values, _BINS, (data.low, data.high), weights=weights)
    centres = (edges[1:] + edges[:-1]) / 2
    limits = max(-data.low, data.high) * _CLIPPING_SHARES
    grids = [codes.covering(max(data.low, -limit), min(data.high, limit)) for limit in limits]
    return min(
        grids, key=lambda grid: _divergence(counts, centres / grid.scale + grid.below, codes)
    )


def _divergence(counts: Array, positions: Array, codes: Codes) -> float:
    """KL(real || model), for bins whose centres lie `positions` steps above the lowest code.

    `real` is the histogram with its clipped values piled on the ends. `model` spreads the values
    that round to each level evenly over that level's occupied bins.
    """
    first, end = positions.searchsorted([-0.5, codes.steps + 0.5])
    kept = counts[first:end]
    levels = (positions[first:end] + 0.5).astype(np.intp)
    real = kept.copy()
    real[0] += counts[:first].sum()
    real[-1] += counts[end:].sum()
    occupied = real > 0
    values_per_level = np.bincount(levels, kept)
    bins_per_level = np.bincount(levels[occupied], minlength=len(values_per_level))
    spread = values_per_level / np.maximum(bins_per_level, 1)
    # It is not scaled up to make good what was clipped, or clipping to one bin would cost nothing.
    model = np.maximum(spread[levels[occupied]], _LEAST_MODEL_COUNT)
    return float(real[occupied] @ np.log(real[occupied] / model))
