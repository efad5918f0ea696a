"""The order in which PyTorch's float32 `mean` adds a plane, on x86 and on one thread.

Each function adds along the last axis of an array of terms.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from qpool.runtimes import FloatPool, Layer
from qpool.runtimes.rounding import f32, sum_in_order

_LANES = 8  # floats in a vector, with AVX-512 too
_ACCUMULATORS = 4
_LEVELS = 4  # of the cascade
_LEAST_RUN_BITS = 4


def as_plane_mean(layer: Layer, conversions: FloatPool) -> FloatPool:
    """The same conversions round a `mean`. Each whole group of channels is one cascade."""
    group = _ACCUMULATORS * _LANES if layer.channels >= _LANES else _ACCUMULATORS
    cascade_channels = layer.channels - layer.channels % group if layer.channels_last else 0
    is_contiguous = not layer.channels_last or layer.channels == 1
    has_vectors = is_contiguous and layer.largest_window >= _LANES
    others = replace(conversions, add=_in_vectors if has_vectors else _four_cascades)
    return replace(conversions, add=_cascade, tail=(cascade_channels, others))


def _in_vectors(terms: Any) -> Any:
    lanes, rest = _deal(terms, _LANES)
    return sum_in_order(np.concatenate([rest, _four_cascades(lanes)], axis=-1))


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
