"""Where two outputs differ, and by how much."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qpool._converting.runtime_layer import RuntimeLayer
from qpool._core.arguments import Array

# What two sound float kernels may differ by, relative to the same pooling of |x|.
_FLOAT_TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-13}


def unequal(a: Array, b: Array) -> Array:
    """Where two arrays differ. A NaN equals a NaN."""
    return np.asarray((a != b) & ~(np.isnan(a) & np.isnan(b)))


def steps_between(y: Array, wanted: Array) -> Array:
    """`y - wanted`, in integers or in units in the last place. A NaN on one side is infinite."""
    with np.errstate(all="ignore"):
        steps = np.subtract(y, wanted, dtype=np.float64)
        if y.dtype.kind == "f":
            steps /= np.spacing(np.maximum(np.abs(y), np.abs(wanted)))
    return np.where(unequal(y, wanted), np.where(np.isnan(steps), np.inf, steps), 0)


def mismatches(
    target: RuntimeLayer,
    x: Array,
    own: Array,
    other: Array,
    run: Callable[[Array], Array] | None = None,
) -> Array:
    """Where `other` is not `own`, the target's output for `x`. Floats may differ by rounding.

    `run` is what gave `own`, if that is a part of the output only.
    """
    differs = unequal(own, other)
    only_picks_a_cell = target.layer.op == "max" and x.dtype == own.dtype
    if own.dtype.kind != "f" or only_picks_a_cell:
        return differs
    with np.errstate(all="ignore"):
        magnitude = np.abs(own)
        if x.dtype.kind == "f":  # cells that cancel leave an error as large as they are
            magnitude = np.maximum(magnitude, (run or target.run)(np.abs(x)))
        allowed = _FLOAT_TOLERANCES[own.dtype.name] * magnitude.astype(np.float64)
        allowed = np.where(np.isfinite(allowed), allowed, 0) + np.finfo(own.dtype).tiny
        is_close = np.abs(np.subtract(own, other, dtype=np.float64)) <= allowed
    return np.asarray(differs & ~is_close)
