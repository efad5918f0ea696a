"""Output scales near a layer's own, at which runtimes are likelier to agree."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

LARGEST_ADJUSTMENT = 0.02  # as a share of the scale
_OFFSETS_EACH_WAY = 24
_FLOAT32 = np.finfo(np.float32)


def whole_offset_scales(zero_point: int, scale: float, out_scale: float) -> Iterator[float]:
    """Float32 scales that make `zero_point * scale / out_scale` nearly whole, the nearest first.

    Each comes with the float32 below it, since a library may truncate the quotient.
    """
    real_offset = abs(zero_point * scale)
    offset = real_offset / out_scale
    if not math.isfinite(offset):
        return
    below = math.floor(offset)
    wholes = range(max(below + 1 - _OFFSETS_EACH_WAY, 1), below + 1 + _OFFSETS_EACH_WAY)
    for whole in sorted(wholes, key=lambda each: abs(each - offset)):
        if not float(_FLOAT32.tiny) < real_offset / whole < float(_FLOAT32.max):
            continue
        nearest = np.float32(real_offset / whole)
        for adjusted in map(float, (nearest, np.nextafter(nearest, np.float32(0)))):
            if 0 < abs(adjusted / out_scale - 1) < LARGEST_ADJUSTMENT:
                yield adjusted
