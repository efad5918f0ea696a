"""The order in which PyTorch's float32 `mean` adds a plane, on x86 and on one thread.

Each function adds along the last axis of an array of terms.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from qpool.runtimes import Layer, Windows
from qpool.runtimes.rounding import f32, float_sum_range, sum_in_order

_LANES = 8  # floats in a vector, with AVX-512 too
_ACCUMULATORS = 4
_LEVELS = 4  # of the cascade
_LEAST_RUN_BITS = 4


def cascade_channels(layer: Layer) -> int:
    """How many of the first channels are each added as one cascade."""
    if not layer.channels_last:
        return 0
    group = _ACCUMULATORS * _LANES if layer.channels >= _LANES else _ACCUMULATORS
    return layer.channels - layer.channels % group


def plane_sum(layer: Layer, channel: int, terms: Any) -> Any:
    """Add the cells of one channel's planes."""
    if channel < cascade_channels(layer):
        return _cascade(terms)
    is_contiguous = not layer.channels_last or layer.channels == 1
    if is_contiguous and layer.plane_cells >= _LANES:
        lanes, rest = _deal(terms, _LANES)
        return sum_in_order(np.concatenate([rest, _four_cascades(lanes)], axis=-1))
    return _four_cascades(terms)


def mean_range(
    layer: Layer, windows: Windows, quantize: Callable[[Any], Any], divisions: int = 1
) -> tuple[Any, Any]:
    """Bound a quantized mean, in any order of addition, with its divisor in so many factors."""
    if "int32" in (layer.dtype, layer.dst.dtype):  # it can overflow, so no order is kept
        output = np.iinfo(layer.dst.dtype)
        return np.full_like(windows.total, output.min), np.full_like(windows.total, output.max)
    low, high = float_sum_range(layer, windows)
    low, high = low / f32(windows.divisor), high / f32(windows.divisor)
    is_power_of_two = int(windows.divisor).bit_count() == 1  # and then so is each factor
    if divisions > 1 and not is_power_of_two:
        # Each of those divisions, and the one above, may be off by one float.
        for _ in range(2 * divisions):
            low, high = np.nextafter(low, f32(-np.inf)), np.nextafter(high, f32(np.inf))
    return quantize(low), quantize(high)


def _cascade(terms: Any) -> Any:
    """Add runs of terms, then runs of those sums, and so on. Last, add what each level left."""
    length_bits = (terms.shape[-1] - 1).bit_length()
    run = 2 ** max(_LEAST_RUN_BITS, length_bits // _LEVELS)
    total = f32(0)
    for _ in range(_LEVELS - 1):
        runs, rest = _rows(terms, run)
        total = total + sum_in_order(rest)
        terms = sum_in_order(runs)
    return total + sum_in_order(terms)


def _four_cascades(terms: Any) -> Any:
    hands, rest = _deal(terms, _ACCUMULATORS)
    sums = _cascade(hands)
    return sum_in_order(np.concatenate([sums[..., :1], rest, sums[..., 1:]], axis=-1))


def _deal(terms: Any, hands: int) -> tuple[Any, Any]:
    """Give term `i` to hand `i % hands` while whole rounds last. Also return the rest."""
    rounds, rest = _rows(terms, hands)
    return rounds.swapaxes(-1, -2), rest


def _rows(terms: Any, length: int) -> tuple[Any, Any]:
    """Cut the last axis into whole rows of a length. Also return the rest."""
    count = terms.shape[-1] // length
    end = count * length
    return terms[..., :end].reshape(*terms.shape[:-1], count, length), terms[..., end:]
