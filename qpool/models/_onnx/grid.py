"""The real values that a quantized tensor can hold, and what a clamp does to them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qpool._core.config import PoolConfig
from qpool._core.tensor import QuantParams, scales_of, zero_points_of
from qpool.models._onnx.neighbours import bounds_of


class Grid(NamedTuple):
    """The real values that a quantized tensor can hold."""

    quant: QuantParams
    dtype: np.dtype[Any]

    def steps_of(self, real: float) -> Any:
        """A real value as each channel stores it, before it saturates."""
        with np.errstate(all="ignore"):
            steps = np.rint(np.float32(real) / np.array(scales_of(self.quant), np.float32))
        return steps + zero_points_of(self.quant)

    def holds(self, real: float) -> bool:
        """Whether every channel has an integer that dequantizes to exactly this value."""
        limits = np.iinfo(self.dtype)
        stored = np.clip(self.steps_of(real), limits.min, limits.max)
        centred = (stored - zero_points_of(self.quant)).astype(np.float32)
        with np.errstate(all="ignore"):
            return bool(np.all(centred * np.array(scales_of(self.quant), np.float32) == real))

    def is_clamped_by(self, low: float, high: float) -> tuple[bool, bool]:
        """Whether each of two bounds cuts off some of the integers."""
        limits = np.iinfo(self.dtype)
        return any(self.steps_of(low) > limits.min), any(self.steps_of(high) < limits.max)


def with_clamps(config: PoolConfig, nodes: tuple[ir.Node, ...], grid: Grid) -> PoolConfig:
    """The configuration with the clamps among the nodes as its activation, if they clamp at all."""
    low, high = -math.inf, math.inf
    for least, most in filter(None, map(bounds_of, nodes)):
        low, high = (min(max(bound, least), most) for bound in (low, high))
    if not any(grid.is_clamped_by(low, high)):
        return config
    return replace(config, activation="relu" if (low, high) == (0, math.inf) else (low, high))
