"""A layer as a user describes it, before any runtime has seen it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from qpool._descriptions.arguments import Array, as_dtype, as_instance
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.spec import LayerSpec
from qpool._descriptions.tensor import QuantParams, TensorInfo, scales_of, zero_points_of
from qpool._running.layer import PoolingLayer
from qpool._running.planning import Review, review
from qpool.runtimes import Runtime

MAX_MADE_ELEMENTS = 2**26


class TooLargeError(InputValueError):
    pass


@dataclass(frozen=True)
class Job:
    src: TensorInfo
    config: PoolConfig
    out_quant: QuantParams | None = None
    out_dtype: DTypeLike | None = None
    return_indices: bool = False

    def __post_init__(self) -> None:
        as_instance(self.src, TensorInfo, "src")
        as_instance(self.config, PoolConfig, "config")

    def review(self, runtime: str | Runtime) -> Review:
        return review(LayerSpec(**vars(self)), runtime)

    def prepare(self, runtime: str | Runtime) -> PoolingLayer:
        return PoolingLayer(
            self.src,
            self.config,
            out_quant=self.out_quant,
            out_dtype=self.out_dtype,
            runtime=runtime,
            return_indices=self.return_indices,
        )

    @property
    def is_integer(self) -> bool:
        """Whether both the input and the output are."""
        out_dtype = self.src.dtype if self.out_dtype is None else as_dtype(self.out_dtype)
        return "f" not in (self.src.dtype.kind, out_dtype.kind)

    def blank_input(self) -> Array:
        """One image of real zeros."""
        sizes = [1, *(size or 0 for size in self.src.shape[1:])]
        if None in self.src.shape[1:]:
            raise InputValueError(f"an input needs every size but the batch, not {self.src.shape}")
        if math.prod(sizes) > MAX_MADE_ELEMENTS:
            raise TooLargeError(f"qpool makes no image of over {MAX_MADE_ELEMENTS:,} elements")
        x = np.empty(sizes, self.src.dtype)
        channels_last(x, self.src.layout)[...] = zero_points_of(self.src.quant)
        return x


def channels_last(x: Array, layout: str) -> Array:
    """A view, as [image, *position, channel]."""
    return np.moveaxis(x, 1, -1) if layout.startswith("NC") else x


def of_channel(quant: QuantParams | None, channel: int) -> tuple[float, int]:
    scales, zero_points = scales_of(quant), zero_points_of(quant)
    return scales[channel % len(scales)], zero_points[channel % len(zero_points)]
