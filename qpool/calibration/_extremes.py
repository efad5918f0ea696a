"""Each channel's range, without the histogram whose 62 KB a channel would cost far more."""

from __future__ import annotations

from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool.calibration._distribution import FLOAT32_LOWEST, SAME_BIN_SHARE, STRAY_RATIO
from qpool.calibration._histogram import MAX_CHANNELS

_FEWEST_CHANNELS = 16  # with fewer, NumPy's reductions are slower than counting
_SAMPLED = 16  # values of each channel, which nearly always show that its extreme is no stray
_MARGIN = 1.05  # a histogram places a value at the middle of its bin, and so less closely than this
_SMALLEST_BINNED = 2.0**-100  # far enough above the subnormals, whose bins are coarse


def plain_ranges(batches: Any, axis: int) -> list[tuple[float, float]] | None:
    """The lowest and the highest value of each channel.

    None means that an `Observer` must see the data: it cannot be read twice, or there may be
    something to leave out, to warn of or to refuse.
    """
    arrays = batches if type(batches) in (list, tuple) else [batches]
    if not all(_is_plain(x, axis) for x in arrays) or len({x.shape[axis] for x in arrays}) != 1:
        return None
    low = high = np.zeros(arrays[0].shape[axis], np.float32)
    with np.errstate(all="ignore"):
        for x in arrays:
            others = tuple(n for n in range(x.ndim) if n != axis % x.ndim)
            low = np.minimum(low, x.min(others), dtype=np.float32)
            high = np.maximum(high, x.max(others), dtype=np.float32)
        largest = np.maximum(-low, high)
        if not (largest < -FLOAT32_LOWEST).all() or _may_have_stray(arrays, axis, largest):
            return None
    return list(zip(low.tolist(), high.tolist(), strict=True))


def _is_plain(x: Any, axis: int) -> bool:
    if type(x) is not np.ndarray or x.dtype not in (np.float32, np.float64) or not x.size:
        return False
    return -x.ndim <= axis < x.ndim and _FEWEST_CHANNELS <= x.shape[axis] <= MAX_CHANNELS


def _may_have_stray(arrays: list[Array], axis: int, largest: Array) -> bool:
    """A stray needs values far below it, and none between those and itself."""
    if ((largest > 0) & (largest < _SMALLEST_BINNED)).any():
        return True
    near, far = largest * (SAME_BIN_SHARE / _MARGIN), largest * (_MARGIN / STRAY_RATIO)
    views = [np.moveaxis(x, axis, 0) for x in arrays]
    first = views[0][..., None]
    places = np.linspace(0, first[0].size - 1, _SAMPLED).astype(np.intp)
    index: Any = (slice(None), *np.unravel_index(places, first.shape[1:]))
    sample = np.abs(first[index]).T
    for channel in np.flatnonzero(~((far < sample) & (sample < near)).any(axis=0)):
        has_small = False
        for magnitudes in (np.abs(view[channel]) for view in views):
            rest = np.max(magnitudes, where=magnitudes < near[channel], initial=0)
            if rest > far[channel]:
                break
            has_small |= rest > 0
        else:
            if has_small:
                return True
    return False
