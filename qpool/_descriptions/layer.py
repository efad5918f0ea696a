"""A layer as a runtime's rules see it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpool._descriptions.config import PoolConfig
from qpool._descriptions.geometry import Axis
from qpool._descriptions.tensor import QuantParams, TensorInfo, scales_of, zero_points_of


@dataclass(frozen=True)
class Layer:
    """A configuration with its tensors, every size known.

    `dst` and `indices` are as the caller described them; `dst.quant` has its default filled in.
    The scales and zero points below are the first channel's, and 1 and 0 without quantization.
    """

    src: TensorInfo
    config: PoolConfig
    dst: TensorInfo
    indices: TensorInfo | None
    axes: tuple[Axis, ...]
    batch: int
    channels: int

    @property
    def op(self) -> str:
        """The operation, with `mean` read as `avg`."""
        return "avg" if self.config.op == "mean" else self.config.op

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.src.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_global(self) -> bool:
        return self.config.kernel == "global"

    @property
    def channels_last(self) -> bool:
        return self.src.layout.endswith("C")

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(axis.kernel for axis in self.axes)

    @property
    def kernel_cells(self) -> int:
        return math.prod(self.kernel)

    @property
    def is_padded(self) -> bool:
        return any(axis.before or axis.after for axis in self.axes)

    @property
    def scale(self) -> float:
        return scales_of(self.src.quant)[0]

    @property
    def zero_point(self) -> int:
        return zero_points_of(self.src.quant)[0]

    @property
    def out_scale(self) -> float:
        return scales_of(self.dst.quant)[0]

    @property
    def out_zero_point(self) -> int:
        return zero_points_of(self.dst.quant)[0]

    @property
    def requantizes(self) -> bool:
        """Whether the output's scale or zero point differs from the input's."""
        return _values(self.src.quant) != _values(self.dst.quant)


def _values(quant: QuantParams | None) -> tuple[tuple[float, ...], tuple[int, ...]]:
    return scales_of(quant), zero_points_of(quant)


def output_layout(src: TensorInfo, config: PoolConfig) -> str:
    return src.layout if config.keep_dims else "NC"


def output_shape(layer: Layer, layout: str | None = None) -> tuple[int, ...]:
    """The shape that the layer's axes give, in its own output layout or in another of that rank."""
    layout = layout or output_layout(layer.src, layer.config)
    counts = (axis.count for axis in layer.axes)
    outer = {"N": layer.batch, "C": layer.channels}
    return tuple(outer[letter] if letter in outer else next(counts) for letter in layout)
